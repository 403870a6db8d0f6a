"""Steers and questions the simulated card. It is importable under `gpu/double/on-card`."""

import ctypes
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from simulated_card import _machine


class Row(NamedTuple):
    """One piece of work, or one wait of the host. Times are those of `time.monotonic`."""

    #: "kernel", "h2d", "d2h", "d2d", "collective" or "wait".
    kind: str
    #: The kernel, the collective or the waiting call; for the bus, "pinned" or "pageable".
    what: str
    #: As `torch.cuda.Stream.cuda_stream` has it.
    stream: int
    thread: str
    queued: float
    start: float
    end: float
    bytes: int


class WaitSite(NamedTuple):
    """All the waits of Offramp's Rust that use one function of the driver on one stream."""

    call: str
    #: Its own streams count from 0, as it creates them. None stands for all of PyTorch's.
    stream: int | None


def resize(mib: int) -> None:
    """Sets the size of every card. What is allocated stays, even if it no longer fits.

    PyTorch reads `total_memory` once, so that and its memory fraction keep to the first size.
    """
    if mib <= 0:
        raise ValueError(f"a card cannot have {mib} MiB")
    _machine.resize(mib << 20)


def spill(enabled: bool) -> None:
    """Switches WSL2's driver on or off. It refuses no allocation on a card, but puts in RAM what
    does not fit, and then reports 0 bytes free."""
    _machine.spill(enabled)


def spilled_bytes() -> int:
    """The most that has lain beyond any one card since the last call of `spill`."""
    return int(_machine.spilled_bytes())


def limit_pinning(mib: int) -> None:
    """Makes the driver refuse to pin more than that in all, as WSL2's does."""
    if mib < 0:
        raise ValueError(f"pinning cannot be limited to {mib} MiB")
    _machine.limit_pinning(mib << 20)


def faults() -> list[str]:
    """The races and misuses since the last call. Those that nobody takes fail the process."""
    return list(json.loads(_machine.take_faults()))


def resident_bytes() -> int:
    """How much of this process's RSS is the memory of its cards."""
    return int(_machine.resident_bytes())


def bus(gb_per_second: float = 0, latency_us: float = 0) -> None:
    """Sets the time that copies take in each direction. A rate of 0 is no limit."""
    _machine.set_bus(gb_per_second * 1e9, latency_us * 1e-6)


def compute(
    launch_us: float = 0, flops: float = 0, bytes_per_second: float = 0, skip_matmuls: bool = False
) -> None:
    """Sets the time that kernels take. A rate of 0 is no limit.

    Only matrix products and attention count against `flops`. With `skip_matmuls` they still take
    that time, but return a constant.
    """
    _machine.set_compute(launch_us * 1e-6, flops, bytes_per_second, skip_matmuls)


@contextmanager
def trace() -> Iterator[list[Row]]:
    """Gives a list that holds all the work and waits of the block once it has ended."""
    rows: list[Row] = []
    _machine.start_trace()
    try:
        yield rows
    finally:
        rows.extend(Row(**row) for row in json.loads(_machine.take_trace()))


def kernel(
    name: str, reads: Sequence[tuple[int, int]] = (), writes: Sequence[tuple[int, bytes]] = ()
) -> list[bytes]:
    """Plays a kernel that gets raw addresses, as Triton's do, on the current stream.

    It reads each (address, length), then writes each (address, bytes), and returns what it read.
    """
    import torch

    def locate(address: int, length: int) -> int:
        if (place := _machine.locate(address, length)) is None:
            raise RuntimeError(f"CUDA error: an illegal memory access was encountered, in {name}")
        return int(place)

    stream = torch.cuda.current_stream()
    _machine.begin_kernel(stream.device_index, stream.cuda_stream)
    seen = [ctypes.string_at(locate(at, length), length) if length else b"" for at, length in reads]
    for address, content in writes:
        if content:
            ctypes.memmove(locate(address, len(content)), content, len(content))
    accesses = [_machine.Access(address, length, False) for address, length in reads]
    accesses += [_machine.Access(address, len(content), True) for address, content in writes]
    array = (_machine.Access * len(accesses))(*accesses)
    _machine.end_kernel(
        stream.device_index, stream.cuda_stream, name.encode(), 0, array, len(array)
    )
    return seen


def wait_sites() -> list[WaitSite]:
    """Where Offramp's Rust has waited since the last call."""
    return [WaitSite(**site) for site in json.loads(_machine.take_wait_sites())]


@contextmanager
def without_waits(*sites: WaitSite) -> Iterator[None]:
    """Makes the waits of `sites` do nothing, as if they had been deleted from the program."""
    for site in sites:
        _machine.ignore_waits(site.call.encode(), -1 if site.stream is None else site.stream)
    try:
        yield
    finally:
        _machine.honour_waits()
