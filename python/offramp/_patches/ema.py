"""Keeps the copies of diffusers' `EMAModel` on the host, within the job's budget."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from offramp._patches.checked import around, target
from offramp._runtime.averages import advance, kept_copy, shown_at, stored_copy

Theirs = Callable[..., Any]


def keep_averages_on_the_host() -> None:
    if (module := sys.modules.get("diffusers.training_utils")) is not None:
        adjust(module)


@cache
def adjust(module: ModuleType) -> None:
    average = target(module, "EMAModel")
    around(average, "__init__", _start, ["parameters"], ["shadow_params"])
    around(average, "step", _step, ["parameters"], ["cur_decay_value"])
    around(average, "to", _to, ["device", "dtype"])
    around(average, "pin_memory", lambda *_: None)
    around(average, "copy_to", _copy_to, ["parameters"])
    around(average, "store", _store, ["parameters"], ["temp_stored_params"])
    around(average, "load_state_dict", _load, ["state_dict"])


def _listed(parameters: nn.Module | Iterable[Tensor]) -> list[Tensor]:
    return list(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)


def _none_like(parameters: object) -> nn.Module | list[Tensor]:
    """A module has a meaning of its own."""
    return nn.Module() if isinstance(parameters, nn.Module) else []


def _start(theirs: Theirs, average: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    theirs(average, _none_like(parameters), *args, **kwargs)
    average.shadow_params = [kept_copy(one) for one in _listed(parameters)]


def _step(theirs: Theirs, average: Any, parameters: Any) -> None:
    average.foreach = False  # It refuses empty lists.
    shadows, average.shadow_params = average.shadow_params, []
    try:
        theirs(average, _none_like(parameters))
    finally:
        average.shadow_params = shadows
    advance(average.shadow_params, _listed(parameters), 1 - average.cur_decay_value)


def _to(
    _: Theirs,
    average: Any,
    device: Any = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> None:
    shadows = average.shadow_params = list(average.shadow_params)
    indexed = None if device is None else torch.empty(0, device=device).device
    for at, one in enumerate(shadows):
        if dtype not in (None, one.dtype) and one.is_floating_point():
            one = kept_copy(one, dtype)
        shadows[at] = shown_at(one, indexed or one.device)


def _copy_to(_: Theirs, average: Any, parameters: Iterable[Tensor]) -> None:
    for shadow, parameter in zip(average.shadow_params, parameters, strict=False):
        parameter.data.copy_(shown_at(shadow, torch.device("cpu")))


def _store(_: Theirs, average: Any, parameters: Iterable[Tensor]) -> None:
    """A weight that gets its own bits back keeps its master."""
    average.temp_stored_params = [stored_copy(one) for one in parameters]


def _load(theirs: Theirs, average: Any, state_dict: dict[str, Any]) -> None:
    shadows = state_dict.get("shadow_params")
    if not isinstance(shadows, list) or not all(isinstance(one, Tensor) for one in shadows):
        theirs(average, state_dict)
    else:
        theirs(average, state_dict | {"shadow_params": None})
        average.shadow_params = [kept_copy(one) for one in shadows]
