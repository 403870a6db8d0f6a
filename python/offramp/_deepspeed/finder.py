"""Answers imports of `deepspeed`, and questions about its package's metadata."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from offramp._deepspeed.missing import explain, missing
from offramp._patches.importing import AdjustingFinder
from offramp._patches.libraries import VERSION, adjustment


class Finder(AdjustingFinder, importlib.metadata.DistributionFinder, Loader):
    def __init__(self) -> None:
        super().__init__(adjustment)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return super().find_spec(name, path)
        return ModuleSpec(name, self, origin="offramp", is_package=True)

    def create_module(self, spec: ModuleSpec) -> Any:
        # `from a import b` ends here too, if the module `a` has no `b`.
        return None if spec.name in _tree() else missing(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name, tree = module.__name__, _tree()
        if name not in tree:
            return
        vars(module).update(tree[name], __getattr__=partial(_refuse_attribute, name))
        for child in tree:
            if child.rpartition(".")[0] == name:
                importlib.import_module(child)

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        # Only when asked by name, so that lists of installed packages stay true.
        wanted = getattr(context, "name", None) or ""
        return [_Distribution()] if wanted.lower() == "deepspeed" else []


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: object) -> NoReturn:
        raise FileNotFoundError(f"deepspeed is Offramp in this process, and has no file {path}")


def _tree() -> dict[str, dict[str, Any]]:
    from offramp._deepspeed.tree import MODULES

    return MODULES


def _refuse_attribute(module: str, name: str) -> NoReturn:
    """So that `hasattr` tells the truth."""
    raise AttributeError(explain(f"{module}.{name}"))
