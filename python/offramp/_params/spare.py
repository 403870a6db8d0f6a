"""Weights kept in GPU memory that PyTorch may take back at any moment.

PyTorch cannot ask anyone to free memory, but before it gives up it returns its own unused blocks to
the driver. Until then, it hands a block only to the stream that it was allocated on. So the spare
is one block of a stream that nobody else has, and it stays *freed* except during a copy. If
allocating it again gives the same address, and the allocator has taken nothing from the driver for
it, then it never left and its bytes are intact.

Copies run on the caller's stream. The spare's own only orders them, among themselves and before the
block's return to the driver.
"""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from offramp._base import card

_ALIGN_BYTES = 256
#: Streams outlive their spares, because the allocator's blocks refer to them.
_IDLE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Spare:
    """The first weights that are offered keep their places. A pass visits all of them in turn, so
    replacing one by another would gain nothing."""

    def __init__(self, device: torch.device, limit_bytes: int, patience_bytes: int) -> None:
        self._device, self._limit_bytes, self._patience_bytes = device, limit_bytes, patience_bytes
        idle = _IDLE_STREAMS[device]
        self.stream = idle.pop() if idle else card.new_stream(device)
        weakref.finalize(self, idle.append, self.stream)
        self.give_up()

    def has(self, owner: object) -> bool:
        return owner in self._current

    def forget(self, owner: object) -> None:
        self._current.discard(owner)

    def offer(self, owner: object, flat: Tensor, bytes_to_leave: int) -> None:
        """Keeps a copy of `flat`, which has just been fetched, if there is a place for it. All that
        have `bytes_to_leave` together leave that much to the others."""
        if self._address is None:
            self._awaited_bytes -= flat.nbytes
            if self._awaited_bytes > 0 or not self._claim():
                return
        if owner not in self._places:
            taken_bytes = max(self.used_bytes, bytes_to_leave + self._second_choice_bytes)
            if not 0 < flat.nbytes <= self._size_bytes - taken_bytes:
                return
            self._second_choice_bytes += flat.nbytes if bytes_to_leave else 0
            self._places[owner] = self.used_bytes
            self.used_bytes += -(-flat.nbytes // _ALIGN_BYTES) * _ALIGN_BYTES
        if self._copy(owner, flat, inwards=True):
            self._current.add(owner)

    def recall(self, owner: object, flat: Tensor) -> bool:
        """Fills `flat`, unless the weights are not here any more."""
        return self.has(owner) and self._copy(owner, flat, inwards=False)

    def give_up(self) -> None:
        self._address: int | None = None
        self._size_bytes = self.used_bytes = self._second_choice_bytes = 0
        self._places: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._current: weakref.WeakSet[object] = weakref.WeakSet()
        # After a forward and most of a backward, PyTorch holds all that such a pass needs.
        self._awaited_bytes = self._patience_bytes

    def _claim(self) -> bool:
        capacity_bytes = card.capacity_bytes(self._device)
        unused_bytes = capacity_bytes - torch.cuda.memory_reserved(self._device)
        # NCCL, cuBLAS and new kernels go to the driver themselves, and cannot take the spare back.
        self._size_bytes = min(self._limit_bytes, unused_bytes - capacity_bytes // 16)
        if self._size_bytes <= 0 or (block := self._allocate()) is None:
            self.give_up()
            return False
        self._address = block.data_ptr()
        self._returned_bytes = card.counts(self._device).returned_bytes
        return True

    def _copy(self, owner: object, flat: Tensor, inwards: bool) -> bool:
        if (block := self._borrow()) is None:
            self.give_up()
            return False
        start, values = self._places[owner], flat.view(torch.uint8)
        place = block[start : start + flat.nbytes]
        card.follow(self.stream)
        place.copy_(values) if inwards else values.copy_(place)
        self.stream.wait_stream(torch.cuda.current_stream(self._device))
        return True

    def _borrow(self) -> Tensor | None:
        before = card.counts(self._device)
        # Asking for a block that has gone would take the room that PyTorch has just needed.
        if before.returned_bytes != self._returned_bytes or (block := self._allocate()) is None:
            return None
        after = card.counts(self._device)
        was_cached = after.allocated_bytes - before.allocated_bytes >= self._size_bytes
        never_left = was_cached and after.taken_bytes == before.taken_bytes
        return block if never_left and block.data_ptr() == self._address else None

    def _allocate(self) -> Tensor | None:
        try:
            with torch.cuda.stream(self.stream):
                # Not torch.empty, which fills its result when algorithms must be deterministic.
                storage = torch.UntypedStorage(self._size_bytes, device=self._device)
        except torch.OutOfMemoryError:
            return None
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
