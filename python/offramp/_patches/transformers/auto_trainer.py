"""Under `offramp.auto`, Trainer takes turns, and keeps the engine's state in its checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from offramp._patches.accelerate.accelerator import link_of
from offramp._patches.checked import around, target
from offramp._patches.transformers.stopping import stopping_on_signals
from offramp._patches.transformers.trainer_turns import taking_turns

if TYPE_CHECKING:
    from offramp._engine.engine import Engine

Theirs = Callable[..., Any]
_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


def adjust(module: ModuleType) -> None:
    trainer = target(module, "Trainer")
    around(trainer, "_inner_training_loop", _train)
    around(trainer, "_save_optimizer_and_scheduler", _save_state, ["output_dir"])
    around(trainer, "_load_from_checkpoint", _load_weights, ["resume_from_checkpoint"])
    around(trainer, "_load_optimizer_and_scheduler", _load_state, ["checkpoint"])
    around(trainer, "_load_best_model", _load_best)


def _engine_of(trainer: Any) -> Engine | None:
    """None under a config too."""
    link = None if trainer.is_deepspeed_enabled else link_of(trainer.optimizer)
    return link.engine if link else None


def _is_an_engine_s(checkpoint: str) -> bool:
    """A run without Offramp may have saved it, or have saved over it."""
    return Path(checkpoint, "latest").is_file() and not Path(checkpoint, _OPTIMIZER).exists()


def _train(theirs: Theirs, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    is_automatic = not trainer.is_deepspeed_enabled
    if is_automatic and trainer.args.n_gpu > 1:
        raise RuntimeError(
            f"Trainer would copy the model to {trainer.args.n_gpu} GPUs in one process. Start the "
            "script with `offramp run --auto`, or leave one GPU in CUDA_VISIBLE_DEVICES"
        )
    if trainer.optimizer is None:  # After `model_init`, the last run's would keep their engine.
        callbacks = trainer.callback_handler
        callbacks.model, callbacks.optimizer, callbacks.lr_scheduler = trainer.model, None, None
    trainer.accelerator.offramp_window = trainer.args.gradient_accumulation_steps
    with stopping_on_signals(trainer), taking_turns(trainer) if is_automatic else nullcontext():
        output = theirs(trainer, *args, **kwargs)
    if engine := _engine_of(trainer):
        engine._timing.summarize()
    return output


def _save_state(theirs: Theirs, trainer: Any, output_dir: str) -> None:
    if (engine := _engine_of(trainer)) is None:
        theirs(trainer, output_dir)
        return
    tag, has_adapter = f"global_step{trainer.state.global_step}", _has_adapter(trainer)
    engine.save_checkpoint(output_dir, tag, exclude_frozen_parameters=has_adapter)
    if trainer.args.should_save:
        Path(output_dir, _OPTIMIZER).unlink(missing_ok=True)
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))


def _load_weights(
    theirs: Theirs, trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
) -> None:
    """The engine's checkpoint has them too, and needs no RAM for them."""
    if not (trainer.is_in_train and _is_an_engine_s(resume_from_checkpoint)):
        theirs(trainer, resume_from_checkpoint, *args, **kwargs)


def _load_state(theirs: Theirs, trainer: Any, checkpoint: str | None) -> None:
    if (engine := _engine_of(trainer)) is None or not (checkpoint and _is_an_engine_s(checkpoint)):
        theirs(trainer, checkpoint)
        return
    engine.load_checkpoint(checkpoint, load_module_strict=not _has_adapter(trainer))
    saved = torch.load(Path(checkpoint, _SCHEDULER), "cpu", weights_only=True)
    trainer.lr_scheduler.load_state_dict(saved)


def _load_best(theirs: Theirs, trainer: Any) -> None:
    best = trainer.state.best_model_checkpoint
    if (engine := _engine_of(trainer)) is None or not _is_an_engine_s(best):
        theirs(trainer)
        return
    is_strict = not _has_adapter(trainer)
    engine.load_checkpoint(best, load_module_strict=is_strict, load_module_only=True)


def _has_adapter(trainer: Any) -> bool:
    return hasattr(trainer.model, "peft_config")
