"""Every module under `deepspeed` that Offramp has, and the names in it."""

import enum
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from offramp import schedulers, utils, zero
from offramp._base.host_memory import HostMemory
from offramp._base.log import logger
from offramp._deepspeed import entry_points, optimizers
from offramp._deepspeed.accelerator import Accelerator
from offramp._deepspeed.libraries import VERSION
from offramp._engine.arguments import add_config_arguments
from offramp._engine.engine import Engine
from offramp._gate.state_dict import copy_for_saving
from offramp._ranks.startup import init_distributed
from offramp.ops import adam

_SCHEDULERS = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
_AS_IN_PYTORCH = [
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "is_available",
    "is_initialized",
    "new_group",
    "reduce",
]

#: Scripts import it to ask about a parameter that has a `ds_id`, which none has here.
ZeroParamStatus = enum.Enum("ZeroParamStatus", ["AVAILABLE", "NOT_AVAILABLE", "INFLIGHT"])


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


def _names(module: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


_ZERO = {
    "Init": entry_points.Init,
    "GatheredParameters": zero.GatheredParameters,
    "ZeroParamStatus": ZeroParamStatus,
    "register_external_parameter": register_external_parameter,
}

MODULES: dict[str, dict[str, Any]] = {
    "deepspeed": {
        "__version__": VERSION,
        "DeepSpeedEngine": Engine,
        "add_config_arguments": add_config_arguments,
        "get_accelerator": Accelerator,
        "init_distributed": init_distributed,
        "initialize": entry_points.initialize,
        "logger": logger,
    },
    "deepspeed.accelerator": {"get_accelerator": Accelerator},
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
    "deepspeed.comm": _names(dist, _AS_IN_PYTORCH)
    | {"get_local_rank": get_local_rank, "init_distributed": init_distributed},
    "deepspeed.ops": {},
    "deepspeed.ops.adam": _names(adam, adam.__all__),
    "deepspeed.ops.adagrad": {"DeepSpeedCPUAdagrad": optimizers.DeepSpeedCPUAdagrad},
    "deepspeed.ops.lion": {"DeepSpeedCPULion": optimizers.DeepSpeedCPULion},
    "deepspeed.runtime": {},
    "deepspeed.runtime.engine": {"DeepSpeedEngine": Engine},
    "deepspeed.runtime.lr_schedules": _names(schedulers, _SCHEDULERS)
    | {"VALID_LR_SCHEDULES": _SCHEDULERS},
    "deepspeed.runtime.zero": _ZERO,
    # Transformers swaps this name and puts it back, to keep DeepSpeed from casting buffers.
    "deepspeed.runtime.zero.partition_parameters": _ZERO
    | {"zero_wrapper_for_fp_tensor_constructor": None},
    "deepspeed.utils": _names(utils, utils.__all__)
    | {"logger": logger, "set_z3_leaf_modules": set_z3_leaf_modules},
    "deepspeed.utils.logging": {"logger": logger},
    "deepspeed.zero": _ZERO,
}
