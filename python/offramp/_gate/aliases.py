"""Ordinary tensors that the gate cannot watch: those of `state_dict()`."""

import weakref

import torch
from torch import Tensor

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.tensors import same_bits, span, tensor_at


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

    def has_new_version(self) -> bool:
        return self._version != internals.version_of(self.flat)

    def take_write(self) -> bool:
        """Whether it has been written since the last call."""
        version, self._version = self._version, internals.version_of(self.flat)
        return version != self._version


class ArenaAlias(Alias):
    """An alias of the engine's own copy, where a write lands before the engine can compare it."""

    def __init__(
        self, arena: _native.Arena, offset_bytes: int, elements: int, dtype: torch.dtype
    ) -> None:
        self._arena, self._address = arena, arena.address() + offset_bytes
        with torch.inference_mode(False):
            super().__init__(tensor_at(self._address, elements, dtype, arena))
        #: The weights before the writes that are not reported yet.
        self.before: Tensor | None = None
        self.is_written_by_holders = False

    def hand_out(self) -> Tensor:
        if self._own_users is None:
            self._arena.set_inherited(True)
        return super().hand_out()

    def report(self, native: _native.Engine, index: int, written_through_gate: bool) -> bool:
        """Tells the engine of any write, and returns whether there was one."""
        if self.flat.numel() and self.flat.data_ptr() != self._address:
            # Sending it to another process has moved it to shared memory, away from the engine.
            written_through_gate |= self.take_write()
            home = tensor_at(self._address, self.flat.numel(), self.flat.dtype, self._arena)
            Alias.__init__(self, home.copy_(self.flat))
        written = self.take_write() or written_through_gate
        if not written and self.before is not None:  # A write through `.data` has no version.
            written = not same_bits(self.before, self.flat)
        if written:
            self.is_written_by_holders |= not written_through_gate
            native.note_overwrite(index, None if self.before is None else span(self.before))
        if not self.is_held():
            self.before = None
        elif written and self.before is not None:
            self.before.copy_(self.flat)
        return written

    def leave_to_holders(self, copy: Tensor) -> None:
        """Its holders get `copy`'s memory in place of the engine's."""
        internals.exchange_memory(self.flat, copy)
        # Raw pointers, such as NumPy's, stay behind, and must not dangle.
        weakref.finalize(self.flat.untyped_storage(), lambda _: None, self._arena)

    def as_plain(self) -> Alias:
        plain = Alias(self.flat)
        plain._own_users = self._own_users
        return plain

    def move_to(self, other: "ArenaAlias") -> None:
        """Takes its holders along to the same weights in another arena."""
        self.leave_to_holders(other.flat)
        self._arena, self._address = other._arena, other._address
