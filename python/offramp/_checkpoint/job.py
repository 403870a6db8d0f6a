"""What a job in the service keeps for its trainer, and gives back when one attaches.

What a checkpoint holds beside the engine's pages travels with each step, and is committed with it.
"""

import atexit
import json
import math
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from offramp._base.log import logger, warn
from offramp._base.tensors import span
from offramp._checkpoint import later_save, plain_data, training_state
from offramp._checkpoint.description import describe_model
from offramp._checkpoint.inventory import (
    DTYPES_BY_NAME,
    Item,
    describe_shards,
    hand_to_model,
    outlines_of,
    take_inventory,
)
from offramp._checkpoint.job_trainer import JobTrainer
from offramp._checkpoint.loading import Wanted, load, open_saved
from offramp._checkpoint.saving import hand_over_edits, scripts_own_state
from offramp._runtime import optimizer_state
from offramp._runtime.agreement import has_unpublished_writes
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState

#: A larger frozen parameter that no engine can hold is a quantized weight, which never changes.
_MOST_FROZEN_BYTES = 1 << 20
_ATTACHED: "weakref.WeakSet[JobClient]" = weakref.WeakSet()


class JobClient:
    def __init__(self, managed: ManagedModel, training: TrainingState, name: str) -> None:
        self._managed, self._training, self._name = managed, training, name
        self._trainer = JobTrainer(training, name)
        #: The last step that this trainer has asked for.
        self._staged_step: int | None = None
        _ATTACHED.add(self)

    def start(self) -> None:
        """Takes the job's state if it has one, and otherwise gives it this engine's."""
        connection = self._managed.connection
        try:
            if (memo := connection.native.resumed()) is None:
                self._begin()
                return
            connection.ranks.together(lambda: self._resume(json.loads(memo)))
        except BaseException:
            self._managed.destroy()
            raise
        logger.info("attached to the job '%s' at step %d", self._name, self._training.global_steps)

    def _begin(self) -> None:
        """From what an earlier service saved of this job, if it did."""
        connection, training = self._managed.connection, self._training
        (folder, is_default), ranks = connection.native.saves(), connection.ranks
        if not os.path.exists(os.path.join(root := os.path.join(folder, self._name), "latest")):
            self._commit_together()
            logger.info("started the job '%s' in the service", self._name)
            return
        drop = f"drop it with `offramp serve --socket {self._socket} drop {self._name}`"
        remedy = drop if is_default else f"move {root} away"
        state_in = cache(self._state_in)
        try:
            if is_default:  # The user never asked for this save, and may not know of it.
                ranks.together(lambda: self._trainer.check_origin(state_in(root, None)))
            newest, tag = later_save.find(root) or (root, None)
            loaded, _ = load(self._managed, training, newest, tag, Wanted(True, True, True, False))
            state = state_in(newest, tag)
        except ValueError as cause:
            insist = f". If it is this run, start the service with --checkpoint-dir {folder}"
            raise ValueError(
                f"the job '{self._name}' cannot go on from what the service saved of it. Choose "
                f"another name, or {remedy}. The cause is: {cause}{insist * is_default}"
            ) from cause
        self._trainer.take_over(state)
        self._commit_together()
        logger.warning(
            "resumed the job '%s' at step %d, from %s. To begin it anew, %s",
            *(
                self._name,
                training.global_steps,
                loaded,
                remedy if is_default else f"{drop} and {remedy}",
            ),
        )

    def _state_in(self, root: str, tag: str | None) -> dict[str, Any]:
        training, ranks = self._training, self._managed.connection.ranks
        saved = open_saved(root, tag, ranks.rank, ranks.size)
        assert saved is not None
        return saved.state(training, take_inventory(self._managed, training.module)[0])

    @property
    def _saves(self) -> str:
        return os.path.join(self._managed.connection.native.saves()[0], self._name)

    @property
    def _socket(self) -> str:
        return str(self._managed.config.resolved["service"]["socket"])

    def after_save(self, root: str | os.PathLike[str], tag: str) -> None:
        ranks = self._managed.connection.ranks
        is_noted = ranks.rank == 0 and not self._trainer.is_written
        ranks.together(lambda: later_save.note(self._saves, root, tag) if is_noted else None)

    def after_load(self) -> None:
        attached_at, self._staged_step = self._trainer.attached_at, None
        self._trainer.begin_anew()
        self._commit_together()
        if attached_at > self._training.global_steps:
            warn(
                f"load_checkpoint took the job '{self._name}' back from step {attached_at} to step "
                f"{self._training.global_steps}. To keep its steps, load only if global_steps is 0"
            )

    def stage_step(self, is_skipped: bool) -> None:
        """Hands over the state as the coming step will leave it. The scheduler's step cannot be
        foreseen, so whoever restores the state takes it."""
        training, engines_own = self._training, self._training.window_end
        self._staged_step = training.global_steps + 1
        micro_steps, lr_kwargs = engines_own or (training.micro_steps, self._scripts_own_step())
        changes = {
            "counters": {
                "global_steps": training.global_steps + 1,
                "skipped_steps": training.skipped_steps + is_skipped,
                "micro_steps": micro_steps,
            },
            "window_position": training.window.position(micro_steps),
            "scheduler_step": None if is_skipped and engines_own else lr_kwargs,
        }
        # Together, or a rank that fails here would leave the others waiting in the service.
        self._managed.connection.ranks.together(lambda: self._stage_admitted(changes))

    def leave(self) -> None:
        """Gives the job what the script has done since its last step, if it ends there of its own
        accord. Other ranks may be gone, so it meets none. Writes to weights and moments stay
        marked, since a clamp cannot be told from the merging of an adapter."""
        managed, training = self._managed, self._training
        if (
            managed.connection.is_closed
            or self._staged_step != training.global_steps
            or sys.exc_info()[0] is not None
            or training.window.position(training.micro_steps)
            or any(slot.gradient.is_present for slot in managed.trained)
        ):
            return
        with suppress(OSError, RuntimeError):  # The job has failed, or the service has stopped.
            if managed.connection.ranks.size == 1:
                hand_over_edits(managed, training)
            elif has_unpublished_writes(managed.slots, managed.trained):
                self._trainer.is_written = True
            self._commit()

    def _stage_admitted(self, changes: dict[str, Any]) -> None:
        self._trainer.admit_step()
        self._stage(changes)

    def _scripts_own_step(self) -> dict[str, Any] | None:
        """No arguments if the script has stepped the scheduler after every step; else None."""
        scheduler = self._training.scheduler
        taken = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", -2) + 1)
        is_in_step = taken == self._training.global_steps
        return {} if is_in_step and not isinstance(scheduler, ReduceLROnPlateau) else None

    def _commit_together(self) -> None:
        self._managed.connection.ranks.together(self._commit)

    def _commit(self) -> None:
        """Commits the state as it is, less an open window: no gradient outlives the trainer."""
        training = self._training
        counters = training_state.counters(training)
        counters["micro_steps"] -= training.window.position(training.micro_steps)
        items = self._stage({"counters": counters, "window_position": 0})
        held = [item for item in items if item.slot is not None]
        lacks_some = any(item.slot is None and not _travels(item) for item in items)
        description = {
            "model": describe_model(training.module, held, without_frozen=lacks_some),
            "shards": [shard | {"with_gradient": False} for shard in describe_shards(held)],
        }
        self._managed.connection.native.commit_job(json.dumps(description))

    def _stage(self, changes: dict[str, Any]) -> list[Item]:
        items, extra_state = take_inventory(self._managed, self._training.module)
        state = training_state.capture(self._training, items, extra_state) | changes
        state |= scripts_own_state(self._managed, items) | self._trainer.describe()
        buffers = [item for item in items if _travels(item)]
        tensors = {item.name: item.tensor for item in buffers}
        encoded = plain_data.encode_each(state | {"client_state": {}}, tensors)
        outlines = outlines_of(tensors)
        packed, views = _packed(outlines)
        with torch.no_grad():
            for name, view in views.items():
                view.copy_(tensors[name])
        memo = {
            "step": state["counters"]["global_steps"],
            "state": json.dumps(encoded),
            "tensors": outlines,
            "buffers": [item.describe() for item in buffers],
        }
        self._managed.connection.native.stage(json.dumps(memo), span(packed))
        return items

    def _resume(self, memo: dict[str, Any]) -> None:
        training, (packed, views) = self._training, _packed(memo["tensors"])
        self._managed.connection.native.recall(span(packed))
        state = plain_data.decode_each(json.loads(memo["state"]), lambda name: views[name].clone())
        items, _ = take_inventory(self._managed, self._training.module)
        if difference := training_state.difference(training, items, state, True, True):
            raise ValueError(
                f"job '{self._name}' is another model's: {difference[0]}. Choose another name, or "
                "drop that job"
            )
        for_model, own = state["extra_state"], {item.name: item for item in items}
        for buffer in memo["buffers"]:
            item, values = own.get(buffer["name"]), views[buffer["name"]]
            if item is not None and not item.is_registered:
                for_model |= dict.fromkeys(item.keys, values)
            elif item is not None and item.tensor.shape == values.shape:
                item.tensor.detach().copy_(values)
            else:  # Training has made it, or changed its size.
                values = values.to(self._managed.connection.device, copy=True)
                for owner, _, name in (key.rpartition(".") for key in buffer["keys"]):
                    self._training.module.get_submodule(owner).register_buffer(name, values)
        hand_to_model(self._training.module, items, for_model)
        training_state.restore(training, state, True, True)
        shown, own_keys = self._managed.shown_state, state.get("optimizer_state", {})
        optimizer_state.show_loaded(shown, self._managed.trained)
        for item in items:
            optimizer_state.restore_own_keys(shown, item.tensor, own_keys.get(item.name, {}))
        shown.update(state.get("loose_optimizer_state", {}))
        self._trainer.take_over(state, memo["written_since"])


@atexit.register
def _leave_jobs() -> None:
    if not hasattr(sys, "last_value"):  # No exception has ended the script.
        for client in list(_ATTACHED):
            client.leave()


def _travels(item: Item) -> bool:
    """Whether it is a buffer, or a parameter that no engine holds and the script may change."""
    if item.codes is not None and item.codes.slot is None:
        return False
    if item.kind != "unmanaged":
        return item.kind == "buffer"
    is_small = item.tensor.nbytes <= _MOST_FROZEN_BYTES
    return type(item.tensor) is nn.Parameter and (item.tensor.requires_grad or is_small)


def _packed(outlines: list[tuple[str, str, list[int]]]) -> tuple[Tensor, dict[str, Tensor]]:
    """Bytes for tensors that lie back to back, and a view of each."""
    sizes = [math.prod(shape) * DTYPES_BY_NAME[stored].itemsize for _, stored, shape in outlines]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    return packed, {
        name: run.view(DTYPES_BY_NAME[stored]).view(shape)
        for (name, stored, shape), run in zip(outlines, packed.split(sizes), strict=True)
    }
