"""The room for weights on one device, which engines whose configs set the same bound share."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from offramp._base import card
from offramp._base.device_plan import DevicePlan
from offramp._base.heap import collect_dropped_engines
from offramp._gate.lock import GATE_LOCK
from offramp._params.spare import Spare


class Member(Protocol):
    """An engine's cache."""

    held_bytes: int

    def evict_one(self) -> None: ...

    def end_run(self) -> None: ...


class Pool:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._plans: weakref.WeakKeyDictionary[object, DevicePlan] = weakref.WeakKeyDictionary()
        self.spare: Spare | None = None
        self._firm_bytes = 0
        #: None if the firm part need not shrink as the device fills.
        self._capacity_bytes: int | None = None

    def resident_bytes(self) -> int:
        """The weights that its engines simply keep on the device."""
        return sum(plan.weight_bytes for plan in self._plans.values() if plan.cache_bytes is None)

    def forget_the_dropped(self) -> None:
        """An engine that the script has dropped counts until it is collected."""
        if self.resident_bytes():
            collect_dropped_engines()

    def join(self, engine: object, plan: DevicePlan) -> None:
        with GATE_LOCK:
            self._plans[engine] = plan
            self._divide(plan)

    def leave(self, engine: object) -> None:
        with GATE_LOCK:
            self._divide(self._plans.pop(engine))

    def firm_bytes(self) -> int:
        """What the members may hold as ordinary tensors just now."""
        if self._capacity_bytes is None:
            return self._firm_bytes
        others_bytes = card.counts(self._device).held_bytes - self.held_bytes()
        return min(self._firm_bytes, (self._capacity_bytes - others_bytes) // 4)

    def would_crowd(self, size_bytes: int) -> bool:
        """Whether one weight is too large to be kept after its operator."""
        return self._capacity_bytes is not None and size_bytes > self._capacity_bytes // 4

    def has_no_room_for_two(self, size_bytes: int) -> bool:
        """Whether a second block of this size would leave too little for all the rest."""
        return self._capacity_bytes is not None and size_bytes > self._capacity_bytes // 3

    def allocate(self, allocate: Callable[[], Tensor]) -> Tensor:
        """Empties the firm part, if the device has no other room."""
        try:
            return allocate()
        except torch.OutOfMemoryError:
            with GATE_LOCK:
                self.make_room(None, 0, 0)
        return allocate()

    def empty(self) -> None:
        self.make_room(None, 0, 0)
        if self.spare is not None:
            self.spare.give_up()

    def make_room(self, asker: Member | None, size_bytes: int, limit_bytes: int) -> None:
        """Evicts from the other engines first, which are not the ones that are running."""
        members = sorted(self.members, key=lambda one: one is asker)
        for member in members:
            if member is not asker:
                member.end_run()
        excess_bytes = sum(member.held_bytes for member in members) + size_bytes - limit_bytes
        for member in members if excess_bytes > 0 else ():
            goal_bytes = max(member.held_bytes - excess_bytes, 0)
            excess_bytes -= member.held_bytes
            while member.held_bytes > goal_bytes:
                member.evict_one()
            excess_bytes += member.held_bytes

    def held_bytes(self) -> int:
        return sum(member.held_bytes for member in self.members)

    def _divide(self, plan: DevicePlan) -> None:
        cache_bytes = max(plan.shared_bytes - self.resident_bytes(), 0)
        self._firm_bytes, self.spare = min(plan.firm_bytes, cache_bytes), None
        if not plan.offloads or not card.has_caching_allocator(self._device):
            return
        self._capacity_bytes = card.capacity_bytes(self._device)
        streamed_bytes = sum(
            one.model.weights for one in self._plans.values() if one.cache_bytes is not None
        )
        if self._firm_bytes < min(cache_bytes, streamed_bytes):
            limit_bytes = min(cache_bytes - self._firm_bytes, streamed_bytes * 17 // 16)
            self.spare = Spare(self._device, limit_bytes, streamed_bytes * 3 // 2)


_POOLS: "weakref.WeakValueDictionary[object, Pool]" = weakref.WeakValueDictionary()


def pool_for(device: torch.device, bound: object | None) -> Pool:
    """`bound` is the config's setting; an engine that has none shares nothing."""
    return Pool(device) if bound is None else _POOLS.setdefault((device, bound), Pool(device))
