"""Weights that the device fetches when it needs them, from this rank's engine and its peers'.

A streamed weight's state is where its newest values are, which `Newest` says:

    write     through the gate, a raw pointer or a copied entry    any -> WRITTEN
    commit    a write to another weight, a step, a save, or a      WRITTEN -> STORED, or PRIVATE
              read of `state_dict()` or of the optimizer's state
    publish   the ranks merge their writes                         any -> STORED

Only STORED weights are fetched with their block. A loan of raw memory is newer still until it ends,
and is then a write or nothing. Beside that, `Entry` says what the ordinary tensor is that
`state_dict()` handed out. Its holder writes unseen: into the stored weights themselves if it is
LIVE. So while it is held, reads come from it and not from the cache, and a commit compares it.
"""

from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.fingerprint import Watch
from offramp._base.tensors import Layout, outside_inference, same_bits
from offramp._gate.aliases import Alias, ArenaAlias
from offramp._gate.lazy import Snapshot, Source
from offramp._gate.loans import Loan, Place, admit, asker_of
from offramp._gate.lock import GATE_LOCK
from offramp._gate.off_device import OffDevice, park, park_copy
from offramp._params.block import Block, Stage
from offramp._params.stored import StoredWeights
from offramp._params.weights import Weights, WeightSet
from offramp._ranks.holders import Holders


class Newest(Enum):
    STORED = auto()
    #: In a copy, which may be on the device, and which the engine has not heard of.
    WRITTEN = auto()
    #: In a copy on the CPU until the ranks agree on it. If each stored its own at once,
    #: `p.mul_(2)` on all would be applied to the weights that they share several times.
    PRIVATE = auto()


class Entry(Enum):
    NONE = auto()
    #: The engine's own memory.
    LIVE = auto()
    #: The same, since nobody has been seen to hold it any more.
    LEFT = auto()
    #: A copy that had the newest values when it was last looked at.
    CURRENT = auto()
    #: A copy, from a change to the weights until `expose` gives it the new values.
    STALE = auto()


_HELD = (Entry.LIVE, Entry.CURRENT)
#: The asker of a loan that ends as its block closes.
BY_BLOCK = -1
#: A script that reads less than this part of a block, outside any pass, does not need the rest.
_LONE_SHARE = 16


class StreamedWeights(Weights, OffDevice):
    #: Only while the newest values are not STORED.
    _written: Tensor
    #: Only while there is an entry.
    _alias: Alias

    def __init__(
        self,
        holders: Holders,
        weight_set: WeightSet,
        index: int,
        parameter: Tensor,
        layout: Layout,
        dtype: torch.dtype,
    ) -> None:
        self.cache, self.tenant = weight_set.cache, weight_set.tenant
        self.device, self.memory = weight_set.connection.device, weight_set.memory
        self.stored = StoredWeights(weight_set.connection, holders, index, layout, dtype)
        #: Weak, since it refers to these. It lives as long as any of the model's parameters.
        self.block: Callable[[], Block | None] = lambda: None
        #: Its place among the block's members.
        self.at = 0
        self._newest, self._entry = Newest.STORED, Entry.NONE
        super().__init__(weight_set, index, parameter, layout, dtype)

    @property
    def is_written(self) -> bool:
        return self._newest is not Newest.STORED

    @property
    def is_apart(self) -> bool:
        # A small weight's loan gets new values from the slot, since a fetch of its own would wait.
        is_lent = (loan := self.loan) is not None and not (loan.is_for_good and loan.is_stale)
        return is_lent or self._newest is not Newest.STORED or self._entry in _HELD

    @property
    def watch(self) -> Watch | None:
        return None if self.loan is None or self.loan.is_stale else self.loan.watch

    def read(self) -> Tensor:
        with GATE_LOCK:
            if (place := self._place_in_open_block()) is not None:
                return place.flat.detach()
            block = self.block()
            if block is not None and not (self.loan or self.is_apart) and self._comes_with(block):
                self.cache.enter(self.tenant, [block.number])
                flat = block.places[self.at].flat.detach()
                self.cache.leave([block.number])
                return flat
            self._settle_block()
            if (own := self._read_loan()) is None and (
                own := self._read_entry_or_written()
            ) is None:
                return self.stored.fetch(self.cache.allocate(self.stored.allocate))
            return own

    def real(self, is_needed: bool) -> Tensor:
        if self._entry is not Entry.NONE or self._newest is Newest.WRITTEN or self.assigned:
            self._catch_up()
            self._commit_written()
        if not self.stored.is_small and (block := self.block()) and self.at not in block.stale:
            return block.places[self.at].shaped
        return self._lend_newest(BY_BLOCK).place.shaped

    def lend_place(self, place: Place) -> None:
        """Hears that something has kept the memory that it had in its block."""
        admit(self, self.device, 0)
        self.loan = Loan(place)
        self.loan.askers.add(BY_BLOCK)
        self.loan.note_values()
        self._leave_block()

    def copy_into(self, flat: Tensor) -> None:
        with GATE_LOCK:
            self.commit()
            self._copy_newest(flat)

    def begin_write(self, only_scales: bool) -> Tensor:
        self.detach_casts()
        flat = self.read()
        if (block := self.block()) is not None and block.stage is not Stage.OPEN:
            self._settle_block()  # Its verdict is on what came before this write.
        self._note_write(flat)
        return flat

    def end_write(self, flat: Tensor) -> None:
        # An operator that writes several weights may have had this one committed meanwhile.
        self._note_write(flat)
        if self.loan is not None and flat is self.loan.place.flat:
            self.loan.note_values()
        super().end_write(flat)
        if self._entry is not Entry.NONE:
            self.expose()

    def expose(self, raw: bool = False) -> Tensor:
        with GATE_LOCK:
            if raw and (place := self._place_in_open_block()) is not None:
                return place.flat.detach()
            if raw:
                return self._lend_newest(asker_of(self)).place.flat
            self.commit()
            if self._entry is Entry.NONE:
                self._open_entry()
            if isinstance(self._alias, ArenaAlias):
                self._entry = Entry.LIVE
                self._connection.native.wait_weights(self._index)
                self._drop_copies()  # The holder may write through `.data`, which nothing records.
                return self._hand_out_arena(self._alias)
            self._refresh_entry()
            self._leave_block()
            return self._alias.hand_out()

    def adopt(self, copy: Tensor) -> Tensor:
        if copy.is_cuda and not self._set.plan.parks_copies:
            return copy
        host = self.memory.copy(copy)
        if copy.is_cuda:
            return park_copy(copy, Snapshot(host), self.memory)
        copy.data = Layout(copy).shaped(host)
        return copy

    def is_exposed(self) -> bool:
        return self._has_held_entry() or (self.loan is not None and self.loan.place.holders() > 0)

    def refresh(self) -> None:
        with GATE_LOCK:
            if self._has_held_entry():
                self.expose()
            if self.loan is not None and (None in self.loan.askers or self.loan.place.holders()):
                self._read_loan()

    def commit(self) -> None:
        with GATE_LOCK:
            self._settle_block()
            self._collect_raw_write()
            if self._entry is not Entry.NONE:
                self._take_entry_write(compare=True)
            self._commit_written()

    def prepare_for_change(self) -> None:
        self.detach_casts()

    def invalidate(self) -> None:
        super().invalidate()
        self._drop_copies()
        self._forget_old_bits()

    def rehome(self) -> None:
        if self._entry is Entry.NONE or not isinstance(self._alias, ArenaAlias):
            return
        if not self._alias.is_held():
            self._close_entry()
        elif (moved := self._open_arena()) is not None:
            self._alias.move_to(moved)
        else:  # They have gone to disk, and what the holders have is now a copy.
            self._leave_arena(self._alias)
            self._alias, self._entry = self._alias.as_plain(), Entry.CURRENT

    def overlay_writes(self, masters: Tensor) -> None:
        if self.is_written:
            is_unchanged = self._written == self.stored.fetch().cpu()
            masters.copy_(torch.where(is_unchanged, masters, self._written))

    def publish(self, writers: list[int]) -> None:
        """Makes these ranks' writes everyone's, and drops the others'. All ranks must be idle."""
        own = self._written if self.is_written else None
        written = self.stored.merge(own, writers, self.name) if writers else None
        if self._take_written() is not None or writers:
            self._drop_copies()
        if written is not None:
            self.stored.store(written)
            if self._entry is Entry.STALE:
                self._alias.flat.copy_(written)
                self._alias.take_write()
                self._entry = Entry.CURRENT

    def _place(self, values: Tensor) -> None:
        if not self._connection.is_resumed:
            self._connection.ranks.broadcast(
                flat := self._layout.copy(values, "cpu", self.dtype), 0
            )
            self.stored.store(flat)

    def _surrender(self) -> Tensor:
        self.detach_casts()
        home = torch.device("cpu") if self._set.plan.offloads else self.device
        self.commit()
        if self._has_held_entry() and self._alias.flat.device == home:
            flat = self.expose()  # Its holders go on sharing the weights' memory.
            if isinstance(self._alias, ArenaAlias):
                self._leave_arena(self._alias)
        elif self.is_exposed() and self.loan is not None and self.device == home:
            flat = self.read()
        elif self._set.plan.offloads:
            self._copy_newest(flat := self.memory.empty(self._layout.elements, self.dtype))
        else:
            self._forget_copies()
            flat = self._read_unlent().to(self.device)
        self._drop_copies()
        self._take_written()
        self._close_entry()
        self.loan = None
        return flat

    def _copy(self) -> Source:
        return park(self.read(), self.memory)

    def _leave_entry(self) -> None:
        if self.loan is not None and self.loan.place.holders():
            self.commit()
            self.loan = None
            self._leave_block()
        if self._has_held_entry():
            self.commit()
            if isinstance(self._alias, ArenaAlias):
                self._leave_arena(self._alias)
            self._close_entry()
            # A private write may be the entry's own memory, which is now its holders'.
            self._drop_copies()
            if self.is_written:
                self._written = outside_inference(self._written.clone)

    def _has_held_entry(self) -> bool:
        return self._entry is not Entry.NONE and self._alias.is_held()

    def _catch_up(self) -> None:
        if self.assigned is not None:
            self.assigned.check(thoroughly=False)
        if self._entry is not Entry.NONE:
            self._take_entry_write()

    def _place_in_open_block(self) -> Place | None:
        self._catch_up()
        if (block := self.block()) is None or block.stage is not Stage.OPEN:
            return None
        if self.stored.is_small:
            return self._lend_newest(BY_BLOCK).place
        block.arrive()
        return None if self.at in block.stale else block.places[self.at]

    def _comes_with(self, block: Block) -> bool:
        if block.stage is Stage.OPEN:
            return False
        is_lone = self.stored.size_bytes * _LONE_SHARE < block.size_bytes and block.needs_filling()
        return not is_lone or internals.backward_id() != -1 or bool(internals.running_modules())

    def _settle_block(self) -> None:
        if (block := self.block()) is not None and self.at not in block.stale:
            outside_inference(block.settle)

    def _leave_block(self) -> None:
        if (block := self.block()) is not None:
            self.cache.note_stale(block, self.at)

    def _lend_newest(self, asker: object) -> Loan:
        if self.loan is None or self._entry in _HELD:
            if self.loan or not (self.stored.is_small and asker == BY_BLOCK):
                self.commit()
            if self.loan is not None:  # The entry's holder may have written unseen.
                self.loan.is_stale = True
            elif self.stored.is_small:
                self.loan = Loan(self._new_place(), is_for_good=True)
            else:
                self._leave_block()
        return self._lend(asker, self.stored.size_bytes)

    def _new_place(self) -> Place:
        return self.cache.allocate(self.stored.new_place)

    def _fill_loan(self, flat: Tensor) -> None:
        block = self.block()
        if block is not None and block.stage is Stage.OPEN and self.at not in block.stale:
            block.arrive()
            flat.copy_(block.places[self.at].flat)
        else:
            self._copy_newest(flat)
        if block is not None:
            block.stale.add(self.at)

    def _read_entry_or_written(self) -> Tensor | None:
        if self._entry is Entry.CURRENT:
            return self._alias.flat.to(self.device)
        if self._newest is not Newest.STORED:
            card.follow(self._writer)
            if self._written.is_cuda:
                card.use_here(self._written, self._writer)
            return self._written.to(self.device)
        if self._entry is Entry.LIVE:
            self._connection.native.wait_weights(self._index)
            return self._alias.flat.to(self.device, copy=True)
        return None

    def _refresh_entry(self) -> None:
        self._copy_newest(self._alias.flat)
        self._alias.take_write()
        self._entry = Entry.CURRENT

    def _drop_copies(self) -> None:
        self.detach_casts()
        self._forget_copies()

    def _forget_old_bits(self) -> None:
        if self._entry is not Entry.NONE and isinstance(self._alias, ArenaAlias):
            self._alias.before = None

    def _read_unlent(self) -> Tensor:
        return self._written if self.is_written else self.stored.fetch()

    def _copy_newest(self, flat: Tensor) -> None:
        if not self.is_written and flat.device == self.device:
            self.stored.fetch(flat)
        else:
            flat.copy_(self._read_unlent())

    def take_raw_write(self, flat: Tensor) -> None:
        self._note_write(flat)
        self._commit_written()
        if self._entry is Entry.STALE:
            self._refresh_entry()

    def _note_write(self, flat: Tensor) -> None:
        self._forget_copies(but=flat)
        self._newest, self._written = Newest.WRITTEN, flat

    def _commit_written(self) -> None:
        if self._newest is not Newest.WRITTEN:
            return
        card.follow(self._writer)
        self._written = outside_inference(self._written.cpu)
        if self._connection.ranks.size == 1:
            self.stored.store(self._written)
            self._forget_old_bits()
        elif not same_bits(self.stored.fetch(), self._written):
            self._newest, self._written = Newest.PRIVATE, self.memory.copy(self._written)
            return
        self._take_written()

    def _take_written(self) -> Tensor | None:
        self._newest = Newest.STORED
        written: Tensor | None = vars(self).pop("_written", None)
        return written

    def _forget_copies(self, but: Tensor | None = None) -> None:
        if self._entry is Entry.CURRENT:
            self._entry = Entry.STALE
        if self.loan is not None and but is not self.loan.place.flat:
            self.loan.is_stale = True
        block = self.block()
        if but is None or block is None or not block.note_write(self.at, but):
            self._leave_block()

    def _open_entry(self) -> None:
        arena = self._open_arena() if self._connection.ranks.size == 1 else None
        if arena is not None:
            self._alias = arena
        elif self.device.type == "cuda" and not self._set.plan.offloads:
            self._forget_copies()
            self._alias = Alias(self.cache.allocate(self.stored.allocate))
        else:
            self._alias = Alias(self.memory.empty_in_file(self._layout.elements, self.dtype))
        self._entry = Entry.STALE if arena is None else Entry.LIVE

    def _close_entry(self) -> None:
        self._entry = Entry.NONE
        vars(self).pop("_alias", None)

    def _take_entry_write(self, compare: bool = False) -> None:
        alias = self._alias
        if isinstance(alias, ArenaAlias):
            is_held = alias.is_held()
            if compare or not is_held or alias.has_new_version():
                is_written = alias.report(self._connection.native, self._index, False)
                # A holder that has gone may have written through `.data`, which nothing records.
                if is_written or (self._entry is Entry.LIVE and not is_held):
                    self._drop_copies()
            self._entry = Entry.LIVE if is_held else Entry.LEFT
            if is_held:
                alias.hand_out()
            return
        is_held = alias.is_held()
        # Only a comparison shows a write through `.data`; it is too slow to make at every read.
        if alias.take_write() or (
            (compare or not is_held)
            and self._entry is Entry.CURRENT
            and not same_bits(self._read_unlent(), alias.flat)
        ):
            self._drop_copies()
            self._note_write(outside_inference(alias.flat.clone))
            self._entry = Entry.CURRENT
        if not is_held:
            self._close_entry()
