"""Loads a checkpoint, once every rank has found all that it will read to be sound."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offramp import _native
from offramp._base.calls import ask
from offramp._base.interrupts import uninterrupted
from offramp._base.log import logger
from offramp._base.progress import byte_progress
from offramp._base.tensors import span
from offramp._checkpoint import last_folder, training_state
from offramp._checkpoint.external import Restorer
from offramp._checkpoint.foreign import SavedByDeepSpeed
from offramp._checkpoint.inventory import (
    Item,
    describe_shards,
    hand_to_model,
    shard_bytes,
    staged_runs,
    take_inventory,
)
from offramp._checkpoint.saved import Saved
from offramp._checkpoint.trainers import calling_trainer
from offramp._gate.packed import is_description
from offramp._params.slot import TrainedSlot
from offramp._ranks.group import Request
from offramp._runtime import optimizer_state
from offramp._runtime.growth import train_newcomers
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState


@dataclass(frozen=True)
class Wanted:
    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    #: The script's own way to load the weights.
    loader: Callable[..., object] | None = None

    @property
    def restore(self) -> str:
        if self.module_only:
            return "weights"
        return "everything" if self.optimizer else "weights_and_fresh_optimizer"


def open_saved(
    root: str | os.PathLike[str], tag: str | None, rank: int = 0, ranks: int = 1
) -> Saved | None:
    """None if no tag is given, and nothing was ever saved in `root`."""
    if (folder := _native.Checkpoint.find_foreign(root, tag)) is not None:
        return SavedByDeepSpeed(folder, rank, ranks)
    native = _native.Checkpoint.open(root, tag, rank, ranks)
    return None if native is None else Saved(native)


def load(
    managed: ManagedModel,
    training: TrainingState,
    root: str | os.PathLike[str],
    tag: str | None,
    wanted: Wanted,
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    ranks, checkpoints, loads = managed.connection.ranks, [], []
    managed.backward.conclude()
    managed.connection.meet(Request.LOAD)

    def find() -> bool:
        if checkpoint := open_saved(root, tag, ranks.rank, ranks.size):
            checkpoints.append(checkpoint)
        return bool(checkpoints)

    found = ranks.together(find)
    if not any(found):
        logger.warning("%s holds no checkpoint, so nothing was loaded", os.fspath(root))
        return None, None
    if not all(found):
        raise FileNotFoundError(f"rank {found.index(False)} finds no checkpoint in {root}")
    if wanted.restore == "everything":
        train_newcomers(managed, _trained_in(checkpoints[0], training))
    ranks.together(lambda: loads.append(_Load(managed, training, checkpoints[0], wanted)))
    with uninterrupted():
        managed.convert_back(managed.slots)
        loaded = loads[0].apply()
    last_folder.note(managed, loaded[0])
    ranks.together(loads[0].run_loader)
    return loaded


def _trained_in(saved: Saved, training: TrainingState) -> set[int]:
    """The ids of the parameters that it has state for. The script may unfreeze them only later."""
    tensors = saved.model["tensors"]
    keys = {key for tensor in tensors if tensor["kind"] == "trained" for key in tensor["keys"]}
    return {id(p) for name, p in training.module.named_parameters() if name in keys}


class _Load:
    """Making one verifies the checkpoint, and changes nothing."""

    def __init__(
        self,
        managed: ManagedModel,
        training: TrainingState,
        saved: Saved,
        wanted: Wanted,
    ) -> None:
        self._managed, self._training = managed, training
        self._saved, self._checkpoint, self._wanted = saved, saved.native, wanted
        everything, _ = take_inventory(managed, training.module)
        self._items = self._match(everything)
        if wanted.loader is not None:  # Masters come with the optimizer's state, or not at all.
            is_everything = wanted.restore == "everything"
            self._items = [item for item in self._items if is_everything and item.kind == "trained"]
            for entry in saved.weights().values():
                entry.clone()  # Damage must show before the loader has changed anything.
        self._checkpoint.check_fit(json.dumps([item.describe() for item in self._items]))
        try:
            self._state = saved.state(training, everything)
            if trainer := calling_trainer():
                training_state.split_groups(training, everything, self._state)
            self._client_state = dict(self._state["client_state"])
            self._extra_state = dict(self._state["extra_state"])
            self._own_keys = {k: dict(v) for k, v in self._state.get("optimizer_state", {}).items()}
            self._loose_state = dict(self._state.get("loose_optimizer_state", {}))
            difference = (
                None
                if wanted.module_only
                else training_state.difference(
                    training, everything, self._state, wanted.optimizer, wanted.scheduler
                )
            )
            has_external = wanted.restore == "everything" and "external" in self._state
            self._external = (
                Restorer(saved, self._state["external"])
                if has_external and not difference
                else None
            )
        except (AttributeError, LookupError, RecursionError, TypeError) as cause:
            raise self._refusal(f"its training state is malformed ({cause!r})") from cause
        if difference is not None and trainer:  # Its user cannot pass flags to the engine.
            raise self._refusal(
                f"{difference[0]}. Resume with the optimizer that it was saved with, or begin a "
                "new run from its weights, which `offramp export` gives"
            )
        if difference is not None:
            raise self._refusal("{}. Pass {}=False".format(*difference))
        call, arguments = saved.verification()
        self._read(call, lambda *_: None, **arguments)

    def apply(self) -> tuple[str, dict[Any, Any]]:
        managed, wanted, connection = self._managed, self._wanted, self._managed.connection
        slots = [item.slot for item in self._items if item.slot is not None]
        trained = [slot for slot in slots if isinstance(slot, TrainedSlot)]
        if not wanted.module_only:
            optimizer_state.take_out(managed.shown_state, trained)
            for slot in managed.trained:
                slot.gradient.consume(slot.gradient.copy_if_kept())
                slot.gradient.host.clear()
        # What a hook made up is filled in here, and then handed to the model's own loader.
        for item in self._items:
            if not item.is_registered:
                item.tensor = torch.empty_like(item.tensor)
                self._extra_state |= dict.fromkeys(item.keys, item.tensor)
        with managed.rewriting(slots), torch.no_grad():
            connection.ranks.together(lambda: self._read("restore", Tensor.copy_))
            connection.ranks.together(self._restore_external)
        torch.autograd.graph.increment_version([slot.parameter for slot in slots])
        if wanted.loader is None:
            hand_to_model(self._training.module, self._items, self._extra_state)
        if not wanted.module_only:
            managed.backward.loss_scale = connection.native.loss_scale()
            self._adopt_gradients()
            self._show_state(trained)
            training_state.restore(self._training, self._state, wanted.optimizer, wanted.scheduler)
        return self._checkpoint.folder(), self._client_state

    def run_loader(self) -> None:
        if self._wanted.loader is not None:
            entries = self._saved.weights() | self._extra_state
            self._wanted.loader(src=entries, dst=self._training.module)

    def _match(self, items: list[Item]) -> list[Item]:
        """The items that were saved, each under a name that the checkpoint knows."""
        model, matched = self._saved.model, []
        saved = {key: t for t in model["tensors"] for key in t["keys"] or [t["name"]]}
        for item in items:
            keys = item.keys or [item.name]
            found = [key for key in keys if key in saved]
            may_be_absent = not self._wanted.strict or (model["without_frozen"] and item.is_frozen)
            if item.codes is not None:
                if saved.keys().isdisjoint(item.codes.keys):
                    continue  # Earlier saves left out codes, but not what unpacks them.
                may_be_absent = False
            if found != keys and not may_be_absent:
                missing = next(key for key in keys if key not in saved)
                raise self._refusal(f"it is of another model: it lacks '{missing}'")
            if found:
                item.name = saved[found[0]]["name"]
                if item.codes is not None and is_description(item.name):
                    item.tensor = item.tensor.new_empty(saved[found[0]]["shape"])
                matched.append(item)
        if self._wanted.strict:
            ours = {key for item in items for key in item.keys}
            for tensor in model["tensors"]:
                for key in set(tensor["keys"]) - ours:
                    raise self._refusal(f"it is of another model: this one has no '{key}'")
        return matched

    def _read(
        self,
        call: str,
        for_others: Callable[[Tensor, Tensor], object],
        **arguments: str,
    ) -> None:
        """One pass over everything that is wanted."""
        connection, others = (
            self._managed.connection,
            [item for item in self._items if item.slot is None],
        )
        total_bytes = shard_bytes(self._items) + sum(item.tensor.nbytes for item in others)
        with byte_progress(
            call.partition("_")[0], total_bytes, connection.ranks.rank == 0
        ) as progress:
            shards, restore = describe_shards(self._items), self._wanted.restore
            ask(connection.native, call, progress, shards=shards, restore=restore, **arguments)
            for index, start, run, staging in staged_runs(item.tensor for item in others):
                description = json.dumps(others[index].describe())
                self._checkpoint.read_weights(description, start, span(staging))
                for_others(run, staging)
                progress(run.nbytes)

    def _restore_external(self) -> None:
        try:
            if self._external is not None:
                self._external.apply(self._managed, self._items)
        except Exception as cause:
            self._managed.connection.native.fail(f"a checkpoint is half loaded: {cause}")

    def _show_state(self, slots: list[TrainedSlot]) -> None:
        state = self._managed.shown_state
        optimizer_state.show_loaded(state, slots)
        for item in self._items if self._wanted.optimizer else ():
            optimizer_state.restore_own_keys(state, item.tensor, self._own_keys.get(item.name, {}))
        state.update(self._loose_state if self._wanted.optimizer else {})

    def _adopt_gradients(self) -> None:
        names = set(self._checkpoint.gradients() if self._wanted.optimizer else ())
        if calling_trainer() == "Trainer":  # It resumes at the start of the window.
            names = set()
            for slot in self._managed.trained:
                slot.gradient.host.clear()
        gradients = [
            item.slot.gradient
            for item in self._items
            if isinstance(item.slot, TrainedSlot) and item.name in names
        ]
        for gradient in gradients:
            gradient.arrive()
            gradient.has_counted = True
        self._managed.backward.count(gradients)

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot load {self._checkpoint.folder()}: {cause}")
