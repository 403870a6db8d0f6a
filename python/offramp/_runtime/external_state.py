"""The entries of `optimizer.state` for parameters that the script's own optimizer steps.

An entry is whatever that optimizer makes of it, with every tensor on the CPU. The large ones are
lazy tensors over *stashes*, and all else is the same on every rank.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.tensors import Layout
from offramp._optim import entries
from offramp._optim.trial import state_types
from offramp._params.moment import Moment
from offramp._params.slot import TrainedSlot
from offramp._params.stash import Stash
from offramp._ranks.group import Ranks

Entry = dict[str, Any]
_LEAST_STASHED_BYTES = 4096


@dataclass(frozen=True)
class Large:
    """Takes the place of a large tensor, while its values travel by themselves."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def split(entry: Entry) -> tuple[Entry, list[Tensor]]:
    """An outline of `entry`, with copies of its small tensors on the CPU, and the large ones."""
    large: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor | Large:
        if tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        if tensor.nbytes < _LEAST_STASHED_BYTES:  # Row-major, as a checkpoint would give it back.
            return tensor.detach().to("cpu", copy=True).contiguous()
        large.append(tensor)
        return Large(tuple(tensor.shape), tensor.dtype)

    return entries.mapped(Tensor, outline, dict(entry)), large


def foreseen_bytes(
    optimizer: Optimizer | None, ids: Set[int], ranks: Ranks, device: torch.device
) -> list[int]:
    """Of this rank's stashes for the parameters with these `ids`, as far as a trial shows them."""
    if optimizer is None or not ids:
        return []
    types = state_types(optimizer, device)
    return [
        ranks.shard_length(p.numel()) * dtype.itemsize
        for group in optimizer.param_groups
        for p in group["params"]
        for dtype in types.get(id(p), ())
        if id(p) in ids and p.numel() * dtype.itemsize >= _LEAST_STASHED_BYTES
    ]


def flat_on_cpu(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to("cpu").reshape(-1)
    return flat if internals.is_as_stored(flat) and flat.is_contiguous() else flat.clone()


def furnish(slot: TrainedSlot, outline: Entry) -> Entry:
    """Gives `slot` a stash for each large tensor, whose values the caller must store. Returns the
    entry that shows them. No rank may be reading the earlier ones."""
    earlier, slot.stashes = slot.stashes, []

    def shown(large: Large) -> Tensor:
        layout = Layout(torch.empty(large.shape, device="meta"))
        fitting = (one for one in earlier if (one.shape, one.dtype) == (large.shape, large.dtype))
        if (moment := next(fitting, None)) is None:
            memory = slot.master.memory
            moment = Moment(Stash(slot.connection, memory, layout.elements, large.dtype), layout)
        else:
            earlier.remove(moment)
        slot.stashes.append(moment)
        return moment.tensor()

    entry: Entry = entries.mapped(Large, shown, outline)
    retire(earlier)
    return entry


def retire(moments: Iterable[Moment]) -> None:
    for moment in moments:
        assert isinstance(moment.stored, Stash)
        moment.stored.retire()


def stash_behind(slot: TrainedSlot, value: object) -> Moment | None:
    return next((moment for moment in slot.stashes if moment.is_shown_by(value)), None)


def reconcile(slot: TrainedSlot, entry: Entry) -> None:
    """A tensor that the script has taken out of the entry keeps its values."""
    shown = [stash_behind(slot, leaf) for leaf in entries.tensors_in(entry)]
    for moment in slot.stashes:
        moment.collect_raw_write()
        if moment not in shown:
            moment.leave_to_holders()


def adopt(slot: TrainedSlot, entry: Entry) -> Entry:
    """An entry with the values of a saved one, which every rank has whole."""
    outline, large = split(entry)
    adopted, ranks = furnish(slot, outline), slot.connection.ranks
    for moment, tensor in zip(slot.stashes, large, strict=True):
        moment.stored.forget_edits()
        moment.stored.store_own(flat_on_cpu(tensor)[ranks.shard(tensor.numel())])
    return adopted


def in_full_precision(entry: Entry) -> Entry:
    """As PyTorch's `load_state_dict` casts an entry, for a parameter in fp32."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    return {k: v if k == "step" else entries.mapped(Tensor, cast, v) for k, v in entry.items()}
