"""A GPU's memory and streams, as PyTorch accounts for them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Counts(NamedTuple):
    """The state of PyTorch's allocator. All but `held_bytes` only ever grow."""

    held_bytes: int = 0
    allocated_bytes: int = 0
    #: What it has taken from the driver, and what it has given back.
    taken_bytes: int = 0
    returned_bytes: int = 0


def counts(device: torch.device) -> Counts:
    """Zeros on the CPU, and under an allocator that keeps no accounts."""
    if not has_caching_allocator(device):
        return Counts()
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return Counts(
        allocated["current"],
        allocated["allocated"],
        reserved["allocated"],
        reserved["freed"],
    )


def has_caching_allocator(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def capacity_bytes(device: torch.device) -> int:
    """What this process's tensors may take in all."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if not has_caching_allocator(device):
        return free_bytes
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes)


def room_bytes(device: torch.device) -> int:
    """What further tensors may take."""
    return capacity_bytes(device) - counts(device).held_bytes


def stream_of(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def follow(stream: torch.cuda.Stream | None) -> None:
    """Orders the current stream behind what is queued on `stream`."""
    if stream is not None and (current := torch.cuda.current_stream(stream.device)) != stream:
        current.wait_stream(stream)


def use_here(flat: Tensor, home: torch.cuda.Stream | None) -> bool:
    """Keeps memory that was allocated on `home` from being reused under the current stream's
    kernels. Returns whether that is another stream."""
    if home is None or (current := torch.cuda.current_stream(home.device)) == home:
        return False
    flat.record_stream(current)
    return True
