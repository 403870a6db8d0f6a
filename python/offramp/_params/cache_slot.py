"""The device's memory for one block of weights, and the verdict on whether it was written.

Design note on streams. A slot is used on one stream at a time, and each follows the one before. A
refill waits for the latest. Before it, that stream has copied the verdict to a flag in RAM, which
the uploading worker reads: it leaves a slot alone whose weights the engine has yet to be given.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch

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
        self._watch: Watch | None = None
        self._flag = torch.zeros((), dtype=torch.bool, device="cpu")
        with suppress(RuntimeError):  # Where no more can be pinned, its copy blocks.
            self._flag = self._flag.pin_memory() if device.type == "cuda" else self._flag
        vars(self._memory)["offramp_flag"] = self._flag
        #: Of a check on a GPU.
        self._checked: torch.cuda.Event | None = None
        self._is_written = False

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
        veto = self._flag.data_ptr() if is_unjudged else None
        return self._span._replace(stream=self._stream.cuda_stream, veto=veto)

    def watch(self) -> None:
        """Before anyone gets to its memory past the gate."""
        if self._watch is None:
            self._watch = Watch(self._memory)

    def forget_watch(self) -> None:
        self._watch = None

    def check(self) -> None:
        """Starts to find out whether it has been written. No stream waits, nor does the host."""
        assert self._watch is not None
        self.use_here()
        if self._stream is None:
            self._is_written = self._watch.is_written()
            return
        self._flag.copy_(self._watch.differs(), non_blocking=True)
        self._checked = self._stream.record_event(torch.cuda.Event(blocking=True))

    def was_written(self) -> bool:
        """The result of the last check."""
        if self._checked is not None:
            self._checked.synchronize()
            self._checked, self._is_written = None, bool(self._flag)
        return self._is_written
