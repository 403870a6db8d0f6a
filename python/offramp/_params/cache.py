"""The weights that the device holds: a bounded cache, filled ahead of forward and backward.

The order of the last pass only decides what is fetched early. A wrong guess costs time and
nothing else, since the gate fetches whatever an operator turns out to need.
"""

from collections import OrderedDict, deque
from contextlib import suppress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.heap import note_freed
from offramp._gate.lock import GATE_LOCK
from offramp._params.connection import Connection
from offramp._params.pool import Pool
from offramp._params.stored import StoredWeights

#: Uses of weights: those of a few layers, forward and backward.
_MAX_AHEAD = 128
#: Uses in one run that show a weight to be used in chunks. A tied head has up to three anyway.
_CHUNKED_USES = 4


class Cacheable(Protocol):
    """A streamed parameter's weights."""

    stored: StoredWeights

    @property
    def needs_no_fetch(self) -> bool: ...

    def is_exposed(self) -> bool: ...


#: A place in a pass: the last two weights used, and whether it is in backward. Two tell the uses
#: of a tied weight apart, and the flag tells a recomputed forward from the first.
_Place = tuple[Cacheable | None, Cacheable | None, bool]
_START: _Place = (None, None, False)


class _Entry(NamedTuple):
    flat: Tensor
    #: The stream that it was allocated on.
    home: torch.cuda.Stream | None


class _Run:
    """A stretch of uses of at most two weights, such as a head and its bias.

    A chunked loss makes a long one. Its weights then stay until it ends, even if they are too large
    for the cache, or they would be uploaded for every chunk.
    """

    def __init__(self) -> None:
        self._uses: dict[Cacheable, int] = {}
        self._chunked: set[Cacheable] = set()
        self.kept: dict[Cacheable, _Entry] = {}

    def count(self, weights: Cacheable) -> None:
        uses = self._uses.pop(weights, 0) + 1
        if len(self._uses) == 2:
            del self._uses[older := next(iter(self._uses))]
            self.kept.pop(older, None)
        self._uses[weights] = uses
        if uses == _CHUNKED_USES:
            self._chunked.add(weights)

    def keep_if_chunked(self, weights: Cacheable, entry: _Entry) -> None:
        if weights in self._chunked:
            self.kept[weights] = entry

    def end(self) -> None:
        self._uses.clear()
        self.kept.clear()


class WeightCache:
    """One engine's entries in the firm part of its pool, and its way to the pool's spare."""

    def __init__(self, connection: Connection, pool: Pool, prefetch_bytes: int) -> None:
        self._connection, self._pool, self._prefetch_bytes = connection, pool, prefetch_bytes
        #: Least recently used first.
        self._entries: OrderedDict[Cacheable, _Entry] = OrderedDict()
        self._on_their_way: set[Cacheable] = set()
        self.held_bytes = self.peak_bytes = self._limit_bytes = 0
        #: Weights that an operator had to ask for, and those that were fetched ahead of one.
        self.misses = self.prefetches = 0
        self._epoch = connection.epoch
        self._place, self._run = _START, _Run()
        self._next_place: dict[_Place, _Place] = {}
        self._ahead: deque[_Place] = deque()
        #: How often each weight comes up in those places, and the bytes of all of them, once each.
        self._coming: dict[Cacheable, int] = {}
        self._ahead_bytes = 0
        #: Those that were seen to come from disk, which have first claim on the spare.
        self._on_disk: set[Cacheable] = set()
        self._on_disk_bytes = 0
        self._pool.members.add(self)

    def get(self, weights: Cacheable) -> Tensor:
        with GATE_LOCK:
            self._begin_use(weights)
            self._run.count(weights)
            entry, spare = self._touch(weights, is_needed=True), self._pool.spare
            is_fresh = weights in self._on_their_way
            if weights is not self._place[1]:
                self._advance(weights)
            if is_fresh:
                weights.stored.wait_fetched()
                self._on_their_way.discard(weights)
            if card.use_here(entry.flat, entry.home):
                card.follow(entry.home)  # It may be filling the entry from the spare.
            if is_fresh and spare is not None and not weights.is_exposed():
                spare.offer(weights, entry.flat, self._bytes_to_leave(weights))
            self._run.keep_if_chunked(weights, entry)
            if self._pool.would_crowd(weights.stored.size_bytes) and weights in self._entries:
                self._remove(weights)
            return entry.flat

    def note_use(self, weights: Cacheable) -> None:
        """Keeps fetching ahead of weights that come from elsewhere."""
        with GATE_LOCK:
            self._begin_use(weights)
            if weights is not self._place[1]:
                self._advance(weights)

    def drop(self, weights: Cacheable) -> None:
        """Forgets weights that are changing."""
        with GATE_LOCK:
            if self._pool.spare is not None:
                self._pool.spare.forget(weights)
            self._run.kept.pop(weights, None)
            if weights in self._entries:
                self._remove(weights)

    def finish_fetches(self) -> None:
        for weights in list(self._on_their_way):
            self._remove(weights)

    def end_run(self) -> None:
        self._run.end()

    def evict_one(self) -> None:
        self._remove(evicted := self._least_wanted())
        if self._connection.device.type == "cpu":
            note_freed(evicted.stored.size_bytes)

    def _begin_use(self, weights: Cacheable) -> None:
        if self._epoch != self._connection.epoch:
            self._connection.native.check()
            self._epoch, self._place = self._connection.epoch, _START
            self._run.end()
        if weights is not self._place[1]:
            self._limit_bytes = self._pool.firm_bytes()

    def _bytes_to_leave(self, weights: Cacheable) -> int:
        """What these weights must leave of the spare, for those that would come from disk."""
        if weights.stored.is_on_disk and weights not in self._on_disk:
            self._on_disk.add(weights)
            self._on_disk_bytes += weights.stored.size_bytes
        return 0 if weights.stored.is_on_disk else self._on_disk_bytes

    def _remove(self, weights: Cacheable) -> None:
        if weights in self._on_their_way:
            # Until then its memory is not free. A failure stays latched for this engine's next
            # call, and must not reach another engine that is making room.
            with suppress(OSError, RuntimeError):
                weights.stored.wait_fetched()
            self._on_their_way.discard(weights)
        del self._entries[weights]
        self.held_bytes -= weights.stored.size_bytes

    def _touch(self, weights: Cacheable, is_needed: bool) -> _Entry:
        if (entry := self._entries.get(weights)) is not None:
            self._entries.move_to_end(weights)
            return entry
        if (entry := self._run.kept.get(weights)) is not None:
            return entry
        # The running operator keeps its own weights alive, so they always fit.
        self._pool.make_room(self, weights.stored.size_bytes, self._limit_bytes)
        flat = weights.stored.allocate(is_needed=is_needed)
        spare = self._pool.spare
        if spare is None or not spare.recall(weights, flat):
            self.misses += is_needed
            self.prefetches += not is_needed
            self._on_their_way.add(weights)
            weights.stored.start_fetch(flat)
        entry = self._entries[weights] = _Entry(flat, card.stream_of(flat.device))
        self.held_bytes += weights.stored.size_bytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + (spare.used_bytes if spare else 0))
        return entry

    def _least_wanted(self) -> Cacheable:
        # What was fetched ahead has not been used yet, so by age alone it would go first.
        unwanted = (w for w in self._entries if w not in self._coming and w is not self._place[1])
        return next(unwanted, next(iter(self._entries)))

    def _advance(self, weights: Cacheable) -> None:
        place = (self._place[1], weights, internals.backward_id() != -1)
        self._next_place[self._place] = place
        self._place = place
        if not self._ahead or self._ahead.popleft() != place:
            self._ahead.clear()
            self._coming.clear()
            self._ahead_bytes = 0
        elif uses := self._coming.pop(weights) - 1:
            self._coming[weights] = uses
        else:
            self._ahead_bytes -= weights.stored.size_bytes
        self._fetch_ahead(self._limit_bytes - weights.stored.size_bytes)

    def _fetch_ahead(self, room_bytes: int) -> None:
        """A card's bus must have work while a whole layer computes, so it fills the room. The CPU
        would only push its weights out of its own caches."""
        enough_bytes = room_bytes if self._connection.device.type == "cuda" else 0
        enough_bytes = max(enough_bytes, self._prefetch_bytes)
        while self._ahead_bytes < enough_bytes and len(self._ahead) < _MAX_AHEAD:
            coming = self._next_place.get(self._ahead[-1] if self._ahead else self._place)
            if coming is None or (wanted := coming[1]) is None:
                return
            uses = self._coming.get(wanted, 0)
            ahead_bytes = self._ahead_bytes + (0 if uses else wanted.stored.size_bytes)
            if ahead_bytes > room_bytes:
                return
            if not wanted.needs_no_fetch:
                try:
                    self._touch(wanted, is_needed=False)
                except torch.OutOfMemoryError:
                    return
            self._ahead.append(coming)
            self._coming[wanted], self._ahead_bytes = uses + 1, ahead_bytes
