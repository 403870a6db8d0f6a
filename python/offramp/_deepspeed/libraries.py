"""The few places where another library's DeepSpeed code would train wrongly or fail on Offramp."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from offramp._base import patches

#: The release whose behaviour Offramp follows. Libraries compare it with their minimums.
VERSION = "0.20.3+offramp"
_LOSS_SCALE_KEYS = (
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "min_loss_scale",
)


def _keep_the_optimizer(accelerator: ModuleType) -> None:
    """With offload, Accelerate swaps any optimizer for Adam, even SGD."""
    name = "map_pytorch_optim_to_deepspeed"
    patches.target(accelerator, name, takes=["optimizer"])
    patches.target(patches.target(accelerator, "Accelerator"), "_prepare_deepspeed", uses=[name])
    vars(accelerator)[name] = lambda optimizer: optimizer


def _resume_with_empty_groups(module: ModuleType) -> None:
    """Trainer loads its scheduler itself. Under DeepSpeed that had no rate for an empty parameter
    group, such as LoRA's biases."""
    theirs = patches.target(module.Trainer, "_load_optimizer_and_scheduler", takes=["checkpoint"])

    @functools.wraps(theirs)
    def load(trainer: Any, checkpoint: str | None) -> None:
        from offramp._checkpoint.foreign import with_empty_groups

        scheduler = trainer.lr_scheduler
        if (
            checkpoint is None
            or not trainer.is_deepspeed_enabled
            or not hasattr(scheduler, "base_lrs")
        ):
            theirs(trainer, checkpoint)
            return
        own = scheduler.state_dict()
        theirs(trainer, checkpoint)
        groups = trainer.optimizer.param_groups
        scheduler.load_state_dict(with_empty_groups(scheduler.state_dict(), own, groups))

    module.Trainer._load_optimizer_and_scheduler = load


def _lead_to_our_strategy(strategies: ModuleType) -> None:
    """Lightning's strategy turns its arguments into a config, and ours runs with that."""
    theirs = patches.target(strategies, "DeepSpeedStrategy")
    patches.target(theirs, "__init__", uses=["config", "_timeout", *_LOSS_SCALE_KEYS])

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        from offramp.lightning import OfframpStrategy

        if cls is not theirs:
            raise TypeError(
                f"Offramp cannot run {cls.__name__}, a subclass of DeepSpeedStrategy. Derive it "
                "from offramp.lightning.OfframpStrategy"
            )
        asked: Any = object.__new__(theirs)
        asked.__init__(*args, **kwargs)
        loss_scale = {key: getattr(asked, key) for key in _LOSS_SCALE_KEYS}
        return OfframpStrategy(
            {"fp16": loss_scale} | asked.config,
            exclude_frozen_parameters=asked.exclude_frozen_parameters,
            accelerator=asked.accelerator,
            parallel_devices=asked.parallel_devices,
            cluster_environment=asked.cluster_environment,
            precision_plugin=asked._precision_plugin,
            process_group_backend=asked.process_group_backend,
            timeout=asked._timeout,
        )

    theirs.__new__ = staticmethod(new)


def _refuse_their_strategy(strategies: ModuleType) -> None:
    def new(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"Offramp cannot run {strategies.__name__}.DeepSpeedStrategy. Use the Trainer from "
            "lightning.pytorch"
        )

    patches.target(strategies, "DeepSpeedStrategy").__new__ = staticmethod(new)


#: Applied to each of these modules as it is imported.
ADJUSTMENTS: dict[str, Callable[[ModuleType], None]] = {
    "accelerate.accelerator": _keep_the_optimizer,
    "lightning.pytorch.strategies.deepspeed": _lead_to_our_strategy,
    "lightning.fabric.strategies.deepspeed": _refuse_their_strategy,
    "lightning_fabric.strategies.deepspeed": _refuse_their_strategy,
    "pytorch_lightning.strategies.deepspeed": _refuse_their_strategy,
    "transformers.trainer": _resume_with_empty_groups,
}
