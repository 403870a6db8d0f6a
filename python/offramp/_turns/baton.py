"""A micro-batch's thread sleeps until it is handed this, and wakes on a core that it is told.

Linux would wake it on an idle core, whose caches have nothing of the block that has just run. It is
bound to a core only while it wakes, since threads and processes that it starts would inherit that.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress

current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu


class Baton:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self._thread, self._cores = 0, set[int]()

    def wait(self, wake_another: Callable[[], None]) -> None:
        """From when it calls `wake_another`, it may be handed over."""
        self._thread, self._cores = threading.get_native_id(), os.sched_getaffinity(0)
        try:
            wake_another()
            self._lock.acquire()
        finally:
            self._bind(self._cores)

    def hand_over(self, core: int) -> None:
        if core in self._cores:
            self._bind({core})
        self._lock.release()

    def _bind(self, cores: set[int]) -> None:
        with suppress(OSError):  # A sandbox may forbid it, which costs only time.
            os.sched_setaffinity(self._thread, cores)
