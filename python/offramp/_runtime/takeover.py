"""Starts an engine for a model, and puts its parameters behind the gate."""

import math
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offramp import _native
from offramp._base.calls import ask
from offramp._base.config import Config
from offramp._base.host_memory import HostMemory
from offramp._base.log import logger
from offramp._base.origin import Origin, listing
from offramp._base.progress import byte_progress
from offramp._base.tensors import DTYPE_NAMES, Layout, as_held
from offramp._gate.followers import Follower, find_followers
from offramp._gate.lazy import LazyTensor
from offramp._gate.model import can_stream, dtype_after_cast, open_to_cudnn, values_of
from offramp._gate.packed import is_packed, named_weights
from offramp._gate.state_dict import add_state_dict_hooks
from offramp._gate.unread import origin_of
from offramp._gate.waiting import stop_waiting
from offramp._params.backward import Backward
from offramp._params.connection import Connection
from offramp._params.gradient import Gradient
from offramp._params.moment import Moment
from offramp._params.sharded import HostGradient, Sharded
from offramp._params.slot import Slot, TrainedSlot
from offramp._params.stash import plan_stashes
from offramp._params.streamed import StreamedWeights
from offramp._params.weights import Weights, WeightSet, resident_class
from offramp._ranks.group import Ranks
from offramp._ranks.holders import Holders
from offramp._ranks.reduction import Reduction
from offramp._runtime.budget import Budget, readmit
from offramp._runtime.checks import check_swappable, outline_of
from offramp._runtime.newcomers import pass_gradients_on
from offramp._runtime.unmanaged import place_rest


@dataclass(eq=False)
class TakenOver:
    """A started engine, and the parameters that it has."""

    config: Config
    weights: WeightSet
    holders: Holders
    backward: Backward
    #: The ids of the parameters that the script's own optimizer steps.
    external: set[int]
    #: By their indices, the parameters that the engine reads from a model's files.
    origins: dict[int, Origin]
    slots: list[Slot] = field(default_factory=list)

    def manage(self, name: str, parameter: Tensor, followers: Iterable[Follower]) -> Slot:
        """Puts the engine's next parameter behind the gate, where it has no gradient."""
        connection, index, layout = self.weights.connection, len(self.slots), Layout(parameter)
        make_weights = (
            resident_class(connection.device)
            if self.weights.plan.cache_bytes is None
            else partial(StreamedWeights, self.holders)
        )
        dtype = dtype_after_cast(parameter, self.config.precision)
        weights = make_weights(self.weights, index, parameter, layout, dtype)
        weights.place(
            None if connection.is_resumed or index in self.origins else values_of(parameter)
        )
        weights.name = name
        pass_gradients_on(weights.take_over(), parameter)
        assert isinstance(parameter, LazyTensor)
        refusal = (
            f"this tensor shared the memory of '{name}' before Offramp made that {dtype} on "
            f"{connection.device}, and cannot follow it. Take it, or the state_dict(), again after "
            "initialize. To keep the old values, take a .clone() before"
        )
        for follower in followers:
            follower.follow(parameter, partial(_is_unchanged, weakref.ref(weights)), refusal)
        self.slots.append(Slot(connection, index, name, layout, weights))
        return self.slots[index]

    def train(self, slot: Slot) -> TrainedSlot:
        connection, index, name, layout = slot.connection, slot.index, slot.name, slot.layout
        place = connection, self.weights.memory, index, layout.elements
        dtype = self.config.gradient_dtype or slot.weights.dtype
        host = HostGradient(self.backward.outbox, *place[1:], dtype)
        gradient = Gradient(self.backward, host, index, name, slot.parameter, layout)
        is_external = id(slot.parameter) in self.external
        fields = () if is_external else self.config.rule.moments.items()
        moments = {key: Moment(Sharded(*place, stored), layout) for key, stored in fields}
        slot.weights.is_trained = True
        self.slots[index] = trained = TrainedSlot(
            connection,
            index,
            name,
            layout,
            slot.weights,
            gradient,
            Sharded(*place, "master"),
            moments,
            is_external,
        )
        return trained

    def finish(self, model: nn.Module, blocks: Mapping[Weights, int]) -> None:
        """Prepares the reduction and the modules for the parameters so far."""
        device, ranks = self.weights.connection.device, self.weights.connection.ranks
        if ranks.size > 1:
            trained = [slot for slot in self.slots if isinstance(slot, TrainedSlot)]
            gradients, numbers = [s.gradient for s in trained], [blocks[s.weights] for s in trained]
            in_flight_bytes = self.weights.plan.gradient_bytes_in_flight
            room_bytes = in_flight_bytes if device.type == "cuda" else sys.maxsize
            reduction = Reduction(ranks, device, gradients, room_bytes, numbers)
            self.weights.connection.reduction = reduction
        ranks.barrier()
        add_state_dict_hooks(model, {id(slot.parameter) for slot in self.slots})
        if device.type == "cuda":
            open_to_cudnn(model)


def _is_unchanged(weights_ref: "weakref.ref[Weights]") -> bool:
    return (weights := weights_ref()) is not None and not weights.has_changed


def followers_of(parameters: Collection[Tensor], model: nn.Module) -> dict[int, list[Follower]]:
    own = set(map(id, chain(parameters, model.parameters(), model.buffers())))
    found = find_followers(parameters, but=own)
    views = (follower.tensor for followers in found.values() for follower in followers)
    check_swappable({f"view {at} of a parameter": view for at, view in enumerate(views)})
    return found


class _Planned(NamedTuple):
    """A parameter, as an engine needs to know it."""

    name: str
    elements: int
    dtype: torch.dtype
    is_trained: bool
    is_external: bool
    origin: Origin | None = None

    @property
    def role(self) -> str:
        return "frozen" if not self.is_trained else "external" if self.is_external else "trained"


def name_parameters(
    model: nn.Module, groups: list[dict[str, Any]], ids: Set[int]
) -> dict[str, Tensor]:
    """Those of the optimizer's that have these `ids`: the model's in its order, then any others."""
    others = {
        id(parameter): (f"param_groups[{group_index}][{index}]", parameter)
        for group_index, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
        if id(parameter) in ids
    }
    named: dict[str, Tensor] = {
        name: p for name, p in model.named_parameters() if others.pop(id(p), None)
    }
    return named | dict(others.values())


def managed_of(model: nn.Module, trained: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    if not config.streams_weights and not config.job:  # A job gives back its frozen weights too.
        return trained
    named = named_weights(model)
    return {
        name: p for name, p in named if name in trained or can_stream(p, config.precision)
    } | trained


def origins_of(managed: dict[str, Tensor], config: Config, ranks: Ranks) -> dict[str, Origin]:
    """Of the weights that all ranks have from the same place. A job outlives its script's files."""
    found = {
        name: origin.packed() if is_packed(p) else origin
        for name, p in managed.items()
        if not config.job and (origin := origin_of(p, dtype_after_cast(p, config.precision)))
    }
    if ranks.size == 1:
        return found
    places = ranks.together(lambda: {name: origin.identity() for name, origin in found.items()})
    return {name: one for name, one in found.items() if len({of.get(name) for of in places}) == 1}


def take_over(
    model: nn.Module,
    trained: dict[str, Tensor],
    external: set[int],
    stash_bytes: list[int],
    origins: dict[str, Origin],
    config: Config,
    device: torch.device,
    ranks: Ranks,
) -> TakenOver:
    """Everything that can be refused is refused before the model changes."""
    managed = managed_of(model, trained, config)
    planned = [
        _plan(name, p, config, name in trained, external)._replace(origin=origins.get(name))
        for name, p in managed.items()
    ]
    outline = outline_of(model, trained, config) if config.job else []
    budget = Budget(model, managed, trained, config, device, ranks)
    holders = Holders(ranks, len(managed))
    native = _start_native(planned, outline, config, device, ranks, holders, budget.memory)
    _plan_stashes(stash_bytes, native, budget.memory, ranks)
    if origins:
        with byte_progress("Reading weights", None, shown=ranks.rank == 0) as advance:
            ranks.together(lambda: ask(native, "load_origins", advance))
    connection = Connection(native, device, ranks)
    weight_set = budget.admit(connection)
    plan = weight_set.plan
    backward = Backward(connection, config.accumulation_steps, plan)
    by_index = {index: one.origin for index, one in enumerate(planned) if one.origin}
    taken = TakenOver(config, weight_set, holders, backward, external, by_index)

    stop_waiting(model)
    was_on_another_gpu = any(p.is_cuda and p.device != device for p in managed.values())
    followers = followers_of(managed.values(), model)
    for name, parameter in managed.items():
        earlier_gradient = parameter.grad
        slot = taken.manage(name, parameter, followers.pop(id(parameter), ()))
        if earlier_gradient is not None:
            parameter.grad = earlier_gradient.to(device, parameter.dtype)
        if name in trained:
            gradient = taken.train(slot).gradient
            if earlier_gradient is not None and ranks.size == 1:
                gradient.reconcile()  # All of them together may not fit the device.
    place_rest(model, device, config.precision, config.buffer_dtype, ranks)
    if was_on_another_gpu:
        torch.cuda.empty_cache()  # Its own rank needs that room.
    return taken


def start_successor(
    taken: TakenOver, added: dict[str, Tensor], trained: Set[int], stash_bytes: list[int]
) -> _native.Engine:
    """An empty engine that trains the parameters with the indices `trained`, and `added` ones."""
    connection, config = taken.weights.connection, taken.config
    planned = [
        _Planned(
            slot.name,
            *as_held(slot.layout.elements, slot.weights.dtype),
            slot.index in trained,
            id(slot.parameter) in taken.external,
            taken.origins.get(slot.index),
        )
        for slot in taken.slots
    ]
    planned += [_plan(name, p, config, True, taken.external) for name, p in added.items()]
    device, ranks, memory = connection.device, connection.ranks, taken.weights.memory
    native = _start_native(planned, [], config, device, ranks, taken.holders, memory)
    _plan_stashes(stash_bytes, native, memory, ranks)
    sizes = [(one.elements * one.dtype.itemsize, one.is_trained) for one in planned]
    readmit(taken.weights, config, native, sizes)
    return native


def _plan_stashes(
    sizes: list[int], native: _native.Engine, memory: HostMemory, ranks: Ranks
) -> None:
    if sizes:
        engine_bytes = ask(native, "stats")["host_bytes"]
        ranks.together(lambda: plan_stashes(memory, sizes, engine_bytes, len(ranks.mates)))


def _plan(
    name: str, parameter: Tensor, config: Config, is_trained: bool, external: set[int]
) -> _Planned:
    elements, dtype = as_held(parameter.numel(), dtype_after_cast(parameter, config.precision))
    return _Planned(name, elements, dtype, is_trained, id(parameter) in external)


def _start_native(
    planned: list[_Planned],
    outline: list[str],
    config: Config,
    device: torch.device,
    ranks: Ranks,
    holders: Holders,
    memory: HostMemory,
) -> _native.Engine:
    shapes = [
        (
            one.name,
            ranks.shard_length(one.elements, rank),
            DTYPE_NAMES[one.dtype],
            one.role if rank == ranks.rank else "frozen",
        )
        for rank in (ranks.rank, *holders.copied)
        for one in planned
    ]
    origins = listing(
        one.origin and one.origin.part(ranks.shard(one.elements, rank))
        for rank in (ranks.rank, *holders.copied)
        for one in planned
    )
    started: list[_native.Engine] = []
    optimizer = config.rule.kernel, config.fresh_moment
    counts = ranks.rank, ranks.size, len(ranks.mates), ranks.ranks_on_cores

    def start() -> str:
        ordinal = device.index if device.type == "cuda" else None
        held = memory.held_by_others()
        try:
            started.append(
                _native.Engine(
                    config.native, optimizer, (shapes, origins), ordinal, counts, held, outline
                )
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
