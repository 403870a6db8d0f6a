"""`deepspeed.initialize` and `zero.Init`. Callers count on both to start `torch.distributed`."""

import functools
import sys
from typing import Any

import torch

from offramp import zero
from offramp._base.devices import on_device
from offramp._deepspeed import stage3
from offramp._deepspeed.loader import add_workers
from offramp._engine import initialize as _initialize
from offramp._patches.accelerate.accelerator import is_under_accelerate, mix_precision
from offramp._ranks.group import world_size
from offramp._ranks.startup import init_distributed


@functools.wraps(_initialize.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    with on_device(_device_of_accelerate()):
        init_distributed()
        engine, optimizer, loader, scheduler = _initialize.initialize(*args, **kwargs)
    if engine.zero_optimization_stage() == 3:
        stage3.imitate(engine)
    if is_under_accelerate():
        mix_precision(engine, engine.module)
    if loader is not None:
        add_workers(loader, engine.device)
    return engine, optimizer, loader, scheduler


class Init(zero.Init):
    def __enter__(self) -> zero.Init:
        if self._placer is not None:
            with on_device(_device_of_accelerate()):
                init_distributed()
        return super().__enter__()


def _device_of_accelerate() -> torch.device | None:
    """Where Trainer or Accelerate sends batches, if one of them is running."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.PartialState._shared_state:
        return None
    state = accelerate.PartialState()
    if state.num_processes != world_size():
        raise RuntimeError(
            f"the job has {world_size()} ranks, but Accelerate sees {state.num_processes} "
            "and would give them all the same batches. Without GPUs, pass use_cpu=True to "
            "TrainingArguments, or call accelerate.PartialState(cpu=True) before Accelerator()"
        )
    device: torch.device = state.device
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
