"""Where a step's time goes: as figures, as log lines, and as a timeline that Perfetto opens."""

import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from offramp._base.calls import ask
from offramp._base.log import logger
from offramp._params.connection import Connection
from offramp._ranks.group import world_size

#: Below this share of the time spent waiting, the model's own compute is the limit.
_NEGLIGIBLE_STALL = 0.1
_TIMELINE_STEPS = 100
_TRACKS = ["forward", "backward", "step", "stalled", "download", "update", "disk", "upload"]


class _Mark(NamedTuple):
    at: float
    usage: dict[str, Any]
    phases: dict[str, float]


class Timing:
    #: For each reader of `since_last`, the counters as it last saw them.
    _marks: dict[str, _Mark]
    _successions: int

    def __init__(self, connection: Connection, timeline: str | None) -> None:
        self._connection = connection
        self._phases = dict.fromkeys(("forward", "backward", "step"), 0.0)
        self._restart()
        #: A script that calls only the module and the optimizer is timed from here until now.
        self._has_phases = False
        self._timeline = None if timeline is None else _Timeline(Path(timeline), connection)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        self._restart_with_a_new_engine()
        if not self._has_phases:
            self._has_phases = True
            self._restart()
        yield
        self._latest = time.monotonic()
        self._phases[name] += self._latest - start
        if self._timeline is not None:
            self._timeline.add(name, name, start, self._latest)

    def flush(self, steps: int = 0) -> None:
        """Notes that an update has started or ended, and makes `steps` more of the timeline."""
        self._latest = time.monotonic()
        if self._timeline is not None and not self._timeline.flush(steps):
            self._timeline = None

    def totals(self) -> dict[str, Any]:
        self._restart_with_a_new_engine()
        now = self._usage()
        end = self._latest if self._has_phases else time.monotonic()
        return _summary(self._first.usage, now, end - self._first.at)

    def since_last(self, reader: str) -> dict[str, Any]:
        """What happened since that reader last asked."""
        self._restart_with_a_new_engine()
        before = self._marks.get(reader, self._first)
        now = self._marks[reader] = self._mark()
        return _summary(before.usage, now.usage, now.at - before.at) | {
            "disk_bytes": now.usage["disk"]["bytes"] - before.usage["disk"]["bytes"],
            "phases": {name: spent - before.phases[name] for name, spent in now.phases.items()},
        }

    def breakdown(self) -> str:
        found = self.since_last("log")
        return (
            "{seconds:.3f} s, of which {stalled_seconds:.3f} stalled; busy: update "
            "{update_seconds:.3f}, disk {disk_seconds:.3f} for {0:.0f} MB, download "
            "{download_seconds:.3f} for {1:.0f} MB, upload {upload_seconds:.3f} for {2:.0f} MB; "
            "limited by {limit}"
        ).format(*(found[f"{way}_bytes"] / 1e6 for way in ("disk", "download", "upload")), **found)

    def _restart_with_a_new_engine(self) -> None:
        if self._successions != self._connection.successions:
            self._restart()

    def _restart(self) -> None:
        self._successions = self._connection.successions
        self._first, self._marks = self._mark(), {}
        self._latest = self._first.at

    def _mark(self) -> _Mark:
        return _Mark(time.monotonic(), self._usage(), dict(self._phases))

    def _usage(self) -> dict[str, Any]:
        stats = ask(self._connection.native, "stats")
        usage = dict(stats["usage"])
        usage["disk"]["bytes"] = stats["disk_read_bytes"] + stats["disk_written_bytes"]
        return usage


def _summary(before: dict[str, Any], after: dict[str, Any], seconds: float) -> dict[str, Any]:
    def growth(field: str) -> dict[str, Any]:
        return {resource: after[resource][field] - before[resource][field] for resource in after}

    stalls = growth("stalled_seconds")
    stalled_seconds = sum(stalls.values())
    is_stalled = stalled_seconds > _NEGLIGIBLE_STALL * seconds
    return {
        "seconds": seconds,
        "stalled_seconds": stalled_seconds,
        **{f"{resource}_seconds": busy for resource, busy in growth("busy_seconds").items()},
        **{f"{way}_bytes": growth("bytes")[way] for way in ("download", "upload")},
        "limit": max(stalls, key=stalls.__getitem__) if is_stalled else "compute",
    }


class _Timeline:
    """A file in Chrome's trace format, which is whole JSON after each flush."""

    def __init__(self, path: Path, connection: Connection) -> None:
        self._connection, self._rank, self._steps = connection, connection.ranks.rank, 0
        self._path = _file_of(path, self._rank).absolute()
        with open(self._path, "w", opener=open_unless_link) as file:
            file.write(f"{_heading(self._rank)}]")
        self._events: list[dict[str, Any]] = []
        ask(connection.native, "take_spans")

    def add(self, track: str, name: str, start_seconds: float, end_seconds: float) -> None:
        place = {"pid": self._rank, "tid": _TRACKS.index(track) + 1}
        times = {"ts": start_seconds * 1e6, "dur": (end_seconds - start_seconds) * 1e6}
        self._events.append({"ph": "X", "name": name, **place, **times})

    def flush(self, steps: int) -> bool:
        """Returns whether there is room for more."""
        for span in ask(self._connection.native, "take_spans"):
            track = "stalled" if span["is_stall"] else span["resource"]
            self.add(track, span["resource"], span["start_seconds"], span["end_seconds"])
        text = "".join(f",\n{json.dumps(event)}" for event in self._events)
        try:
            with open(self._path, "r+b", opener=open_unless_link) as file:
                file.seek(-1, os.SEEK_END)
                file.write(f"{text}]".encode())
        except OSError as failure:  # It must not end the training.
            logger.warning("the timeline has stopped: %s", failure)
            return False
        self._events.clear()
        self._steps += steps
        return self._steps < _TIMELINE_STEPS


def open_unless_link(path: str, flags: int) -> int:
    """An opener for a file that a config names, where a link could lead anywhere."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def check_timeline(path: str | None) -> None:
    """Refuses a path that cannot be written, or is another's, before the engine takes the model."""
    if path is None:
        return
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=Path(path).parent).close()
        for rank in range(world_size()):  # All of them, so that the ranks refuse together.
            with suppress(FileNotFoundError):
                _check_replaceable(_file_of(Path(path), rank), rank)
    except OSError as cause:
        raise OSError(f"offramp.timeline: cannot write {path}: {cause.strerror}") from None


def _check_replaceable(path: Path, rank: int) -> None:
    if stat.S_ISREG(path.lstat().st_mode):
        with path.open("r+b") as file:
            start = file.read(len(heading := _heading(rank).encode()))
        if start == heading or (not start and path.suffix == ".json"):
            return
    raise FileExistsError(
        None, f"{path.name} is there already, and is no timeline. Name another file, or remove it"
    )


def _file_of(path: Path, rank: int) -> Path:
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path


def _heading(rank: int) -> str:
    """What a timeline starts with, and is known by."""
    names = [
        {"ph": "M", "name": "thread_name", "pid": rank, "tid": at, "args": {"name": name}}
        for at, name in enumerate(_TRACKS, 1)
    ]
    return json.dumps(names).removesuffix("]")
