"""Report what this machine offers the engine, how fast it is, and the remedy for what it lacks.

Only a fault that would stop training makes it exit with 1.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from offramp import _native
from offramp._cli._options import add_json_flag
from offramp._cli._planning.machine import first_gpu, survey_drive, time_device, time_drive
from offramp._native import format_bytes


class _Finding(NamedTuple):
    ok: bool
    found: str
    remedy: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive for swap")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.path.is_dir():
        raise ValueError(f"--path {arguments.path} is not a folder")
    machine = json.loads(_native.survey(arguments.path))

    def fast_path(name: str, remedy: str) -> _Finding:
        refusal = machine[name].get("Err")
        return _Finding(not refusal, refusal or f"works in {arguments.path.absolute()}", remedy)

    instructions, cores = machine["instruction_set"], machine["cores"]
    findings = {
        "instruction_set": _Finding(
            instructions.get("Ok", "scalar") != "scalar",
            instructions.get("Ok") or instructions["Err"],
            "unset OFFRAMP_SIMD; in a virtual machine, pass the host's processor through",
        ),
        "cores": _Finding(
            cores > 1,
            str(cores),
            "the update overlaps training only with a core to spare; widen taskset or --cpus",
        ),
        "memory": _Finding(True, format_bytes(machine["memory_bytes"]), ""),
        **_examine_gpu(),
        **_examine_drive(arguments.path),
        "io_uring": fast_path(
            "io_uring",
            "swap uses plain threads meanwhile; allow io_uring in the container's seccomp profile, "
            "or set the sysctl kernel.io_uring_disabled to 0",
        ),
        "o_direct": fast_path(
            "o_direct", "swap fills the page cache meanwhile; use a writable folder on ext4 or XFS"
        ),
    }
    findings["drive_speed"] = _time_drive(arguments.path)
    if "Ok" in instructions:
        rate = _native.time_update() / 1e9
        findings["update_speed"] = _Finding(True, f"{rate:.2f} billion parameters a second", "")
    if findings["cuda"].ok:
        findings["gpu_speed"] = _time_gpu()
    if arguments.json:
        report = {
            name: {"ok": ok, "found": found, "remedy": None if ok else remedy}
            for name, (ok, found, remedy) in findings.items()
        }
        print(json.dumps(report, indent=2))
    else:
        for name, (ok, found, remedy) in findings.items():
            label = {
                "cuda": "CUDA",
                "o_direct": "O_DIRECT",
                "io_uring": name,
                "gpu_speed": "GPU speed",
            }
            print(f"{'ok' if ok else '!!'}  {label.get(name, name.replace('_', ' ')):<16} {found}")
            if not ok:
                print(f"{'':<20} remedy: {remedy}")
    return 1 if "Err" in instructions else 0


def _examine_drive(folder: Path) -> dict[str, _Finding]:
    drive = survey_drive(folder)
    found = f"{folder.absolute()} is on {drive['file_system']}"
    if drive["reserves"] is False:
        found += ", which sets no room aside for swap, so keep other programs from filling it"
    elif drive["reserves"] and drive["file_system"] == "btrfs":
        found += ", where swap files do not copy on write"
    fault = drive["refusal"]
    if drive["is_in_ram"]:
        fault = "what is swapped there still takes RAM; set nvme_path to a folder on a drive"
    free_bytes, doubt = drive["free_bytes"], drive["doubt"]
    free = "not stated" if free_bytes is None else format_bytes(free_bytes) + drive["remark"]
    return {
        "drive": _Finding(not fault, found, fault),
        "free_space": _Finding(not doubt, free, doubt),
    }


def _time_drive(folder: Path) -> _Finding:
    if (rates := time_drive(folder)) is None:
        return _Finding(False, "not timed", "give --path a folder with room, where O_DIRECT works")
    read, written = rates["drive_read"] / 1e9, rates["drive_write"] / 1e9
    return _Finding(True, f"reads {read:.2f} GB/s, and writes {written:.2f} in a short burst", "")


def _time_gpu() -> _Finding:
    try:
        rates = time_device("bf16")
    except RuntimeError as cause:
        return _Finding(False, str(cause), "end the GPU's other jobs, and check PyTorch")
    if "bus" not in rates:
        remedy = "install a CUDA build of PyTorch, and unset DS_ACCELERATOR"
        return _Finding(False, "PyTorch does not use the GPU", remedy)
    flops, bus = rates["flops"] / 1e12, rates["bus"] / 1e9
    return _Finding(True, f"{flops:.3g} TFLOPS in bf16, and {bus:.1f} GB/s over the bus", "")


def _examine_gpu() -> dict[str, _Finding]:
    try:
        pinned_bytes, wanted_bytes = _native.pin_ring()
    except RuntimeError as cause:
        remedy = "training runs on the CPU meanwhile; install the NVIDIA driver for CUDA 12 or 13"
        return {
            "cuda": _Finding(False, str(cause), remedy),
            "pinning": _Finding(False, "not tried without CUDA", "mend CUDA first"),
        }
    gpu = first_gpu()
    return {
        "cuda": _Finding(
            True, f"{gpu[0]}, {format_bytes(gpu[1])}" if gpu else "device 0 opens", ""
        ),
        "pinning": _Finding(
            2 * pinned_bytes > wanted_bytes,
            f"{format_bytes(pinned_bytes)} of {format_bytes(wanted_bytes)}",
            "copies use a smaller ring meanwhile; under WSL2, raise `memory` in .wslconfig",
        ),
    }
