"""Fails for each statement that uses a private name and that the measured tests have not run."""

import ast
import re
import sys
from pathlib import Path

import coverage


def names_in(node):
    """Those of a statement itself, and not of the ones inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from names_in(child)
    name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
    if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name):
        yield name


def missed(measured, path):
    lines = measured.analysis2(path)[3]
    for node in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(node, ast.stmt) and node.lineno in lines:
            yield from (f"{path}:{node.lineno}: no test uses {name}" for name in names_in(node))


if __name__ == "__main__":
    measured = coverage.Coverage()
    measured.load()
    paths = sorted(measured.get_data().measured_files())
    assert paths, "nothing was measured"
    sys.exit("\n".join(line for path in paths for line in missed(measured, path)) or 0)
