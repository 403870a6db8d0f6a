"""What a job in the service keeps for its trainer, and gives back when one attaches.

Buffers, counters, groups and the scheduler travel with each step, and are committed with it.
"""

import json
import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from offramp._base.log import logger, warn
from offramp._base.tensors import span
from offramp._checkpoint import plain_data, training_state
from offramp._checkpoint.inventory import (
    DTYPES_BY_NAME,
    Item,
    describe_shards,
    outlines_of,
    take_inventory,
)
from offramp._checkpoint.loading import Wanted, load
from offramp._checkpoint.saving import describe_model
from offramp._checkpoint.trainers import calling_trainer
from offramp._runtime import optimizer_state
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState


class JobClient:
    def __init__(self, managed: ManagedModel, training: TrainingState, name: str) -> None:
        self._managed, self._training, self._name = managed, training, name
        #: The step that it attached at, until a step or a load.
        self._attached_at = 0
        self._trainer = calling_trainer()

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
        optimizer_state.show_loaded(self._managed.shown_state, self._managed.trained)
        self._attached_at = self._training.global_steps
        logger.info("attached to the job '%s' at step %d", self._name, self._attached_at)

    def _begin(self) -> None:
        """From what an earlier service saved of this job, if it did."""
        folder = self._managed.connection.native.checkpoint_folder()
        root = folder and os.path.join(folder, self._name)
        if not root or not os.path.exists(os.path.join(root, "latest")):
            self._commit()
            logger.info("started the job '%s' in the service", self._name)
            return
        try:
            load(self._managed, self._training, root, None, Wanted(True, True, True, False))
        except ValueError as cause:
            raise ValueError(
                f"the job '{self._name}' cannot go on from what the service saved of it. Choose "
                f"another name, or move {root} away. The cause is: {cause}"
            ) from cause
        self._commit()
        self._attached_at = self._training.global_steps
        logger.info("resumed the job '%s' at step %d, from %s", self._name, self._attached_at, root)

    def after_load(self) -> None:
        attached_at, self._attached_at = self._attached_at, 0
        self._commit()
        if attached_at > self._training.global_steps:
            warn(
                f"load_checkpoint took the job '{self._name}' back from step {attached_at} to step "
                f"{self._training.global_steps}. To keep its steps, load only if global_steps is 0"
            )

    def stage_step(self, is_skipped: bool) -> None:
        """Hands over the state as the coming step will leave it. The scheduler's step cannot be
        foreseen, so whoever restores the state takes it."""
        training, engines_own = self._training, self._training.window_end
        if self._trainer and self._attached_at:
            raise RuntimeError(
                f"the job '{self._name}' is at step {self._attached_at}, but {self._trainer} would "
                "start its data and its schedule anew. Resume from a checkpoint, or drop the job "
                "with `offramp serve drop` and move away any folder that the service saved it in"
            )
        self._attached_at = 0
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
        self._managed.connection.ranks.together(lambda: len(self._stage(changes)))

    def _scripts_own_step(self) -> dict[str, Any] | None:
        """No arguments if the script has stepped the scheduler after every step; else None."""
        scheduler = self._training.scheduler
        taken = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", -2) + 1)
        is_in_step = taken == self._training.global_steps
        return {} if is_in_step and not isinstance(scheduler, ReduceLROnPlateau) else None

    def _commit(self) -> None:
        """Commits the state as it is, less an open window: no gradient outlives the trainer."""
        training, connection = self._training, self._managed.connection

        def commit() -> None:
            counters = training_state.counters(training)
            counters["micro_steps"] -= training.window.position(training.micro_steps)
            items = self._stage({"counters": counters, "window_position": 0})
            held = [item for item in items if item.slot is not None]
            lacks_some = any(item.kind == "unmanaged" for item in items)
            description = {
                "model": describe_model(self._training.module, held, without_frozen=lacks_some),
                "shards": [shard | {"with_gradient": False} for shard in describe_shards(held)],
            }
            connection.native.commit_job(json.dumps(description))

        connection.ranks.together(commit)

    def _stage(self, changes: dict[str, Any]) -> list[Item]:
        items, extra_state = take_inventory(self._managed, self._training.module)
        state = training_state.capture(self._training, items, extra_state) | changes
        buffers = [item for item in items if item.kind == "buffer"]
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
        if for_model:
            self._training.module.load_state_dict(for_model, strict=False)
        training_state.restore(training, state, True, True)
        self._warn_of_gaps(memo, state)

    def _warn_of_gaps(self, memo: dict[str, Any], state: dict[str, Any]) -> None:
        if memo.get("written_since"):
            warn(
                f"the last trainer of job '{self._name}' wrote to weights or optimizer state after "
                f"step {memo['step']}, and those writes are kept. If it died with other weights "
                "swapped in, load a checkpoint"
            )
        has_schedule = any("initial_lr" in group for group in state["groups"])
        if has_schedule and state["scheduler"] is None and memo["step"] and not self._trainer:
            warn(
                f"the job '{self._name}' cannot restore a scheduler that initialize was not given, "
                "so that starts anew. Pass it as lr_scheduler"
            )


def _packed(outlines: list[tuple[str, str, list[int]]]) -> tuple[Tensor, dict[str, Tensor]]:
    """Bytes for tensors that lie back to back, and a view of each."""
    sizes = [math.prod(shape) * DTYPES_BY_NAME[stored].itemsize for _, stored, shape in outlines]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    return packed, {
        name: run.view(DTYPES_BY_NAME[stored]).view(shape)
        for (name, stored, shape), run in zip(outlines, packed.split(sizes), strict=True)
    }
