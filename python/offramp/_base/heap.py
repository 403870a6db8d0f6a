"""Keeps tensors that were freed or dropped from staying in the process's memory.

glibc cannot reuse a freed tensor's block for the next aligned one of its size once anything small
lies beside it. Streaming a model through the heap would thus leave all of it resident.
"""

import ctypes
import gc
import weakref
from collections.abc import Callable
from typing import TypeVar

from offramp import _native

_T = TypeVar("_T")
_TRIM_EVERY_BYTES = 128 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_freed_bytes = 0


def note_freed(size_bytes: int) -> None:
    global _freed_bytes
    _freed_bytes += size_bytes
    if _freed_bytes >= _TRIM_EVERY_BYTES:
        _freed_bytes = 0
        _malloc_trim(0)


def weakly(value: _T | None) -> Callable[[], _T | None]:
    """Gives `value` back, without keeping it alive unless its class allows nothing else."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def collect_dropped_engines() -> None:
    """Twice, since the collector sees what a parameter's hooks hold only once that has gone."""
    gc.collect()
    gc.collect()
    _native.release_tensors()
