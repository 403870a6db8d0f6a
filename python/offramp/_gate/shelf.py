"""Parameters that wait on disk, between `zero.Init` and `initialize`."""

import weakref
from collections import OrderedDict

import torch
from torch import Tensor

from offramp import _native
from offramp._base.heap import note_freed
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout, span
from offramp._gate.lazy import LazyTensor, Link, Source, put_behind_gate

_AT_HAND_BYTES = 64 << 20


class Shelf:
    """Keeps the latest few tensors at hand, since a layer initializes what it has just made."""

    def __init__(self, native: _native.Shelf) -> None:
        self.native = native
        self._at_hand: OrderedDict[ShelvedWeights, Tensor] = OrderedDict()
        self._at_hand_bytes = 0

    def put(self, parameter: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        """Makes `parameter` stand for a copy of `values` on this shelf."""
        link = Link(self.store(values, dtype), dtype, torch.device("cpu"), values.numel())
        put_behind_gate(parameter, link, Layout(values))

    def store(self, values: Tensor, dtype: torch.dtype) -> "ShelvedWeights":
        flat = Layout(values).copy(values, "cpu", dtype)
        weights = ShelvedWeights(self, flat)
        weights.end_write(flat)
        return weights

    def at_hand(self, weights: "ShelvedWeights") -> Tensor | None:
        return self._at_hand.get(weights)

    def keep_at_hand(self, weights: "ShelvedWeights", flat: Tensor) -> None:
        if self._at_hand.pop(weights, None) is None:
            self._at_hand_bytes += flat.nbytes
        self._at_hand[weights] = flat
        while self._at_hand_bytes > _AT_HAND_BYTES and len(self._at_hand) > 1:
            oldest, values = next(iter(self._at_hand.items()))
            oldest.save(values)
            del self._at_hand[oldest]
            self._at_hand_bytes -= values.nbytes
            note_freed(values.nbytes)


class ShelvedWeights(Source):
    def __init__(self, shelf: Shelf, flat: Tensor) -> None:
        self._shelf, self._elements, self._dtype = shelf, flat.numel(), flat.dtype
        self._place = shelf.native.reserve(flat.nbytes)
        self._is_saved = False
        self._exposed = weakref.WeakSet[torch.UntypedStorage]()

    def read(self) -> Tensor:
        if (flat := self._shelf.at_hand(self)) is None:
            flat = torch.empty(self._elements, dtype=self._dtype, device="cpu")
            self._place.read(span(flat))
        self._shelf.keep_at_hand(self, flat)
        return flat

    def expose(self, raw: bool = False) -> Tensor:
        flat = self.read()
        self._is_saved &= not raw
        self._exposed.add(flat.untyped_storage())
        return flat

    def exposed_memory(self) -> list[tuple[torch.UntypedStorage, int]]:
        return [(storage, 0) for storage in self._exposed]

    def end_write(self, flat: Tensor) -> None:
        self._is_saved = False
        self._shelf.keep_at_hand(self, flat)

    def save(self, flat: Tensor) -> None:
        if not self._is_saved:
            self._place.write(span(flat))
            self._is_saved = True

    def stands_for(self, tensor: LazyTensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        # Nothing is planned yet, so any shape and dtype will do.
        self._shelf.put(tensor, value, value.dtype)

    def adopt(self, copy: Tensor) -> Tensor:
        if isinstance(copy, torch.nn.Parameter):
            self._shelf.put(copy, copy.detach(), copy.dtype)
        return copy

    def stash(self, values: Tensor, memory: HostMemory) -> Source:
        return self._shelf.store(values, values.dtype)


def is_shelved(parameter: Tensor) -> bool:
    return isinstance(parameter, LazyTensor) and isinstance(
        parameter.offramp_link.source, ShelvedWeights
    )
