"""The one loader: inside `zero.Init`, `from_pretrained` goes its usual way over unread tensors.

Transformers and diffusers rename, stack, tie and report as they do anywhere else. Only the reading
is left out, so each parameter ends up knowing where in the files it lies.
"""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import torch

from offramp._base.devices import choose_device
from offramp._base.origin import ModelFile
from offramp._gate.placer import PLACER, Placer, leaving_parameters_alone
from offramp._gate.unread import CopiesStayUnread, unread
from offramp._patches import four_bits
from offramp._patches.checked import around

#: On a model: the folder of its files, which tells its revision and its subfolder.
LOADED_FROM = "offramp_loaded_from"
_IN_ORDER = "HF_DEACTIVATE_ASYNC_LOAD"


def load_through_placers() -> None:
    if "transformers" in sys.modules:
        adjust(importlib.import_module("transformers.modeling_utils").PreTrainedModel)
    if "diffusers" in sys.modules:
        adjust_diffusers(importlib.import_module("diffusers.models.modeling_utils").ModelMixin)
    if (module := sys.modules.get("accelerate.big_modeling")) is not None:
        adjust_empty_weights(module)


@cache
def adjust(model: type) -> None:
    takes = ["model", "load_config"]
    around(model, "_load_pretrained_model", _load, [*takes, "state_dict", "checkpoint_files"])
    around(model, "_finalize_model_loading", _finalize, takes)
    around(sys.modules[model.__module__], "get_hf_quantizer", _get_quantizer, ["device_map"])


@cache
def adjust_diffusers(model: type) -> None:
    takes = ["model", "state_dict", "resolved_model_file", "hf_quantizer", "device_map"]
    around(model, "_load_pretrained_model", _load_for_diffusers, takes)
    takes = ["model", "device_map", "hf_quantizer"]
    around(sys.modules[model.__module__], "_determine_device_map", _one_device, takes)


@cache
def adjust_empty_weights(module: ModuleType) -> None:
    around(module, "init_on_device", _build_empty)


@contextmanager
def _build_empty(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    """Accelerate makes each parameter again, with the first one's attributes as arguments."""
    with leaving_parameters_alone(), theirs(*args, **kwargs):
        yield


def first_gpu(device_map: Any) -> torch.device | None:
    """Where a model with this map is to say that it is."""
    place = next((one for one in places_in(device_map) if str(one) not in ("cpu", "disk")), None)
    if place is None:
        return None
    return choose_device([]) if place in four_bits.SPREADING else torch.device(place)


def places_in(device_map: Any) -> Iterable[Any]:
    return device_map.values() if isinstance(device_map, dict) else [device_map]


def _one_device(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(theirs).bind(*args, **kwargs).arguments
    if PLACER.get() is None or given.get("hf_quantizer") or given["device_map"] is None:
        return theirs(*args, **kwargs)
    return {"": first_gpu(given["device_map"]) or "cpu"}


def _load_for_diffusers(
    theirs: Callable[..., Any],
    kind: type,
    model: Any,
    state_dict: dict[str, Any] | None,
    files: list[str],
    *args: Any,
    **options: Any,
) -> Any:
    if (placer := PLACER.get()) is None or options["hf_quantizer"] is not None:
        with leaving_parameters_alone():
            return theirs(kind, model, state_dict, files, *args, **options)
    paths = list(map(os.fspath, files))
    if all(path.endswith(".safetensors") for path in paths):
        state_dict = {name: entry[...] for path in paths for name, entry in _entries(path).items()}
        model._fix_state_dict_keys_on_load(state_dict)
    # Its threads would miss the mode, and the model is moved afterwards anyway.
    options |= {"is_parallel_loading_enabled": False, "device_map": None}
    with placer.loading(model), CopiesStayUnread():  # type: ignore[no-untyped-call]
        report = theirs(kind, model, state_dict, files, *args, **options)
    placer.place_all(model)
    return report


def _get_quantizer(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A 4-bit model is not spread over devices, since none has to hold it."""
    quantizer, config, device_map = theirs(*args, **kwargs)
    device = PLACER.get() and four_bits.device_for(quantizer, device_map)
    return quantizer, config, {"": device} if device else device_map


def _load(
    theirs: Callable[..., Any],
    model: Any,
    state_dict: dict[str, Any] | None,
    checkpoint_files: list[str] | None,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if paths := list(map(os.fspath, checkpoint_files or ())):
        vars(model).setdefault(LOADED_FROM, os.path.abspath(os.path.dirname(paths[0])))
    placer, device = _placing(load_config)
    if placer is None:
        return theirs(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    load_config = replace(load_config, device_map=None) if device else load_config
    can_wait = state_dict is None and load_config.device_map is None
    if can_wait and paths and all(path.endswith(".safetensors") for path in paths):
        state_dict = {name: entry for path in paths for name, entry in _entries(path).items()}
    with (
        _in_order(),
        placer.loading(model),
        four_bits.loading_for(device) if device else nullcontext(),
        CopiesStayUnread(),  # type: ignore[no-untyped-call]
    ):
        report = theirs(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    if "hf_quantizer" in vars(model):  # It was whole, and has now got an adapter.
        _place(model, placer, device)
    return report


def _placing(load_config: Any) -> tuple[Placer | None, torch.device | None]:
    """No placer if a quantizer places the weights itself. The device is that of a 4-bit model."""
    if (placer := PLACER.get()) is None or not load_config.is_quantized:
        return placer, None
    device = four_bits.device_for(load_config.hf_quantizer, load_config.device_map)
    return None if device is None else placer, device


def _place(model: Any, placer: Placer, device: torch.device | None) -> None:
    placer.place_all(model)
    if device is not None:
        model.to(device)  # Where a script expects it. The weights only say that they are there.


@contextmanager
def _in_order() -> Iterator[None]:
    """Its threads would miss the mode, and would read the whole model ahead of the placer."""
    before, os.environ[_IN_ORDER] = os.environ.get(_IN_ORDER), "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_IN_ORDER, None)
        else:
            os.environ[_IN_ORDER] = before


def _entries(path: str) -> dict[str, Any]:
    from safetensors import safe_open

    checked: Any = safe_open(path, "pt")
    lazies = {name: unread(origin, shape) for name, shape, origin in ModelFile(path).tensors()}
    names: list[str] = checked.keys()
    return {name: lazies[name] if name in lazies else checked.get_slice(name) for name in names}


def _finalize(
    theirs: Callable[..., Any], model: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    placer, device = _placing(load_config)
    if placer is None:
        return theirs(model, load_config, *args, **kwargs)
    with placer.loading(model, initializes=device is not None):
        report = theirs(model, load_config, *args, **kwargs)
    _place(model, placer, device)
    return report
