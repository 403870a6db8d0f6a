"""Checks a model, plans it, and puts its parameters behind the gate."""

import hashlib
import math
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _model, _native
from offramp import _torch_internals as internals
from offramp._budget import Budget
from offramp._cache import WeightCache
from offramp._config import Config
from offramp._gradients import GradientSlot
from offramp._log import logger
from offramp._ranks import Ranks
from offramp._reduction import Reduction
from offramp._shared import Shared
from offramp._slot import Slot, TrainedSlot
from offramp._state_dict import add_state_dict_hooks
from offramp._streamed import Holders, Stream, StreamedWeights
from offramp._tensors import DTYPE_NAMES, Layout
from offramp._waiting import stop_waiting
from offramp._weights import resident_class

#: DeepSpeed's default for stage3_prefetch_bucket_size.
_PREFETCH_PARAMETERS = 50_000_000


def name_trained(model: nn.Module, groups: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The parameters to train: the model's in its order, then any others of the optimizer."""
    others = {
        id(parameter): (f"param_groups[{group_index}][{index}]", parameter)
        for group_index, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
        if parameter.requires_grad
    }
    trained: dict[str, Tensor] = {
        name: p for name, p in model.named_parameters() if others.pop(id(p), None)
    }
    return trained | dict(others.values())


def check(model: nn.Module, trained: dict[str, Tensor], config: Config, ranks: Ranks) -> None:
    """Refuses, on every rank, a model that cannot be trained."""
    named = dict(model.named_parameters()) | trained

    def check_here() -> str:
        # The other ranks' values are about to be replaced by these.
        _model.check_values(named.items(), config.precision, read_them=ranks.rank == 0)
        for name, parameter in trained.items():
            _model.check_trainable(
                f"'{name}'", parameter, _model.dtype_after_cast(parameter, config.precision)
            )
        _model.check_not_scripted(model)
        _model.check_unshared(trained, model)
        outline = _outline(model, trained, config) if ranks.size > 1 else None
        return hashlib.sha256(repr((outline, config.what_ranks_share())).encode()).hexdigest()

    outlines = ranks.together(check_here)
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise ValueError(
                f"rank {rank} has other parameters, buffers or training settings than rank 0"
            )


def _outline(model: nn.Module, trained: dict[str, Tensor], config: Config) -> list[str]:
    """What makes two models the same one, in words for a message."""
    lines = []
    for name, p in (dict(model.named_parameters()) | trained).items():
        is_row_major = p.layout != torch.strided or p.is_contiguous()
        order = "" if is_row_major else f" and strides {Layout(p).strides}"
        role = "trained" if name in trained else "frozen"
        dtype = _model.dtype_after_cast(p, config.precision)
        lines.append(f"the {role} '{name}' of shape {tuple(p.shape)}{order} in {dtype}")
    for name, buffer in model.named_buffers():
        lines.append(f"the buffer '{name}' of shape {tuple(buffer.shape)}")
    return lines + config.what_a_job_keeps()


def take_over(
    model: nn.Module, trained: dict[str, Tensor], config: Config, device: torch.device, ranks: Ranks
) -> tuple[Shared, list[Slot], WeightCache | None]:
    """Everything that can be refused is refused before the model changes."""
    managed = dict(trained)
    if config.streams_weights or config.job:  # A job gives back its frozen weights too.
        in_order = {
            name: p
            for name, p in model.named_parameters()
            if name in trained or _model.can_stream(p, config.precision)
        }
        managed = in_order | trained
    dtypes = [_model.dtype_after_cast(p, config.precision) for p in managed.values()]
    holders = Holders(ranks)
    shapes = [
        (
            name,
            ranks.shard_length(p.numel(), rank),
            DTYPE_NAMES[dtype],
            rank == ranks.rank and name in trained,
        )
        for rank in (ranks.rank, *holders.copied)
        for (name, p), dtype in zip(managed.items(), dtypes, strict=True)
    ]
    outline = _outline(model, trained, config) if config.job else []
    budget = Budget(model, managed, trained, config, device, ranks)
    native = _start_native(shapes, outline, config, device, ranks, holders, budget)
    shared, cache = budget.admit(native), None
    stop_waiting(model)
    was_on_another_gpu = any(p.is_cuda and p.device != device for p in managed.values())
    if shared.plan.cache_bytes is not None:
        prefetch = config.prefetch_parameters
        prefetch = _PREFETCH_PARAMETERS if prefetch is None else prefetch
        cache = WeightCache(shared, prefetch * shared.plan.model.element)
    make_weights = (
        resident_class(device)
        if cache is None
        else partial(StreamedWeights, Stream(cache, holders, len(managed)))
    )

    slots: list[Slot] = []
    for index, ((name, parameter), dtype) in enumerate(zip(managed.items(), dtypes, strict=True)):
        layout, earlier_gradient = Layout(parameter), parameter.grad
        weights = make_weights(shared, index, parameter, layout, dtype)
        if name in trained:
            gradient = GradientSlot(
                shared, index, parameter, layout, config.gradient_dtype or dtype
            )
            slots.append(TrainedSlot(shared, index, name, parameter, layout, weights, gradient))
        else:
            slots.append(Slot(shared, index, name, parameter, layout, weights))
        if earlier_gradient is not None:
            parameter.grad = earlier_gradient.to(device, dtype)
            if name in trained and ranks.size == 1:
                gradient.reconcile()  # All of them together may not fit the device.
    if ranks.size > 1:
        gradients = [slot.gradient for slot in slots if isinstance(slot, TrainedSlot)]
        room_bytes = shared.plan.gradient_bytes_in_flight if device.type == "cuda" else sys.maxsize
        shared.reduction = Reduction(ranks, device, gradients, room_bytes)

    for tensor in _model.place_rest(model, device, config.precision, config.buffer_dtype):
        copy_from_rank(tensor, ranks, 0)
    if was_on_another_gpu:
        torch.cuda.empty_cache()  # Its own rank needs that room.
    ranks.barrier()
    add_state_dict_hooks(model, {id(parameter) for parameter in managed.values()})
    if device.type == "cuda":
        _model.open_to_cudnn(model)
    return shared, slots, cache


def copy_from_rank(tensor: Tensor, ranks: Ranks, source: int) -> None:
    if ranks.size > 1 and tensor.layout == torch.strided:
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        ranks.broadcast(dense, source)
        if ranks.rank != source and internals.is_dense(tensor):
            tensor.data.copy_(dense)


def _start_native(
    shapes: list[tuple[str, int, str, bool]],
    outline: list[str],
    config: Config,
    device: torch.device,
    ranks: Ranks,
    holders: Holders,
    budget: Budget,
) -> _native.Engine:
    started: list[_native.Engine] = []
    optimizer = config.rule.name, config.fresh_moment
    counts = ranks.rank, ranks.size, len(ranks.mates), ranks.ranks_on_cores

    def start() -> str:
        ordinal = device.index if device.type == "cuda" else None
        held = budget.memory.held_by_others()
        try:
            started.append(
                _native.Engine(config.native, optimizer, shapes, ordinal, counts, held, outline)
            )
        finally:
            for notice in dict.fromkeys(_native.take_notices()):
                logger.warning(notice)
        return started[0].invitation() if holders.peers else ""

    invitations = ranks.together(start)
    if ranks.size > 1 and started[0].resumed() is None:
        peers = [(rank, invitations[rank]) for rank in holders.peers]
        ranks.together(lambda: started[0].join(peers, math.ceil(ranks.timeout.total_seconds())))
    return started[0]
