"""Under `offramp.auto`, a model of diffusers is loaded or built as inside `zero.Init`."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from offramp._base.unconfigured import AUTO
from offramp._gate.placer import PLACER
from offramp._patches.checked import around


def adjust(module: ModuleType) -> None:
    around(module.ModelMixin, "from_pretrained", _placed)
    around(import_module("diffusers.configuration_utils").ConfigMixin, "from_config", _placed)


def _placed(theirs: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    if PLACER.get() is not None or not issubclass(kind, nn.Module):
        return theirs(kind, *args, **kwargs)
    from offramp.zero import _placing_alone

    with _placing_alone(AUTO.nvme_path):
        return theirs(kind, *args, **kwargs)
