"""The processes of one job: who shares a machine, and the collectives between them."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.network import joining_ranks
from offramp._ranks.reader import Reader
from offramp._ranks.waits import waiting_at

_T = TypeVar("_T")


class Request(IntEnum):
    """What a rank has come to a meeting for. The lowest goes first."""

    #: Any one rank may ask for this, and the others join in from wherever they next meet.
    BACKWARD = 0
    # These need every rank to ask.
    WRITE = 1
    NEW_PARAMETER = 2
    STEP = 3
    SAVE = 4
    LOAD = 5
    CLIPPING = 6

    @property
    def occasion(self) -> str:
        return f"a {self.name.lower().replace('_', ' ')}"


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE", 1))


def connect(device: torch.device) -> None:
    """Starts `torch.distributed` from the launcher's variables, unless the script has."""
    if world_size() > 1 and not dist.is_initialized():
        with joining_ranks(world_size()), waiting_at("the start"):
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=default_timeout())


def default_timeout() -> timedelta | None:
    if not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return None
    if not minutes.isdecimal() or not 0 < int(minutes) < 1 << 24:
        raise ValueError(f"DEEPSPEED_TIMEOUT must be a whole number of minutes, not {minutes!r}")
    return timedelta(minutes=int(minutes))


class Ranks:
    """One engine's own process groups, so that its collectives never mix with anyone else's."""

    def __init__(self, device: torch.device) -> None:
        connect(device)
        self.size = world_size()
        self.rank: int = dist.get_rank() if self.size > 1 else 0
        #: The ranks on this machine, this one included, and how many of them share its cores.
        self.mates, self.ranks_on_cores = [self.rank], 1
        self._native: _native.Engine | None = None
        self._reader: Reader | None = None
        #: What reads this rank's shard of each tensor that is kept outside the engine.
        self.stashes: dict[int, Callable[[Tensor], None]] = {}
        self.new_stash = itertools.count().__next__
        #: What the ranks last met for, which all collectives until the next meeting serve.
        self._occasion = "initialize"
        if self.size == 1:
            return
        self.timeout = internals.default_group_timeout(device)
        with joining_ranks(self.size), waiting_at(self._occasion):
            self._control: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        self._data: Any = self._control
        if device.type == "cuda" and dist.get_backend() != "gloo":
            self._data = dist.new_group(backend="nccl", timeout=self.timeout)
        machine, cores = _machine_identity(), os.sched_getaffinity(0)
        everyone = self.together(lambda: (machine, cores))
        self.mates = [rank for rank, (theirs, _) in enumerate(everyone) if theirs == machine]
        self.ranks_on_cores = sum(bool(everyone[rank][1] & cores) for rank in self.mates)

    def serve_from(self, native: _native.Engine) -> None:
        """Lets the others read this rank's shards, and latches a failed collective there."""
        self._native = native
        if self.size > 1:
            is_one_machine, seconds = len(self.mates) == self.size, self.timeout.total_seconds()
            self._reader = self._reader or Reader(
                self.rank, self.size, is_one_machine, seconds, self.together, self.stashes
            )
            self._reader.native = native
            self.barrier()

    def read_others(self, field: str, index: int, whole: Tensor) -> None:
        """Fills in their shards, which needs none of them to call anything."""
        assert self._reader is not None
        self._reader.has_just_read = True
        for rank in range(self.size):
            if rank != self.rank and (part := whole[self.shard(len(whole), rank)]).numel():
                self._reader.read(rank, field, index, part)

    def sum_squares(self, own: list[float]) -> list[float]:
        """Adds the other ranks' sums of squares to this one's, in the order of the ranks."""
        if self._reader is None or self.size == 1:
            return own
        self._reader.has_just_read = True
        rows = torch.tensor([own] * self.size, dtype=torch.float64, device="cpu")
        for rank in range(self.size):
            if rank != self.rank:
                self._reader.read(rank, "norm", 0, rows[rank])
        return [sum(column) for column in rows.T.tolist()]

    def shard_elements(self, elements: int) -> int:
        """The length of a full shard. The last ones are shorter, or empty."""
        return _native.shard_range(elements, 0, self.size)[1]

    def shard(self, elements: int, rank: int | None = None) -> slice:
        return slice(*_native.shard_range(elements, self.rank if rank is None else rank, self.size))

    def shard_length(self, elements: int, rank: int | None = None) -> int:
        start, end = _native.shard_range(elements, self.rank if rank is None else rank, self.size)
        return end - start

    def together(self, work: Callable[[], _T]) -> list[_T]:
        """Every rank's result of `work`. If it raises on one, it raises on all."""
        if self.size == 1:
            return [work()]
        result, failure = None, None
        try:
            result = work()
        except Exception as caught:
            failure = caught
        outcomes: list[Any] = [None] * self.size
        with self._guarded(), torch.device("cpu"):
            dist.all_gather_object(outcomes, (result, failure and str(failure)), self._control)
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise RuntimeError(f"rank {rank} failed: {message}")
        return [result for result, _ in outcomes]

    def try_to_meet(self, request: Request, index: int) -> bool:
        """Whether every rank has come for `request`. If not, another has come for a backward,
        which this one must join first. Any other mismatch raises."""
        self._occasion = request.occasion
        if self._reader is not None:
            self._reader.has_just_read = False
        asked = [(Request(int(kind)), int(at)) for kind, at in self.exchange([request, index])]
        kind, at = min(asked)
        if kind is not Request.BACKWARD and len(set(asked)) > 1:
            doing = ", ".join(f"rank {r} at {one.occasion}" for r, (one, _) in enumerate(asked))
            raise RuntimeError(
                f"the ranks are out of step ({doing}); "
                "all must make this call, with the same parameter"
            )
        return (kind, at) == (request, index)

    def exchange(self, numbers: list[float]) -> list[list[float]]:
        """Every rank's `numbers`. It is a barrier too."""
        if self.size == 1:
            return [numbers]
        mine = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        everyone = mine.new_empty(self.size * len(numbers))
        with self._guarded():
            dist.all_gather_into_tensor(everyone, mine, self._control)
        return list(everyone.view(self.size, len(numbers)).tolist())

    def barrier(self) -> None:
        self.exchange([0])

    def gather(self, shard: Tensor, elements: int) -> Tensor:
        """The flat tensor of which each rank passes its shard."""
        if self.size == 1 or elements == 0:
            return shard
        full = self.shard_elements(elements)
        padded = torch.nn.functional.pad(shard, (0, full - shard.numel()))
        whole = shard.new_empty(self.size * full)
        with self._guarded():
            dist.all_gather_into_tensor(whole, padded, self._group_for(shard))
        return whole[:elements]

    def broadcast(self, dense: Tensor, source: int) -> None:
        if self.size > 1 and dense.numel():
            with self._guarded():
                dist.broadcast(dense.view(-1).view(torch.uint8), source, self._group_for(dense))

    def deal(self, whole: Tensor | None, elements: int, dtype: torch.dtype, source: int) -> Tensor:
        """This rank's shard of the flat tensor on the CPU that rank `source` passes."""
        with self._guarded():
            if whole is None:
                shard = torch.empty(self.shard_length(elements), dtype=dtype, device="cpu")
                if len(shard):
                    dist.recv(shard.view(torch.uint8), source, self._control)
                return shard
            for rank in range(self.size):
                if rank != source and len(part := whole[self.shard(elements, rank)]):
                    dist.send(part.view(torch.uint8), rank, self._control)
            return whole[self.shard(elements)]

    def start_reduce_scatter(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts summing every rank's `rows`. The result waits for the sum of this rank's row."""
        mine = rows.new_empty(rows.shape[1])
        with self._guarded():
            work = dist.reduce_scatter_tensor(mine, rows.view(-1), group=self._data, async_op=True)

        def finish(_keep_alive: Tensor = rows) -> Tensor:
            with self._guarded():
                assert work is not None
                work.wait()
            return mine

        return finish

    def leave(self) -> None:
        """This rank makes no more calls. Its engine lives on for as long as others may read it."""
        self._native = None
        if self._reader is not None:
            self._reader.leave()

    def close(self, waits_for_readers: bool) -> None:
        self.leave()
        if waits_for_readers and self._reader is not None:
            self._reader.linger(time.monotonic())
        if self.size > 1 and dist.is_initialized():
            for group in {self._control, self._data}:
                dist.destroy_process_group(group)

    def _group_for(self, tensor: Tensor) -> Any:
        return self._control if tensor.is_cpu else self._data

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with waiting_at(self._occasion):
                yield
        except RuntimeError as cause:
            message = (
                f"rank {self.rank} lost another rank, which has died or fallen behind: {cause}"
            )
            if self._native is not None:
                self._native.fail(message)
            raise RuntimeError(message) from cause


def _machine_identity() -> tuple[object, ...]:
    """Equal for ranks of one launcher that can open each other's files through /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.readlink("/proc/self/ns/pid"), os.getuid(), os.environ.get("GROUP_RANK")
