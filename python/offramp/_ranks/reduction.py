"""Reduce-scatters the gradients of each backward, in the same order on every rank.

Collectives follow the plan's order, never the order of arrival, so ranks may take different paths
through the model. A bucket goes when its gradients are in, or with zeros for the missing ones once
waiting would hold too much device memory. Those that come after that go in an agreed last pass.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.tensors import DTYPE_NAMES
from offramp._ranks.group import Ranks, Request

#: On a small GPU, both shrink with the room for gradients in flight.
BUCKET_BYTES = 32 << 20
WAITING_BYTES = 8 * BUCKET_BYTES
_BUCKETS_IN_FLIGHT = 2


class Sum(Protocol):
    """Where this rank's shard of a gradient adds up."""

    elements: int
    dtype: torch.dtype

    def add(self, shard: Tensor, scale: float = 1.0) -> None: ...

    def flush(self) -> None: ...


class Reducible(Protocol):
    """A parameter's gradient."""

    @property
    def host(self) -> Sum: ...

    @property
    def is_present(self) -> bool: ...

    def reconcile(self) -> None: ...

    def note_edit(self) -> None: ...

    def apply_factor(self) -> None: ...

    def end_round(self, used: bool) -> None: ...


class Bucket(NamedTuple):
    """One row for each rank, holding that rank's shard of every gradient."""

    dtype: torch.dtype
    width: int
    #: Each gradient's first column, its columns, and how many of them this rank's shard fills.
    places: dict[Reducible, tuple[int, int, int]]


class Reduction:
    """A *round* is one backward on every rank."""

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        gradients: Sequence[Reducible],
        room_bytes: int,
        blocks: Sequence[int | None] | None = None,
    ) -> None:
        """`blocks` has each gradient's block, if it is in one, and buckets are cut between blocks
        where they can be. It and `room_bytes` are the same on all ranks."""
        self._ranks, self._device, self._gradients = ranks, device, gradients
        self._bucket_bytes = min(BUCKET_BYTES, room_bytes // 4)
        self._waiting_limit_bytes = min(WAITING_BYTES, room_bytes)
        self._block_of = {} if blocks is None else dict(zip(gradients, blocks, strict=True))
        self._buckets = self._plan(gradients)
        self._bucket_of = {
            gradient: at for at, bucket in enumerate(self._buckets) for gradient in bucket.places
        }
        self._in_flight: deque[tuple[Bucket, Callable[[], Tensor]]] = deque()
        self.is_open = False

    def meet(self, request: Request, index: int = 0) -> None:
        """Returns when every rank is ready for the collectives of `request`.

        Ranks that took different paths meet here first, so a mismatch is served or refused by
        name, and never pairs one collective with another.
        """
        self.end_abandoned_round()
        # It may read other ranks' shards, which they are free to change once all have met.
        for gradient in self._gradients:
            gradient.reconcile()
        while not self._ranks.try_to_meet(request, index):
            self._open()  # Adds zeros to a backward that only other ranks ran.
            self.finish()

    def begin(self) -> None:
        if not self.is_open:
            self.meet(Request.BACKWARD)
            self._open()

    def take(self, gradient: Reducible, flat: Tensor, factor: float) -> None:
        """Adds `factor` times this rank's gradient to the round."""
        self._factor = factor
        self._used.add(gradient)
        at = self._bucket_of[gradient]
        if at < self._sent:
            # On the host, since a rank that is out of order may be late with everything.
            self._late[gradient] = (
                flat.cpu() + self._late[gradient] if gradient in self._late else flat.cpu()
            )
        elif gradient in self._waiting:
            self._waiting[gradient] = self._waiting[gradient] + flat
        else:
            self._waiting[gradient] = flat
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
        arrivals = [(one in self._used) + (one in self._late) for one in self._gradients]
        columns = list(zip(*self._ranks.exchange([*arrivals, *self._had_sum]), strict=True))
        anywhere, sums = list(map(max, columns[: len(arrivals)])), columns[len(arrivals) :]
        for gradient, had_sum, column in zip(self._gradients, self._had_sum, sums, strict=True):
            if had_sum and not all(column):  # Another rank has cleared it, so the step must refuse.
                gradient.note_edit()
        late = [
            gradient for gradient, flag in zip(self._gradients, anywhere, strict=True) if flag == 2
        ]
        for bucket in self._plan(late):
            self._send(bucket, self._late)
        while self._in_flight:
            self._land_oldest()
        for gradient, flag in zip(self._gradients, anywhere, strict=True):
            gradient.end_round(used=flag > 0)
        self._ranks.barrier()  # Any rank may now read any shard.

    def end_abandoned_round(self) -> None:
        """Ends a round whose backward raised."""
        if self.is_open and internals.backward_id() != -1:
            raise RuntimeError(
                "with several ranks, gradients and optimizer state cannot be read during backward"
            )
        self.finish()

    def _plan(self, gradients: Sequence[Reducible]) -> list[Bucket]:
        shapes = [
            (one.host.elements, DTYPE_NAMES[one.host.dtype], self._block_of.get(one))
            for one in gradients
        ]
        planned = _native.plan_buckets(
            shapes, self._bucket_bytes, self._ranks.rank, self._ranks.size
        )
        buckets = []
        for width, members in planned:
            places = {gradients[member[0]]: member[1:] for member in members}
            buckets.append(Bucket(next(iter(places)).host.dtype, width, places))
        return buckets

    def _open(self) -> None:
        for gradient in self._gradients:
            gradient.apply_factor()
            gradient.host.flush()
        self._had_sum = [gradient.is_present for gradient in self._gradients]
        self._waiting: dict[Reducible, Tensor] = {}
        self._late: dict[Reducible, Tensor] = {}
        self._used: set[Reducible] = set()
        self._missing = [len(bucket.places) for bucket in self._buckets]
        self._sent = self._waiting_bytes = 0
        self._factor = 1.0
        self.is_open = True

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        self._sent += 1
        self._waiting_bytes -= sum(
            self._waiting[g].nbytes for g in bucket.places if g in self._waiting
        )
        self._send(bucket, self._waiting)

    def _send(self, bucket: Bucket, flats: dict[Reducible, Tensor]) -> None:
        rows = torch.zeros(
            self._ranks.size, max(bucket.width, 1), dtype=bucket.dtype, device=self._device
        )
        for gradient, (start, width, _) in bucket.places.items():
            if (flat := flats.pop(gradient, None)) is not None and width:
                columns, (full, rest) = rows[:, start : start + width], divmod(flat.numel(), width)
                columns[:full].copy_(flat[: full * width].view(full, width))
                if rest:
                    columns[full, :rest].copy_(flat[full * width :])
        # Divided before the sum, which could otherwise overflow fp16.
        rows.mul_(self._factor / self._ranks.size)
        self._in_flight.append((bucket, self._ranks.start_reduce_scatter(rows)))
        if len(self._in_flight) > _BUCKETS_IN_FLIGHT:
            self._land_oldest()

    def _land_oldest(self) -> None:
        bucket, finish = self._in_flight.popleft()
        row = finish()
        for gradient, (start, _, length) in bucket.places.items():
            gradient.host.add(row[start : start + length])
