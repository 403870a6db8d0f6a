"""The weights that the device holds: a bounded cache, filled ahead of forward and backward.

The order of the last pass only decides what is fetched early. A wrong guess costs time and
nothing else, since the gate fetches whatever an operator turns out to need.
"""

from collections import OrderedDict, deque
from typing import TYPE_CHECKING

from torch import Tensor

from offramp import _torch_internals as internals
from offramp._heap import note_freed
from offramp._shared import Shared

if TYPE_CHECKING:
    from offramp._streamed import StreamedWeights

_MAX_AHEAD = 32

#: A place in a pass: the last two weights used, and whether it is in backward. Two tell the uses
#: of a tied weight apart, and the flag tells a recomputed forward from the first.
_Place = tuple["StreamedWeights | None", "StreamedWeights | None", bool]
_START: _Place = (None, None, False)


class WeightCache:
    def __init__(self, shared: Shared, limit_bytes: int, prefetch_bytes: int) -> None:
        self._shared, self._limit_bytes, self._prefetch_bytes = shared, limit_bytes, prefetch_bytes
        #: Least recently used first.
        self._entries: OrderedDict[StreamedWeights, Tensor] = OrderedDict()
        self._on_their_way: set[StreamedWeights] = set()
        self._held_bytes = self.peak_bytes = 0
        #: Weights that an operator had to ask for, and those that were fetched ahead of one.
        self.misses = self.prefetches = 0
        self._epoch = shared.epoch
        self._place = _START
        self._next_place: dict[_Place, _Place] = {}
        self._ahead: deque[_Place] = deque()
        self._ahead_bytes = 0

    def get(self, weights: "StreamedWeights") -> Tensor:
        if self._epoch != self._shared.epoch:
            self._shared.native.check()
            self._epoch, self._place = self._shared.epoch, _START
        self.misses += weights not in self._entries
        flat = self._touch(weights)
        if weights is not self._place[1]:
            self._advance(weights)
        self._await(weights)
        return flat

    def drop(self, weights: "StreamedWeights") -> None:
        if weights in self._entries:
            self._await(weights)  # Until then its memory is not free.
            del self._entries[weights]
            self._held_bytes -= weights.size_bytes

    def _await(self, weights: "StreamedWeights") -> None:
        if weights in self._on_their_way:
            weights.wait_fetched()
            self._on_their_way.discard(weights)

    def _touch(self, weights: "StreamedWeights") -> Tensor:
        if (flat := self._entries.get(weights)) is not None:
            self._entries.move_to_end(weights)
            return flat
        # The running operator keeps its own weights alive, so they always fit.
        while self._entries and self._held_bytes + weights.size_bytes > self._limit_bytes:
            self.drop(evicted := self._least_wanted())
            if self._shared.device.type == "cpu":
                note_freed(evicted.size_bytes)
        self._on_their_way.add(weights)
        flat = self._entries[weights] = weights.start_fetch()
        self._held_bytes += weights.size_bytes
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)
        return flat

    def _least_wanted(self) -> "StreamedWeights":
        # What was fetched ahead has not been used yet, so by age alone it would go first.
        wanted = {place[1] for place in (self._place, *self._ahead)}
        oldest = next(iter(self._entries))
        return next((held for held in self._entries if held not in wanted), oldest)

    def _advance(self, weights: "StreamedWeights") -> None:
        place = (self._place[1], weights, internals.backward_id() != -1)
        self._next_place[self._place] = place
        self._place = place
        if self._ahead and self._ahead.popleft() == place:
            self._ahead_bytes -= weights.size_bytes
        else:
            self._ahead.clear()
            self._ahead_bytes = 0
        while self._ahead_bytes < self._prefetch_bytes and len(self._ahead) < _MAX_AHEAD:
            coming = self._next_place.get(self._ahead[-1] if self._ahead else place)
            if coming is None or (wanted := coming[1]) is None:
                break
            if weights.size_bytes + self._ahead_bytes + wanted.size_bytes > self._limit_bytes:
                break
            self.prefetches += wanted not in self._entries
            self._touch(wanted)
            self._ahead.append(coming)
            self._ahead_bytes += wanted.size_bytes
