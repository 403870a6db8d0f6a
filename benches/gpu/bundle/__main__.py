"""Runs the tests that need a GPU side by side, and then the race alone."""

import argparse
import re
import signal
import time
from pathlib import Path

from bundle import ROOT, processes, race, summary, untimed
from bundle.machine import Mode, prepare
from bundle.parts import parts_for
from bundle.results import is_green

_SECONDS = {Mode.REAL: 1800, Mode.REHEARSAL: 4 * 3600, Mode.SMOKE: 3600}
#: The most that the tests may take of the time when the race follows.
_UNTIMED_SHARE = 0.4


def main() -> int:
    parser = argparse.ArgumentParser("run.sh", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="such as suite or race (default: all)")
    add("--smoke", action="store_true", help="test the bundle itself, on the CPU")
    add("--out", type=Path, default=ROOT / "evidence", help="the folder for logs and summaries")
    add("--only", type=re.compile, help="the race's cases, as a pattern such as '8b-lora'")
    add("--seconds", type=float, help=f"the time limit (on a GPU: {_SECONDS[Mode.REAL]})")
    arguments, start = parser.parse_args(), time.monotonic()
    machine = prepare(arguments.smoke)
    parts = parts_for(machine)
    names = [*(part.name for part in parts), race.NAME]
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(names)}")
    chosen = arguments.parts or names
    seconds = _SECONDS[machine.mode] if arguments.seconds is None else arguments.seconds

    logs, as_json, as_text = (
        arguments.out / one for one in ("logs", "summary.json", "summary.txt")
    )
    try:
        logs.mkdir(parents=True, exist_ok=True)
        for earlier in (as_json, as_text):
            earlier.unlink(missing_ok=True)
    except OSError as cause:
        parser.error(f"cannot write to --out: {cause}")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: processes.interrupted.set())

    deadline = start + seconds * (_UNTIMED_SHARE if race.NAME in chosen else 1)
    results = untimed.run([p for p in parts if p.name in chosen], machine.cores, logs, deadline)
    if race.NAME in chosen:
        results.append(race.run(machine.mode, logs, start + seconds, arguments.only))

    description = machine.describe()
    text = summary.as_text(description, results, is_miniature=machine.mode is not Mode.REAL)
    as_json.write_text(summary.as_json(description, results))
    as_text.write_text(text + "\n")
    print(text)
    return 0 if is_green(results) else 1


raise SystemExit(main())
