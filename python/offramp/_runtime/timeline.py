"""The first steps as a timeline that Perfetto opens."""

import json
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from offramp._base.calls import ask
from offramp._base.log import logger
from offramp._params.connection import Connection
from offramp._ranks.group import world_size

_TIMELINE_STEPS = 100
_TRACKS = ["forward", "backward", "step", "stalled", "download", "update", "disk", "upload"]


class Timeline:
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
