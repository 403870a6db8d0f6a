"""`offramp.auto`, which gives a script for Trainer, TRL or Accelerate an engine without a config.

This file runs as every process of `offramp run` or `offramp exec` starts, so it leaves PyTorch
alone.
"""

import atexit
import os
import sys

from offramp._base.unconfigured import AUTO
from offramp._patches.importing import AdjustingFinder, lazily

#: For the processes of `--auto`: the folder, or nothing.
VARIABLE = "OFFRAMP_AUTO"
#: Each module, and the function in `_patches` that patches it.
_ADJUSTMENTS = {
    "accelerate.accelerator": lazily("accelerate.auto.adjust"),
    "accelerate.big_modeling": lazily("loading.adjust_empty_weights"),
    "diffusers.models.modeling_utils": lazily("diffusers.adjust"),
    "diffusers.training_utils": lazily("ema.adjust"),
    "peft.utils.save_and_load": lazily("peft.spare_the_base_in"),
    "transformers.modeling_utils": lazily("transformers.models.build_as_anywhere_else"),
    "transformers.trainer_utils": lazily("transformers.resuming.skip_unfinished_checkpoints"),
    "transformers.trainer": lazily("transformers.auto_trainer.adjust"),
}


def auto(nvme_path: str | os.PathLike[str] | None = None) -> None:
    """From now on, what Trainer or Accelerate trains in this process is offloaded.

    Call it before you load the model. What has no room in RAM goes to the folder `nvme_path`.
    """
    AUTO.nvme_path = None if nvme_path is None else checked_folder(nvme_path)
    if AUTO.is_on:
        return
    AUTO.is_on = True
    sys.meta_path.insert(0, AdjustingFinder(_ADJUSTMENTS.get))
    for name in _ADJUSTMENTS.keys() & sys.modules.keys():
        _ADJUSTMENTS[name](sys.modules[name])


def checked_folder(path: str | os.PathLike[str]) -> str:
    """It holds wherever the script goes. A missing one is made when it is needed."""
    if not os.fspath(path) or os.path.isfile(folder := os.path.abspath(os.path.expanduser(path))):
        raise ValueError(f"the NVMe path must be a folder, and {os.fspath(path)!r} is none")
    return folder


def start_launched_process() -> None:
    if (folder := os.environ.get(VARIABLE)) is not None:
        auto(folder or None)
    atexit.register(_explain_want_of_memory)


def _explain_want_of_memory() -> None:
    """Or one might think that Offramp had done its best."""
    error, torch = getattr(sys, "last_value", None), sys.modules.get("torch")
    kinds = (MemoryError, getattr(torch, "OutOfMemoryError", MemoryError))
    is_of_memory = isinstance(error, kinds) or "DefaultCPUAllocator" in str(error)
    managed = sys.modules.get("offramp._runtime.managed")
    if not is_of_memory or (managed and managed.ManagedModel.has_ever_started):
        return
    remedy = (
        "--auto serves Trainer and Accelerate. Add offramp.initialize(model=model, "
        "optimizer=optimizer) to any other loop"
        if AUTO.is_on
        else "Pass --auto before the script's name, or give the script a config"
    )
    print(f"offramp: no engine had started when memory ran out. {remedy}", file=sys.stderr)
