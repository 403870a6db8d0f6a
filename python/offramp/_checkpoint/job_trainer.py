"""What a job in the service notes of its trainer, to refuse one that would go on wrongly."""

import gc
import os
import sys
import weakref
from functools import cached_property
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from offramp._base.log import warn
from offramp._checkpoint.trainers import calling_trainer
from offramp._runtime.state import TrainingState


class JobTrainer:
    def __init__(self, training: TrainingState, job: str) -> None:
        self._training, self._job, self._library = training, job, calling_trainer()
        # Weights cannot tell runs apart, since a restarted script may draw others.
        script = os.path.basename(next(iter(sys.argv), "")) or "python"
        model = getattr(training.module, "name_or_path", None)
        self._origin = f"{script} in {os.getcwd()}" + (f", on {model}" if model else "")
        #: Until then, the script may not have made its scheduler.
        self._has_stepped = False
        self.begin_anew()

    def begin_anew(self) -> None:
        """Forgets the last trainer, once a step or a load has made the job this one's."""
        #: The step that it took the job over at.
        self.attached_at = 0
        #: Whether weights or moments may no longer be those of that step.
        self.is_written = False
        self._least_position = 0

    def describe(self) -> dict[str, Any]:
        """Its part of the job's state."""
        position = self._least_position or (self._has_stepped and self._position()) or 0
        notes = {"origin": self._origin, "schedule_position": position}
        return {"trainer": notes} | ({"written_since": True} if self.is_written else {})

    def check_origin(self, state: dict[str, Any]) -> None:
        if (origin := state.get("trainer", {}).get("origin")) != self._origin:
            raise ValueError(f"it was the run of {origin}, and this is {self._origin}")

    def take_over(self, state: dict[str, Any], is_written: bool = False) -> None:
        self.attached_at = self._training.global_steps
        self.is_written = is_written or "written_since" in state
        position = state.get("trainer", {}).get("schedule_position", 0)
        # A scheduler that had followed every step had yet to follow the last.
        is_of_a_step = "scheduler_step" in state
        self._least_position = position + (is_of_a_step and position == self.attached_at - 1)
        if self.is_written:
            warn(self._tell_of_writes())

    def admit_step(self) -> None:
        """Only a step is refused, since the script may yet load, or may only read the job."""
        at = f"the job '{self._job}' is at step {self.attached_at}"
        if self._library and self.attached_at:
            raise RuntimeError(
                f"{at}, but {self._library} would start its data and its schedule anew. Resume "
                "from a checkpoint, or drop the job with `offramp serve drop` and move away any "
                "--checkpoint-dir that the service saved it in"
            )
        if self.is_written:
            raise RuntimeError(self._tell_of_writes())
        position = self._position()
        if position is not None and position < self._least_position:
            raise RuntimeError(
                f"{at}, but the script's scheduler is at {position} and not at "
                f"{self._least_position}. Step it that far first, or pass it to initialize as "
                "lr_scheduler when you begin a job, which then keeps it"
            )
        self._has_stepped = True
        self.begin_anew()

    def _tell_of_writes(self) -> str:
        return (
            f"the last trainer of job '{self._job}' wrote to weights or optimizer state after step "
            f"{self.attached_at}, so the job may hold half of a write, a merged adapter or weights "
            "that were swapped in. Load a checkpoint before you train. To go on with the job as it "
            "is, save one and load that"
        )

    def _position(self) -> int | None:
        """How far a scheduler has come that the engine was not given, and so cannot restore."""
        training = self._training
        is_scheduled = any("initial_lr" in group for group in training.groups)
        if training.scheduler is not None or self._library or not is_scheduled:
            return None
        return max((scheduler.last_epoch for scheduler in self._schedulers), default=None)

    @cached_property
    def _schedulers(self) -> "weakref.WeakSet[LRScheduler]":
        """An optimizer does not know its schedulers."""
        found = (one for one in gc.get_objects() if issubclass(type(one), LRScheduler))
        groups = self._training.groups
        return weakref.WeakSet(
            one
            for one in found
            if getattr(getattr(one, "optimizer", None), "param_groups", None) is groups
            and hasattr(one, "last_epoch")
        )
