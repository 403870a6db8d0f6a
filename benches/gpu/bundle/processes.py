"""Runs a command into a log, until it ends or its time does."""

import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from bundle import ROOT

_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05

#: Once set, every deadline has passed.
interrupted = threading.Event()


@dataclass(frozen=True)
class Ending:
    #: None if the time ran out, before the command's start or after it.
    status: int | None
    seconds: float
    log: Path

    def cause(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        # A launcher's own error comes last, and says less than its child's.
        errors = [line for line in lines if "Error:" in line and "ChildFailed" not in line]
        last = "".join((errors or lines)[-1:]).strip()
        return f"the process ended with status {self.status}: {last}"


def run(command: Sequence[str], variables: Mapping[str, str], log: Path, deadline: float) -> Ending:
    """`deadline` is on the clock of `time.monotonic`."""

    def has_time() -> bool:
        return time.monotonic() < deadline and not interrupted.is_set()

    start = time.monotonic()
    with log.open("w") as output:
        print("$", *command, file=output, flush=True)
        if not has_time():
            return Ending(None, 0.0, log)
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process:
            while process.poll() is None and has_time():
                time.sleep(_POLL_SECONDS)
            # Ctrl-C also reaches the child, whose status then says nothing of its tests.
            status = None if interrupted.is_set() else process.returncode
            if process.returncode is None:
                _end_family(psutil.Process(process.pid))
    return Ending(status, time.monotonic() - start, log)


def _end_family(parent: psutil.Process) -> None:
    """A launcher's ranks have sessions of their own, so no signal to a group would reach them."""
    alive = [parent, *parent.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                end(process)
        alive = psutil.wait_procs(alive, _GRACE_SECONDS)[1]
