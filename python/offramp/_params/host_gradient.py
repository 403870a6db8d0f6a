"""The sum that the engines hold of one parameter's gradients, each rank a shard of it."""

import torch
from torch import Tensor

from offramp._base.host_memory import HostMemory
from offramp._base.tensors import DTYPE_NAMES, span
from offramp._gate.lazy import Snapshot, Source
from offramp._gate.off_device import shown_on
from offramp._params.connection import Connection
from offramp._ranks.group import Ranks, Request


class HostGradient:
    """Its values carry the loss scale. Whether they count is for `Gradient` to say."""

    def __init__(
        self,
        connection: Connection,
        memory: HostMemory,
        index: int,
        elements: int,
        dtype: torch.dtype,
    ) -> None:
        self._connection, self._memory, self._index = connection, memory, index
        self.elements, self.dtype = elements, dtype

    def add(self, shard: Tensor, scale: float = 1.0) -> None:
        native = self._connection.native
        native.push_gradient(self._index, span(shard), DTYPE_NAMES[shard.dtype], scale)

    def clear(self) -> None:
        self._connection.native.clear_gradient(self._index)

    def overwrite(self, flat: Tensor, scale: float) -> None:
        self.clear()
        self.add(flat[self._connection.ranks.shard(self.elements)], scale)
        self._connection.native.wait_gradients()

    def fetch(self) -> Tensor:
        """All of it, on the device."""
        self._connection.ranks.meet(Request.GRADIENT, self._index)
        return self.gather()

    def gather(self) -> Tensor:
        """`fetch`, for ranks that have met."""
        return self._connection.ranks.gather(self.fetch_shard(), self.elements)

    def fetch_shard(self) -> Tensor:
        length = self._connection.ranks.shard_length(self.elements)
        shard = torch.empty(length, dtype=self.dtype, device=self._connection.device)
        self._connection.native.fetch_gradient(self._index, span(shard))
        return shard

    def keep(self, shard: Tensor) -> Source:
        """What stands for the whole gradient, with these values as this rank's, off the device."""
        ranks, memory, copy = self._connection.ranks, self._memory, self._memory.copy(shard)
        kept = (
            Snapshot(copy)
            if ranks.size == 1
            else _KeptShard(copy, ranks, self._index, self.elements, memory)
        )
        return shown_on(kept, self._connection.device, memory)


class _KeptShard(Snapshot):
    """One rank's part of a gradient that the user kept. They are joined if it is used."""

    def __init__(
        self, shard: Tensor, ranks: Ranks, index: int, elements: int, memory: HostMemory
    ) -> None:
        super().__init__(shard)
        self._ranks, self._index, self._elements = ranks, index, elements
        self._memory, self._is_whole = memory, False

    def read(self) -> Tensor:
        if not self._is_whole:
            self._ranks.meet(Request.KEPT_GRADIENT, self._index)
            whole = self._ranks.gather(self._flat, self._elements)
            self._flat, self._is_whole = self._memory.copy(whole), True
        return self._flat
