"""The device's memory for one block of weights, and the verdict on whether it was written.

Design note on streams. A slot is used on one stream at a time, and each follows the one before. A
refill waits for the latest, which has left the verdict in a flag on the GPU. The uploading worker
reads that, and leaves a slot alone whose weights the engine has yet to be given.
"""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from offramp import _native
from offramp._base import card
from offramp._base.fingerprint import Watch
from offramp._base.tensors import Span, span
from offramp._base.torch_internals import Form
from offramp._gate.loans import Place

#: As the allocators align a tensor, since kernels are chosen by that.
_ALIGN_BYTES = 256

#: The weights that a slot is for. Blocks with the same can use each other's slots.
Shape = tuple[Form, ...]


def byte_ranges(shape: Shape) -> Sequence[range]:
    sizes = [form.shape.numel() * form.dtype.itemsize for form in shape]
    starts = accumulate((-(-size // _ALIGN_BYTES) * _ALIGN_BYTES for size in sizes), initial=0)
    return [range(start, start + size) for start, size in zip(starts, sizes, strict=False)]


class _Check(NamedTuple):
    """One that a GPU has been given."""

    flag: torch.Tensor
    done: torch.cuda.Event
    #: As for the `veto` of a `Span`.
    report: ctypes.c_uint8


class CacheSlot:
    def __init__(self, shape: Shape, device: torch.device, is_apart: bool) -> None:
        ranges = byte_ranges(shape)
        size_bytes = -(-ranges[-1].stop // _ALIGN_BYTES) * _ALIGN_BYTES
        self._memory = card.allocate_bytes(size_bytes, device, is_apart)
        self._stream = self._home = card.stream_of(device)
        # Each weight has a storage of its own, as the script knows it.
        storage, self.places = self._memory.untyped_storage(), list[Place]()
        for form, at in zip(shape, ranges, strict=True):
            flat = self._memory.new_empty(0, dtype=form.dtype).set_(storage[at.start : at.stop])
            self.places.append(Place(flat, flat.as_strided(form.shape, form.strides)))
        self._span = span(self._memory)
        #: On the CPU, a hash of the memory.
        self._watch: Watch | int | None = None
        self._check: _Check | None = None
        self._is_written = False

    def holders(self) -> int:
        return sum(map(Place.holders, self.places))

    def use_here(self) -> None:
        """Makes the current stream the slot's."""
        if (stream := self._stream) and (current := card.stream_of(stream.device)) != stream:
            card.follow(stream)
            card.use_here(self._memory, self._home)
            self._stream = current

    def target(self, is_unjudged: bool) -> Span:
        """For a refill, which is left undone if unjudged weights turn out to be written."""
        self.use_here()
        if self._stream is None:
            return self._span
        target = self._span._replace(stream=self._stream.cuda_stream)
        if not is_unjudged or (check := self._check) is None:
            return target
        vars(self._memory)["offramp_check"] = check
        return target._replace(veto=(check.flag.data_ptr(), ctypes.addressof(check.report)))

    def watch(self) -> None:
        """Before anyone gets to its memory past the gate."""
        if self._watch is None:
            self._watch = Watch(self._memory) if self._stream else _native.digest(self._span)

    def forget_watch(self) -> None:
        self._watch = None

    def check(self) -> None:
        """Starts to find out whether it has been written. No stream waits, nor does the host."""
        if not isinstance(self._watch, Watch) or self._stream is None:
            self._is_written = self._watch != _native.digest(self._span)
            return
        self.use_here()
        try:
            flag = self._watch.differs()
        except torch.OutOfMemoryError:
            self._check, self._is_written = None, True
            return
        done = self._stream.record_event(torch.cuda.Event(blocking=True))
        self._check = _Check(flag, done, ctypes.c_uint8())

    def is_judged(self) -> bool:
        return self._check is None

    def was_written(self) -> bool:
        """The result of the last check. It waits for no work that was queued after that."""
        if (check := self._check) is not None:
            if not (report := check.report.value):
                check.done.synchronize()
                with torch.cuda.stream(card.side_stream(check.flag.device, "verdicts")):
                    report = 1 + bool(check.flag)
            self._check, self._is_written = None, report == 2
        return self._is_written
