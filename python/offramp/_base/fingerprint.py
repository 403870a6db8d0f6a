"""Tells on a GPU whether a tensor has changed, without a copy of it there or on the host."""

from functools import cache

import torch
from torch import Tensor

#: In words of 16 bits. A chunk's products take eight bytes for each, for a moment.
_ROW_WORDS, _LEAST_CHUNK_ROWS, _MOST_CHUNKS = 4096, 32, 64


def fingerprint(flat: Tensor) -> Tensor:
    """For each row of its bits, their sum under random factors, modulo 2^64. A change that was
    not made to measure keeps a row's sum with a chance of at most 2^-48."""
    words, factors = flat.view(torch.int16), _factors(flat.device)
    rest = len(words) % _ROW_WORDS
    rows = words[rest:].view(-1, _ROW_WORDS)
    chunks = rows.split(max(_LEAST_CHUNK_ROWS, len(rows) // _MOST_CHUNKS))
    parts = (words[None, :rest], *chunks)
    return torch.cat([(part * factors[: part.size(1)]).sum(1) for part in parts])


@cache
def _factors(device: torch.device) -> Tensor:
    factors = torch.empty(_ROW_WORDS, dtype=torch.int64, device="cpu")
    return factors.random_(-(1 << 63), None, generator=torch.Generator()).to(device)
