"""One moment of a parameter, as the lazy tensor on the CPU that `optimizer.state` holds."""

import weakref
from typing import Any

import torch
from torch import Tensor

from offramp._base.tensors import Layout, same_bits
from offramp._gate.aliases import Alias
from offramp._gate.followers import Assigned
from offramp._gate.lazy import LazyTensor, Link, Source, freeze
from offramp._params.sharded import Sharded


class Moment(Source):
    def __init__(self, stored: Sharded, layout: Layout) -> None:
        self.stored, self._layout = stored, layout
        self.shape, self.dtype = layout.shape, stored.dtype
        #: Since the last step.
        self.is_edited = False
        self.assigned: Assigned | None = None
        #: Weak, to tell whether the script has kept a tensor that it took out of the state.
        self._link: weakref.ref[Link] | None = None
        #: A copy whose address was handed out, as to NumPy. It has the newest values.
        self._lent: Alias | None = None

    def tensor(self) -> LazyTensor:
        link = self._link and self._link()
        link = link or Link(self, self.stored.dtype, self.stored.device, self._layout.elements)
        self._link = weakref.ref(link)
        with torch.inference_mode(False):
            return link.tensor(self._layout)

    def is_shown_by(self, value: object) -> bool:
        return (
            isinstance(value, LazyTensor)
            and value.offramp_link.source is self
            and self._layout.fits(value)
        )

    def leave_to_holders(self) -> None:
        """Gives the tensors so far values of their own."""
        if self._link is not None:
            freeze(self._link, lambda: self.stored.keep(self.read()))
        self._link = self._lent = self.assigned = None

    def replace(self, values: Tensor | float) -> None:
        dense = torch.as_tensor(values, device="cpu") if isinstance(values, float) else values
        self.end_write(self._layout.copy(dense.to_dense(), "cpu", self.dtype))

    def collect_raw_write(self) -> None:
        if self._lent is not None:
            if not same_bits(self._lent.flat, self.stored.read()):
                self.end_write(self._lent.flat)
            self._lent = self._lent if self._lent.is_held() else None

    def refresh(self) -> None:
        """Hears that the engine has changed it."""
        if self._lent is not None:
            self._lent.flat.copy_(self.stored.read())

    def read(self) -> Tensor:
        return self.stored.read() if self._lent is None else self._lent.flat

    def expose(self, raw: bool = False) -> Tensor:
        if raw and self._lent is None:
            self._lent = Alias(self.stored.read())
        return self.read() if self._lent is None else self._lent.hand_out()

    def defer(self, method: str, factors: list[Any]) -> bool:
        self.is_edited = True
        return self._lent is None and self.stored.defer(method, factors)

    def end_write(self, flat: Tensor) -> None:
        self.is_edited = True
        self.stored.overwrite(flat)
        self.refresh()
