"""A block: streamed weights that come to the device together, and leave it together.

    fill      the schedule gives it a slot                    any but OPEN -> ARRIVING
    arrive    it is needed, and the host waits for the copy   ARRIVING -> PRESENT
    open      its module is called, or its backward begins    PRESENT -> OPEN
    close     the last such call ends                         OPEN -> PRESENT
    vacate    the schedule takes its slot                     any but OPEN -> ABSENT

While it is open, anything may write its memory unseen. So closing starts a check on the device, and
`settle` gives the engine what was written. That comes before the slot is freed and before anything
depends on the stored weights. The slot has the newest values of each weight that is not *stale*.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from torch import Tensor

from offramp._gate.loans import Loan, Place
from offramp._params.cache_slot import CacheSlot, Shape, byte_ranges
from offramp._params.stored import StoredWeights


class Member(Protocol):
    """A streamed parameter's weights."""

    stored: StoredWeights
    loan: Loan | None

    @property
    def is_apart(self) -> bool:
        """Whether it has newer values than the stored ones, or may get them unseen."""

    @property
    def is_handed_out(self) -> bool:
        """Whether that is because a tensor of `state_dict()` has them."""

    def take_raw_write(self, flat: Tensor) -> None: ...

    def lend_place(self, place: Place) -> None: ...

    def end_call(self) -> None: ...


class Stage(Enum):
    ABSENT = auto()
    ARRIVING = auto()
    PRESENT = auto()
    OPEN = auto()


class Block:
    #: In the schedule.
    number: int
    _slot: CacheSlot

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.stage = members, Stage.ABSENT
        self.shape: Shape = tuple(member.stored.form for member in members)
        self.size_bytes = sum(member.stored.size_bytes for member in members)
        self.find_parts()
        self._first = members[0].stored
        self._openings = 0
        #: By their place among the members.
        self.stale: set[int] = set()
        self.places: list[Place] = []
        #: The slot of a check whose verdict is unread. It may be another block's by now.
        self._unjudged: CacheSlot | None = None
        #: The block whose verdict may have held up the fetch.
        self._former: weakref.ref[Block] | None = None

    def find_parts(self) -> None:
        """Where the engines of this machine have the weights, which changes as they grow."""
        pairs = zip(self.members, byte_ranges(self.shape), strict=True)
        self._tensors = [member.stored.placed(target) for member, target in pairs]

    def holders(self) -> int:
        """Of its slot, and of the loans that stand in for parts of that."""
        holders = 0 if self.stage is Stage.ABSENT else self._slot.holders()
        for at in self.stale:
            if (loan := self.members[at].loan) is not None and not loan.is_for_good:
                holders += loan.place.holders()
        return holders

    def is_handed_out(self) -> bool:
        """If so, a slot would be of no use."""
        is_stale = len(self.stale) == len(self.members) and self.stage is not Stage.OPEN
        return is_stale and all(member.is_handed_out for member in self.members)

    def needs_filling(self) -> bool:
        if self.stage is Stage.OPEN:
            return False
        return self.stage is Stage.ABSENT or any(not self.members[at].is_apart for at in self.stale)

    def fill(self, slot: CacheSlot, former: "Block | None") -> None:
        """Starts the fetch, into a slot that is new, or as `former` has left it."""
        self.settle()
        is_unjudged = former is not None and former._unjudged is slot
        self._former = weakref.ref(former) if former is not None and is_unjudged else None
        self._slot, self.places = slot, slot.places
        self._fetch(is_unjudged, self.stale if former is self else None)

    def arrive(self) -> None:
        if self.stage is Stage.ARRIVING:
            self._first.wait_fetched()
            if self._judge_former():
                self._fetch(False)
                self._first.wait_fetched()
            self._slot.forget_watch()
            self.stage = Stage.PRESENT
        self._slot.use_here()

    def open(self) -> None:
        if self.stage is not Stage.OPEN:
            self._slot.watch()
            self.stage = Stage.OPEN
        self._openings += 1

    def close(self) -> None:
        self._openings -= 1
        if not self._openings:
            self._check()
            self.stage = Stage.PRESENT
            if self._slot.is_judged():  # So no worker will.
                self.settle()

    def is_open_once(self) -> bool:
        return self._openings == 1

    def settle(self) -> None:
        if self.stage is Stage.OPEN:
            self._check()
        if (slot := self._unjudged) is None:
            return
        if slot.was_written():
            for at, (member, place) in enumerate(zip(self.members, slot.places, strict=True)):
                if at not in self.stale:
                    member.take_raw_write(place.flat)
            slot.forget_watch()
            if self.stage is Stage.OPEN:
                slot.watch()
        self._unjudged = None

    def note_write(self, at: int, flat: Tensor) -> bool:
        """Hears where a member's newest values are, and returns whether that is in this block."""
        is_here = self.stage in (Stage.PRESENT, Stage.OPEN) and at not in self.stale
        if not is_here or flat.data_ptr() != self.places[at].flat.data_ptr():
            return False
        if self.stage is Stage.PRESENT:
            self._slot.forget_watch()
        return True

    def vacate(self, for_reuse: bool) -> CacheSlot | None:
        """Returns its slot, if that is wanted and nothing refers to it."""
        if self.stage is Stage.ABSENT:
            return None
        # A failure stays latched for this engine, and must not reach another that is making room.
        with suppress(OSError, RuntimeError):
            if self.stage is Stage.ARRIVING:
                self._first.wait_fetched()
                if self._judge_former():
                    self.stale = set(range(len(self.members)))
        slot, self.stage, self.places = vars(self).pop("_slot"), Stage.ABSENT, []
        if for_reuse and not slot.holders():
            return slot  # type: ignore[no-any-return]
        with suppress(OSError, RuntimeError):
            self.settle()
        self._unjudged = None
        return None

    def _fetch(self, is_unjudged: bool, only: set[int] | None = None) -> None:
        lacking = range(len(self.members)) if only is None else sorted(only)
        self.stale = {at for at in lacking if self.members[at].is_apart}
        tensors = [self._tensors[at] for at in lacking if at not in self.stale]
        self.stage = Stage.ARRIVING
        self._first.start_fetch(tensors, self._slot.target(is_unjudged))

    def _judge_former(self) -> bool:
        """Returns whether the slot still has that block's weights."""
        if self._former is None:
            return False
        if (former := self._former()) is not None and former._unjudged is self._slot:
            former.settle()
        self._former = None
        return self._slot.was_written()

    def _check(self) -> None:
        self._slot.check()
        self._unjudged = self._slot
