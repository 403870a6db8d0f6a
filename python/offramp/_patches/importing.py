"""Patches other libraries' modules as they are imported. It leaves PyTorch alone."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Adjust = Callable[[ModuleType], None]


def lazily(path: str) -> Adjust:
    """The function with this path in this package, whose module is imported when it is called."""
    home, function = path.rsplit(".", 1)
    return lambda module: getattr(importlib.import_module(f"{__package__}.{home}"), function)(
        module
    )


class AdjustingFinder(MetaPathFinder):
    def __init__(self, adjustment: Callable[[str], Adjust | None]) -> None:
        self._adjustment = adjustment

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (adjust := self._adjustment(name)) is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path)) and spec.loader:
                spec.loader = _AdjustingLoader(spec.loader, adjust)
                return spec
        return None


class _AdjustingLoader(Loader):
    def __init__(self, loader: Loader, adjust: Adjust) -> None:
        self._loader, self._adjust = loader, adjust

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._adjust(module)
