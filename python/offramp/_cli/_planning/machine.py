"""The machine that a job is planned for: what it holds, and how fast its parts are."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offramp import _native
from offramp._cli._benchmarks.drive import Drive

ASSUMED_RATES: dict[str, float] = json.loads(_native.assumed_rates())
_TIMED_DRIVE_BYTES = 256 << 20


@dataclass(frozen=True)
class Machine:
    #: Of each GPU; None if the CPU computes.
    gpu_bytes: int | None
    ram_bytes: int
    gpus: int = 1
    #: A second: operations, bytes each way, bytes of each drive, and parameters that are updated.
    rates: dict[str, float] = field(default_factory=dict)
    #: What a process found free on the GPU, beside its own context and a desktop's memory.
    free_gpu_bytes: int | None = None


def first_gpu() -> tuple[str, int] | None:
    """Its name and its bytes of memory, as its driver reports them."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["--query-gpu=name,memory.total", "--format=csv,noheader,nounits", f"--id={visible}"]
    try:
        found = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=30)
        name, _, mebibytes = found.stdout.strip().rpartition(", ")
        return name, int(mebibytes) << 20
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def time_device(dtype: str) -> dict[str, Any]:
    """Its "flops" and, if it is a GPU, its "bus", "gpu_bytes" and "free_gpu_bytes". In a process of
    its own, so that no command has to import PyTorch or keep the GPU."""
    command = [sys.executable, "-m", f"{__package__}.gpu_timing", dtype]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise RuntimeError("timing the device took over two minutes") from None
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the device could not be timed: {cause}")
    return dict(json.loads(result.stdout.strip().rpartition("\n")[2]))


def survey_drive(folder: Path) -> dict[str, Any]:
    """Its file system and its true room, as the fields of the engine's `DriveSurvey`."""
    return dict(json.loads(_native.survey_drive(folder)))


def time_drive(folder: Path) -> dict[str, float] | None:
    """Too briefly to spend its cache, after which a consumer drive writes much more slowly. None if
    the folder is full or read-only, or takes no direct I/O."""
    free_bytes = _native.free_bytes(folder)
    if free_bytes is not None and free_bytes < _TIMED_DRIVE_BYTES:
        return None
    with suppress(OSError), Drive(_nearest_existing(folder), _TIMED_DRIVE_BYTES) as drive:
        return {
            "drive_write": _TIMED_DRIVE_BYTES / drive.seconds_to(reads=False, writes=True),
            "drive_read": _TIMED_DRIVE_BYTES / drive.seconds_to(reads=True, writes=False),
        }
    return None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
