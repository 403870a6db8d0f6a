"""The small functions and classes that scripts take from DeepSpeed."""

import enum
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from offramp._base.host_memory import HostMemory
from offramp._gate.state_dict import copy_for_saving


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class RepeatingLoader:
    """An iterator that begins `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._epoch = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        for batch in self._epoch:
            return batch
        self._epoch = iter(self.loader)
        return next(self._epoch)


def recursive_getattr(model: object, module_name: str) -> Any:
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: object, module_name: str, module: object) -> None:
    *path, name = module_name.split(".")
    setattr(functools.reduce(getattr, path, model), name, module)


def launch(args: Sequence[str] | None = None) -> NoReturn:
    """What an installed DeepSpeed's own `deepspeed` command calls."""
    words = sys.argv[1:] if args is None else args
    os.execv(sys.executable, [sys.executable, "-m", "offramp", "run", *words])


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Needless here: a weight is fetched wherever it is used."""


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Only finds the modules. Ranks may take different paths through any module."""
    kinds = set(leaf_module_classes)
    found = [
        module
        for module in model.modules()
        if any(kinds & {base, base.__name__} for base in type(module).__mro__)
    ]
    if not found and raise_if_not_found:
        raise ValueError(f"the model has no module of the classes {kinds}")
    return found


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """`item` with copies of its tensors on `device`. Tied weights stay one tensor."""
    copies: dict[object, Tensor] = {}
    memory = HostMemory.of_latest_engine()

    def clone(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: clone(entry) for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(clone, value))
        if not isinstance(value, Tensor):
            return value
        place: object = id(value)
        if type(value) is Tensor and value.layout == torch.strided:
            place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if place not in copies:
            copies[place] = (
                copy_for_saving(value, memory)
                if torch.device(device).type == "cpu"
                else value.detach().to(device, copy=True)
            )
        return copies[place]

    return clone(item)
