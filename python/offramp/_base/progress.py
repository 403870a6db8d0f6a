"""A progress bar that shows only when the work turns out to be long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 3


@contextmanager
def byte_progress(
    label: str, total_bytes: int | None, shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each further number of bytes."""
    with tqdm(
        desc=label,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=1,
        disable=not shown,
    ) as bar:
        yield bar.update
