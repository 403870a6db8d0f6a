"""Measure the update, the disk and whole steps, each beside its limit and its peers.

The sections ram and nvme run on the GPU if there is one, and only then include DeepSpeed's Reflow.
On the CPU, DeepSpeed also does work that a GPU would do for it. At the default size that takes
about 13 GB of RAM, and several GB of disk.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from offramp._cli._benchmarks.suite import SECTIONS, deepspeeds_best, run_section
from offramp._cli._benchmarks.timing import describe_machine
from offramp._cli._options import add_json_flag, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to use")
    parser.add_argument("--layers", type=count, default=48, help="of 4M parameters (default: 48)")
    parser.add_argument("--rounds", type=count, default=7, help="after one to warm up (default: 7)")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    for name in set(arguments.sections) - SECTIONS.keys():
        raise ValueError(f"there is no section {name!r}; the choices are {', '.join(SECTIONS)}")
    if not arguments.path.is_dir():
        raise ValueError(f"--path {arguments.path} is not a folder")
    report: dict[str, Any] = {"machine": describe_machine(), "sections": {}}
    if not arguments.json:
        print(f"{report['machine']}. Medians, with the range of the middle half.", flush=True)
    for name in arguments.sections or SECTIONS:
        rows = run_section(name, arguments.layers, arguments.rounds, arguments.path)
        title, best = SECTIONS[name].title, deepspeeds_best(rows)
        if gpu := SECTIONS[name].gpu():
            title += f", on {gpu}"
        report["sections"][name] = {"title": title, "rows": rows, "deepspeeds_best": best}
        if not arguments.json:
            verdict = [_comparison(best)] if best else []
            print("", title, *map(_as_text, rows), *verdict, sep="\n", flush=True)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 1 if any("failure" in part["rows"][0] for part in report["sections"].values()) else 0


def _comparison(best: dict[str, Any]) -> str:
    text = "  Offramp is {ratio:.2f} times as fast as DeepSpeed's best ({name})".format(**best)
    return text + "".join(f"; {name} did not run" for name in best["without"]) + "."


def _as_text(row: dict[str, Any]) -> str:
    name = f"  {row['name']:<32}"
    if "failure" in row:
        return f"{name}did not run: {row['failure']}"
    if sizes := row.get("bytes_a_parameter"):
        return (
            name
            + "{peak_bytes:5.1f} of RAM, {disk_bytes:5.1f} of traffic".format(**sizes)
            + " bytes a parameter"
        )
    rate = f"{row['parameters'] / row['seconds'][1] / 1e9:5.2f} G/s" if "parameters" in row else ""
    seconds = "{1:.3f} s ({0:.3f} to {2:.3f})".format(*row["seconds"])
    return f"{name}{seconds}  {rate}  " + "{1:.2f} ({0:.2f} to {2:.2f}) times as long".format(
        *row["ratio"]
    )
