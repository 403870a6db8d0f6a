"""Runs the further methods of a script's own optimizer, such as `eval()`, on the fp32 masters.

A method runs once, on a twin of the optimizer in which each trained parameter is a `ShownMaster`.
The twin takes the optimizer's groups and attributes before, and hands them back after. The
optimizer itself never holds a stand-in, so a method may call the model or the engine.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base.interrupts import handlers_deferred
from offramp._base.optimizer_internals import Overlay, bare_attributes
from offramp._optim.alone import changed_notes
from offramp._optim.carrying import carried
from offramp._optim.shown import ShownState

#: Gives a parameter's `ShownMaster`, or None if it is its own master.
MasterOf = Callable[[Tensor], Tensor | None]


def methods_on_masters(
    optimizer: Optimizer, master_of: MasterOf, redirected: Iterable[str], noted: set[str]
) -> dict[str, Overlay]:
    """What to put over the methods that its class adds to PyTorch's. The `redirected` ones lead to
    the engine. `noted` gains the names of the plain attributes that a method changes."""
    twin, kind = _Twin(optimizer, master_of, tuple(redirected), noted), type(optimizer)
    own = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "offramp.")))
    names = {name for base in own for name in vars(base) if not name.startswith("__")}
    methods = {
        name: inspect.getattr_static(kind, name)
        for name in names - vars(optimizer).keys() - set(dir(Optimizer))
    }
    return {
        name: Overlay(twin.call, method)
        for name, method in methods.items()
        if inspect.isfunction(method)
    }


class _Twin:
    def __init__(
        self,
        optimizer: Optimizer,
        master_of: MasterOf,
        redirected: tuple[str, ...],
        noted: set[str],
    ) -> None:
        self._optimizer_ref, self._master_of = weakref.ref(optimizer), master_of
        self._redirected, self._noted = redirected, noted
        self._twin = object.__new__(type(optimizer))
        #: The same dicts for every call, since a method may loop over them while it steps.
        self._groups: list[dict[str, Any]] = []
        #: By id, what stands for each parameter, and the other way round.
        self._masters: dict[int, Any] = {}
        self._parameters: dict[int, Any] = {}
        #: The attributes and the groups that the twin took, until it hands them back.
        self._taken: list[dict[str, Any]] = []

    @property
    def _optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer_ref()) is None:
            raise RuntimeError("the optimizer of this method no longer exists")
        return optimizer

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(_listed, args)), {k: _listed(v) for k, v in kwargs.items()}
        # It would look for a module's parameters in its groups, and find only their masters.
        if any(isinstance(one, torch.nn.Module) for one in (*args, *kwargs.values())):
            return method(self._optimizer, *args, **kwargs)
        result = self._run(lambda: method(self._twin, *self._shown(args), **self._shown(kwargs)))
        if isinstance(result, GeneratorType):
            return self._generated(result)
        return self._block(result) if isinstance(result, ContextDecorator) else result

    def _generated(self, items: Iterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self._run(next, items, end)) is not end:
            yield item

    @contextmanager
    def _block(self, manager: Any) -> Iterator[Any]:
        """For a method under `@contextmanager`, whose code runs as the script's block begins."""
        with ExitStack() as stack:
            entered = self._run(manager.__enter__)
            stack.push(partial(self._run, manager.__exit__))
            yield entered

    def _run(self, code: Callable[..., Any], /, *args: Any) -> Any:
        if self._taken:  # A closure has called another method.
            return self._real(code(*args))
        with handlers_deferred():
            self._take()
            try:
                return self._real(code(*args))
            finally:
                self._hand_back()

    def _call_engine(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._hand_back()
        try:
            return getattr(self._optimizer, name)(*self._real(args), **self._real(kwargs))
        finally:
            self._take()

    def _take(self) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        for parameter in (p for group in groups for p in group["params"]):
            master = None if id(parameter) in self._masters else self._master_of(parameter)
            if master is not None:
                self._masters[id(parameter)], self._parameters[id(master)] = master, parameter
        self._groups[len(groups) :] = []
        self._groups += [{} for _ in groups[len(self._groups) :]]
        for shown, group in zip(self._groups, groups, strict=True):
            shown.clear()
            shown.update(self._shown(group))
        self._masters[id(optimizer)], self._parameters[id(self._twin)] = self._twin, optimizer
        taken = self._shown(bare_attributes(optimizer))
        self._taken = [taken, *map(dict, self._groups)]
        vars(self._twin).update(
            taken | {name: partial(self._call_engine, name) for name in self._redirected},
            state=ShownState(optimizer.state, self._shown),
            param_groups=list(self._groups),
        )

    def _hand_back(self) -> None:
        optimizer, twin, (attributes, *groups) = self._optimizer, self._twin, self._taken
        self._taken = []
        if not isinstance(entries := twin.state, ShownState):  # The method has replaced it.
            optimizer.state.clear()
            ShownState(optimizer.state, self._shown).update(entries)
        for versions in zip(optimizer.param_groups, groups, twin.param_groups, strict=False):
            self._update(*versions)
        optimizer.param_groups[len(twin.param_groups) : len(groups)] = []
        optimizer.param_groups.extend(self._real(twin.param_groups[len(groups) :]))
        left = {name: vars(twin)[name] for name in bare_attributes(twin)}
        self._noted.update(changed_notes(attributes, left))
        self._update(vars(optimizer), attributes, left)
        # Both lead back here, and a circle would keep the engine alive.
        vars(twin).clear()
        del self._parameters[id(twin)]

    def _update(self, real: dict[str, Any], taken: dict[str, Any], left: dict[str, Any]) -> None:
        """Only with what the twin has changed, since a closure may have changed `real` too."""
        for key in taken.keys() - left.keys():
            real.pop(key, None)
        for key, value in left.items():
            known, new = real.get(key), self._real(value)
            # The script may hold a container of parameters, of which the twin had a copy.
            if new is not value and type(new) is type(known) and type(new) in (list, set, dict):
                _refill(known, new)
            elif key not in taken or value is not taken[key]:
                real[key] = new

    def _shown(self, value: Any) -> Any:
        return carried(value, self._masters, copies_notes=False)

    def _real(self, value: Any) -> Any:
        return carried(value, self._parameters, copies_notes=False)


def _listed(argument: Any) -> Any:
    """What `parameters()` gives, as a list, in which masters can take their places."""
    is_of_module = isinstance(argument, GeneratorType) and "parameters" in argument.__name__
    return list(argument) if is_of_module else argument


def _refill(container: Any, items: Any) -> None:
    container.clear()
    container.extend(items) if isinstance(container, list) else container.update(items)
