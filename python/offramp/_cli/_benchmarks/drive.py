"""The time that a drive needs for a step's traffic, measured without the engine."""

import fcntl
import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK_BYTES = 4 << 20
THREADS = 8


class Drive:
    """A file that `cycle` reads and rewrites in full, past the page cache."""

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self._file, name = tempfile.mkstemp(dir=folder)
        os.unlink(name)
        os.posix_fallocate(self._file, 0, size_bytes)
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
        self._offsets = range(0, size_bytes, BLOCK_BYTES)
        self._buffers = [mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE) for _ in range(THREADS)]
        for buffer in self._buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(os.urandom(BLOCK_BYTES))
        for offset in self._offsets:
            os.pwrite(self._file, self._buffers[0], offset)

    def __enter__(self) -> "Drive":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    def cycle(self) -> None:
        self.seconds_to(reads=True, writes=True)

    def seconds_to(self, reads: bool, writes: bool) -> float:
        def share(thread: int) -> None:
            for offset in self._offsets[thread::THREADS]:
                if reads:
                    os.preadv(self._file, [self._buffers[thread]], offset)
                if writes:
                    os.pwrite(self._file, self._buffers[thread], offset)

        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(share, range(THREADS)))
        return time.perf_counter() - start
