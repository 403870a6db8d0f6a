"""Reduce-scatters the gradients of each backward, in the same order on every rank.

Collectives follow the plan's order, never the order of arrival, so ranks may take different paths
through the model. A bucket goes when its gradients are in, or with zeros for the missing ones once
waiting would hold too much device memory. Those that come after that go in an agreed last pass.
"""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from offramp import _torch_internals as internals
from offramp._ranks import Ranks, Request

if TYPE_CHECKING:
    from offramp._gradients import GradientSlot

#: On a small GPU, both shrink with the room for gradients in flight.
BUCKET_BYTES = 32 << 20
WAITING_BYTES = 8 * BUCKET_BYTES
_BUCKETS_IN_FLIGHT = 2

Bucket = list["GradientSlot"]


class Reduction:
    """A *round* is one backward on every rank."""

    def __init__(self, ranks: Ranks, device: torch.device, slots: Bucket, room_bytes: int) -> None:
        """`room_bytes` is the same on all ranks."""
        self._ranks, self._device, self._slots = ranks, device, slots
        self._bucket_bytes = min(BUCKET_BYTES, room_bytes // 4)
        self._waiting_limit_bytes = min(WAITING_BYTES, room_bytes)
        self._buckets = _pack(slots, self._bucket_bytes)
        self._bucket_of = {slot: at for at, bucket in enumerate(self._buckets) for slot in bucket}
        self._in_flight: deque[tuple[Bucket, Callable[[], Tensor]]] = deque()
        self.is_open = False
        ranks.servers[Request.BACKWARD] = self._join
        ranks.before_meeting = self._settle

    def begin(self) -> None:
        if not self.is_open:
            self._ranks.meet(Request.BACKWARD)
            self._open()

    def take(self, slot: "GradientSlot", flat: Tensor, factor: float) -> None:
        """Adds `factor` times this rank's gradient to the round."""
        self._factor = factor
        self._used.add(slot)
        at = self._bucket_of[slot]
        if at < self._sent:
            # On the host, since a rank that is out of order may be late with everything.
            self._late[slot] = flat.cpu() + self._late[slot] if slot in self._late else flat.cpu()
        elif slot in self._waiting:
            self._waiting[slot] = self._waiting[slot] + flat
        else:
            self._waiting[slot] = flat
            self._waiting_bytes += flat.nbytes
            self._missing[at] -= 1
        while self._sent < len(self._buckets) and (
            self._missing[self._sent] == 0 or self._waiting_bytes > self._waiting_limit_bytes
        ):
            self._send_next()

    def finish(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        # All buckets go before the agreement: another rank may be waiting for one of them.
        while self._sent < len(self._buckets):
            self._send_next()
        flags = self._ranks.exchange(
            [(slot in self._used) + (slot in self._late) for slot in self._slots]
        )
        anywhere = [max(column) for column in zip(*flags, strict=True)]
        late = [slot for slot, flag in zip(self._slots, anywhere, strict=True) if flag == 2]
        for bucket in _pack(late, self._bucket_bytes):
            self._send(bucket, self._late)
        while self._in_flight:
            self._land_oldest()
        for slot, flag in zip(self._slots, anywhere, strict=True):
            slot.end_round(used=flag > 0)

    def _open(self) -> None:
        for slot in self._slots:
            slot.reconcile()
        self._waiting: dict[GradientSlot, Tensor] = {}
        self._late: dict[GradientSlot, Tensor] = {}
        self._used: set[GradientSlot] = set()
        self._missing = [len(bucket) for bucket in self._buckets]
        self._sent = self._waiting_bytes = 0
        self._factor = 1.0
        self.is_open = True

    def _join(self, _: int) -> None:
        """Adds zeros to a backward that only other ranks ran."""
        self._open()
        self.finish()

    def _settle(self) -> None:
        """Ends a round whose backward raised."""
        if self.is_open and internals.backward_id() != -1:
            raise RuntimeError(
                "with several ranks, gradients and optimizer state cannot be read during backward"
            )
        self.finish()

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        self._sent += 1
        self._waiting_bytes -= sum(self._waiting[s].nbytes for s in bucket if s in self._waiting)
        self._send(bucket, self._waiting)

    def _send(self, bucket: Bucket, gradients: dict["GradientSlot", Tensor]) -> None:
        # One row for each rank, holding that rank's shard of every gradient.
        widths = [self._ranks.shard_elements(slot.elements) for slot in bucket]
        rows = torch.zeros(
            self._ranks.size, max(sum(widths), 1), dtype=bucket[0].host_dtype, device=self._device
        )
        start = 0
        for slot, width in zip(bucket, widths, strict=True):
            if (flat := gradients.pop(slot, None)) is not None and width:
                columns, (full, rest) = rows[:, start : start + width], divmod(flat.numel(), width)
                columns[:full].copy_(flat[: full * width].view(full, width))
                if rest:
                    columns[full, :rest].copy_(flat[full * width :])
            start += width
        # Divided before the sum, which could otherwise overflow fp16.
        rows.mul_(self._factor / self._ranks.size)
        self._in_flight.append((bucket, self._ranks.start_reduce_scatter(rows)))
        if len(self._in_flight) > _BUCKETS_IN_FLIGHT:
            self._land_oldest()

    def _land_oldest(self) -> None:
        bucket, finish = self._in_flight.popleft()
        row, start = finish(), 0
        for slot in bucket:
            slot.push(row[start : start + self._ranks.shard_length(slot.elements)])
            start += self._ranks.shard_elements(slot.elements)


def _pack(slots: Bucket, bucket_bytes: int) -> list[Bucket]:
    """Buckets of one dtype each, in the order that backward tends to fill them."""
    buckets: list[Bucket] = []
    latest: dict[torch.dtype, tuple[Bucket, int]] = {}
    for slot in reversed(slots):
        size_bytes = slot.elements * slot.host_dtype.itemsize
        bucket, held_bytes = latest.get(slot.host_dtype, ([], 0))
        # Another dtype's buckets wait behind this one, so it may not stay open for long either.
        if (
            not bucket
            or held_bytes + size_bytes > bucket_bytes
            or not any(bucket is b for b in buckets[-2:])
        ):
            buckets.append(bucket := [])
            held_bytes = 0
        bucket.append(slot)
        latest[slot.host_dtype] = bucket, held_bytes + size_bytes
    return buckets
