"""Memory whose address was handed out, as to a Triton kernel, which may or may not write to it.

The device keeps the memory for a while, and a copy beside it. Comparing the two there shows a write
without moving a byte across the bus.
"""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakMethod

import torch
from torch import Tensor

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.tensors import same_bits
from offramp._gate.lock import GATE_LOCK

#: More than one kernel has arguments, so that no address goes stale before its launch. On a card
#: that is short of room, a loan also ends once the call that asked for it has returned.
_KEPT = 16


@dataclass(eq=False)
class Loan:
    flat: Tensor
    #: None if there was no room for it.
    before: Tensor | None
    #: Called as the loan ends. Weak, so that it keeps no engine alive.
    on_end: "WeakMethod[Callable[[Loan], None]]"
    stream: torch.cuda.Stream | None = None
    #: From `internals.running_calls`; None if the script itself asked.
    asker: int | None = None

    @property
    def size_bytes(self) -> int:
        return self.flat.nbytes * (1 if self.before is None else 2)

    def take_write(self, read_unwritten: Callable[[], Tensor]) -> bool:
        """Whether a kernel has changed the memory since the last call."""
        card.follow(self.stream)
        if same_bits(self.flat, read_unwritten() if self.before is None else self.before):
            return False
        if self.before is not None:
            self.before.copy_(self.flat)
        return True


class Loans:
    """The latest loans on one device, oldest first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open: deque[Loan] = deque()
        self._capacity_bytes = card.capacity_bytes(device) if device.type == "cuda" else sys.maxsize

    def lend(
        self, loan: Loan | None, read: Callable[[], Tensor], on_end: Callable[[Loan], None]
    ) -> Loan:
        """Renews `loan`, or makes one of what `read` gives."""
        with GATE_LOCK:
            if loan is not None and loan in self._open:
                self._open.remove(loan)
            self._end_old_ones()
            if loan is None:
                with torch.inference_mode(False):  # Both may be written after the block.
                    flat = read()
                    has_room = self._size_bytes() + 2 * flat.nbytes <= self._capacity_bytes // 4
                    loan = Loan(flat, flat.clone() if has_room else None, WeakMethod(on_end))
            card.follow(loan.stream)
            loan.stream = card.stream_of(self._device)
            loan.asker = next(internals.running_calls(), None)
            self._open.append(loan)
            return loan

    def end_all(self) -> None:
        while self._open:
            self._end(self._open[0])

    def _end_old_ones(self) -> None:
        while len(self._open) >= _KEPT:
            self._end(self._open[0])
        if self._size_bytes() > self._capacity_bytes // 16:
            running = {None, *internals.running_calls()}
            for loan in [loan for loan in self._open if loan.asker not in running]:
                self._end(loan)
        if self._size_bytes() > self._capacity_bytes // 2:
            for loan in self._open:
                loan.before = None

    def _end(self, loan: Loan) -> None:
        self._open.remove(loan)
        # An owner that fails keeps its loan, and meets the failure itself. No other engine must.
        with suppress(OSError, RuntimeError):
            if (on_end := loan.on_end()) is not None:
                on_end(loan)

    def _size_bytes(self) -> int:
        return sum(loan.size_bytes for loan in self._open)


_BY_DEVICE: dict[torch.device, Loans] = {}


def loans_on(device: torch.device) -> Loans:
    return _BY_DEVICE.get(device) or _BY_DEVICE.setdefault(device, Loans(device))


def end_loans(device: torch.device) -> None:
    """For a moment at which no launch can be under way."""
    with GATE_LOCK:
        if device in _BY_DEVICE:
            _BY_DEVICE[device].end_all()
            del _BY_DEVICE[device]
