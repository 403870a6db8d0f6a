"""Takes each use's gradient of a tied embedding as it comes.

Autograd would keep the head's on the device until the embedding's is there, which is for the whole
of a backward. Two of them do not fit some cards, and one for each micro-batch of a round fits none.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._base.device_plan import DevicePlan
from offramp._base.thread_internals import has_own_hooks
from offramp._params.slot import TrainedSlot
from offramp._turns.round import HERE

#: A smaller one adds up as in PyTorch, bit for bit: in the usual order, and in a round.
_USUAL_SHARE, _ROUND_SHARE = 4, 4096
_CPU_ROUND_BYTES = 16 << 20


class Ties:
    def __init__(self, model: nn.Module, trained: Iterable[TrainedSlot], plan: DevicePlan) -> None:
        tables = [one for one in model.modules() if isinstance(one, nn.Embedding)]
        ids = {id(p) for table in tables for p in table.parameters(recurse=False)}
        self._embeddings = [slot for slot in trained if id(slot.parameter) in ids]
        self._room_bytes = plan.room_bytes
        #: The embeddings whose uses are worth taking apart.
        self.candidates: list[TrainedSlot] = []
        self.choose(in_rounds=False)

    def choose(self, in_rounds: bool) -> None:
        least_bytes = _CPU_ROUND_BYTES if in_rounds else math.inf
        if self._room_bytes is not None:
            least_bytes = self._room_bytes / (_ROUND_SHARE if in_rounds else _USUAL_SHARE)
        self.candidates = [
            slot
            for slot in self._embeddings
            if slot.layout.elements * slot.weights.dtype.itemsize >= least_bytes
        ]

    def divert(self, nodes: Iterable[Any], undo: ExitStack) -> None:
        """For one backward, in which several of the `nodes` may lead to one of them. A script's
        hook on the parameter expects the sum."""
        living = (slot for slot in self.candidates if not slot.weights.is_orphan)
        by_id = {id(slot.parameter): slot for slot in living if not has_own_hooks(slot.parameter)}
        uses = defaultdict(list)
        for node in nodes:
            for at, (below, _) in enumerate(node.next_functions):
                if (slot := by_id.get(id(getattr(below, "variable", None)))) is not None:
                    uses[slot].append((node, at))
        for slot, edges in uses.items():
            for node, at in edges if len(edges) > 1 else ():
                undo.enter_context(node.register_hook(partial(_take, slot, at)))


@internals.left_uncompiled
def _take(
    slot: TrainedSlot, at: int, gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...] | None:
    if (new := gradients[at]) is None or torch.is_grad_enabled():
        return None
    is_later_use = (turn := HERE.turn) is not None and slot in turn.given
    if turn is not None:
        turn.give((slot, "later") if is_later_use else slot)
    slot.arrivals.take_use(new, is_later_use)
    return (*gradients[:at], None, *gradients[at + 1 :])
