"""Weights handed out as ordinary tensors, as by `state_dict()`, which the gate cannot watch."""

import torch
from torch import Tensor

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.tensors import span, tensor_at


class Alias:
    def __init__(self, flat: Tensor) -> None:
        self.flat = flat
        self._version = internals.version_of(flat)
        #: The users of the memory before it was handed out; None if nobody else holds it.
        self._own_users: int | None = None

    def hand_out(self) -> Tensor:
        if self._own_users is None:
            self._own_users = internals.storage_users(self.flat)
        return self.flat

    def is_held(self) -> bool:
        if self._own_users is not None and internals.storage_users(self.flat) <= self._own_users:
            self._own_users = None
        return self._own_users is not None

    def take_write(self) -> bool:
        """Whether it has been written since the last call."""
        version, self._version = self._version, internals.version_of(self.flat)
        return version != self._version


class ArenaAlias(Alias):
    """An alias of the engine's own copy, where a write lands before the engine can compare it."""

    def __init__(
        self, native: _native.Engine, index: int, address: int, elements: int, dtype: torch.dtype
    ) -> None:
        super().__init__(tensor_at(address, elements, dtype, native))
        self._native, self._index, self._address = native, index, address
        #: The weights before the writes that are not reported yet.
        self._before: Tensor | None = None
        self._is_written_by_holders = False

    def hand_out(self) -> Tensor:
        if self._own_users is None:
            self._native.set_weights_inherited(True)
        # A copy for every reader of state_dict() would double the model, so only writers pay.
        if self._is_written_by_holders:
            self.remember()
        return super().hand_out()

    def remember(self) -> None:
        if self._before is None and self.flat.dtype == torch.bfloat16:
            self._before = self.flat.clone()

    def report(self, written_through_gate: bool) -> bool:
        """Tells the engine of any write, and returns whether there was one."""
        written = self.take_write() or written_through_gate
        if self.flat.numel() and self.flat.data_ptr() != self._address:
            # Sending it to another process has moved it to shared memory, away from the engine.
            home = tensor_at(self._address, self.flat.numel(), self.flat.dtype, self._native)
            Alias.__init__(self, home.copy_(self.flat))
        if written:
            self._is_written_by_holders |= not written_through_gate
            self._native.note_overwrite(
                self._index, None if self._before is None else span(self._before)
            )
        self._before = None
        return written
