"""The RAM that the engines of this process hold, and the place of any further copy of a tensor."""

import os
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offramp import _native
from offramp._base import pinned
from offramp._base.heap import collect_dropped_engines
from offramp._base.log import logger
from offramp._base.tensors import Layout, tensor_at
from offramp._native import format_bytes

#: A tensor below the first, or of a model below the second, is not worth a file.
_SMALL_TENSOR_BYTES, _SMALL_MODEL_BYTES = 64 << 10, 16 << 20


class _Claim(NamedTuple):
    memory: "HostMemory"
    size_bytes: int

    @property
    def held_bytes(self) -> int:
        return self.size_bytes + self.memory.awaited_bytes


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
        self._sends_state = bool(state_folders) and cap_bytes is None
        self._has_warned = self._has_told_of_copies = False
        named = [os.path.abspath(one) for one in state_folders or ([folder] if folder else [])]
        #: None if the config names no folder. Nothing that a step rewrites goes to disk then.
        self.blobs = _native.Blobs(named[0], named[1:]) if named else None
        self.blob_folders, self._announced_bytes = named, 0
        #: By their bytes, the tensors of an optimizer's own state that RAM is kept for.
        self._awaited: Counter[int] = Counter()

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

    def claimed_bytes(self) -> int:
        return sum(claim.size_bytes for claim in list(_CLAIMS.values()) if claim.memory is self)

    def lift_cap(self) -> None:
        """The cap ends with its engine, and then only the machine limits copies."""
        self._cap_bytes = None

    def empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        """For a copy that will be used again: in RAM while the budget has room, else in a file."""
        if self.has_ram_for(elements * dtype.itemsize):
            return _in_ram(elements, dtype)
        flat = self.empty_in_file(elements, dtype)
        if not self._has_told_of_copies and not flat.untyped_storage().resizable():
            self._has_told_of_copies = True
            logger.info(
                "the job's RAM is full, so copies of weights and gradients that the script keeps "
                "are written to %s",
                self._folder,
            )
        return flat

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

    def plan_state(self, sizes: Sequence[int], beside_bytes: int) -> None:
        """Keeps RAM or disk for the tensors that a script's own optimizer will make, beside an
        engine that is not claimed yet. As in the engine, a cap keeps state in RAM while it fits."""
        room_bytes = 0 if self._sends_state else self._room_bytes() - beside_bytes
        in_ram: list[int] = []
        on_disk: list[int] = []
        for size_bytes in filter(None, sizes):
            (in_ram if (fits := size_bytes <= room_bytes) else on_disk).append(size_bytes)
            room_bytes -= size_bytes * fits
        if on_disk:
            blobs = self._blobs_for("the optimizer's own state", sum(sizes), beside_bytes)
            blobs.set_aside(on_disk, self._ranks)
        self._awaited.update(in_ram)

    @property
    def awaited_bytes(self) -> int:
        return sum(size_bytes * count for size_bytes, count in self._awaited.items())

    def place_state(self, elements: int, dtype: torch.dtype) -> "Tensor | _native.Blob":
        if self._awaited[size_bytes := elements * dtype.itemsize]:
            self._awaited[size_bytes] -= 1
            return _in_ram(elements, dtype)
        if not size_bytes or (not self._sends_state and self.has_ram_for(size_bytes)):
            return _in_ram(elements, dtype)
        return self.blob("the optimizer's own state", size_bytes)

    def blob(self, what: str, size_bytes: int) -> _native.Blob:
        """Room on disk for `what`, which has none in RAM."""
        return self._blobs_for(what, size_bytes).make(size_bytes)

    def blob_bytes(self) -> tuple[int, int, int]:
        """The room that blobs take, and what was read and written of them."""
        return (0, 0, 0) if self.blobs is None else self.blobs.usage()

    def announce_blobs(self, what: str) -> None:
        """Tells of the room on disk that has been taken since the last call, if any has."""
        if added_bytes := (taken_bytes := self.blob_bytes()[0]) - self._announced_bytes:
            more = " more" if self._announced_bytes else ""
            self._announced_bytes, folders = taken_bytes, ", ".join(self.blob_folders)
            logger.info(
                "%s%s on disk in %s hold %s", format_bytes(added_bytes), more, folders, what
            )

    def _blobs_for(self, what: str, size_bytes: int, beside_bytes: int = 0) -> _native.Blobs:
        if self.blobs is not None:
            return self.blobs
        owner, remedy = "offramp.host_memory allows", "Raise it, or set"
        if self._cap_bytes is None:
            owner, remedy = "the machine has for training", "Set"
        left, whole = max(self._room_bytes() - beside_bytes, 0), self._whole_bytes()
        raise MemoryError(
            f"there is no RAM for {format_bytes(size_bytes)} of {what}: {format_bytes(left)} are "
            f"left of the {format_bytes(whole)} that {owner}{' a rank' * (self._ranks > 1)}. "
            f"Activations, state and copies hold {format_bytes(HostMemory._copied_bytes)} so far. "
            f'{remedy} zero_optimization.offload_optimizer.device to "nvme"'
        )

    def has_ram_for(self, size_bytes: int) -> bool:
        return size_bytes <= self._room_bytes()

    def _whole_bytes(self) -> int:
        return self._machine_bytes if self._cap_bytes is None else self._cap_bytes // self._ranks

    def _room_bytes(self) -> int:
        held_bytes = self._held()[self._cap_bytes is not None]
        return self._whole_bytes() - held_bytes - HostMemory._copied_bytes

    def _would_crowd_the_drive(self, size_bytes: int) -> bool:
        """The save itself may be going to the same one."""
        free_bytes = _native.free_bytes(self._folder)
        return free_bytes is not None and free_bytes < size_bytes + self._model_bytes

    def _held(self, but: "HostMemory | None" = None) -> tuple[int, int]:
        claims = [claim for claim in list(_CLAIMS.values()) if claim.memory is not but]
        sharing = [c for c in claims if self._cap_bytes and c.memory._cap_bytes == self._cap_bytes]
        return sum(c.held_bytes for c in claims), sum(c.held_bytes for c in sharing)


def _in_ram(elements: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return _counted(torch.empty(elements, dtype=dtype, device="cpu"))


def _counted(flat: Tensor) -> Tensor:
    _count_copied(flat.nbytes)
    weakref.finalize(flat.untyped_storage(), _count_copied, -flat.nbytes)
    return flat


def _count_copied(size_bytes: int) -> None:
    HostMemory._copied_bytes += size_bytes
