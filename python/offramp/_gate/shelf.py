"""Parameters that wait on disk, between `zero.Init` and `initialize`: in the files that they were
loaded from while they are unchanged, and otherwise in a swap file."""

import weakref
from contextlib import suppress

import torch
from torch import Tensor

from offramp import _native
from offramp._base.heap import note_freed
from offramp._base.host_memory import HostMemory
from offramp._base.log import logger
from offramp._base.origin import Origin
from offramp._base.tensors import Layout, same_bits, span
from offramp._base.torch_internals import has_other_views
from offramp._gate.lazy import LazyTensor, Link, Source, put_behind_gate
from offramp._gate.unread import origin_of, unread

_AT_HAND_BYTES = 64 << 20


class Shelf:
    """Keeps the latest few tensors at hand, since a layer initializes what it has just made."""

    def __init__(self, blobs: _native.Blobs | None, folder: str | None, memory: HostMemory) -> None:
        """Without `blobs`, what is not in a model's files stays in RAM."""
        self._blobs, self._folder, self.memory = blobs, folder, memory
        #: The oldest come first. It is weak, so that the files go with the last of their weights.
        self._at_hand = weakref.WeakKeyDictionary[ShelvedWeights, Tensor]()
        self._at_hand_bytes = 0
        self._has_announced = False

    def put(self, parameter: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        """Makes `parameter` stand for a copy of `values` on this shelf."""
        link = Link(self.store(values, dtype), dtype, torch.device("cpu"), values.numel())
        put_behind_gate(parameter, link, Layout(values))

    def store(self, values: Tensor, dtype: torch.dtype) -> "ShelvedWeights":
        weights = ShelvedWeights(self, values.numel(), dtype, origin := origin_of(values, dtype))
        if origin is None:
            weights.end_write(Layout(values).copy(values, "cpu", dtype))
        return weights

    def make_room(self, size_bytes: int) -> _native.Blob | None:
        if self._blobs is None:
            return None
        if not self._has_announced:
            self._has_announced = True
            logger.info(
                "weights that are new, quantized or otherwise not as in a model's files are "
                "written to %s, and wait there for initialize",
                self._folder,
            )
        return self._blobs.make(size_bytes)

    def take_from_hand(self, weights: "ShelvedWeights") -> Tensor | None:
        if (flat := self._at_hand.pop(weights, None)) is not None:
            self._at_hand_bytes -= flat.nbytes
        return flat

    def keep_at_hand(self, weights: "ShelvedWeights", flat: Tensor) -> None:
        self.take_from_hand(weights)
        self._at_hand[weights] = flat
        self._at_hand_bytes += flat.nbytes
        if self._at_hand_bytes > _AT_HAND_BYTES:  # Some may have gone by themselves.
            self._at_hand_bytes = sum(one.nbytes for one in self._at_hand.values())
        while self._at_hand_bytes > _AT_HAND_BYTES and len(self._at_hand) > 1:
            oldest, values = next(iter(self._at_hand.items()))
            oldest.save(values)
            self.take_from_hand(oldest)
            note_freed(values.nbytes)


class ShelvedWeights(Source):
    #: None until they are first saved.
    _place: _native.Blob | None = None
    #: What was saved without a place.
    _in_ram: Tensor | None = None
    #: Memory whose address was given out. It is their only home from then on.
    _exposed: Tensor | None = None
    #: Of that memory as it was given out, while they have an origin.
    _digest = 0

    def __init__(
        self, shelf: Shelf, elements: int, dtype: torch.dtype, origin: Origin | None
    ) -> None:
        self._shelf, self._elements, self._dtype, self._origin = shelf, elements, dtype, origin
        self._is_saved = origin is not None

    def origin(self) -> Origin | None:
        exposed = self._exposed if self._origin else None
        if exposed is not None and _native.digest(span(exposed)) != self._digest:
            self._origin = None
        return self._origin

    def read(self) -> Tensor:
        if self._exposed is not None:
            return self._exposed
        if (flat := self._shelf.take_from_hand(self)) is None:
            flat = self._read_disk()
        self._shelf.keep_at_hand(self, flat)
        return flat

    def _read_disk(self) -> Tensor:
        if self._origin is not None:
            return self._origin.read()
        if self._in_ram is not None:
            return self._in_ram
        assert self._place is not None
        self._place.read(span(flat := torch.empty(self._elements, dtype=self._dtype, device="cpu")))
        return flat

    def expose(self, raw: bool = False) -> Tensor:
        if self._exposed is None:
            self._exposed = self._shelf.memory.copy(self.read())
            self._shelf.take_from_hand(self)
            note_freed(self._exposed.nbytes)
            self._digest = _native.digest(span(self._exposed)) if self._origin else 0
        return self._exposed

    def exposed_memory(self) -> list[tuple[torch.UntypedStorage, int]]:
        return [] if self._exposed is None else [(self._exposed.untyped_storage(), 0)]

    def end_write(self, flat: Tensor) -> None:
        self._is_saved, self._origin = False, None
        if self._exposed is None:
            self._shelf.keep_at_hand(self, flat)

    def save(self, flat: Tensor) -> None:
        if not self._is_saved:
            self._place = self._place or self._shelf.make_room(flat.nbytes)
            if self._place is None:
                self._in_ram = flat
            else:
                self._place.write(span(flat))
            self._is_saved = True

    def stands_for(self, tensor: LazyTensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        # Nothing is planned yet, so any shape and dtype will do.
        self._shelf.put(tensor, self._unread_if_a_cast(value), value.dtype)

    def adopt(self, copy: Tensor) -> Tensor:
        if isinstance(copy, torch.nn.Parameter):
            self._shelf.put(copy, self._unread_if_a_cast(copy.detach()), copy.dtype)
        return copy

    def stash(self, values: Tensor, memory: HostMemory) -> Source:
        return self._shelf.store(self._unread_if_a_cast(values), values.dtype)

    def _unread_if_a_cast(self, values: Tensor) -> Tensor:
        """So that `p.data = p.data.float()` and a deep copy write nothing."""
        is_alike = values.layout == torch.strided and values.numel() == self._elements
        if isinstance(values, LazyTensor) or not is_alike or not values.is_contiguous():
            return values
        origin = self.origin()
        if origin is None or (cast := origin.cast(values.dtype)) is None or values.is_meta:
            return values
        is_same = same_bits(self.read().to(values.dtype), values.detach().view(-1))
        return unread(cast, values.shape) if is_same else values


def return_to_files(parameter: Tensor, origin: Origin, memory: HostMemory) -> None:
    """Frees an ordinary parameter's memory, if nothing shares it and `origin` has its bits."""
    is_plain = not isinstance(parameter, LazyTensor) and parameter.is_cpu
    is_alike = parameter.is_contiguous() and parameter.dtype == origin.dtype
    if not is_plain or not is_alike or origin.is_packed or has_other_views(parameter):
        return
    with suppress(OSError):  # The file has been overwritten.
        if same_bits(origin.read(), parameter.detach().view(-1)):
            Shelf(None, None, memory).put(parameter, unread(origin, parameter.shape), origin.dtype)
            note_freed(parameter.nbytes)


def is_shelved(parameter: Tensor) -> bool:
    return isinstance(parameter, LazyTensor) and isinstance(
        parameter.offramp_link.source, ShelvedWeights
    )
