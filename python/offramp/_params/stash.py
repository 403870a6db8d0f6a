"""A large tensor of the state that a script's own optimizer keeps, in RAM or on disk.

Nobody knows its shape before that optimizer has stepped, so it is outside the engine's plan. Like
the engine's moments it is sharded over the ranks, and any rank may read all of it.
"""

from functools import partial

import torch
from torch import Tensor

from offramp._base.host_memory import HostMemory
from offramp._params.connection import Connection
from offramp._params.sharded import Sharded


class Stash(Sharded):
    def __init__(
        self, connection: Connection, memory: HostMemory, elements: int, dtype: torch.dtype
    ) -> None:
        """All ranks must make theirs in the same order."""
        super().__init__(connection, memory, connection.ranks.new_stash(), elements, "stash")
        self.dtype, length = dtype, self._ranks.shard_length(elements)
        self._place = memory.place_for_state(length * dtype.itemsize)
        self._flat = None if self._place else memory.empty(length, dtype)
        self.ram_bytes = 0 if self._flat is None else self._flat.nbytes
        self._read = self._place.read if self._place else partial(_copy_bytes, self._flat)
        self._ranks.stashes[self._index] = self._read

    def retire(self) -> None:
        """No other rank will read it any more."""
        self._ranks.stashes.pop(self._index, None)

    def store_own(self, shard: Tensor, scale: float = 1.0) -> None:
        if self._place is not None:
            self._place.write(shard)
        elif self._flat is not None:
            self._flat.copy_(shard)

    def read_own_into(self, shard: Tensor) -> None:
        self._read(shard)


def _copy_bytes(source: Tensor | None, target: Tensor) -> None:
    if source is not None and target.numel():
        target.view(torch.uint8).copy_(source.view(torch.uint8))
