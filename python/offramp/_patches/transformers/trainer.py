"""Makes Transformers' Trainer train as it does without DeepSpeed.

It makes its own optimizer and scheduler, which the config's sections then meet, and it steps both.
"""

import copy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from offramp._patches.accelerate.accelerator import link_of
from offramp._patches.accelerate.shared_settings import ACCUMULATION, CLIPPING
from offramp._patches.checked import around, target
from offramp._patches.transformers import resuming
from offramp._patches.transformers.trainer_turns import on_object, taking_turns

Theirs = Callable[..., Any]
#: A comment in the config, with each key that was "auto" and the value that Trainer gave it.
_FILLED = "_filled_by_trainer"
_FILLABLE = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", ACCUMULATION, CLIPPING),
    *("fp16.enabled", "bf16.enabled", "scheduler.params.warmup_max_lr"),
    *(f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay")),
)


def adjust(module: ModuleType) -> None:
    trainer = target(module, "Trainer")
    target(trainer, "evaluation_loop", uses=["deepspeed_init"])
    around(module, "deepspeed_init", _begin, ["trainer", "num_training_steps", "inference"])
    around(trainer, "create_accelerator_and_postprocess", _make_accelerator)
    around(trainer, "_inner_training_loop", _train, uses=["free_memory"])
    made = ["deepspeed_init", "create_optimizer", "create_scheduler", "_created_lr_scheduler"]
    around(trainer, "_prepare_for_training", _prepare, ["max_steps"], made)
    around(trainer, "_prepare_input", _prepare_input, ["data"], ["is_deepspeed_enabled"])
    around(trainer, "save_model", _save_model, uses=["is_deepspeed_enabled", "deepspeed"])
    resuming.adjust(module)


def adjust_config(module: ModuleType) -> None:
    reader = target(module, "HfTrainerDeepSpeedConfig")
    around(reader, "trainer_config_process", _fill, ["args"], ["fill_match"])


def _fill(theirs: Theirs, reader: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Notes what it fills, since the arguments may change, and serve another run."""
    from offramp._patches.transformers.trainer_sections import is_chosen

    if reader.config.get(CLIPPING, "auto") is None:  # It means no clipping.
        reader.config[CLIPPING] = 0.0
        args.max_grad_norm = args.max_grad_norm if is_chosen(args, "max_grad_norm") else 0.0
    _reopen(reader)
    open_keys, reader.mismatches = list(filter(reader.is_auto, _FILLABLE)), []
    if args.mixed_precision in ("bf16", "fp16"):  # The launcher may have asked for it.
        setattr(args := copy.copy(args), args.mixed_precision, True)
    theirs(reader, args, *more, **kwargs)
    reader.config[_FILLED] = [[key, reader.get_value(key)] for key in open_keys]


def _reopen(reader: Any) -> None:
    for path, value in reader.config.pop(_FILLED, ()):
        section, key = reader.find_config_node(path)
        if section is not None and section.get(key) == value:
            section[key] = "auto"


def _written(trainer: Any) -> Any:
    """A copy of the config's reader, without the values that Trainer has filled in."""
    reader = copy.deepcopy(trainer.accelerator.deepspeed_plugin.hf_ds_config)
    _reopen(reader)
    return reader


def _make_accelerator(theirs: Theirs, trainer: Any) -> None:
    state = sys.modules["accelerate.state"].AcceleratorState
    # Accelerate takes plugins only with its first state.
    if trainer.args.deepspeed_plugin and state._shared_state.get("deepspeed_plugins"):
        state._reset_state()
    theirs(trainer)
    trainer.accelerator.offramp_has_trainer = True


def _begin(
    theirs: Theirs, trainer: Any, num_training_steps: int, inference: bool = False
) -> tuple[Any, Any]:
    """Checks the config against the arguments as they are now."""
    from offramp._base.log import notices

    args, state = trainer.args, trainer.accelerator.state
    if args.deepspeed_plugin is not None:  # A later Trainer may have put its own there.
        state.deepspeed_plugins = args.deepspeed_plugin
    reader = state.deepspeed_plugin.hf_ds_config
    notices.setLevel(args.get_process_log_level())
    _refill(trainer, reader, inference)
    # On a copy, since the next run has another number of steps.
    final = copy.deepcopy(reader)
    if inference:
        final.config.pop("scheduler", None)
    final.trainer_config_finalize(args, trainer.model, num_training_steps)
    reader.config["zero_optimization"].update(final.config["zero_optimization"])
    return trainer.optimizer, trainer.lr_scheduler


def _refill(trainer: Any, reader: Any, inference: bool) -> None:
    args, was, written = copy.copy(trainer.args), _precision(reader), _written(trainer)
    for name in ("bf16", "fp16"):  # Such a flag would set the precision of the training too.
        counts = inference if written.is_auto(f"{name}.enabled") else was == name
        setattr(args, f"{name}_full_eval", counts and getattr(args, f"{name}_full_eval"))
    if args.auto_find_batch_size:
        args.per_device_train_batch_size = trainer._train_batch_size // max(1, args.n_gpu)
    reader.trainer_config_process(args, args.auto_find_batch_size)
    if was and reader.is_zero3() and not _precision(reader):
        raise ValueError(
            f"{was}_full_eval has made stage 3 load the model in {was}, but it is to train in "
            f"fp32. Pass {was}=True too, or leave out {was}_full_eval"
        )


def _precision(reader: Any) -> str | None:
    return next((name for name in ("bf16", "fp16") if reader.is_true(f"{name}.enabled")), None)


def _train(theirs: Theirs, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer keeps its optimizer from one `train()` to the next, so the engine must stay too."""
    if trainer.is_deepspeed_enabled and (link := link_of(trainer.optimizer)):
        if link.engine._is_destroyed or link.engine.module is not trainer.model:
            raise RuntimeError(
                "this Trainer's optimizer belongs to a model that it no longer trains, or has lost "
                "its state to another engine. Set trainer.optimizer = None to make a new one"
            )
        trainer.accelerator.deepspeed_engine_wrapped = None  # Or `free_memory` destroys it.
    with taking_turns(trainer) if trainer.is_deepspeed_enabled else nullcontext():
        output = theirs(trainer, *args, **kwargs)
    if trainer.is_deepspeed_enabled and (link := link_of(trainer.optimizer)):
        link.engine._timing.summarize()
    return output


def _prepare(theirs: Theirs, trainer: Any, max_steps: int, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return theirs(trainer, max_steps, *args, **kwargs)
    from offramp._patches.transformers.trainer_sections import merged_optimizer, scheduler_of_config

    make_optimizer, make_scheduler = trainer.create_optimizer, trainer.create_scheduler

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        passed, written = trainer.optimizer, _written(trainer).config
        make_optimizer(*args, **kwargs)
        link = link_of(trainer.optimizer)
        trainer.model_wrapped = link.engine if link else trainer.model
        if written.get("optimizer") and not link:
            trainer.optimizer = merged_optimizer(trainer, written, trainer.optimizer is passed)
        return trainer.optimizer

    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        make_scheduler(*args, **kwargs)
        if (written := _written(trainer).config).get("scheduler"):
            trainer.lr_scheduler = scheduler_of_config(trainer, written, max_steps)
        return trainer.lr_scheduler

    ours = {"create_optimizer": create_optimizer, "create_scheduler": create_scheduler}
    with on_object(trainer, ours):
        return theirs(trainer, max_steps, *args, **kwargs)


def _save_model(theirs: Theirs, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Before the first run there is no engine to ask for the weights, and none is needed."""
    is_enabled = trainer.is_deepspeed_enabled
    trainer.is_deepspeed_enabled = is_enabled and trainer.deepspeed is not None
    try:
        theirs(trainer, *args, **kwargs)
    finally:
        trainer.is_deepspeed_enabled = is_enabled


def _prepare_input(theirs: Theirs, trainer: Any, data: Any) -> Any:
    """For DeepSpeed it rounds every float to the model's dtype, labels included."""
    if not trainer.is_deepspeed_enabled or not isinstance(data, torch.Tensor):
        return theirs(trainer, data)
    from offramp._engine.floats import MixedForward

    if isinstance(forward := trainer.model.forward, MixedForward):
        forward.precision.expect(data)
    return data.to(trainer.args.device)
