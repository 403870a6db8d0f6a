"""Train PyTorch models too large for the GPU, with the optimizer in RAM or on NVMe."""

import importlib
from typing import TYPE_CHECKING

from offramp._native import __version__

__all__ = [
    "Engine",
    "__version__",
    "add_config_arguments",
    "auto",
    "init_distributed",
    "initialize",
    "ops",
    "optim",
    "replace_deepspeed",
    "schedulers",
    "utils",
    "zero",
]

if TYPE_CHECKING:
    from offramp import ops, optim, schedulers, utils, zero
    from offramp._auto import auto
    from offramp._deepspeed import replace_deepspeed
    from offramp._engine.arguments import add_config_arguments
    from offramp._engine.engine import Engine
    from offramp._engine.initialize import initialize
    from offramp._ranks.startup import init_distributed
else:
    # Loaded on first use, so that the command line runs without PyTorch.
    _HOMES = {
        "Engine": "_engine.engine",
        "add_config_arguments": "_engine.arguments",
        "auto": "_auto",
        "init_distributed": "_ranks.startup",
        "initialize": "_engine.initialize",
        "replace_deepspeed": "_deepspeed",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'offramp' has no attribute {name!r}")
        module = importlib.import_module(f"offramp.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
