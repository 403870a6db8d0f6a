"""Test a drive with the real pager and update, and check every value that comes back.

It exits with 1 if anything was wrong. However it ends, it leaves no file behind.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from offramp import _native
from offramp._base.progress import byte_progress
from offramp._cli._options import add_json_flag, size
from offramp._native import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--path", type=Path, required=True, help="a folder on the drive")
    parser.add_argument("--size", type=size, default="8GiB", help="of the data (default: 8GiB)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=60,
        help="default: 60; it goes on until every page is written twice and checked",
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.path
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with byte_progress("moved", None, not arguments.json) as progress:
            report = json.loads(_native.stress(folder, arguments.size, arguments.seconds, progress))
    finally:
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()
    for notice in dict.fromkeys(_native.take_notices()):
        print(f"offramp: {notice}", file=sys.stderr)
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return 0 if report["failure"] is None else 1


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        f"{format_bytes(report['size_bytes'])} for {report['seconds']:.1f} s",
        f"bandwidth  {report['bytes_per_second'] / 1e6:.0f} MB/s, read plus written in updates",
    ]
    for name in ("reads", "writes"):
        lines.append(
            "{:<10} {}; ms a page: p50 {p50_ms:.2f}, p99 {p99_ms:.2f}, p99.9 {p999_ms:.2f}, "
            "max {max_ms:.2f}".format(name, format_bytes(report[name]["bytes"]), **report[name])
        )
    fastest = max((rate for _, rate in report["timeline"]), default=0) or 1
    for seconds, rate in report["timeline"]:
        lines.append(f"{seconds:7.1f} s {rate / 1e6:7.0f} MB/s  {'#' * round(40 * rate / fastest)}")
    lines.append(f"verified   {format_bytes(report['verified_bytes'])}")
    lines.append("no mismatch" if report["failure"] is None else f"FAILED: {report['failure']}")
    return "\n".join(lines)
