"""What a job in the service keeps for its trainer, and gives back when one attaches.

Buffers, counters, groups and the scheduler travel with each step, and are committed with it.
"""

import json
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offramp._checkpoint import plain_data, training_state
from offramp._checkpoint.inventory import (
    DTYPES_BY_NAME,
    Item,
    describe_shards,
    outlines_of,
    take_inventory,
)
from offramp._checkpoint.saving import describe_model
from offramp._log import logger
from offramp._runtime import Runtime
from offramp._tensors import span

if TYPE_CHECKING:
    from offramp._engine import Engine


class Job:
    def __init__(self, engine: "Engine", runtime: Runtime, name: str) -> None:
        self._engine, self._runtime, self._name = engine, runtime, name

    def start(self) -> None:
        """Takes the job's state if it has one, and otherwise gives it this engine's."""
        shared = self._runtime.shared
        if (memo := shared.native.resumed()) is None:
            self.settle()
            logger.info("started the job '%s' in the service", self._name)
            return
        try:
            shared.ranks.together(lambda: self._resume(json.loads(memo)))
        except BaseException:
            self._runtime.destroy()
            raise
        logger.info("attached to the job '%s' at step %d", self._name, self._engine.global_steps)

    def settle(self) -> None:
        """Commits the state as it is. Gradients would not outlive the trainer, so a job that was
        loaded with some stays unsettled until its step."""
        shared = self._runtime.shared
        if shared.counted:
            return
        items = self._stage({})
        kept = [item for item in items if item.kind != "unmanaged"]
        model = describe_model(self._engine.module, kept, without_frozen=len(kept) < len(items))
        description = json.dumps({"model": model, "shards": describe_shards(kept)})
        shared.ranks.together(lambda: shared.native.settle(description))

    def stage_step(self, is_skipped: bool, micro_steps: int, lr_kwargs: Any) -> None:
        """Hands over the state as the coming step will leave it. The scheduler's own step, if
        `lr_kwargs` is not None, cannot be foreseen, so whoever restores the state takes it."""
        counters = {
            "global_steps": self._engine.global_steps + 1,
            "skipped_steps": self._engine.skipped_steps + is_skipped,
            "micro_steps": micro_steps,
        }
        self._stage({"counters": counters, "scheduler_step": None if is_skipped else lr_kwargs})

    def _stage(self, changes: dict[str, Any]) -> list[Item]:
        items, extra_state = take_inventory(self._engine.module, self._runtime)
        state = training_state.capture(self._engine, items, extra_state) | changes
        tensors = {item.name: item.tensor for item in items if item.kind == "buffer"}
        encoded = plain_data.encode_each(state | {"client_state": {}}, tensors)
        outlines = outlines_of(tensors)
        packed, views = _packed(outlines)
        with torch.no_grad():
            for name, view in views.items():
                view.copy_(tensors[name])
        step = state["counters"]["global_steps"]
        memo = {"step": step, "state": json.dumps(encoded), "tensors": outlines}
        self._runtime.shared.native.stage(json.dumps(memo), span(packed))
        return items

    def _resume(self, memo: dict[str, Any]) -> None:
        packed, views = _packed(memo["tensors"])
        self._runtime.shared.native.recall(span(packed))
        state = plain_data.decode_each(json.loads(memo["state"]), lambda name: views[name].clone())
        items, _ = take_inventory(self._engine.module, self._runtime)
        if difference := training_state.difference(self._engine, items, state, True, True):
            raise ValueError(
                f"job '{self._name}' is another model's: {difference[0]}. Choose another name, or "
                "drop that job"
            )
        for_model = state["extra_state"]
        for item in items:
            if item.kind == "buffer" and item.is_registered:
                item.tensor.detach().copy_(views[item.name])
            elif item.kind == "buffer":
                for_model |= dict.fromkeys(item.keys, views[item.name])
        if for_model:
            self._engine.module.load_state_dict(for_model, strict=False)
        training_state.restore(self._engine, state, True, True)


def _packed(outlines: list[tuple[str, str, list[int]]]) -> tuple[Tensor, dict[str, Tensor]]:
    """Bytes for tensors that lie back to back, and a view of each."""
    sizes = [math.prod(shape) * DTYPES_BY_NAME[stored].itemsize for _, stored, shape in outlines]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    return packed, {
        name: run.view(DTYPES_BY_NAME[stored]).view(shape)
        for (name, stored, shape), run in zip(outlines, packed.split(sizes), strict=True)
    }
