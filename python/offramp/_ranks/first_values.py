"""Gives every rank one rank's values of tensors that no engine has, a tensor at a time."""

import hashlib
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from offramp._base.devices import choose_device
from offramp._base.network import joining_ranks
from offramp._base.tensors import same_bits
from offramp._gate.model import values_of
from offramp._gate.unread import origin_of
from offramp._ranks.group import default_timeout, world_size
from offramp._ranks.waits import waiting_at


def share_values(tensors: Sequence[Tensor], source: int, occasion: str) -> None:
    """All ranks must call it, with tensors of the same shapes and types."""
    if world_size() == 1 or not tensors:
        return
    with waiting_at(occasion):
        group: Any = dist.group.WORLD if dist.is_initialized() else _early_group()
        is_gloo = not dist.is_initialized() or "gloo" in dist.get_backend()
        device = torch.device("cpu") if is_gloo else choose_device(tensors)

        def gather(texts: list[str]) -> list[Tensor]:
            own = [list(hashlib.sha256(text.encode()).digest()) for text in texts]
            digest = torch.tensor(own, dtype=torch.uint8, device=device)
            digests = [torch.empty_like(digest) for _ in range(world_size())]
            group.allgather([digests], [digest]).wait()
            return digests

        digests = gather([repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])])
        if others := [rank for rank, one in enumerate(digests) if not one.equal(digests[source])]:
            raise ValueError(
                f"at {occasion}, rank {others[0]} has other parameters or buffers than rank "
                f"{source}. Every rank must run this block, with the same model"
            )
        origins = [origin_of(tensor) for tensor in tensors]
        places = torch.stack(gather([origin.identity() if origin else "" for origin in origins]))
        are_alike = (places == places[0]).all(2).all(0).tolist()
        for tensor, origin, is_alike in zip(tensors, origins, are_alike, strict=True):
            if not tensor.numel() or (origin and is_alike):  # All have it from the same file.
                continue
            own = values_of(tensor).clone(memory_format=torch.contiguous_format)
            own = own.view(-1).view(torch.uint8)
            group.broadcast(theirs := own.to(device, copy=True), source).wait()
            if not same_bits(own, theirs):  # Or the disk would be written for nothing.
                tensor.data.copy_(theirs.view(tensor.dtype).view(tensor.shape))


@cache
def _early_group() -> Any:
    """For a script that may yet start `torch.distributed` itself, which it can do only once."""
    c10d: Any = dist
    timeout = default_timeout() or dist.default_pg_timeout
    with joining_ranks(world_size()):
        store, rank, size = next(c10d.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives the ranks that it restarts.
        prefix = f"offramp-early-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        return dist.ProcessGroupGloo(c10d.PrefixStore(prefix, store), rank, size, timeout)
