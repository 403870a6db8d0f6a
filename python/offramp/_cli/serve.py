"""Run the engine as a service, so that training state outlives the trainer.

Without an action it serves until SIGTERM or Ctrl-C, and then saves its jobs. With one, it asks the
running service.
"""

import argparse
import json
import os
import signal
import sys
from typing import Any

from offramp import _native
from offramp._base.progress import byte_progress
from offramp._cli._options import add_json_flag, count, size
from offramp._native import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["list", "checkpoint", "drop"],
        help="list the jobs, save a detached one, or free one",
    )
    parser.add_argument("job", nargs="?", help="the job to save or free")
    parser.add_argument("--socket", required=True, metavar="PATH")
    parser.add_argument("--host-memory", type=size, help="for all jobs (default: the machine's)")
    parser.add_argument("--threads", type=count, help="for all jobs (default: one a core)")
    parser.add_argument(
        "--checkpoint-dir",
        type=os.path.abspath,
        metavar="DIR",
        help="stopping the service, or `checkpoint`, saves a job in DIR/JOB (default for a stop: "
        "under $XDG_STATE_HOME/offramp or ~/.local/state/offramp)",
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    action, job = arguments.action, arguments.job
    if (job is None) != (action in (None, "list")):
        raise ValueError(f"{action} takes {'no job' if job else 'the name of a job'}")
    if action is None:
        _serve(arguments)
        return 0
    folder = arguments.checkpoint_dir and job and os.path.join(arguments.checkpoint_dir, job)
    requests = {"list": None, "drop": job, "checkpoint": {"job": job, "folder": folder}}
    with byte_progress("saving", None, not arguments.json) as progress:
        request = json.dumps({action: requests[action]})
        result = json.loads(_native.ask_service(arguments.socket, request, progress))
    if arguments.json:
        print(json.dumps(result, indent=2))
    elif action == "list":
        print(_table(result))
    else:
        print(f"dropped {job}" if action == "drop" else f"saved {result}")
    return 0


def _serve(arguments: argparse.Namespace) -> None:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, lambda number, _: stops.append(number))

    def goes_on() -> bool:
        for notice in _native.take_notices():
            print(f"offramp: {notice}", file=sys.stderr)
        return not stops

    def on_unsaved(cause: Exception) -> None:
        stops.clear()
        print(
            f"offramp: {cause}",
            "offramp: the service keeps its jobs, and goes on. Mend that and stop it again, save a "
            "job elsewhere with `checkpoint JOB --checkpoint-dir DIR`, or `drop` it",
            sep="\n",
            file=sys.stderr,
        )

    options = arguments.host_memory, arguments.threads, arguments.checkpoint_dir
    _native.serve(arguments.socket, *options, goes_on, on_unsaved)


def _table(jobs: list[dict[str, Any]]) -> str:
    rows = [("JOB", "STEP", "RANKS", "RAM", "DISK", "CLIENT")] + [
        (
            job["job"],
            "-" if job["step"] is None else str(job["step"]),
            str(job["ranks"] or "-"),
            format_bytes(job["host_bytes"]),
            format_bytes(job["disk_bytes"]),
            "attached" if job["attached"] else "detached" if job["ranks"] else "saved",
        )
        for job in jobs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
