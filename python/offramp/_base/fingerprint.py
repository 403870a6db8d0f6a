"""Tells on a GPU whether a tensor has changed, without a copy of it there or on the host."""

from functools import cache

import torch
from torch import Tensor

from offramp._base import torch_internals as internals

#: In words of 16 bits. A chunk's products take eight bytes for each, for a moment.
_ROW_WORDS, _CHUNKS, _LEAST_CHUNK_ROWS, _MOST_CHUNK_ROWS = 4096, 8, 64, 4096


def fingerprint(flat: Tensor) -> Tensor:
    """For each row of its bits, their sum under random factors, modulo 2^64. A change that was
    not made to measure keeps a row's sum with a chance of at most 2^-48."""
    # A selective checkpoint would take these operators for the model's.
    with internals.without_dispatch_modes():
        words, factors = flat.view(torch.int16), _factors(flat.device)
        rest = len(words) % _ROW_WORDS
        rows = words[rest:].view(-1, _ROW_WORDS)
        chunk_rows = min(max(_LEAST_CHUNK_ROWS, len(rows) // _CHUNKS), _MOST_CHUNK_ROWS)
        parts = (words[None, :rest], *rows.split(chunk_rows))
        return torch.cat([part.long().mul_(factors[: part.size(1)]).sum(1) for part in parts])


@cache
def _factors(device: torch.device) -> Tensor:
    factors = torch.empty(_ROW_WORDS, dtype=torch.int64, device="cpu")
    return factors.random_(-(1 << 63), None, generator=torch.Generator()).to(device)
