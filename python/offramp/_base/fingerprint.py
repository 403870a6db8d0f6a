"""Tells on a device whether memory has changed, without a copy of it there or on the host.

The words are laid out in rows, and the fingerprint is the sum of each column, which takes one read.
The rows' length is a prime that no tensor's shape shares, so values that change places change their
columns too. A change is missed only if it cancels within every column that it touches.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import count

import torch
from torch import Tensor

from offramp._base import card
from offramp._base import torch_internals as internals

#: Up to twice as many words as the first are simply copied.
_LEAST_COLUMNS, _MOST_ROWS = 8192, 256
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def fingerprint(flat: Tensor, is_kept: bool = True) -> Tensor:
    """One that is not kept may be a view of `flat`."""
    # A selective checkpoint would take these operators for the model's.
    with internals.without_dispatch_modes():
        words = flat.view(_WORDS[math.gcd(8, flat.nbytes, flat.storage_offset() * flat.itemsize)])
        if (length := words.numel()) < 2 * _LEAST_COLUMNS:
            return words.clone() if is_kept else words
        rows, rest = divmod(length, columns := _columns(length))
        sums = words[rest:].view(rows, columns).sum(0, dtype=words.dtype)
        sums[:rest].add_(words[:rest])
        return sums


@cache
def _columns(words: int) -> int:
    candidates = count(max(_LEAST_COLUMNS, words // _MOST_ROWS) + 1)
    return next(n for n in candidates if all(n % by for by in range(2, math.isqrt(n) + 1)))


class Watch:
    """Memory that kernels have the address of, and so may write unseen."""

    def __init__(self, flat: Tensor) -> None:
        self._flat, self._before = flat, fingerprint(flat)
        self._stream = card.stream_of(flat.device)
        self._verdict: bool | None = None

    def restart(self, flat: Tensor) -> None:
        """On memory of the same size, and with no more of the device's."""
        card.follow(self._stream)
        with internals.without_dispatch_modes():
            self._before.copy_(fingerprint(flat, is_kept=False))
        self._flat, self._stream, self._verdict = flat, card.stream_of(flat.device), None

    def differs(self) -> Tensor:
        """A flag on the device, for which nobody has waited."""
        card.follow(self._stream)
        with internals.without_dispatch_modes():
            return fingerprint(self._flat, is_kept=False).ne(self._before).any()

    def is_written(self) -> bool:
        """It waits for the device, unless `judge` has just done so."""
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            return verdict
        card.follow(self._stream)
        with internals.without_dispatch_modes():
            return not torch.equal(fingerprint(self._flat, is_kept=False), self._before)

    @staticmethod
    def judge(watches: Iterable["Watch"]) -> None:
        """Answers the next `is_written` of each with a single wait."""
        if on_gpu := [watch for watch in watches if watch._flat.is_cuda]:
            with suppress(torch.OutOfMemoryError):
                verdicts = torch.stack([watch.differs() for watch in on_gpu]).tolist()
                for watch, verdict in zip(on_gpu, verdicts, strict=True):
                    watch._verdict = verdict
