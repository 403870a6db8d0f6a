"""The RAM that the engines of this process hold, and the place of any further copy of a tensor."""

import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offramp import _native
from offramp._base import pinned
from offramp._base.heap import collect_dropped_engines
from offramp._base.log import logger
from offramp._base.tensors import Layout, tensor_at
from offramp._base.vault import Place, Vault

#: A tensor below the first, or of a model below the second, is not worth a file.
_SMALL_TENSOR_BYTES, _SMALL_MODEL_BYTES = 64 << 10, 16 << 20


class _Claim(NamedTuple):
    memory: "HostMemory"
    size_bytes: int


#: By their engines, oldest first.
_CLAIMS: "weakref.WeakKeyDictionary[object, _Claim]" = weakref.WeakKeyDictionary()


class HostMemory:
    """One engine's view of the budget. Engines with the same `cap_bytes` share it."""

    #: The copies in RAM, of all engines.
    _copied_bytes = 0

    def __init__(
        self,
        cap_bytes: int | None = None,
        folder: str | None = None,
        model_bytes: int = _SMALL_MODEL_BYTES,
        ranks_on_machine: int = 1,
        state_folders: Sequence[str] = (),
    ) -> None:
        self._cap_bytes, self._ranks = cap_bytes, ranks_on_machine
        # Not /tmp, which is RAM on many systems.
        self._folder = os.path.abspath(folder or os.environ.get("TMPDIR") or "/var/tmp")
        self._model_bytes = model_bytes
        self._machine_bytes = _native.usable_ram_bytes() // ranks_on_machine
        self._has_warned, self._wants_state_on_disk = False, bool(state_folders)
        self.vault = Vault([os.path.abspath(one) for one in state_folders] or [self._folder])

    @classmethod
    def of_latest_engine(cls) -> "HostMemory":
        """For a copy of a tensor whose engine is not known."""
        return cls.latest() or cls()

    @staticmethod
    def latest() -> "HostMemory | None":
        return next((claim.memory for claim in reversed(list(_CLAIMS.values()))), None)

    def held_by_others(self) -> tuple[int, int]:
        """The bytes of the other engines: of all, and of those with this cap."""
        all_bytes, under_cap_bytes = self._held(but=self)
        if under_cap_bytes or all_bytes > self._machine_bytes // 16:
            collect_dropped_engines()
        return self._held(but=self)

    def claim(self, engine: object, size_bytes: int) -> None:
        _CLAIMS[engine] = _Claim(self, size_bytes)

    def release(self, engine: object) -> None:
        _CLAIMS.pop(engine, None)

    def lift_cap(self) -> None:
        """The cap ends with its engine, and then only the machine limits copies."""
        self._cap_bytes = None

    def empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        """For a copy that will be used again: in RAM while the budget has room, else in a file."""
        if self.has_ram_for(elements * dtype.itemsize):
            return _in_ram(elements, dtype)
        return self.empty_in_file(elements, dtype)

    def copy(self, values: Tensor) -> Tensor:
        """Their elements, flat and in their own order, in memory from `empty`."""
        flat = self.empty(values.numel(), values.dtype)
        Layout(values).shaped(flat).copy_(values.detach())
        return flat

    def empty_in_file(self, elements: int, dtype: torch.dtype) -> Tensor:
        """For a copy that is about to be saved, and so gains nothing from RAM."""
        size_bytes = elements * dtype.itemsize
        is_small = self._model_bytes < _SMALL_MODEL_BYTES or size_bytes < _SMALL_TENSOR_BYTES
        if is_small or (self.has_ram_for(size_bytes) and self._would_crowd_the_drive(size_bytes)):
            return _in_ram(elements, dtype)
        try:
            scratch = _native.Scratch(self._folder, size_bytes)
        except OSError as cause:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("a copy of the model goes to RAM, beyond the budget: %s", cause)
            return _in_ram(elements, dtype)
        with torch.inference_mode(False):
            return tensor_at(scratch.address(), elements, dtype, scratch)

    def pinned(self, size_bytes: int, device: torch.device) -> Tensor:
        """Bytes in RAM, whatever the budget says, which are pinned if the driver can spare them."""
        with torch.inference_mode(False):
            flat = pinned.empty(size_bytes, device)
        return _in_ram(size_bytes, torch.uint8) if flat is None else _counted(flat)

    def place_for_state(self, size_bytes: int) -> Place | None:
        """None if it belongs in RAM. As in the engine, a cap keeps state there while it fits."""
        is_sent = self._wants_state_on_disk and self._cap_bytes is None
        is_on_disk = is_sent or not self.has_ram_for(size_bytes)
        return self.vault.reserve(size_bytes) if is_on_disk and size_bytes else None

    def has_ram_for(self, size_bytes: int) -> bool:
        all_bytes, under_cap_bytes = self._held()
        room_bytes = self._machine_bytes - all_bytes
        if self._cap_bytes is not None:
            room_bytes = self._cap_bytes // self._ranks - under_cap_bytes
        return HostMemory._copied_bytes + size_bytes <= room_bytes

    def _would_crowd_the_drive(self, size_bytes: int) -> bool:
        """The save itself may be going to the same one."""
        free_bytes = _native.free_bytes(self._folder)
        return free_bytes is not None and free_bytes < size_bytes + self._model_bytes

    def _held(self, but: "HostMemory | None" = None) -> tuple[int, int]:
        claims = [claim for claim in list(_CLAIMS.values()) if claim.memory is not but]
        sharing = [c for c in claims if self._cap_bytes and c.memory._cap_bytes == self._cap_bytes]
        return sum(c.size_bytes for c in claims), sum(c.size_bytes for c in sharing)


def _in_ram(elements: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return _counted(torch.empty(elements, dtype=dtype, device="cpu"))


def _counted(flat: Tensor) -> Tensor:
    _count_copied(flat.nbytes)
    weakref.finalize(flat.untyped_storage(), _count_copied, -flat.nbytes)
    return flat


def _count_copied(size_bytes: int) -> None:
    HostMemory._copied_bytes += size_bytes
