"""Where a job's time goes, and what it reads and writes: as figures and as log lines."""

import atexit
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from offramp import _native
from offramp._base.calls import ask
from offramp._base.host_memory import HostMemory
from offramp._base.log import logger
from offramp._native import format_bytes
from offramp._params.connection import Connection
from offramp._runtime.pauses import Pauses
from offramp._runtime.timeline import Timeline

#: Below this share of the time spent waiting, the model's own compute is the limit.
_NEGLIGIBLE_STALL = 0.1
_TRAFFIC = ("disk_read_bytes", "disk_written_bytes")
_WAITS = {
    "disk": "the disk",
    "update": "the update",
    "upload": "uploads",
    "download": "downloads",
    "save": "saves",
    "script": "the script and its data",
}
#: The summary of the last engine that the script dropped. The collector is no place to log from.
_UNTOLD: list[str] = []


class _Mark(NamedTuple):
    at: float
    usage: dict[str, Any]
    phases: dict[str, float]
    pauses: dict[str, float]


class Timing:
    def __init__(self, connection: Connection, memory: HostMemory, timeline: str | None) -> None:
        self._connection, self._memory = connection, memory
        self._phases = dict.fromkeys(("forward", "backward", "step"), 0.0)
        self.pauses = Pauses(connection.device)
        #: The last counters of the engine that the present one has taken over from.
        self._earlier: dict[str, Any] | None = None
        self._meter_blobs(connection.native)
        self._restart()
        #: A script that calls only the module and the optimizer is timed from here until now.
        self._has_phases = False
        self._timeline = None if timeline is None else Timeline(Path(timeline), connection)
        self._summarized_epoch = connection.epoch

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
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

    def move_to(self, successor: _native.Engine) -> None:
        """Hears that the connection is about to go on with another engine."""
        self._earlier = self._native_stats()
        self._meter_blobs(successor)

    def engine_stats(self) -> dict[str, Any]:
        stats = self._native_stats()
        if (blobs := self._memory.blobs) is not None:
            for key, count in zip(("disk_bytes", *_TRAFFIC), blobs.usage(), strict=True):
                stats[key] += count
        return stats

    def totals(self) -> dict[str, Any]:
        return _between(self._first, self._last_mark())

    def since_last(self, reader: str) -> dict[str, Any]:
        """What happened since that reader last asked."""
        before = self._marks.get(reader, self._first)
        now = self._marks[reader] = self._mark()
        return _between(before, now) | {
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

    def summarize(self, is_dropped: bool = False) -> None:
        """On the first rank, if it has trained since the last summary."""
        epoch, self._summarized_epoch = self._summarized_epoch, self._connection.epoch
        if epoch != self._summarized_epoch and self._connection.ranks.rank == 0:
            with suppress(OSError, RuntimeError):  # The service may be gone, or this is a fork.
                _UNTOLD[:] = [self._summary()]
                if not is_dropped:
                    _tell()

    def _summary(self) -> str:
        now, stats = self._last_mark(), self.engine_stats()
        waits = sorted(_waits(self._first, now).items(), key=lambda wait: -wait[1])
        listed = [f"{spent:.1f} s for {_WAITS[name]}" for name, spent in waits if spent >= 0.05]
        read, written = (format_bytes(stats[key]) for key in _TRAFFIC)
        in_all = format_bytes(_written_by_process())
        return (
            f"the job took {now.at - self._first.at:.1f} s, and waited "
            f"{', '.join(listed) or 'for nothing'}. It read {read} and wrote {written} of weights, "
            f"state and activations. With its saves, this process has written {in_all} to drives"
        )

    def _restart(self) -> None:
        self._first = self._mark()
        #: For each reader of `since_last`, the counters as it last saw them.
        self._marks: dict[str, _Mark] = {}
        self._latest = self._first.at

    def _last_mark(self) -> _Mark:
        """At the end of the latest work that it knows of."""
        mark = self._mark()
        return (
            mark._replace(at=max(self._latest, self.pauses.ended_at)) if self._has_phases else mark
        )

    def _mark(self) -> _Mark:
        usage = (stats := self.engine_stats())["usage"]
        usage["disk"]["bytes"] = sum(stats[key] for key in _TRAFFIC)
        return _Mark(time.monotonic(), usage, dict(self._phases), self.pauses.seconds())

    def _native_stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = ask(self._connection.native, "stats")
        stats["usage"] = dict(stats["usage"])
        if (earlier := self._earlier) is not None:
            stats |= {key: stats[key] + earlier[key] for key in _TRAFFIC}
            for resource, counts in stats["usage"].items():
                counts |= {key: counts[key] + earlier["usage"][resource][key] for key in counts}
        return stats

    def _meter_blobs(self, native: _native.Engine) -> None:
        if self._memory.blobs is not None:
            native.meter(self._memory.blobs)


def _growth(before: _Mark, after: _Mark, field: str) -> dict[str, Any]:
    return {name: after.usage[name][field] - before.usage[name][field] for name in after.usage}


def _waits(before: _Mark, after: _Mark) -> dict[str, float]:
    pauses = {name: spent - before.pauses[name] for name, spent in after.pauses.items()}
    return _growth(before, after, "stalled_seconds") | pauses


def _between(before: _Mark, after: _Mark) -> dict[str, Any]:
    seconds, waits = after.at - before.at, _waits(before, after)
    has_waited = sum(waits.values()) > _NEGLIGIBLE_STALL * seconds
    busy = _growth(before, after, "busy_seconds") | {name: waits[name] for name in after.pauses}
    return {
        "seconds": seconds,
        "stalled_seconds": sum(waits[resource] for resource in after.usage),
        **{f"{name}_seconds": spent for name, spent in busy.items()},
        **{f"{way}_bytes": _growth(before, after, "bytes")[way] for way in ("download", "upload")},
        "limit": max(waits, key=waits.__getitem__) if has_waited else "compute",
    }


def _written_by_process() -> int:
    """Zero on a kernel that does not count it."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"\nwrite_bytes: (\d+)", Path("/proc/self/io").read_text())))
    return 0


@atexit.register
def _tell() -> None:
    if _UNTOLD:
        logger.info(_UNTOLD.pop())
