"""Lets a module that runs in chunks run again later, as it ran the first time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from offramp._base import torch_internals as internals
from offramp._passes.calls import SiteCall

_ABSENT = object()


@contextmanager
def swapped(table: dict[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    before = {key: table.get(key, _ABSENT) for key in values}
    _update(table, values)
    try:
        yield
    finally:
        _update(table, before)


def _update(table: dict[Any, Any], values: Mapping[Any, Any]) -> None:
    table.update(values)
    for key in [key for key, value in values.items() if value is _ABSENT]:
        del table[key]


class Replay:
    """The attributes, weights, hooks and autocast of now, and the random numbers of the first run.
    The module may be open, so stand-ins count as their parameters."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        tables = [vars(one) for one in module.modules()]
        tables += [one for table in tables for one in table.values() if isinstance(one, dict)]
        self._tables, self._device = (
            [(table, _entries(table) if table else {}) for table in tables],
            device,
        )
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._random_state: torch.Tensor | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.autocast(*self._autocast), ExitStack() as undo:
            for table, before in self._tables:
                if (table or before) and (old := _differing(before, _entries(table))):
                    undo.enter_context(swapped(table, old))
            state = torch.cuda.get_rng_state(self._device)
            if self._random_state is None:
                self._random_state = state
            else:
                undo.callback(torch.cuda.set_rng_state, state, self._device)
                torch.cuda.set_rng_state(self._random_state, self._device)
            yield


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    """But for Offramp's own calls, which a growing engine replaces."""
    others = ((key, value) for key, value in table.items() if not isinstance(value, SiteCall))
    return {key: internals.parameter_of(value) for key, value in others}


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    old = dict.fromkeys(now, _ABSENT) | before
    return {key: value for key, value in old.items() if now.get(key, _ABSENT) is not value}
