"""A GPU's memory and streams, as PyTorch accounts for them."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Counts(NamedTuple):
    """The state of PyTorch's allocator."""

    reserved_bytes: int = 0
    held_bytes: int = 0


def counts(device: torch.device) -> Counts:
    """Zeros on the CPU, and under an allocator that keeps no accounts."""
    if not has_caching_allocator(device):
        return Counts()
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return Counts(*(stats[key]["all"]["current"] for key in ("reserved_bytes", "allocated_bytes")))


def freed_bytes(device: torch.device) -> int:
    """Of all the tensors that have gone so far."""
    if not has_caching_allocator(device):
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["freed"])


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


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """Not `torch.cuda.Stream()`, which deals the same few streams out to everyone."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    assert handle.value is not None
    return torch.cuda.ExternalStream(handle.value, device)


_stream_apart = cache(new_stream)


class SideStream(torch.cuda.Stream):
    """For copies beside the compute. They read no weights, and whoever needs one waits for it."""


@cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Not `new_stream`, whose work takes turns with that of the default stream."""
    return SideStream(device)  # type: ignore[no-untyped-call]


def allocate_bytes(size_bytes: int, device: torch.device, is_apart: bool) -> Tensor:
    """Memory that lies apart is in a block that PyTorch, once it is freed, can give back whole but
    cannot cut up for others. One small activation in it would otherwise keep all of it."""
    if not is_apart:
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    with torch.cuda.stream(home := _stream_apart(device)):
        flat = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    use_here(flat, home)
    follow(home)  # `torch.empty` fills its result when algorithms must be deterministic.
    return flat
