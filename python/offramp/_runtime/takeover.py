"""Starts an engine for a model, and puts its parameters behind the gate."""

import math
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offramp import _native
from offramp._base.config import Config
from offramp._base.log import logger
from offramp._base.tensors import DTYPE_NAMES, Layout
from offramp._gate.model import can_stream, dtype_after_cast, open_to_cudnn
from offramp._gate.state_dict import add_state_dict_hooks
from offramp._gate.waiting import stop_waiting
from offramp._params.backward import Backward
from offramp._params.cache import WeightCache
from offramp._params.connection import Connection
from offramp._params.gradient import Gradient
from offramp._params.host_gradient import HostGradient
from offramp._params.slot import Slot, TrainedSlot
from offramp._params.streamed import StreamedWeights
from offramp._params.weights import WeightSet, resident_class
from offramp._ranks.group import Ranks
from offramp._ranks.holders import Holders
from offramp._ranks.reduction import Reduction
from offramp._runtime.budget import Budget
from offramp._runtime.checks import outline_of
from offramp._runtime.unmanaged import place_rest


class TakenOver(NamedTuple):
    weights: WeightSet
    backward: Backward
    slots: list[Slot]
    #: None if the device simply keeps all weights.
    cache: WeightCache | None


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


def take_over(
    model: nn.Module, trained: dict[str, Tensor], config: Config, device: torch.device, ranks: Ranks
) -> TakenOver:
    """Everything that can be refused is refused before the model changes."""
    managed = dict(trained)
    if config.streams_weights or config.job:  # A job gives back its frozen weights too.
        in_order = {
            name: p
            for name, p in model.named_parameters()
            if name in trained or can_stream(p, config.precision)
        }
        managed = in_order | trained
    dtypes = [dtype_after_cast(p, config.precision) for p in managed.values()]
    holders = Holders(ranks, len(managed))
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
    outline = outline_of(model, trained, config) if config.job else []
    budget = Budget(model, managed, trained, config, device, ranks)
    native = _start_native(shapes, outline, config, device, ranks, holders, budget)
    connection = Connection(native, device, ranks)
    weight_set = budget.admit(connection)
    plan, cache = weight_set.plan, None
    backward = Backward(connection, config.accumulation_steps, plan.gradient_bytes_in_flight)
    stop_waiting(model)
    was_on_another_gpu = any(p.is_cuda and p.device != device for p in managed.values())
    if plan.cache_bytes is not None:
        prefetch_bytes = config.prefetch_parameters * plan.model.element
        cache = WeightCache(connection, weight_set.pool, prefetch_bytes)
    make_weights = (
        resident_class(device) if cache is None else partial(StreamedWeights, cache, holders)
    )

    slots: list[Slot] = []
    for index, ((name, parameter), dtype) in enumerate(zip(managed.items(), dtypes, strict=True)):
        layout, earlier_gradient = Layout(parameter), parameter.grad
        weights = make_weights(weight_set, index, parameter, layout, dtype)
        if earlier_gradient is not None:
            parameter.grad = earlier_gradient.to(device, dtype)
        if name not in trained:
            slots.append(Slot(connection, index, name, parameter, layout, weights))
            continue
        host_dtype = config.gradient_dtype or dtype
        host = HostGradient(connection, weight_set.memory, index, layout.elements, host_dtype)
        gradient = Gradient(backward, host, index, parameter, layout)
        slots.append(TrainedSlot(connection, index, name, parameter, layout, weights, gradient))
        if earlier_gradient is not None and ranks.size == 1:
            gradient.reconcile()  # All of them together may not fit the device.
    if ranks.size > 1:
        gradients = [slot.gradient for slot in slots if isinstance(slot, TrainedSlot)]
        room_bytes = plan.gradient_bytes_in_flight if device.type == "cuda" else sys.maxsize
        backward.reduction = Reduction(ranks, device, gradients, room_bytes)

    place_rest(model, device, config.precision, config.buffer_dtype, ranks)
    if was_on_another_gpu:
        torch.cuda.empty_cache()  # Its own rank needs that room.
    ranks.barrier()
    add_state_dict_hooks(model, {id(parameter) for parameter in managed.values()})
    if device.type == "cuda":
        open_to_cudnn(model)
    return TakenOver(weight_set, backward, slots, cache)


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
