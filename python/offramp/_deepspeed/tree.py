"""Every module under `deepspeed` that Offramp has, and the names in it."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from offramp import schedulers, utils, zero
from offramp._base.log import notices
from offramp._deepspeed import (
    checkpointing,
    entry_points,
    helpers,
    messages,
    op_builders,
    optimizers,
    stage3,
    zero_to_fp32,
)
from offramp._deepspeed.accelerator import Accelerator
from offramp._engine.arguments import add_config_arguments
from offramp._engine.engine import Engine
from offramp._patches.libraries import VERSION
from offramp._ranks.startup import init_distributed
from offramp.ops import adam

stage3.add_attributes()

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


def _names(module: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


_ZERO = {
    "Init": entry_points.Init,
    "GatheredParameters": zero.GatheredParameters,
    "ZeroParamStatus": stage3.ZeroParamStatus,
    "register_external_parameter": helpers.register_external_parameter,
}
_CHECKPOINTING = _names(checkpointing, checkpointing.__all__)
_BY_PATH = _names(helpers, ["recursive_getattr", "recursive_setattr"])
_LOGGING = _names(messages, ["log_dist", "set_log_level_from_string"]) | {"logger": notices}
_ZERO_TO_FP32 = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

MODULES: dict[str, dict[str, Any]] = {
    "deepspeed": {
        "__version__": VERSION,
        "DeepSpeedEngine": Engine,
        "add_config_arguments": add_config_arguments,
        "get_accelerator": Accelerator,
        "init_distributed": init_distributed,
        "initialize": entry_points.initialize,
        "log_dist": messages.log_dist,
        "logger": notices,
    },
    "deepspeed.accelerator": {"get_accelerator": Accelerator},
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": _names(helpers, ["clone_tensors_for_torch_save"]),
    "deepspeed.checkpointing": _CHECKPOINTING,
    "deepspeed.comm": _names(dist, _AS_IN_PYTORCH)
    | {"get_local_rank": helpers.get_local_rank, "init_distributed": init_distributed},
    "deepspeed.compression": {},
    "deepspeed.compression.helper": _BY_PATH,
    "deepspeed.launcher": {},
    "deepspeed.launcher.runner": {
        "DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env",
        "main": helpers.launch,
    },
    "deepspeed.ops": {"__compatible_ops__": op_builders.COMPATIBLE},
    "deepspeed.ops.adam": _names(adam, adam.__all__),
    "deepspeed.ops.adagrad": _names(optimizers, ["DeepSpeedCPUAdagrad"]),
    "deepspeed.ops.lion": _names(optimizers, ["DeepSpeedCPULion", "FusedLion"]),
    "deepspeed.ops.op_builder": op_builders.BUILDERS,
    "deepspeed.runtime": {},
    "deepspeed.runtime.activation_checkpointing": {},
    "deepspeed.runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "deepspeed.runtime.dataloader": _names(helpers, ["RepeatingLoader"]),
    "deepspeed.runtime.engine": {"DeepSpeedEngine": Engine},
    "deepspeed.runtime.lr_schedules": _names(schedulers, _SCHEDULERS)
    | {"VALID_LR_SCHEDULES": _SCHEDULERS},
    "deepspeed.runtime.utils": _names(messages, ["see_memory_usage"]),
    "deepspeed.runtime.zero": _ZERO,
    "deepspeed.runtime.zero.offload_config": _names(
        helpers, ["OffloadDeviceEnum", "OffloadStateTypeEnum"]
    ),
    # Transformers swaps this name and puts it back, to keep DeepSpeed from casting buffers.
    "deepspeed.runtime.zero.partition_parameters": _ZERO
    | {"zero_wrapper_for_fp_tensor_constructor": None},
    "deepspeed.utils": _names(utils, utils.__all__)
    | _names(helpers, ["RepeatingLoader", "set_z3_leaf_modules"])
    | _LOGGING,
    "deepspeed.utils.logging": _LOGGING,
    "deepspeed.utils.module_utils": _BY_PATH,
    "deepspeed.utils.zero_to_fp32": _names(zero_to_fp32, _ZERO_TO_FP32),
    "deepspeed.zero": _ZERO,
}
