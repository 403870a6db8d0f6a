"""The optimizer that `initialize` returns: PyTorch's interface to the engine's step."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._base.interrupts import handlers_deferred, uninterrupted
from offramp._base.optimizer_internals import (
    UNSCALES_ITSELF,
    load_with_hooks,
    mark_scheduler_aware,
    mark_stepped,
    save_with_hooks,
    share_hooks,
    without_state_hooks,
)
from offramp._base.tensors import Layout
from offramp._checkpoint.job import JobClient
from offramp._optim.entries import mapped
from offramp._optim.methods import methods_on_masters
from offramp._optim.saved_state import (
    loose_state,
    match_saved_state,
    pack_groups,
    restore_groups,
    restore_loose_state,
)
from offramp._optim.shown import ShownMaster
from offramp._ranks.group import Request
from offramp._runtime import optimizer_state
from offramp._runtime.backwards import run_backward
from offramp._runtime.growth import train_newcomers
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState
from offramp._runtime.step import Step

_REDIRECTED = ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


def copy_state(client: Optimizer) -> dict[str, Any]:
    with without_state_hooks(client):
        return client.state_dict()


def take_over_optimizer(
    managed: ManagedModel,
    training: TrainingState,
    job: JobClient | None,
    client: Optimizer,
    client_state: dict[str, Any] | None,
) -> "EngineOptimizer":
    """Makes the methods of `client` lead to the engine, so that either optimizer can be used."""
    client.state = optimizer_state.Entries(dict)
    optimizer = EngineOptimizer(managed, training, job, client)
    if client_state is not None:
        optimizer._load(client_state)
    # Nothing here holds either optimizer, or dropping them would not free the engine.
    first, own = weakref.ref(optimizer), weakref.ref(client)
    further: dict[str, Any] = methods_on_masters(
        client, partial(_shown_master, managed), _REDIRECTED, managed.noted_attributes
    )
    # Or `GradScaler` would leave it to a fused step to unscale, and to skip an overflow.
    further |= {UNSCALES_ITSELF: False} if vars(client).get(UNSCALES_ITSELF) else {}
    earlier = {name: vars(client).get(name) for name in (*_REDIRECTED, *further)}

    def redirect(name: str) -> MethodType:
        def redirected(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            target = first() or EngineOptimizer(managed, training, job, cast(Optimizer, own()))
            return getattr(target, name)(*args, **kwargs)

        mark_scheduler_aware(redirected)
        return MethodType(redirected, weakref.proxy(client))

    vars(client).update({name: redirect(name) for name in _REDIRECTED}, **further)
    managed.client_methods = earlier
    return optimizer


def _shown_master(managed: ManagedModel, parameter: Tensor) -> Tensor | None:
    if (slot := managed.trained_slot(parameter)) is None or slot.weights.dtype == torch.float32:
        return None

    def read() -> Tensor:
        # A backward has the model's own weights, and cannot ask other ranks for masters.
        return slot.read_master() if internals.backward_id() == -1 else parameter.detach()

    def write(values: Tensor) -> None:
        managed.write_masters({slot: values})
        torch.autograd.graph.increment_version(parameter)

    return ShownMaster.of(parameter, read, write)


class _LossScaler:
    """A view of the loss scale, which only the engine changes."""

    def __init__(self, managed: ManagedModel) -> None:
        self._managed = managed

    @property
    def loss_scale(self) -> float:
        return self._managed.backward.loss_scale

    cur_scale = loss_scale

    @property
    def dynamic(self) -> bool:
        settings = self._managed.config.loss_scale
        return settings is not None and bool(settings["dynamic"])


class EngineOptimizer(Optimizer):
    """Shares its groups, its state and its hooks with `client`."""

    def __init__(
        self,
        managed: ManagedModel,
        training: TrainingState,
        job: JobClient | None,
        client: Optimizer,
    ) -> None:
        self._managed, self.optimizer, self.rule = managed, client, managed.rule
        self._training, self._job = training, job
        self.__setstate__({"defaults": client.defaults})
        share_hooks(client, self)

    def __getattr__(self, name: str) -> Any:
        """The script's own optimizer may have more, such as `eval`."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def loss_scale(self) -> float:
        """The fp16 loss scale of the next backward; 1 otherwise."""
        return self._managed.backward.loss_scale

    cur_scale = loss_scale

    @property
    def loss_scaler(self) -> "_LossScaler":
        return _LossScaler(self._managed)

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped for a non-finite gradient."""
        return self._training.overflow

    @dynamo.stays_eager
    def backward(
        self, loss: Tensor, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """The same as `engine.backward`."""
        steps = self._managed.backward.accumulation_steps
        share, keeps_graph = loss if steps == 1 else loss / steps, retain_graph or create_graph
        run_backward(self._managed, share, retain_graph=keeps_graph, create_graph=create_graph)

    @dynamo.stays_eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps on the gradients so far, and with a config consumes them. It steps no scheduler."""
        with torch.enable_grad():
            loss = closure() if closure else None
        mark_stepped(self)
        mark_stepped(self.optimizer)
        with handlers_deferred():
            step = Step(self._managed, self._training)
            if step.has_gradients:
                with uninterrupted(), step.taking():
                    if self._job is not None:
                        self._job.stage_step(step.will_be_skipped)
            step.refresh_aliases()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, but right after `engine.step()` keeps those of an open window."""
        self._managed.zero_grad(self._parameters(), set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Its parameters train from their next gradient."""
        type(self.optimizer).add_param_group(self.optimizer, param_group)
        self._managed.watch_untrained()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state in PyTorch's format, with 16-bit weights' masters."""
        return save_with_hooks(self, self._copy)

    def __getstate__(self) -> NoReturn:
        raise TypeError("the engine's optimizer cannot be copied or pickled; use its state_dict()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` gave, here or in PyTorch. Masters set the weights."""
        load_with_hooks(self, self._load, state_dict)

    def _copy(self) -> dict[str, Any]:
        managed, state = self._managed, {}
        managed.reconcile_state(managed.trained)
        for key, parameter in enumerate(self._parameters()):
            entry, slot = dict(self.state.get(parameter) or {}), managed.trained_slot(parameter)
            if slot is not None and slot.is_external:
                entry = mapped(Tensor, lambda one: self._in_budget(one.clone()), entry)
            elif slot is not None and slot.shown_steps is not None:
                entry["step"] = entry["step"].clone()
                entry |= {name: self._in_budget(slot.read_moment(name)) for name in slot.moments}
            has_stepped = slot is not None and (slot.is_external or slot.shown_steps is not None)
            if slot is not None and has_stepped and slot.weights.dtype != torch.float32:
                entry["master"] = self._in_budget(slot.read_master())
            if entry:
                state[key] = entry
        return {
            "state": state | loose_state(self.state),
            "param_groups": pack_groups(self.param_groups),
        }

    def _in_budget(self, copy: Tensor) -> Tensor:
        """State that lies on a drive has no room in RAM, so its copies become files."""
        if not copy.is_cpu or type(copy) is not Tensor or copy.layout != torch.strided:
            return copy
        return Layout(copy).shaped(self._managed.weights.memory.copy(copy))

    def _load(self, state_dict: dict[str, Any]) -> None:
        managed = self._managed
        saved = match_saved_state(self.rule, self.param_groups, state_dict)
        with handlers_deferred():
            # A parameter that is frozen for now keeps its state until it trains again.
            stepped = {known for known, entry in saved.items() if float(entry.get("step", 0))}
            stepped |= saved.keys() & managed.external_ids()
            train_newcomers(managed, stepped)
            if managed.external_ids():  # No rank may be reading the state that is about to go.
                managed.connection.meet(Request.LOAD)
            entries = {slot: dict(saved.get(id(slot.parameter), {})) for slot in managed.trained}
            masters = {slot: own.pop("master") for slot, own in entries.items() if "master" in own}
            restore_groups(self.param_groups, state_dict)
            optimizer_state.replace(self.state, entries, managed.config.fresh_moment)
            for parameter in managed.untrained():
                self.state.pop(parameter, None)
                optimizer_state.restore_own_keys(
                    self.state, parameter, saved.get(id(parameter), {})
                )
            restore_loose_state(self.state, state_dict)
            if managed.external_ids():
                managed.connection.ranks.barrier()
            if masters:
                managed.write_masters(masters)

    def _parameters(self) -> Iterable[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])
