"""Show where each byte of a job goes, whether it fits, and what it costs the drive.

The figures are the engine's own plan. Without --config it chooses a config, which --write saves.
It exits with 1 if the job does not fit.
"""

import argparse
import json
import math
import shutil
from pathlib import Path
from typing import Any

from offramp import _native
from offramp._cli._machine import first_gpu
from offramp._cli._options import add_json_flag, count, size
from offramp._cli._planner import Machine, choose_config, plan_job, sizes_of_count, sizes_of_model
from offramp._native import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", help="a Hub name or a folder; no weights are read")
    model.add_argument("--params", type=_parameter_count, help="a count such as 7e9, or 7B")
    parser.add_argument("--config", help="plan this config instead of choosing one")
    parser.add_argument("--gpu-memory", type=size, help="default: this machine's")
    parser.add_argument("--host-memory", type=size, help="all of the RAM; default: this machine's")
    parser.add_argument("--nvme-path", default="offramp_swap", help="for a chosen config")
    parser.add_argument("--tbw", type=count, default=600, help="the drive's endurance in TB")
    parser.add_argument("--write", type=Path, metavar="FILE", help="save the chosen config")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.write and (arguments.config or arguments.write.exists()):
        raise ValueError("--write needs a new file, and no --config")
    gpu = None if arguments.gpu_memory else first_gpu()
    machine = Machine(
        gpu_bytes=arguments.gpu_memory or (gpu and gpu[1]),
        ram_bytes=arguments.host_memory or json.loads(_native.survey("."))["memory_bytes"],
    )
    sizes = (
        sizes_of_count(arguments.params) if arguments.params else sizes_of_model(arguments.model)
    )
    chosen = None if arguments.config else choose_config(sizes, machine, arguments.nvme_path)
    if chosen is None:
        config = _native.Config.from_path(arguments.config, 1)
    else:
        config = _native.Config.from_json(json.dumps(chosen), 1)
    report = plan_job(sizes, machine, config)
    report["config"] = chosen
    if not arguments.gpu_memory and not arguments.host_memory:
        report["problems"] += _disk_problems(report)
    written_bytes = report["disk_written_bytes_per_step"]
    report["steps_to_wear_out"] = arguments.tbw * 10**12 // written_bytes if written_bytes else None
    report["fits"] = not report["problems"]
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report, arguments.tbw))
    if arguments.write and report["fits"]:
        arguments.write.write_text(json.dumps(chosen, indent=2) + "\n")
    return 0 if report["fits"] else 1


def _parameter_count(text: str) -> int:
    try:
        number = float(text.lower().replace("b", "e9").replace("m", "e6"))
    except ValueError:
        number = math.nan
    if not 1 <= number <= 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 1e12")
    return round(number)


def _disk_problems(report: dict[str, Any]) -> list[str]:
    """Only for this machine. Folders on one file system share its room."""
    by_device: dict[int, tuple[Path, int, float]] = {}
    for name, size_bytes in report["folder_bytes"].items():
        folder = Path(name).absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device, free_bytes = existing.stat().st_dev, shutil.disk_usage(existing).free
        first, _, earlier_bytes = by_device.get(device, (folder, 0, 0))
        by_device[device] = first, free_bytes, earlier_bytes + size_bytes
    return [
        f"{folder} has {format_bytes(free_bytes)} free, and needs {format_bytes(needed_bytes)}"
        for folder, free_bytes, needed_bytes in by_device.values()
        if needed_bytes > free_bytes
    ]


def _as_text(report: dict[str, Any], tbw: int) -> str:
    def row(label: str, *cells: str) -> str:
        return f"{label:<17}" + "".join(f"{cell:>12}" for cell in cells)

    tiers = ("gpu_bytes", "ram_bytes", "disk_bytes")
    lines = [f"{report['parameters']:,} parameters in {report['dtype']}", ""]
    if report["places"]:
        lines.append(row("", "GPU", "RAM", "disk"))
        for name, place in (report["places"] | {"total": report}).items():
            lines.append(
                row(name, *(format_bytes(place[tier]) if place[tier] else "-" for tier in tiers))
            )
        machine = (report["machine"][tier] for tier in tiers[:2])
        lines += [
            row("the machine", *(format_bytes(total) if total else "-" for total in machine)),
            "",
        ]
    if report["steps_to_wear_out"]:
        read, written = (report[f"disk_{way}_bytes_per_step"] / 1e9 for way in ("read", "written"))
        lines.append(
            f"A step reads {read:.1f} GB from the drive and writes {written:.1f} GB, which spends "
            f"{tbw} TBW in {report['steps_to_wear_out']:,} steps."
        )
    if report["journal_bytes"]:
        lines.append(
            f"That is with a journal of {format_bytes(report['journal_bytes'])} more on the drive. "
            "Without room for it, a step writes about twice as much."
        )
    lines += [f"It does not fit: {problem}." for problem in report["problems"]]
    if report["fits"]:
        lines.append("It fits, if activations fit the rest of the device.")
    if report["config"]:
        lines += ["", json.dumps(report["config"], indent=2)]
    return "\n".join(lines)
