"""Saves a checkpoint, or the weights alone."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _native
from offramp._base import torch_internals as internals
from offramp._base.calls import ask
from offramp._base.log import logger
from offramp._base.progress import byte_progress
from offramp._base.rules import RULES
from offramp._base.tensors import span
from offramp._checkpoint import external, last_folder, plain_data, training_state
from offramp._checkpoint.description import add_traces, describe_model
from offramp._checkpoint.inventory import (
    Item,
    describe_shards,
    outlines_of,
    shard_bytes,
    staged_runs,
    take_inventory,
)
from offramp._gate.lazy import LazyTensor
from offramp._optim.saved_state import loose_state
from offramp._params.moment import Moment
from offramp._params.slot import TrainedSlot
from offramp._ranks.group import Request
from offramp._runtime import agreement
from offramp._runtime.growth import train_newcomers_or_leave
from offramp._runtime.managed import ManagedModel
from offramp._runtime.optimizer_state import own_keys
from offramp._runtime.state import TrainingState


def save(
    managed: ManagedModel,
    training: TrainingState,
    root: str | os.PathLike[str],
    tag: str,
    client_state: Mapping[Any, Any] | None,
    updates_latest: bool,
    without_frozen: bool,
) -> None:
    if not root:
        raise ValueError(f"save_dir must name a folder, not {root!r}")
    connection, ranks = managed.connection, managed.connection.ranks
    left = hand_over_edits(managed, training)
    rewinds = any(ranks.together(lambda: _is_window_mixed(managed, training)))
    if rewinds and ranks.rank == 0:
        logger.warning(
            "this save comes inside a micro-batch, so it holds none of the accumulation window's "
            "gradients. Resume at the start of that window, which engine.micro_steps will give"
        )
    if len(set(tags := ranks.together(lambda: tag))) > 1:
        raise ValueError(f"the ranks must save under one tag, not {tags}")
    with ExitStack() as cleanup:
        saves: list[_native.Save] = []

        def begin() -> tuple[str, str, list[str]] | None:
            if ranks.rank > 0:
                return None
            saves.append(cleanup.enter_context(closing(_native.Save(root, tag, updates_latest))))
            return saves[0].place()

        items: list[Item] = []
        left_out: list[Item] = []
        begun = ranks.together(begin)[0]
        assert begun is not None
        folder, token, neighbours = begun
        earlier = [one for one in (last_folder.find(managed), *neighbours) if one is not None]
        place = {"folder": folder, "token": token, "rank": ranks.rank, "earlier": earlier}

        def write() -> Any:
            everything, extra_state = take_inventory(managed, training.module)
            known = {id(item.tensor) for item in everything}
            everything += [Item(name, p, None) for name, p in left.items() if id(p) not in known]
            for item in everything:
                (left_out if without_frozen and item.is_frozen else items).append(item)
            own_state = scripts_own_state(managed, items)
            if managed.rule not in RULES:
                own_state["external"], large = external.capture(managed, items)
                items.extend(large)
            local, frozen = _whole_tensors(items, ranks.rank)
            state = training_state.capture(training, everything, extra_state)
            if rewinds:
                _rewind(state, training)
            state["client_state"] = dict(client_state or {})
            state |= own_state
            encoded = plain_data.encode_each(state, local)
            total_bytes = shard_bytes(items) + sum(t.nbytes for t in (local | frozen).values())
            with byte_progress(f"saving {tag}", total_bytes, ranks.rank == 0) as progress:
                shards = describe_shards(items, with_fresh=training.window.is_held_open)
                for shard in shards if rewinds else ():
                    shard["with_gradient"] = False
                share = ask(connection.native, "write_shards", progress, shards=shards, place=place)
                files = {"local": local} | ({"frozen_local": frozen} if frozen else {})
                for role, tensors in files.items():
                    create = partial(_native.TensorWriter.in_save, *map(json.dumps, (place, role)))
                    share["files"][role] = json.loads(_write_file(create, tensors, progress))
            return share | {"state": encoded}

        shares = json.dumps(ranks.together(write))

        def commit() -> None:
            add_traces(model := describe_model(training.module, items, without_frozen), left_out)
            saves[0].commit(json.dumps(model), shares)

        ranks.together(commit if saves else lambda: None)
        last_folder.note(managed, folder)


def _whole_tensors(items: list[Item], rank: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that `rank` saves outside the engine: the ones that change, and the frozen ones."""
    kinds = ("buffer", "unmanaged") if rank == 0 else ("buffer",)
    local: dict[str, Tensor] = {}
    frozen: dict[str, Tensor] = {}
    for item in (item for item in items if item.kind in kinds):
        is_frozen = item.is_frozen and not item.is_state and item.keys
        (frozen if is_frozen else local)[item.name] = item.tensor
    return local, frozen


def save_safetensors(tensors: dict[str, Tensor], path: str) -> None:
    with byte_progress("saving", sum(tensor.nbytes for tensor in tensors.values())) as progress:
        _write_file(partial(_native.TensorWriter, path), tensors, progress)


def save_weights(managed: ManagedModel, model: nn.Module, path: str, without_frozen: bool) -> None:
    items, _ = take_inventory(managed, model)
    kept = [item for item in items if not (without_frozen and item.is_frozen)]
    if path.endswith(".safetensors"):
        save_safetensors({key: item.tensor for item in kept for key in item.keys}, path)
        return
    state = model.state_dict()
    for key in (key for item in items if without_frozen and item.is_frozen for key in item.keys):
        del state[key]
    os.makedirs(folder := os.path.dirname(path) or ".", exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        with open(unfinished := os.path.join(staging, "weights"), "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)


def scripts_own_state(managed: ManagedModel, items: list[Item]) -> dict[str, Any]:
    """What the script keeps in `optimizer.state`: by parameter, and under none."""
    shown, moments = managed.shown_state, managed.rule.moments
    found = {
        item.name: own_keys(shown.get(item.tensor), moments)
        for item in items
        if not (isinstance(item.slot, TrainedSlot) and item.slot.is_external)
    }
    parts = {
        "optimizer_state": {name: keys for name, keys in found.items() if keys},
        "loose_optimizer_state": loose_state(shown),
    }
    return {name: part for name, part in parts.items() if part}


def hand_over_edits(managed: ManagedModel, training: TrainingState) -> dict[str, Tensor]:
    """Gives the engine everything that the user has done to weights, gradients and state.
    Returns the unfrozen parameters that it could not take."""
    managed.backward.conclude()
    left = {}
    # A signal's handler may be saving from inside autograd, where gradients are still arriving.
    if internals.backward_id() == -1:
        left = train_newcomers_or_leave(managed, training.window.is_held_open)
        for slot in managed.trained:
            slot.gradient.reconcile()
    managed.reconcile_state(managed.trained)
    for managed_slot in managed.slots:
        managed_slot.weights.take_back_converted()
    managed.connection.meet(Request.SAVE)
    managed.flush_edits()
    agreement.publish_writes(managed.connection, managed.slots)
    return left


def _is_window_mixed(managed: ManagedModel, training: TrainingState) -> bool:
    """Whether the gradients to be saved have a backward in them that a resumed run would repeat."""
    if training.window.is_held_open:
        return internals.backward_id() != -1
    has_counted = any(slot.gradient.has_counted for slot in managed.trained)
    return has_counted and managed.backward.has_uncounted


def _rewind(state: dict[str, Any], training: TrainingState) -> None:
    if training.window.ends_by_hand is None:  # Else only the script knows where it began.
        state["counters"]["micro_steps"] -= state["window_position"]
    state["window_position"] = 0


def _at_hand(tensor: Tensor) -> Tensor:
    """Optimizer state is read whole for any operator, so not once for each of its parts."""
    is_state = isinstance(tensor, LazyTensor) and isinstance(tensor.offramp_link.source, Moment)
    return tensor.clone() if is_state else tensor


def _write_file(
    create: Callable[[str], _native.TensorWriter],
    tensors: dict[str, Tensor],
    progress: Callable[[int], object],
) -> str:
    outlines = outlines_of(tensors)
    with closing(create(json.dumps(outlines))) as writer:
        for _, _, run, staging in staged_runs(_at_hand(tensors[name]) for name, _, _ in outlines):
            writer.append(span(staging.copy_(run)))
            progress(run.nbytes)
        return writer.finish()
