"""The copy of a streamed parameter's weights that the engines of a machine hold between them."""

import torch
from torch import Tensor

from offramp import _native
from offramp._base.tensors import Layout, Span, as_held, bits_of, outside_inference, same_bits, span
from offramp._base.torch_internals import Form
from offramp._gate.loans import Place
from offramp._params.connection import Connection
from offramp._ranks.holders import Holders

#: Of a vector, such as a norm's, that keeps its address on the device.
_SMALL_BYTES = 64 << 10

#: A parameter, the shards that it is made of, and the range of bytes that they go to.
Placed = tuple[int, list[tuple[int | None, int]], int, int]


class StoredWeights:
    def __init__(
        self,
        connection: Connection,
        holders: Holders,
        index: int,
        layout: Layout,
        dtype: torch.dtype,
        is_packed: bool,
    ) -> None:
        self._connection, self.ranks, self._holders = connection, connection.ranks, holders
        self.index, self._elements, self._dtype = index, layout.elements, dtype
        self.device, self.form = connection.device, Form(dtype, layout.shape, layout.strides, 0)
        self.size_bytes = layout.elements * dtype.itemsize
        self.is_small = len(layout.shape) < 2 and self.size_bytes <= _SMALL_BYTES and not is_packed
        #: What the ranks' shards are cut from.
        self._held_elements, self._held_dtype = as_held(layout.elements, dtype)

    @property
    def native(self) -> _native.Engine:
        return self._connection.native

    def is_on_disk(self) -> bool:
        return self.native.weights_offset(self.index) is None

    def allocate(self) -> Tensor:
        """Room on the device."""
        return self._allocate(self._elements, self._dtype)

    def _allocate(self, elements: int, dtype: torch.dtype) -> Tensor:
        return outside_inference(lambda: torch.empty(elements, dtype=dtype, device=self.device))

    def new_place(self) -> Place:
        flat = self.allocate()
        return Place(flat, flat.as_strided(self.form.shape, self.form.strides))

    def placed(self, target: range) -> Placed:
        return self.index, self._holders.parts(self.index), target.start, target.stop

    def start_fetch(self, tensors: list[Placed], target: Span) -> None:
        """Of these weights and any others, which all count as these."""
        self.native.fetch(self.index, tensors, target)

    def wait_fetched(self) -> None:
        self.native.wait_fetched(self.index)

    def fetch(self, flat: Tensor | None = None) -> Tensor:
        """Without a place in the cache, or in its record of the order."""
        flat = self.allocate() if flat is None else flat
        self.start_fetch([self.placed(range(self.size_bytes))], span(flat))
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
            is_float = self._dtype.is_floating_point
            rounding = max(torch.finfo(self._dtype).eps, 1e-4) if is_float else 0
            if not torch.allclose(theirs[both], merged[both], rounding, 0, equal_nan=True):
                raise RuntimeError(
                    f"rank {writer} and a lower one wrote different values to an element of "
                    f"'{name}'. Write the same on all ranks, or choose one rank's values with "
                    "zero.GatheredParameters(parameters, modifier_rank=...)"
                )
            merged = merged.where(is_taken, theirs)
        self.ranks.barrier()  # No rank is still reading the old weights.
        return merged

    def _copy_of(self, writer: int, own: Tensor | None) -> Tensor:
        if own is None or writer != self.ranks.rank:
            own = torch.empty(self._elements, dtype=self._dtype, device="cpu")
        self.ranks.broadcast(own, writer)
        return own

    def store(self, flat: Tensor) -> None:
        """Takes this machine's part of weights that are the same on all ranks."""
        for rank in (self.ranks.rank, *self._holders.copied):
            self._store_shard(flat, rank)

    def copy_between_machines(self) -> None:
        """Brings this machine's copies of other machines' shards up to date. All ranks call it."""
        own = self._allocate(self.ranks.shard_length(self._held_elements), self._held_dtype)
        self.start_fetch([(self.index, [(None, self.index)], 0, own.nbytes)], span(own))
        self.wait_fetched()
        flat = self.ranks.gather(own, self._held_elements)
        for rank in self._holders.copied:
            self._store_shard(flat, rank)

    def _store_shard(self, flat: Tensor, rank: int) -> None:
        shard = flat.view(self._held_dtype)[self.ranks.shard(self._held_elements, rank)].cpu()
        self.native.write_weights(self._holders.parts(self.index)[rank][1], span(shard))
