"""Where a tensor's bytes lie in the safetensors files that it was loaded from."""

import json
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from offramp import _native
from offramp._base.tensors import DTYPE_NAMES, as_held, span

#: As a header names them.
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
_NAMES = {dtype: name.lower() for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8


class ModelFile:
    """It stays open while any origin refers to it, so it outlives its name."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = os.path.abspath(path), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.status = os.fstat(self.descriptor)

    def tensors(self) -> Iterator[tuple[str, list[int], "Origin"]]:
        """The name, shape and origin of each tensor that an engine could hold. The caller has had
        the header checked."""
        length = int.from_bytes(os.pread(self.descriptor, _LENGTH_BYTES, 0), "little")
        header = json.loads(os.pread(self.descriptor, length, _LENGTH_BYTES))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = (_LENGTH_BYTES + length + at for at in entry["data_offsets"])
            if (dtype := _DTYPES.get(entry["dtype"])) is not None and start < end:
                yield name, entry["shape"], Origin((Run(self, start, end),), dtype, dtype)


class Run(NamedTuple):
    file: ModelFile
    start: int
    end: int


@dataclass(frozen=True)
class Origin:
    """Back to back, the `runs` are a flat tensor of type `stored`, which is read as `dtype`."""

    runs: tuple[Run, ...]
    stored: torch.dtype
    dtype: torch.dtype
    #: Whether its bytes only pass for floats, as the codes of a quantized weight do.
    is_packed: bool = False

    @cached_property
    def _starts(self) -> list[int]:
        """Of each run within the tensor, and its end."""
        return [0, *accumulate(run.end - run.start for run in self.runs)]

    @property
    def elements(self) -> int:
        return self._starts[-1] // self.stored.itemsize

    def part(self, elements: slice) -> "Origin":
        start, end = (at * self.stored.itemsize for at in (elements.start, elements.stop))
        runs = []
        while start < end:
            at = bisect_right(self._starts, start) - 1
            stop, shift = min(end, self._starts[at + 1]), self.runs[at].start - self._starts[at]
            runs.append(Run(self.runs[at].file, start + shift, stop + shift))
            start = stop
        return replace(self, runs=tuple(runs))

    def cast(self, dtype: torch.dtype) -> "Origin | None":
        """None if one cast from the files would not give the same bits."""
        is_exact = self.dtype in (dtype, self.stored, torch.float32)
        is_known = dtype == self.dtype or {self.dtype, dtype} <= DTYPE_NAMES.keys()
        return replace(self, dtype=dtype) if is_exact and is_known else None

    def packed(self) -> "Origin":
        """As an engine holds the codes or the scales of a quantized weight."""
        stored, dtype = (as_held(0, one)[1] for one in (self.stored, self.dtype))
        return Origin(self.runs, stored, dtype, is_packed=True)

    def read(self) -> Tensor:
        flat = torch.empty(self.elements, dtype=self.dtype, device="cpu")
        _native.read_origin(listing([self.packed()]), span(flat))
        return flat

    def identity(self) -> str:
        """The same in another process only if that has the very same bytes."""
        statuses = (run.file.status for run in self.runs)
        files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for s in statuses]
        return repr((files, [run[1:] for run in self.runs], self.stored, self.dtype))


def joined(origins: Sequence[Origin]) -> Origin | None:
    """None if their types differ."""
    if len({(origin.stored, origin.dtype) for origin in origins}) != 1:
        return None
    return replace(origins[0], runs=tuple(run for origin in origins for run in origin.runs))


def listing(origins: Iterable[Origin | None]) -> str:
    """As the engine takes them."""
    files: dict[ModelFile, int] = {}
    listed = [
        origin
        and {
            "stored": _NAMES[origin.stored],
            "dtype": _NAMES[origin.dtype],
            "is_packed": origin.is_packed,
            "runs": [(files.setdefault(file, len(files)), *ends) for file, *ends in origin.runs],
        }
        for origin in origins
    ]
    described = [
        {
            "path": os.fsencode(file.path).decode(errors="replace"),
            "link": f"/proc/self/fd/{file.descriptor}",
            "len_bytes": file.status.st_size,
            "modified_nanoseconds": file.status.st_mtime_ns,
        }
        for file in files
    ]
    return json.dumps({"files": described, "origins": listed})
