"""Stops a launcher's ranks for as long as the launcher is stopped, as by Ctrl-Z.

torchrun gives each rank a session of its own, which the terminal's signals do not reach. The
launcher may be any program, and a stopped one can do nothing, so a small process watches it.
That runs this file, with only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LOOK_SECONDS = 0.1
_STOPPED, _ENDED = b"T", (b"Z", b"X")


class _Status(NamedTuple):
    state: bytes
    parent: int
    session: int

    @classmethod
    def parse(cls, stat: bytes) -> "_Status":
        state, parent, _, session, *_ = stat.rpartition(b")")[2].split()
        return cls(state, int(parent), int(session))


def suspend_descendants_with_this_process() -> None:
    """It holds until this process ends, also past an `exec`."""
    command, nothing = [sys.executable, "-I", "-S", __file__, str(os.getpid())], subprocess.DEVNULL
    subprocess.run(command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True)


def pass_on_to_children(*numbers: int) -> None:
    def pass_on(number: int, _: object) -> None:
        children = {pid for pid, one in _processes().items() if one.parent == os.getpid()}
        if not children:
            raise SystemExit(128 + number)
        _signal(children, number)

    for number in numbers:
        signal.signal(number, pass_on)


def _watch(launcher: int, stat: int) -> None:
    """`stat` is the launcher's open file, which never comes to mean another process."""
    stopped: set[int] = set()
    with suppress(ProcessLookupError):
        while (status := _Status.parse(os.pread(stat, 4096, 0))).state not in _ENDED:
            if status.state != _STOPPED:
                _signal(stopped, signal.SIGCONT)
                stopped.clear()
            elif not stopped:
                # Again, since one may have forked meanwhile.
                while found := _running_apart(launcher, status.session) - stopped:
                    _signal(found, signal.SIGSTOP)
                    stopped |= found
            time.sleep(_LOOK_SECONDS)
    _signal(stopped, signal.SIGCONT)


def _running_apart(launcher: int, session: int) -> set[int]:
    """Its descendants in other sessions, less those that someone else has stopped."""
    processes, family = _processes(), {launcher}
    while born := {pid for pid, one in processes.items() if one.parent in family} - family:
        family |= born
    return {
        pid
        for pid, one in processes.items()
        if pid in family and one.session not in (session, os.getsid(0)) and one.state != _STOPPED
    }


def _processes() -> dict[int, _Status]:
    processes = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            processes[int(path.name)] = _Status.parse((path / "stat").read_bytes())
    return processes


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


if __name__ == "__main__":
    _stat = os.open(f"/proc/{sys.argv[1]}/stat", os.O_RDONLY)
    if os.fork() == 0:  # An orphan, so that the launcher has no child that it did not start.
        _watch(int(sys.argv[1]), _stat)
