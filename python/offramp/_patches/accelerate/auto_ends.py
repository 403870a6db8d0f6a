"""Ends engines that `offramp.auto` has started, since the script knows of none to destroy."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from torch import nn

from offramp import _native
from offramp._base.heap import collect_dropped_engines

if TYPE_CHECKING:
    from offramp._runtime.managed import ManagedModel

_MODELS: weakref.WeakKeyDictionary[ManagedModel, list[weakref.ref[nn.Module]]] = (
    weakref.WeakKeyDictionary()
)
#: A trained element's gradient and state, and the part of the RAM that is worth a copy of weights.
_STATE_BYTES, _WORTHWHILE_SHARE = 12, 16


def note_start(managed: ManagedModel, models: list[nn.Module]) -> None:
    _MODELS[managed] = list(map(weakref.ref, models))


def end_abandoned() -> None:
    """In PyTorch the state goes with its optimizer, even if the script keeps the model."""
    if any(map(_holds_much, _MODELS)):
        collect_dropped_engines()
    for managed in list(filter(_holds_much, _MODELS)):
        if managed.client is None and all(model() is not None for model in _MODELS[managed]):
            _end(managed)


def end_before_reshaping(model: nn.Module, parameter: nn.Parameter) -> None:
    from offramp._runtime.managed import manager_of

    if (managed := manager_of(parameter)) is not None and managed in _MODELS:
        _MODELS[managed].append(weakref.ref(model))  # It may have lost a wrapper, such as PEFT's.
        _end(managed)


def _holds_much(managed: ManagedModel) -> bool:
    state_bytes = _STATE_BYTES * sum(slot.layout.elements for slot in managed.trained)
    is_large = state_bytes * _WORTHWHILE_SHARE > _native.usable_ram_bytes()
    return is_large and not managed.connection.is_closed


def _end(managed: ManagedModel) -> None:
    """Its models go on saying that they are where they were."""
    models = [model for one in _MODELS.pop(managed) if (model := one()) is not None]
    devices = [next(model.parameters()).device for model in models]
    managed.destroy()
    for model, device in zip(models, devices, strict=True):
        model.to(device)
