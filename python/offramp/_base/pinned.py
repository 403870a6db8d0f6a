"""Pinned memory from PyTorch's allocator, for as long as that leaves some to the script.

The allocator keeps every block that it has pinned, for later tensors of the same size. So it is its
growth that is held to what the driver can spare.
"""

import threading
import weakref
from collections import Counter

import torch
from torch import Tensor

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.log import logger


def block_bytes(size_bytes: int) -> int:
    """What the allocator takes for a tensor of that size."""
    return 1 << max(size_bytes - 1, 0).bit_length()


class _Blocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: What the allocator may grow to, and the smallest block that it could not grow by.
        self._allowed_bytes, self._refused_bytes = 0, float("inf")
        #: By their size: our blocks that are in use, and the most that have been.
        self._used, self._most_used = Counter[int](), Counter[int]()

    def empty(self, size_bytes: int, device: torch.device) -> Tensor | None:
        """Bytes that are pinned for copies to and from `device`; None if there is no room."""
        block = block_bytes(size_bytes)
        with self._lock:
            if not self._may_grow_by(block, device):
                if self._used[block] >= self._most_used[block]:
                    return None
                # A freed block is handed out again only once its copies are over.
                torch.cuda.synchronize(device)
            try:
                flat = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # Another process has taken the room.
                self._allowed_bytes = 0
                self._refuse(block)
                return None
            self._count(block, 1)
            self._most_used[block] = max(self._most_used[block], self._used[block])
        weakref.finalize(flat.untyped_storage(), self._count, block, -1)
        return flat

    def give_back(self, device: torch.device) -> None:
        """Frees the blocks that the allocator has kept, since pages are about to take their RAM."""
        with self._lock:
            torch.cuda.synchronize(device)  # It keeps a block whose copies may not be over.
            internals.empty_pinned_cache()
            self._most_used = self._used.copy()

    def _count(self, block: int, change: int) -> None:
        self._used[block] += change

    def _may_grow_by(self, block: int, device: torch.device) -> bool:
        held_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
        if held_bytes + block > self._allowed_bytes and block < self._refused_bytes:
            if granted_bytes := _native.room_to_pin(device.index, held_bytes, block):
                self._allowed_bytes = held_bytes + granted_bytes
            else:
                self._refuse(block)
        return bool(held_bytes + block <= self._allowed_bytes)

    def _refuse(self, block: int) -> None:
        if self._refused_bytes == float("inf"):
            logger.warning(
                "the driver limits pinned memory, as WSL2's does. What is left stays free for data "
                "loaders, so some copies to and from the GPU are slower. Results are the same"
            )
        self._refused_bytes = min(self._refused_bytes, block)


_BLOCKS = _Blocks()
empty, give_back = _BLOCKS.empty, _BLOCKS.give_back
