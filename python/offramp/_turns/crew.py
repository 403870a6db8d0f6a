"""The threads of a round. They last, since a GPU's libraries set each thread up on first use."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

_Jobs = SimpleQueue[Callable[[], None] | None]


class Crew:
    """Its threads end with it. They are daemons, so that none can hold up the process's exit."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._queues: list[_Jobs] = []
        weakref.finalize(self, _dismiss, self._queues).atexit = False

    def __len__(self) -> int:
        return len(self._threads)

    def start(self, index: int, job: Callable[[], None]) -> None:
        while len(self._threads) <= index:
            jobs, name = _Jobs(), f"offramp-turn-{len(self._threads)}"
            (thread := threading.Thread(target=_serve, args=[jobs], name=name, daemon=True)).start()
            self._threads.append(thread)
            self._queues.append(jobs)
        self._queues[index].put(job)

    def raise_in(self, index: int, error: type[BaseException]) -> None:
        """Wherever that thread next runs Python, as Ctrl-C does on the main thread."""
        thread = ctypes.c_ulong(self._threads[index].ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))

    def dismiss(self) -> None:
        """Later jobs get new threads."""
        _dismiss(self._queues)
        self._threads.clear()


def _serve(jobs: _Jobs) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # It holds the model.


def _dismiss(queues: list[_Jobs]) -> None:
    while queues:
        queues.pop().put(None)
