"""Says which ranks wait for which, once a wait has become long. It never ends one.

A rank that has not come may be anywhere, as in a collective of the script's, so it is not asked.
Instead a thread on each rank that waits leaves a mark in the job's store, and reads the others'.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist

from offramp._base.log import logger

#: Until the first notice. Each further one comes after twice the wait.
PATIENCE_SECONDS = 30.0
_LOOKS_IN_PATIENCE = 15


@dataclass(eq=False)
class _Wait:
    occasion: str
    began_at: float
    notices: int = 0


#: Of this process's threads, the oldest first.
_WAITS: list[_Wait] = []


@contextmanager
def waiting_at(occasion: str) -> Iterator[None]:
    """A block that ends only when all ranks have come to it."""
    _watch_over(os.getpid())
    _WAITS.append(wait := _Wait(occasion, time.monotonic()))
    try:
        yield
    finally:
        _WAITS.remove(wait)


@cache
def _watch_over(process: int) -> None:
    threading.Thread(target=_Watcher().run, name="offramp-waits", daemon=True).start()


class _Watcher:
    def __init__(self) -> None:
        #: A connection of its own, since the waiting thread may be blocked inside the job's.
        self._store: Any = None
        self._mark = ""

    def run(self) -> None:
        while True:
            time.sleep(pause_seconds := PATIENCE_SECONDS / _LOOKS_IN_PATIENCE)
            wait = next(iter(_WAITS), None)
            seconds = time.monotonic() - wait.began_at if wait else 0.0
            # The group or its store may be gone, which the waiting thread then reports.
            with suppress(AttributeError, RuntimeError, ValueError):
                self._leave_mark(wait.occasion if wait and seconds > pause_seconds else "")
                if wait and seconds > PATIENCE_SECONDS * 2**wait.notices:
                    wait.notices += 1
                    self._report(wait.occasion, seconds)

    def _leave_mark(self, mark: str) -> None:
        if not dist.is_initialized():
            self._store, self._mark = None, ""
        elif mark != self._mark:
            if self._store is None:
                world: Any = dist.group.WORLD
                self._store = world.get_group_store().clone()
            self._store.set(_key(dist.get_rank()), mark)
            self._mark = mark

    def _mark_of(self, rank: int) -> str:
        return self._store.get(_key(rank)).decode() if self._store.check([_key(rank)]) else ""

    def _report(self, occasion: str, seconds: float) -> None:
        if self._store is None:
            waiting, missing = [os.environ.get("RANK", "0")], ["the other ranks"]
        else:
            marks = {str(rank): self._mark_of(rank) for rank in range(dist.get_world_size())}
            waiting = [rank for rank, mark in marks.items() if mark == occasion]
            missing = [
                f"rank {rank}" + (mark and f" (which waits at {mark})")
                for rank, mark in marks.items()
                if mark != occasion
            ]
            if not missing or waiting[:1] != [str(dist.get_rank())]:
                return  # They are at work together, or another speaks for them.
        logger.warning(
            "%s waited %.0f s at %s for %s. Every rank must make this call. If they are only slow, "
            "the job goes on when they come",
            f"ranks {', '.join(waiting)} have" if waiting[1:] else f"rank {waiting[0]} has",
            *(seconds, occasion, ", ".join(missing)),
        )


def _key(rank: int) -> str:
    return f"offramp-waits-{rank}"


os.register_at_fork(after_in_child=_WAITS.clear)
