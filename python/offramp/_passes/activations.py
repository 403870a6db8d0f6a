"""Moves the large tensors that a forward saves off the GPU, and brings them back ahead of backward.

The newest ones stay, up to a *window* of bytes, since backward begins with them. Older ones leave
behind the following layers' compute. In backward, each use fetches a window of those before it.

In a round they come back block by block, and within a block in the micro-batches' order. Unless the
config asks for more, only what a micro-batch still holds as it begins to wait leaves at all.
"""

import threading
import weakref
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from itertools import count, islice

import torch
from torch import Tensor

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.device_plan import ACTIVATION_WINDOW_SHARE
from offramp._base.host_memory import HostMemory
from offramp._base.pinned import block_bytes
from offramp._native import Blob
from offramp._params.connection import Connection
from offramp._passes.host_copy import Carrier, Transfer
from offramp._passes.saved import Kept, written_since_saved
from offramp._patches.pytorch import let_selective_checkpoints_use_ours, let_transforms_suspend
from offramp._turns.round import HERE

#: A piece of pinned memory, and the smallest tensor that moves, as parts of the card.
_PIECE_SHARE, _LEAST_SHARE = 512, 1 << 14
#: A view of less than this part of its memory stays. That is often a batch of a whole dataset.
_LEAST_VIEW_SHARE = 4


class _Moved:
    """The memory of one or more saved views."""

    def __init__(self, tensor: Tensor, number: int) -> None:
        self.version, turn = internals.version_of(tensor), HERE.turn
        #: They sort in the order in which backward asks for them.
        self.order = (0, 0, -number) if turn is None else (-len(turn.trail), turn.index, -number)
        self.flat: Tensor | None = _bytes_of(tensor)
        self.size_bytes, self.home = len(self.flat), torch.cuda.current_stream(tensor.device)
        self.operation, self.is_spoilt = _operation(), False
        self.must_leave = False
        self._original: Kept | None = Kept(tensor)
        self._copy: list[Tensor] | list[Blob] | None = None
        self._transfer: Transfer | None = None

    def __del__(self) -> None:
        if self._transfer is not None:
            with suppress(RuntimeError):  # The process may be ending.
                self._transfer.abandon()

    def leave(self, carrier: Carrier) -> None:
        if self.flat is not None and self._copy is None:
            self._copy, self._transfer = carrier.send(self.flat, self.home)

    def free(self) -> None:
        """Lets go of the device's memory, if the host has a copy."""
        if self._copy is not None:
            self._finish_transfer()
            self.flat = self._original = None

    def come_back(self, carrier: Carrier) -> None:
        if self.flat is None and self._copy is not None:
            with torch.cuda.stream(self.home):
                flat = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.home.device)
            self.flat, self._transfer = flat, carrier.fetch(self._copy, flat, self.home)

    def use(self) -> Tensor:
        if self._original is None:
            self._finish_transfer()
        self._look_for_writes()
        assert self.flat is not None
        if card.use_here(self.flat, self.home):
            card.follow(self.home)
        return self.flat

    def _finish_transfer(self) -> None:
        if self._transfer is not None:
            self._transfer.finish()
        self._transfer = None
        self._look_for_writes()

    def _look_for_writes(self) -> None:
        self.is_spoilt |= self._original is not None and self._original.is_written


class _Window:
    """Some of them, oldest first. It keeps none alive."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes, self._members = size_bytes, deque["weakref.ref[_Moved]"]()

    def add(self, moved: _Moved) -> list[_Moved]:
        """Returns those that it has pushed out. What the newest one's operation saved always has
        room: a fused loss saves its gradients, and wants them back at once."""
        living = [one for ref in self._members if (one := ref()) is not None and one is not moved]
        members, pushed_out = deque([*living, moved]), []
        held_bytes = sum(one.size_bytes for one in members)
        while held_bytes > self._size_bytes and members[0].operation != moved.operation:
            pushed_out.append(members.popleft())
            held_bytes -= pushed_out[-1].size_bytes
        self._members = deque(map(weakref.ref, members))
        return pushed_out


class Activations:
    def __init__(
        self,
        device: torch.device,
        memory: HostMemory,
        engine: Connection | None = None,
        only_while_waiting: bool = False,
    ) -> None:
        self._memory, self._only_while_waiting = memory, only_while_waiting
        capacity_bytes = card.capacity_bytes(device)
        self._device, self._lock = device, threading.RLock()
        self._window_bytes = capacity_bytes // ACTIVATION_WINDOW_SHARE
        self._least_bytes = capacity_bytes // _LEAST_SHARE
        self._piece_bytes = 1 << max((capacity_bytes // _PIECE_SHARE).bit_length() - 1, 16)
        self.carrier = Carrier(device, memory, self._piece_bytes, engine)
        self._staying, self._leaving, self._used = (_Window(self._window_bytes) for _ in range(3))
        self._numbers = count()
        self._living: weakref.WeakValueDictionary[int, _Moved] = weakref.WeakValueDictionary()
        self._number_of: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        #: Those of the running micro-batch that no window has yet.
        self._unsent: list[weakref.ref[_Moved]] = []
        #: The `order` of each that was alive when one was last saved, sorted.
        self._orders: list[tuple[int, int, int]] = []
        #: What has left the device so far.
        self.sent_bytes = 0
        let_transforms_suspend()
        let_selective_checkpoints_use_ours()

    def hooks(self, is_urgent: bool = False) -> torch.autograd.graph.saved_tensors_hooks:
        """If it `is_urgent`, the card has no room even for one micro-batch's."""
        pack = self._pack_urgent if is_urgent else self.pack
        return torch.autograd.graph.saved_tensors_hooks(pack, self.unpack)

    @internals.left_uncompiled
    def _pack_urgent(self, tensor: Tensor) -> Kept | tuple[_Moved, internals.Form]:
        return self.pack(tensor, is_urgent=True)

    @internals.left_uncompiled
    def pack(self, tensor: Tensor, is_urgent: bool = False) -> Kept | tuple[_Moved, internals.Form]:
        is_recomputed = HERE.turn is not None and internals.backward_id() != -1
        if is_recomputed or not self._should_move(tensor):
            return Kept(tensor)
        with self._lock:
            storage = tensor.untyped_storage()
            moved = self._living.get(self._number_of.get(storage, -1))
            is_known = moved is not None and moved.size_bytes == storage.nbytes()
            if moved is None or not is_known or moved.version != internals.version_of(tensor):
                number = self._number_of[storage] = next(self._numbers)
                moved = self._living[number] = _Moved(tensor, number)
                self._orders.clear()
                moved.must_leave = is_urgent or not self._only_while_waiting
                if not moved.must_leave:
                    self._unsent.append(weakref.ref(moved))
                else:
                    self._add(moved)
            else:  # Or a loss's labels would push out the log-probabilities that it saves again.
                moved.operation = _operation()
        return moved, internals.form_of(tensor)

    @internals.left_uncompiled
    def unpack(self, packed: Kept | tuple[_Moved, internals.Form]) -> Tensor:
        if isinstance(packed, Kept):
            return packed.unpack()
        moved, (dtype, shape, strides, offset) = packed
        with self._lock:
            for earlier in self._used.add(moved):  # Only a retained graph still has them.
                earlier.free()
            moved.come_back(self.carrier)
            flat = moved.use()
            with suppress(torch.OutOfMemoryError):
                self._fetch_before(moved)
        if moved.is_spoilt:
            raise written_since_saved(tuple(shape))
        return flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), offset, shape, strides)

    def send_waiting(self) -> None:
        """Hears that the running micro-batch is about to wait."""
        with self._lock:
            unsent, self._unsent = self._unsent, []
            for moved in filter(None, (ref() for ref in unsent)):
                self._add(moved)

    def held_bytes(self) -> tuple[int, int]:
        """The RAM that all saved ones would take, and what the device has of them."""
        living, piece_bytes = list(self._living.values()), self._piece_bytes
        rests = [one.size_bytes % piece_bytes for one in living]
        padding_bytes = sum(block_bytes(rest) - rest for rest in rests if rest)
        on_device_bytes = sum(one.size_bytes for one in living if one.flat is not None)
        return sum(one.size_bytes for one in living) + padding_bytes, on_device_bytes

    def _add(self, moved: _Moved) -> None:
        for older in self._staying.add(moved):
            # The device has room for one micro-batch's, as in the usual order.
            may_stay = not older.must_leave and older.order[1] == 0
            if not may_stay or self._memory.has_ram_for(2 * older.size_bytes):
                for oldest in self._leaving.add(older):
                    oldest.free()
                older.leave(self.carrier)
                self.sent_bytes += older.size_bytes

    def _fetch_before(self, moved: _Moved) -> None:
        room_bytes = self._window_bytes
        self._orders = self._orders or sorted(one.order for one in self._living.values())
        for *_, number in islice(self._orders, bisect_right(self._orders, moved.order), None):
            if (earlier := self._living.get(-number)) is not None:
                if earlier.size_bytes > room_bytes and room_bytes < self._window_bytes:
                    return
                earlier.come_back(self.carrier)
                room_bytes -= earlier.size_bytes

    def _should_move(self, tensor: Tensor) -> bool:
        is_plain = internals.is_as_stored(tensor) and tensor.layout == torch.strided
        if not is_plain or tensor.device != self._device or tensor.is_nested or tensor.is_conj():
            return False
        if tensor.nbytes < self._least_bytes or tensor.is_quantized:
            return False
        if isinstance(internals.base_of(tensor), torch.nn.Parameter):  # It would free nothing.
            return False
        size_bytes = tensor.untyped_storage().nbytes()
        return self._least_bytes <= size_bytes <= _LEAST_VIEW_SHARE * tensor.nbytes


def _operation() -> tuple[int, int]:
    """Each thread counts its own."""
    return threading.get_ident(), internals.operations_so_far()


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
