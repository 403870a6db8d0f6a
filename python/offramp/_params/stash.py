"""A large tensor of the state that a script's own optimizer keeps, in RAM or on disk.

Its shape is not certain before that optimizer has stepped, so it has no pages in the engine. Like
the engine's moments it is sharded over the ranks, and any rank may read all of it.
"""

from functools import partial

import torch
from torch import Tensor

from offramp import _native
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import span
from offramp._params.connection import Connection
from offramp._params.sharded import Sharded


class Stash(Sharded):
    def __init__(
        self, connection: Connection, memory: HostMemory, elements: int, dtype: torch.dtype
    ) -> None:
        """All ranks must make theirs in the same order."""
        super().__init__(connection, memory, connection.ranks.new_stash(), elements, "stash")
        self.dtype, length = dtype, self._ranks.shard_length(elements)
        self._place = memory.place_state(length, dtype)
        self.ram_bytes = self._place.nbytes if isinstance(self._place, Tensor) else 0
        self._read = partial(_read, self._place)
        self._ranks.stashes[self._index] = self._read

    def retire(self) -> None:
        """No other rank will read it any more."""
        self._ranks.stashes.pop(self._index, None)

    def store_own(self, shard: Tensor, scale: float = 1.0) -> None:
        if isinstance(self._place, Tensor):
            self._place.copy_(shard)
        else:
            self._place.write(span(shard))

    def read_own_into(self, shard: Tensor) -> None:
        self._read(shard)


def _read(source: "Tensor | _native.Blob", target: Tensor) -> None:
    if not isinstance(source, Tensor):
        source.read(span(target))
    elif target.numel():
        target.view(torch.uint8).copy_(source.view(torch.uint8))
