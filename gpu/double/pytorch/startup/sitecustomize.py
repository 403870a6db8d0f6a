"""Python imports this as it starts, because `on-card` puts this folder on PYTHONPATH.

It moves PyTorch's operators to the simulated card as soon as PyTorch is imported, and
completes Triton's interpreter likewise.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

#: The parts of `simulated_card` that are installed as these modules are imported.
_PARTS = {"torch": "_operators", "triton": "_interpreter"}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PARTS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module(f"simulated_card.{_PARTS[module.__name__]}").install()


def _run_the_hidden_one() -> None:
    """Runs the next `sitecustomize` on the path, if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_the_hidden_one()
