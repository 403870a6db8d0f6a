"""Places on disk, with checksums, for tensors that the engine has no pages for."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from offramp import _native
from offramp._base.tensors import span


class Vault:
    """A nameless file in each folder, made when it is first needed. Any thread may use it."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._turns, self._shelves = itertools.cycle(folders), dict[str, _native.Shelf]()
        self._free: defaultdict[int, list[_native.Shelved]] = defaultdict(list)
        self._lock = threading.Lock()
        self.size_bytes = self.read_bytes = self.written_bytes = 0

    def reserve(self, size_bytes: int) -> "Place":
        with self._lock:
            free = self._free[size_bytes]
            if not free:
                if (folder := next(self._turns)) not in self._shelves:
                    self._shelves[folder] = _native.Shelf(folder)
                free.append(self._shelves[folder].reserve(size_bytes))
                self.size_bytes += size_bytes
            place = Place(self, shelved := free.pop())
        weakref.finalize(place, free.append, shelved).atexit = False
        return place

    def count(self, read_bytes: int, written_bytes: int) -> None:
        with self._lock:
            self.read_bytes += read_bytes
            self.written_bytes += written_bytes


class Place:
    """It goes to the next tensor of its size, once nothing refers to it."""

    def __init__(self, vault: Vault, shelved: "_native.Shelved") -> None:
        self._vault, self._shelved, self._lock = vault, shelved, threading.Lock()

    def write(self, flat: Tensor) -> None:
        with self._lock:
            self._shelved.write(span(flat))
        self._vault.count(0, flat.nbytes)

    def read(self, flat: Tensor) -> None:
        with self._lock:
            self._shelved.read(span(flat))
        self._vault.count(flat.nbytes, 0)
