"""Memory whose address was handed out, as to a Triton kernel, which may or may not write to it.

A loan lasts until the next forward or step, and for as long as a tensor or an array lies over it.
One that a module asked for of its own weights may end as that returns, and so may that of a Triton
launch, or of a node of a backward.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from offramp import _native
from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.fingerprint import Watch
from offramp._gate.lock import GATE_LOCK


class Place:
    """Memory with a storage of its own, which can tell whether anyone else refers to it."""

    def __init__(self, flat: Tensor, shaped: Tensor | None = None) -> None:
        self.flat, self.shaped = flat, flat if shaped is None else shaped
        self._storage = flat.untyped_storage()
        self._id = internals.storage_id(flat)
        self._own = 0
        self._own = self.holders()

    def holders(self) -> int:
        return internals.users_of(self._id) + sys.getrefcount(self._storage) - self._own


class Loan:
    def __init__(self, place: Place, is_for_good: bool = False) -> None:
        self.place, self._stream = place, card.stream_of(place.flat.device)
        #: None until the memory has been filled.
        self.watch: Watch | None = None
        #: Whether the values have changed elsewhere since.
        self.is_stale = True
        #: The calls that have asked for it; None stands for the script.
        self.askers: set[object] = set()
        #: Whether it never ends, so that its address is always the same.
        self.is_for_good = is_for_good

    def use_here(self) -> None:
        if self._stream and card.use_here(self.place.flat, self._stream):
            card.follow(self._stream)
            self._stream = card.stream_of(self.place.flat.device)

    def note_values(self) -> None:
        """Hears that it has the newest values, and that their owner knows them."""
        self.watch, self.is_stale = Watch(self.place.flat), False

    def take_write(self) -> bool:
        """Whether a kernel has changed the memory since the last call."""
        card.follow(self._stream)
        is_idle = self.is_stale and None not in self.askers  # Its block refreshes it first.
        if self.watch is None or is_idle or not self.watch.is_written():
            return False
        self.watch = Watch(self.place.flat)
        if self.is_stale:
            raise RuntimeError(
                "a weight was written through an address from before its last update. Ask for "
                "data_ptr() again after each step"
            )
        return True


class Lender(Protocol):
    loan: Loan | None

    def end_loan(self) -> None: ...


_LENDERS: "weakref.WeakKeyDictionary[Lender, torch.device]" = weakref.WeakKeyDictionary()


def asker_of(source: object) -> object:
    """The running call that an address of these values is for."""
    if (launch := internals.running_launch()) is not None:
        return launch
    modules = internals.running_modules()
    for parameter in modules[0].parameters() if len(modules) > 1 else ():
        if getattr(vars(parameter).get("offramp_link"), "source", None) is source:
            return id(modules[0])
    return internals.running_operation()


def admit(lender: Lender, device: torch.device, size_bytes: int) -> None:
    """Makes room for a new loan, or raises."""
    is_gpu = device.type == "cuda"
    capacity_bytes = card.capacity_bytes(device) if is_gpu else _native.usable_ram_bytes() // 2
    if _lent_bytes(device) > capacity_bytes // 16:
        running = {None, internals.running_launch(), internals.running_operation()}
        running |= set(map(id, internals.running_modules()))
        for other, loan in _loans(device):
            if running.isdisjoint(loan.askers):
                _end(other)
    if (lent_bytes := _lent_bytes(device)) and lent_bytes + size_bytes > capacity_bytes * 3 // 4:
        raise RuntimeError(
            f"the addresses of {_native.format_bytes(lent_bytes)} of weights have been asked for "
            f"outside their modules, and no more fit on {device}. Each must hold until the next "
            "forward or step. Call engine.empty_partition_cache() whenever the kernels so far have "
            "been launched, or use PyTorch's operators"
        )
    _LENDERS[lender] = device


def end_loans(device: torch.device) -> None:
    """For a moment at which no launch can be under way."""
    with GATE_LOCK:
        for lender, _ in _loans(device):
            _end(lender)


def _loans(device: torch.device) -> Iterator[tuple[Lender, Loan]]:
    for lender, home in list(_LENDERS.items()):
        if lender.loan is None:
            del _LENDERS[lender]
        elif home == device:
            yield lender, lender.loan


def _lent_bytes(device: torch.device) -> int:
    return sum(loan.place.flat.nbytes for _, loan in _loans(device))


def _end(lender: Lender) -> None:
    # An owner that fails keeps its loan, and meets the failure itself. No other engine must.
    with suppress(OSError, RuntimeError):
        lender.end_loan()
