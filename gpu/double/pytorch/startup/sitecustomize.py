"""Python imports this as it starts, because `on-card` puts this folder on PYTHONPATH.

It moves PyTorch's operators to the simulated card as soon as PyTorch is imported.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _TorchFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.origin:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        from simulated_card import _operators

        _operators.install()


def _run_the_hidden_one() -> None:
    """Runs the next `sitecustomize` on the path, if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _TorchFinder())
_run_the_hidden_one()
