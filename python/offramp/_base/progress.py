"""A progress bar that shows only when the work turns out to be long."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 3


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's own lock is shared with forked processes, and one that is killed may take it along."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


@contextmanager
def byte_progress(
    label: str, total_bytes: int | None, shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each further number of bytes."""
    with _Bar(
        desc=label,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=1,
        disable=not shown,
    ) as bar:
        yield bar.update
