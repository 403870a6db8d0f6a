"""One parameter's weights: behind the gate, with the user's writes reported to the engine."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from offramp._base import card
from offramp._base.device_plan import DevicePlan
from offramp._base.heap import note_freed
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout, span
from offramp._gate.aliases import Alias, ArenaAlias
from offramp._gate.lazy import LazyTensor, Snapshot, Source, freeze, put_behind_gate, take_from_gate
from offramp._gate.model import values_of
from offramp._params.connection import Connection, ParameterSource
from offramp._params.pool import Pool


@dataclass(eq=False)
class WeightSet:
    """What the weights of one engine have in common: it, and their part in the job's budget."""

    connection: Connection
    plan: DevicePlan
    pool: Pool
    memory: HostMemory
    #: The one weight whose write the engine has not been told of, so that a loop over its rows
    #: costs one comparison.
    last_written: "Weights | None" = None

    def leave_budget(self) -> None:
        self.pool.leave(self.connection)
        self.memory.release(self.connection)


class Weights(ParameterSource):
    """Takes over `parameter`, cast to `dtype`. Subclasses say where the real values are."""

    #: The stream of a write that the engine has not been told of.
    _writer: torch.cuda.Stream | None = None

    def __init__(
        self,
        weight_set: WeightSet,
        index: int,
        parameter: Tensor,
        layout: Layout,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(weight_set.connection, index, parameter, layout, dtype)
        self._set = weight_set
        self._place(values_of(parameter))
        put_behind_gate(parameter, self._new_link(), layout)
        note_freed(layout.elements * dtype.itemsize)

    def _place(self, values: Tensor) -> None:
        """Gives the engine its first weights, unless it is resumed."""
        raise NotImplementedError

    def _surrender(self) -> Tensor:
        """The weights in memory that outlives the engine."""
        raise NotImplementedError

    def commit(self) -> None:
        """Tells the engine of the user's writes, if there were any."""
        raise NotImplementedError

    def is_exposed(self) -> bool:
        """Whether a tensor outside the gate, such as a `state_dict()` entry, shares the memory."""
        raise NotImplementedError

    def prepare_for_change(self) -> None:
        """Does all that could fail before the engine changes the weights, on any rank."""

    def invalidate(self) -> None:
        """Hears that the engine is changing the weights."""

    def overlay_writes(self, masters: Tensor) -> None:
        """Shows in `masters` any writes that `commit` could not give the engine yet."""

    def _copy(self) -> Source:
        return Snapshot(self.read().clone())

    def end_write(self, flat: Tensor) -> None:
        self._writer = card.stream_of(flat.device)
        previous, self._set.last_written = self._set.last_written, self
        if previous is not None and previous is not self:
            previous.commit()

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        tensor.check_assignable(value)
        source = value.offramp_link.source if isinstance(value, LazyTensor) else None
        if isinstance(source, Weights) and source is not self:
            raise RuntimeError(
                "parameters that Offramp manages cannot share memory. Tie them before "
                "offramp.initialize, or assign a .clone() to copy the values"
            )
        if tensor is self._parameter:
            # In PyTorch an earlier `p.data` keeps the old values, and scripts restore from it.
            old_link = weakref.ref(tensor.offramp_link)
            tensor.offramp_link = self._new_link()
            freeze(old_link, self._copy)
        tensor.data.copy_(value)

    def release(self) -> None:
        """Makes the parameter an ordinary one again. No update may be running."""
        take_from_gate(self._parameter, self._surrender())


class ResidentWeights(Weights):
    """The device holds the whole tensor all the time."""

    _alias: Alias
    _finished_epoch = -1
    _is_written = False

    def read(self) -> Tensor:
        if self._finished_epoch != (epoch := self._connection.epoch):
            self._connection.native.wait_weights(self._index)
            self._finished_epoch = epoch
        return self._alias.flat

    def expose(self, raw: bool = False) -> Tensor:
        self.read()
        return self._alias.hand_out()

    def is_exposed(self) -> bool:
        return self._alias.is_held()

    def begin_write(self, only_scales: bool) -> Tensor:
        flat = self.read()
        self._is_written = True
        return flat


class InPlaceWeights(ResidentWeights):
    """The CPU computes on the engine's own copy."""

    _alias: ArenaAlias

    def _place(self, values: Tensor) -> None:
        native = self._connection.native
        address = native.weights_address(self._index)
        assert address is not None
        self._alias = ArenaAlias(native, self._index, address, self._layout.elements, self._dtype)
        if not self._connection.is_resumed:
            self._layout.shaped(self._alias.flat).copy_(values)
        self._alias.take_write()

    def begin_write(self, only_scales: bool) -> Tensor:
        self.read()
        if not self._is_written:
            self.commit()
        self._alias.remember()
        return super().begin_write(only_scales)

    def commit(self) -> None:
        self._alias.report(self._is_written)
        self._is_written = False

    def _surrender(self) -> Tensor:
        flat = self._alias.flat.clone()
        del self._alias  # It holds the engine's memory.
        return flat


class MirroredWeights(ResidentWeights):
    """The device computes on a copy, which the workers refresh."""

    def _place(self, values: Tensor) -> None:
        native, device = self._connection.native, self._connection.device
        if not self._connection.is_resumed:
            self._alias = Alias(self._layout.copy(values, device, self._dtype))
            self._is_written = True
            self.commit()
            return
        self._alias = Alias(torch.empty(self._layout.elements, dtype=self._dtype, device=device))
        native.fetch(self._index, [(None, self._index)], span(self._alias.flat))
        native.wait_fetched(self._index)
        native.attach_mirror(self._index, span(self._alias.flat))

    def expose(self, raw: bool = False) -> Tensor:
        flat = super().expose(raw)
        self._is_written = True  # Nothing records a write through a pointer, or through `.data`.
        return flat

    def commit(self) -> None:
        if self._is_written:
            card.follow(self._writer)
            self._connection.native.pull_weights(self._index, span(self._alias.flat))
            # Each time, since whoever held the memory may also have moved it.
            self._connection.native.attach_mirror(self._index, span(self._alias.flat))
            self._is_written = self._alias.is_held()

    def _surrender(self) -> Tensor:
        return self._alias.flat


def resident_class(device: torch.device) -> type[Weights]:
    return InPlaceWeights if device.type == "cpu" else MirroredWeights
