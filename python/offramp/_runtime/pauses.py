"""The time in which the device waits for the script, or for a save."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Pauses:
    """A pause lasts from a backward or a step to the engine's next call. A GPU times it by its own
    clock, so a script that only waits for the GPU, as in `loss.item()`, makes none."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: float | torch.cuda.Event | None = None
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event, bool]] = deque()
        #: Of the script's pauses, and of saves.
        self._seconds = [0.0, 0.0]
        #: When the last one ended, by the host's clock.
        self.ended_at = 0.0

    def begin(self) -> None:
        self._start = self._now()

    def end(self, was_saving: bool = False) -> None:
        start, self._start, self.ended_at = self._start, None, time.monotonic()
        if isinstance(start, float):
            self._seconds[was_saving] += self.ended_at - start
        elif start is not None and isinstance(end := self._now(), torch.cuda.Event):
            self._read()
            self._unread.append((start, end, was_saving))

    @contextmanager
    def saving(self) -> Iterator[None]:
        was_paused = self._start is not None
        self.end()
        self.begin()
        try:
            yield
        finally:
            self.end(was_saving=True)
        if was_paused:
            self.begin()

    def seconds(self) -> dict[str, float]:
        self._read()
        return dict(zip(("script", "save"), self._seconds, strict=True))

    def _read(self) -> None:
        while self._unread and all(event.query() for event in self._unread[0][:2]):
            start, end, was_saving = self._unread.popleft()
            self._seconds[was_saving] += max(start.elapsed_time(end), 0) / 1e3

    def _now(self) -> "float | torch.cuda.Event | None":
        if self._device.type != "cuda":
            return time.monotonic()
        if torch.cuda.is_current_stream_capturing():
            return None
        stream = torch.cuda.current_stream(self._device)
        event: torch.cuda.Event = stream.record_event(torch.cuda.Event(enable_timing=True))
        return event
