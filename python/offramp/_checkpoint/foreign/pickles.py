"""One of DeepSpeed's `torch.save` files. Its tensors stay on disk, and only say where they lie."""

import argparse
import collections
import os
import pathlib
import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offramp._base import torch_internals as internals

_CHUNK_BYTES = 1 << 20


class Record:
    """Takes the place of one of DeepSpeed's classes, and only keeps the attributes."""

    def __init__(self, *_: object) -> None:
        pass


_RECORDS = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


def _allowed() -> list[Any]:
    """Beside PyTorch's own list: what DeepSpeed saves, and what `client_state` may hold here."""
    allowed: list[Any] = [(Record, name) for name in _RECORDS]
    allowed += [argparse.Namespace, collections.defaultdict, dict, list, int, float]
    allowed += [(pathlib.PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
    if numpy := sys.modules.get("numpy"):  # PyTorch has imported it, if it is installed.
        allowed += [numpy.ndarray, numpy.dtype]
        allowed += {type(numpy.dtype(code)) for code in "?bhilBHILefdFD"}
        for builder in (numpy.empty(0).__reduce__()[0], numpy.float64(0).__reduce__()[0]):
            homes = ("numpy.core.multiarray", "numpy._core.multiarray")
            allowed += [(builder, f"{home}.{builder.__name__}") for home in homes]
    return allowed


@dataclass(frozen=True)
class Run:
    """Elements that lie back to back in a file."""

    file: str
    offset_bytes: int
    elements: int
    dtype: torch.dtype

    def part(self, start: int, stop: int) -> "Run":
        """As much of that range as it has."""
        start, stop = (min(max(at, 0), self.elements) for at in (start, stop))
        offset_bytes = self.offset_bytes + start * self.dtype.itemsize
        return Run(self.file, offset_bytes, stop - start, self.dtype)


class Pickle:
    def __init__(self, folder: str, name: str) -> None:
        self.name, self._path = name, os.path.join(folder, name)
        if not os.path.isfile(self._path):
            raise ValueError(f"{name} is missing")
        try:
            with zipfile.ZipFile(self._path) as archive:
                members = archive.infolist()
            # Damage to the pickle must not pass for something that it refers to.
            self._check([member for member in members if "/data/" not in member.filename])
            self._tensors = [member for member in members if "/data/" in member.filename]
            self.contents: dict[str, Any] = self._unpickle()
        except (OSError, MemoryError, _Unsupported):
            raise
        except Exception as cause:  # Damage can make any part of either reader fail.
            raise self._damaged(cause) from cause

    @property
    def size_bytes(self) -> int:
        return sum(member.file_size for member in self._tensors)

    def check_tensors(self, progress: Callable[[int], object]) -> None:
        try:
            self._check(self._tensors, progress)
        except (EOFError, NotImplementedError, zipfile.BadZipFile) as cause:
            raise self._damaged(cause) from cause

    def run_of(self, tensor: Tensor) -> Run:
        if not internals.is_dense(tensor):
            raise ValueError(f"{self.name} holds a tensor whose elements are not adjacent")
        start_bytes = internals.offset_in_checkpoint(tensor) if tensor.numel() else 0
        offset_bytes = start_bytes + int(tensor.storage_offset()) * tensor.itemsize
        return Run(self.name, offset_bytes, tensor.numel(), tensor.dtype)

    def with_values(self, value: Any) -> Any:
        """`value` with its tensors read, onto the CPU."""
        if isinstance(value, Tensor):
            return self._read(value)
        if isinstance(value, argparse.Namespace):
            return argparse.Namespace(**self.with_values(vars(value)))
        for key in value if isinstance(value, dict) else ():  # In place, to keep its class.
            value[key] = self.with_values(value[key])
        return type(value)(map(self.with_values, value)) if type(value) in (list, tuple) else value

    def _read(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        stored = bytearray(tensor.untyped_storage().nbytes())
        if not stored:
            return torch.empty_like(tensor, device="cpu")
        with open(self._path, "rb") as file:
            file.seek(internals.offset_in_checkpoint(tensor))
            file.readinto(stored)
        flat = torch.frombuffer(stored, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).clone()

    def _unpickle(self) -> dict[str, Any]:
        with torch.serialization.safe_globals(_allowed()):
            if others := torch.serialization.get_unsafe_globals_in_checkpoint(self._path):
                raise _Unsupported(
                    f"{self.name} refers to {', '.join(sorted(others))}, and Offramp runs no code "
                    "from a checkpoint. Load the file with DeepSpeed, and save it without that"
                )
            contents = torch.load(self._path, map_location="meta", weights_only=True)
        if not isinstance(contents, Mapping):
            raise pickle.UnpicklingError(f"it holds a {type(contents).__name__}")
        return dict(contents)

    def _check(
        self, members: list[zipfile.ZipInfo], progress: Callable[[int], object] = lambda _: None
    ) -> None:
        """Reading a member to its end compares its CRC. PyTorch can be told to leave that at 0."""
        with zipfile.ZipFile(self._path) as archive:
            for member in members:
                if member.compress_type != zipfile.ZIP_STORED:
                    raise _Unsupported(f"{self.name} was compressed after PyTorch wrote it")
                with archive.open(member) as stream:
                    while member.CRC and (chunk := stream.read(_CHUNK_BYTES)):
                        progress(len(chunk))

    def _damaged(self, cause: Exception) -> ValueError:
        # PyTorch's own message begins with the advice to run the file's code.
        detail = str(cause).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        return ValueError(f"{self.name} is truncated, damaged or not from torch.save ({detail})")


class _Unsupported(ValueError):
    pass
