"""Measures what waiting micro-batches hold, and works out how many of them fit in a round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._passes.activations import Activations
from offramp._passes.saved import Kept
from offramp._runtime.managed import ManagedModel
from offramp._runtime.tiers import activation_room, replan

#: Beyond it a round saves next to nothing, and each has a thread.
_MOST_MICRO_BATCHES = 64
#: On the CPU they lie on the heap, where so little is not worth the budget's while.
_HEAP_BYTES = 64 << 20


def size_of(batch: Any) -> int:
    """The elements of its tensors, with which its needs are taken to grow."""
    if isinstance(batch, Tensor):
        return batch.numel()
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_container = isinstance(batch, Mapping | list | tuple)
    return sum(map(size_of, parts)) if is_container else 0


@dataclass
class Needs:
    """Of some micro-batches that went together."""

    size: int
    largest_size: int
    #: In RAM, of their saved activations.
    saved_bytes: int = 0
    #: On the card: what they hold while they wait, and what the running one adds at most.
    waiting_bytes: int = 0
    peak_bytes: int = 0


class Sizer:
    def __init__(self, managed: ManagedModel, activations: Activations | None) -> None:
        self._managed, self._activations = managed, activations
        self._device, self._cache = managed.connection.device, managed.weights.cache
        self.known: Needs | None = None
        #: What a thread's libraries keep on the card.
        self.thread_bytes = 0
        self._watched, self._idle_bytes = Needs(1, 1), 0

    def hooks(self, is_probe: bool) -> saved_tensors_hooks | None:
        """For the tensors that a micro-batch saves. On the CPU, they only count a probe's."""
        if self._activations is not None:
            return self._activations.hooks()
        return saved_tensors_hooks(self._count, Kept.unpack) if is_probe else None

    def begin(self) -> None:
        self._watched, self._idle_bytes = Needs(1, 1), self._held_bytes()

    def observe(self, sum_bytes: int) -> None:
        """Between two stretches."""
        if self._activations is not None:
            needs, (saved_bytes, unsent_bytes) = self._watched, self._activations.held_bytes()
            waiting_bytes = self._held_bytes() - self._idle_bytes - unsent_bytes - sum_bytes
            needs.saved_bytes = max(needs.saved_bytes, saved_bytes)
            needs.waiting_bytes = max(needs.waiting_bytes, waiting_bytes)

    def learn(self, sizes: Sequence[int]) -> None:
        """Hears that micro-batches of these sizes have all come to their backward."""
        needs, known = self._watched, self.known
        needs.size, needs.largest_size = sum(sizes), max(sizes)
        if self._activations is not None:
            reserved_bytes = card.counts(self._device).reserved_bytes
            peak_bytes = min(reserved_bytes, torch.cuda.max_memory_allocated(self._device))
            others_bytes = self._cache.held_bytes() + self._idle_bytes + needs.waiting_bytes
            needs.peak_bytes = max(peak_bytes - others_bytes, 0)
        elif known is not None and not needs.saved_bytes:
            return
        if known is None or needs.largest_size > 1.5 * known.largest_size:
            self.known = needs

    def count_of(self, sizes: Sequence[int], threads: int) -> int:
        """How many of the window's remaining micro-batches go into the next round."""
        ram_bytes = activation_room(self._managed)
        ram_bytes = max(ram_bytes, _HEAP_BYTES) if self._activations is None else ram_bytes
        counts = range(min(len(sizes), _MOST_MICRO_BATCHES), 1, -1)
        most = next((n for n in counts if self._fits(sizes[:n], ram_bytes, threads)), 1)
        return math.ceil(len(sizes) / math.ceil(len(sizes) / most))

    def make_room(self, sizes: Sequence[int], passes: int) -> None:
        replan(self._managed, self._saved_bytes(sizes) if len(sizes) > 1 else 0, passes)

    def _saved_bytes(self, sizes: Sequence[int]) -> int:
        assert self.known is not None
        return self.known.saved_bytes * sum(sizes) // self.known.size

    def _fits(self, sizes: Sequence[int], ram_bytes: int, threads: int) -> bool:
        known, plan = self.known, self._managed.weights.plan
        assert known is not None
        if self._saved_bytes(sizes) > ram_bytes:
            return False
        if self._activations is None:
            return True
        capacity_bytes = card.capacity_bytes(self._device)
        alone_bytes = self._idle_bytes + known.peak_bytes * max(max(sizes) / known.largest_size, 1)
        alone_bytes += plan.floor_bytes if plan.cache_bytes is not None else 0
        added_bytes = 1.5 * known.waiting_bytes * sum(sizes) / known.size
        added_bytes += self.thread_bytes * max(len(sizes) - threads, 0)
        # The cache gives way by that little, however full the card is.
        return added_bytes <= max(capacity_bytes * 15 / 16 - alone_bytes, capacity_bytes / 64)

    def _held_bytes(self) -> int:
        return card.counts(self._device).held_bytes - self._cache.held_bytes()

    @internals.left_uncompiled
    def _count(self, tensor: Tensor) -> Kept:
        is_own = type(tensor) is Tensor and type(internals.base_of(tensor)) is Tensor
        if is_own and tensor.layout == torch.strided and internals.backward_id() == -1:
            self._watched.saved_bytes += tensor.numel() * tensor.itemsize
        return Kept(tensor)
