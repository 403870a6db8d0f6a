"""Weights that the device fetches when it needs them, from this rank's engine and its peers'."""

from functools import partial

import torch
from torch import Tensor

from offramp import _card
from offramp._aliases import Alias, ArenaAlias
from offramp._cache import WeightCache
from offramp._gate import Snapshot, Source
from offramp._off_device import OffDevice, park, park_copy
from offramp._ranks import Ranks
from offramp._shared import Shared
from offramp._tensors import Layout, same_bits, span
from offramp._weights import WeightSlot


class Holders:
    """Which engine on this machine holds each rank's shards.

    A machine keeps one copy of the weights. Each rank holds its own shards, and the ranks take
    turns to hold copies of other machines' shards, as frozen parameters after their own.
    """

    def __init__(self, ranks: Ranks) -> None:
        remote = [rank for rank in range(ranks.size) if rank not in ranks.mates]
        self.peers = [rank for rank in ranks.mates if rank != ranks.rank]
        #: The remote ranks whose shards this one holds.
        self.copied = remote[ranks.mates.index(ranks.rank) :: len(ranks.mates)]
        holders = {rank: (rank, 0) for rank in ranks.mates}
        for turn, rank in enumerate(remote):
            lap, mate = divmod(turn, len(ranks.mates))
            holders[rank] = ranks.mates[mate], 1 + lap
        self._holders = [holders[rank] for rank in range(ranks.size)]

    def parts(self, index: int, parameters: int) -> list[tuple[int | None, int]]:
        """For each rank's shard: the peer that holds it or None, and its index there."""
        return [
            (self.peers.index(holder) if holder in self.peers else None, lap * parameters + index)
            for holder, lap in self._holders
        ]


class Stream:
    """What the streamed weights of one engine share."""

    def __init__(self, cache: WeightCache, holders: Holders, parameters: int) -> None:
        self.cache, self.holders, self.parameters = cache, holders, parameters


class StreamedWeights(WeightSlot, OffDevice):
    def __init__(
        self,
        stream: Stream,
        shared: Shared,
        index: int,
        parameter: Tensor,
        layout: Layout,
        dtype: torch.dtype,
    ) -> None:
        self._stream, self._ranks = stream, shared.ranks
        self.device, self.memory = shared.device, shared.memory
        self.size_bytes = layout.elements * dtype.itemsize
        self._parts = stream.holders.parts(index, stream.parameters)
        #: A copy with the user's writes in it. With several ranks it stays private until they
        #: agree on it, or `p.mul_(2)` on each would be applied to the shared weights twice.
        self._written: Tensor | None = None
        self._alias: Alias | None = None
        #: False from a change to the weights until a copy that was handed out has it too.
        self._alias_is_current = self._was_held = False
        super().__init__(shared, index, parameter, layout, dtype)

    @property
    def is_written(self) -> bool:
        return self._written is not None

    @property
    def needs_no_fetch(self) -> bool:
        return self._loan is not None or self._written is not None

    def allocate(self, elements: int | None = None, is_needed: bool = True) -> Tensor:
        """If it `is_needed`, the caches give way to it."""
        elements = self._layout.elements if elements is None else elements
        with torch.inference_mode(False):  # It may stay cached, and be written, after the block.
            empty = partial(torch.empty, elements, dtype=self._dtype, device=self.device)
            return self._shared.pool.allocate(empty) if is_needed else empty()

    def start_fetch(self, flat: Tensor) -> None:
        self._shared.native.fetch(self._index, self._parts, span(flat))

    def wait_fetched(self) -> None:
        self._shared.native.wait_fetched(self._index)

    def read(self) -> Tensor:
        if self._alias is not None:
            self._take_alias_write()
        if (lent := self._read_loan()) is not None:
            self._stream.cache.note_use(self)
            return lent
        if self._written is not None:
            _card.follow(self._writer)
            if self._written.is_cuda:
                _card.use_here(self._written, self._writer)
            return self._written.to(self.device)
        if self._alias is not None and self._alias_is_current and self._alias.flat.is_cuda:
            return self._alias.flat  # Or the GPU would hold the weights twice.
        return self._stream.cache.get(self)

    def copy_into(self, flat: Tensor) -> None:
        self.commit()
        self._copy_current(flat)

    def begin_write(self, only_scales: bool) -> Tensor:
        flat = self._begin_gated_write()
        self._note_write(flat)
        return flat

    def end_write(self, flat: Tensor) -> None:
        self._written = flat
        super().end_write(flat)
        if self._alias is not None:
            self.expose()

    def expose(self, raw: bool = False) -> Tensor:
        if raw:
            return self._lend()
        self.commit()
        if self._alias is None:
            self._alias = self._new_alias()
        if isinstance(self._alias, ArenaAlias):
            self._shared.native.wait_weights(self._index)
            self.invalidate()  # The holder may write through `.data`, which nothing records.
            self._was_held = True
        else:
            self._copy_current(self._alias.flat)
            self._alias.take_write()
            self._alias_is_current = True
        return self._alias.hand_out()

    def adopt(self, copy: Tensor) -> Tensor:
        if copy.is_cuda and not self._shared.plan.parks_copies:
            return copy
        host = self.memory.copy(copy)
        if copy.is_cuda:
            return park_copy(copy, Snapshot(host), self.memory)
        copy.data = Layout(copy).shaped(host)
        return copy

    def is_exposed(self) -> bool:
        return self._alias is not None and self._alias.is_held()

    def commit(self) -> None:
        self._collect_raw_write()
        if self._alias is not None:
            self._take_alias_write(compare=True)
        self._commit_written()

    def prepare_for_change(self) -> None:
        self.detach_casts()

    def invalidate(self) -> None:
        self.detach_casts()
        self._loan = None
        self._forget_copies()

    def overlay_writes(self, masters: Tensor) -> None:
        if self._written is not None:
            masters.copy_(
                torch.where(self._written == self._stored().cpu(), masters, self._written)
            )

    def publish(self, writer: int | None) -> None:
        """Makes one rank's writes everyone's, and drops the others'. All ranks must be idle."""
        written, self._written = self._written, None
        if written is not None:
            self.invalidate()
        if writer is not None:
            if written is None:
                written = torch.empty(self._layout.elements, dtype=self._dtype, device="cpu")
            self._store_from(written, writer)
            self.invalidate()

    def copy_between_machines(self) -> None:
        """Brings this machine's copies of other machines' shards up to date. All ranks call it."""
        own = self.allocate(self._ranks.shard_length(self._layout.elements))
        self._shared.native.fetch(self._index, [(None, self._index)], span(own))
        self.wait_fetched()
        flat = self._ranks.gather(own, self._layout.elements)
        for rank in self._stream.holders.copied:
            self._store(flat, rank)

    def _place(self, values: Tensor) -> None:
        if not self._shared.is_resumed:
            self._store_from(self._layout.copy(values, "cpu", self._dtype), writer=0)

    def _surrender(self) -> Tensor:
        self.detach_casts()
        if self._shared.plan.offloads:
            self._copy_current(flat := self.memory.empty(self._layout.elements, self._dtype))
        else:
            self._forget_copies()
            flat = self._current().to(self.device)
        self.invalidate()
        self._written = self._alias = None
        return flat

    def _copy(self) -> Source:
        return park(self.read(), self.memory)

    def _read_unlent(self) -> Tensor:
        return self._current()

    def _take_raw_write(self, flat: Tensor) -> None:
        self._note_write(flat)
        self._commit_written()

    def _note_write(self, flat: Tensor) -> None:
        self._forget_copies()
        self._written = flat

    def _forget_copies(self) -> None:
        self._alias_is_current = False
        self._stream.cache.drop(self)

    def _commit_written(self) -> None:
        if self._written is None:
            return
        _card.follow(self._writer)
        self._written = self._written.cpu()
        if self._ranks.size == 1:
            self._store(self._written, self._ranks.rank)
            self._written = None
        elif same_bits(self._stored(), self._written):
            self._written = None

    def _current(self) -> Tensor:
        """The weights, without a place in the cache or in its record of the order."""
        return self._stored() if self._written is None else self._written

    def _copy_current(self, flat: Tensor) -> None:
        if self._written is None and flat.device == self.device:
            self.start_fetch(flat)
            self.wait_fetched()
        else:
            flat.copy_(self._current())

    def _stored(self) -> Tensor:
        self.start_fetch(flat := self.allocate())
        self.wait_fetched()
        return flat

    def _store_from(self, flat: Tensor, writer: int) -> None:
        self._ranks.broadcast(flat, writer)
        for rank in (self._ranks.rank, *self._stream.holders.copied):
            self._store(flat, rank)

    def _store(self, flat: Tensor, rank: int) -> None:
        shard = flat[self._ranks.shard(self._layout.elements, rank)].cpu()
        self._shared.native.write_weights(self._parts[rank][1], span(shard))

    def _new_alias(self) -> Alias:
        native, elements = self._shared.native, self._layout.elements
        address = native.weights_address(self._index) if self._ranks.size == 1 else None
        if address is not None:
            with torch.inference_mode(False):
                return ArenaAlias(native, self._index, address, elements, self._dtype)
        if self.device.type == "cuda" and not self._shared.plan.offloads:
            self._forget_copies()
            return Alias(self.allocate())
        return Alias(self.memory.empty_in_file(elements, self._dtype))

    def _take_alias_write(self, compare: bool = False) -> None:
        assert self._alias is not None
        if isinstance(self._alias, ArenaAlias):
            is_written, is_held = self._alias.report(False), self._alias.is_held()
            # A holder that has gone may have written through `.data`, which nothing records.
            if is_written or (self._was_held and not is_held):
                self.invalidate()
            self._was_held = is_held
            if is_held:
                self._alias.hand_out()
            return
        is_held = self._alias.is_held()
        # Only a comparison shows a write through `.data`; it is too slow to make at every read.
        if self._alias.take_write() or (
            (compare or not is_held)
            and self._alias_is_current
            and not same_bits(self._current(), self._alias.flat)
        ):
            self.invalidate()
            self._written = self._alias.flat.clone()
        if not is_held:
            self._alias = None
