"""The copy of a streamed parameter's weights that the engines of a machine hold between them."""

from functools import partial

import torch
from torch import Tensor

from offramp._base import card
from offramp._base.tensors import bits_of, outside_inference, same_bits, span
from offramp._params.connection import Connection
from offramp._params.pool import Pool
from offramp._ranks.holders import Holders


class StoredWeights:
    def __init__(
        self,
        connection: Connection,
        pool: Pool,
        holders: Holders,
        index: int,
        elements: int,
        dtype: torch.dtype,
    ) -> None:
        self._connection, self._ranks, self._copied = connection, connection.ranks, holders.copied
        self._index, self._elements, self._dtype = index, elements, dtype
        self._pool, self._holders = pool, holders
        self.find_parts()
        self.size_bytes = elements * dtype.itemsize

    def find_parts(self) -> None:
        self._parts = self._holders.parts(self._index)
        self.is_on_disk = self._connection.native.weights_offset(self._index) is None

    def allocate(self, elements: int | None = None, is_needed: bool = True) -> Tensor:
        """Room on the device; by default, for all of them. If it `is_needed`, caches give way."""
        elements = self._elements if elements is None else elements
        empty = partial(torch.empty, elements, dtype=self._dtype, device=self._connection.device)
        if self._pool.has_no_room_for_two(elements * self._dtype.itemsize):
            empty = partial(card.allocate_apart, self._connection.device, empty)
        return (
            outside_inference(self._pool.allocate, empty) if is_needed else outside_inference(empty)
        )

    def start_fetch(self, flat: Tensor) -> None:
        self._connection.native.fetch(self._index, self._parts, span(flat))

    def wait_fetched(self) -> None:
        self._connection.native.wait_fetched(self._index)

    def fetch(self, flat: Tensor | None = None) -> Tensor:
        """Without a place in the cache, or in its record of the order."""
        self.start_fetch(flat := self.allocate() if flat is None else flat)
        self.wait_fetched()
        return flat

    def merge(self, written: Tensor | None, writers: list[int], name: str) -> Tensor:
        """The weights with each element that any of the `writers` has changed in its copy. All
        ranks call it."""
        merged = self._copy_of(writers[0], written)
        if len(writers) == 1:
            return merged
        old = self.fetch().cpu()
        for writer in writers[1:]:
            if same_bits(theirs := self._copy_of(writer, written), merged):
                continue
            is_theirs, is_taken = bits_of(theirs) != bits_of(old), bits_of(merged) != bits_of(old)
            both = is_theirs & is_taken
            # A row that one rank has normalized twice and another once differs in its last bits.
            rounding = max(torch.finfo(self._dtype).eps, 1e-4)
            if not torch.allclose(theirs[both], merged[both], rounding, 0, equal_nan=True):
                raise RuntimeError(
                    f"rank {writer} and a lower one wrote different values to an element of "
                    f"'{name}'. Write the same on all ranks, or choose one rank's values with "
                    "zero.GatheredParameters(parameters, modifier_rank=...)"
                )
            merged = merged.where(is_taken, theirs)
        self._ranks.barrier()  # No rank is still reading the old weights.
        return merged

    def _copy_of(self, writer: int, own: Tensor | None) -> Tensor:
        if own is None or writer != self._ranks.rank:
            own = torch.empty(self._elements, dtype=self._dtype, device="cpu")
        self._ranks.broadcast(own, writer)
        return own

    def store(self, flat: Tensor) -> None:
        """Takes this machine's part of weights that are the same on all ranks."""
        for rank in (self._ranks.rank, *self._copied):
            self._store_shard(flat, rank)

    def copy_between_machines(self) -> None:
        """Brings this machine's copies of other machines' shards up to date. All ranks call it."""
        own = self.allocate(self._ranks.shard_length(self._elements))
        self._connection.native.fetch(self._index, [(None, self._index)], span(own))
        self.wait_fetched()
        flat = self._ranks.gather(own, self._elements)
        for rank in self._copied:
            self._store_shard(flat, rank)

    def _store_shard(self, flat: Tensor, rank: int) -> None:
        shard = flat[self._ranks.shard(self._elements, rank)].cpu()
        self._connection.native.write_weights(self._parts[rank][1], span(shard))
