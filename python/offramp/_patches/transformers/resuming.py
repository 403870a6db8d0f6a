"""Which checkpoint Transformers' Trainer resumes from, and where its schedule then stands."""

import json
import os
import re
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from offramp._patches.checked import around, target

Theirs = Callable[..., Any]


def adjust(module: ModuleType) -> None:
    trainer = module.Trainer
    target(trainer, "train", uses=["get_last_checkpoint"])
    around(trainer, "_save_rng_state", _save_generators, ["output_dir"])
    around(trainer, "_load_optimizer_and_scheduler", _load_scheduler, ["checkpoint"])
    around(trainer, "_load_best_model", _load_best, uses=["deepspeed_load_checkpoint"])


@cache
def skip_unfinished_checkpoints(module: ModuleType) -> None:
    around(module, "get_last_checkpoint", _newest_whole, ["folder"])


def _newest_whole(theirs: Theirs, folder: str | os.PathLike[str]) -> Any:
    if (newest := theirs(folder)) is None or _is_whole(Path(newest)):
        return newest
    from offramp._base.log import logger

    names = [name for name in os.listdir(folder) if re.fullmatch(r"checkpoint-\d+", name)]
    for name in sorted(names, key=lambda name: -int(name.partition("-")[2])):
        if _is_whole(Path(folder, name)):
            logger.warning("%s is unfinished, so the newest whole checkpoint is %s", newest, name)
            return os.path.join(folder, name)
    if any(Path(newest).glob("global_step*")):
        logger.warning("%s is unfinished, and there is no whole checkpoint to resume", newest)
    return newest  # They may not be Trainer's, and None would have the script start anew.


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, but may have been saving over an earlier checkpoint."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    archives = [*checkpoint.glob("scheduler.pt"), *checkpoint.glob("rng_state*.pth")]
    return all(map(zipfile.is_zipfile, archives))


def _save_generators(theirs: Theirs, trainer: Any, output_dir: str) -> None:
    theirs(trainer, output_dir)
    if trainer.is_deepspeed_enabled:  # The first rank's next file marks the checkpoint as whole.
        trainer.accelerator.wait_for_everyone()


def _load_scheduler(theirs: Theirs, trainer: Any, checkpoint: str | None) -> None:
    """Where DeepSpeed's engine kept the scheduler, or the run had another, this one is brought to
    the same step."""
    if checkpoint is None or not trainer.is_deepspeed_enabled:
        theirs(trainer, checkpoint)
        return
    import torch

    from offramp._base.optimizer_internals import mark_stepped
    from offramp._checkpoint.foreign import fields_of, with_empty_groups

    scheduler, groups = trainer.lr_scheduler, trainer.optimizer.param_groups
    if (path := Path(checkpoint, "scheduler.pt")).is_file():
        own, saved = scheduler.state_dict(), torch.load(path, "cpu", weights_only=True)
        if fields_of(saved) == fields_of(own):
            scheduler.load_state_dict(with_empty_groups(saved, own, groups))
            return
    if hasattr(scheduler, "patience"):  # It follows a metric, and goes on from the saved rates.
        return
    for group, rate in zip(groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    for group, rate in zip(groups, getattr(scheduler, "base_lrs", ()), strict=False):
        group["initial_lr"] = rate
    engine = trainer.model_wrapped
    mark_stepped(scheduler.optimizer)
    for _ in range(engine.global_steps - engine.skipped_steps):
        scheduler.step()


def _load_best(theirs: Theirs, trainer: Any) -> None:
    """For DeepSpeed it takes that checkpoint's optimizer too, which a later `train()` would use."""
    if not trainer.is_deepspeed_enabled:
        theirs(trainer)
        return
    best, has_adapter = trainer.state.best_model_checkpoint, hasattr(trainer.model, "peft_config")
    loaded, _ = trainer.model_wrapped.load_checkpoint(
        best, load_module_strict=not has_adapter, load_module_only=True
    )
    if loaded is None:
        raise FileNotFoundError(f"the best checkpoint, {best}, holds no state of an engine")
