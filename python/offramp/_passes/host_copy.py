"""The bytes of a saved activation, on their way to pinned RAM or to disk, and back.

Design note on streams. Each direction has a stream of its own. A copy waits there for all that the
tensor's *home* stream has queued. The tensor's memory may be reused on that stream the moment it is
freed, so whoever frees it first makes the home stream wait for the copy, with `Transfer.finish`.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from offramp._base import card
from offramp._base.heap import weakly
from offramp._base.host_memory import HostMemory
from offramp._base.pinned import block_bytes
from offramp._base.tensors import span
from offramp._native import Blob
from offramp._params.connection import Connection


class Transfer:
    """Copies that are queued on a stream, or that a thread is seeing through."""

    def __init__(
        self, end: "torch.cuda.Event | Future[str | None]", home: torch.cuda.Stream
    ) -> None:
        self._end, self._home = end, home

    def finish(self) -> None:
        if not isinstance(self._end, Future):
            self._home.wait_event(self._end)
        elif failure := self._end.result():
            raise RuntimeError(failure)

    def abandon(self) -> None:
        """A thread holds its tensor itself, until it is done."""
        if not isinstance(self._end, Future):
            self.finish()


class Carrier:
    """Takes tensors of bytes off one device, in pieces whose size is a power of two. PyTorch rounds
    pinned memory up to that, and batches of any length can then reuse each other's pieces."""

    def __init__(
        self, device: torch.device, memory: HostMemory, piece_bytes: int, engine: Connection | None
    ) -> None:
        """A failure of the drive latches in the `engine`."""
        self._device, self._memory, self._piece_bytes = device, memory, piece_bytes
        self._engine = weakly(engine)
        self._drive = ThreadPoolExecutor(1, "offramp-activations")

    def send(
        self, flat: Tensor, home: torch.cuda.Stream
    ) -> tuple[list[Tensor] | list[Blob], Transfer]:
        parts, down = flat.split(self._piece_bytes), card.side_stream(self._device, "down")
        sizes = [block_bytes(len(part)) for part in parts]
        has_ram = self._memory.has_ram_for(sum(sizes))
        blobs = [] if has_ram else [self._memory.blob("saved activations", n) for n in sizes]
        pieces = [self._memory.pinned(size, self._device) for size in sizes]
        down.wait_stream(home)
        with torch.cuda.stream(down):
            for piece, part in zip(pieces, parts, strict=True):
                piece[: len(part)].copy_(part, non_blocking=True)
        arrived = down.record_event()
        if has_ram:
            return pieces, Transfer(arrived, home)

        def write(_kept: Tensor) -> None:
            arrived.synchronize()
            for blob in blobs:
                blob.write(span(pieces.pop(0)))

        return blobs, self._on_drive(write, flat, home)

    def fetch(
        self, copy: list[Tensor] | list[Blob], flat: Tensor, home: torch.cuda.Stream
    ) -> Transfer:
        if isinstance(copy[0], Blob):  # By now a whole forward's are known.
            self._memory.announce_blobs("saved activations, which each micro-batch writes")
        up = card.side_stream(self._device, "up")
        up.wait_stream(home)

        def upload(target: Tensor) -> torch.cuda.Event:
            with torch.cuda.stream(up):
                for piece, part in zip(copy, target.split(self._piece_bytes), strict=True):
                    if isinstance(blob := piece, Blob):
                        piece = self._memory.pinned(block_bytes(len(part)), self._device)
                        blob.read(span(piece))
                    assert isinstance(piece, Tensor)
                    part.copy_(piece[: len(part)], non_blocking=True)
            arrived: torch.cuda.Event = up.record_event()
            return arrived

        if isinstance(copy[0], Tensor):
            return Transfer(upload(flat), home)
        return self._on_drive(lambda target: upload(target).synchronize(), flat, home)

    def _on_drive(
        self, work: Callable[[Tensor], None], flat: Tensor, home: torch.cuda.Stream
    ) -> Transfer:
        held = [flat]

        def run() -> str | None:
            """A failure is only a message. The graph holds the future, and an error's traceback
            would hold the graph, in a circle that the collector cannot see."""
            try:
                work(held.pop())  # So that it is let go before anyone hears of the end.
            except OSError as cause:
                failure = f"a saved activation is lost: {cause}"
                with suppress(OSError, RuntimeError):
                    if (engine := self._engine()) is not None:
                        engine.native.fail(failure)
                return failure
            return None

        return Transfer(self._drive.submit(run), home)
