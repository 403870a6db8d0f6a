"""The one loader: inside `zero.Init`, `from_pretrained` goes its usual way over unread tensors.

Transformers renames, stacks, ties and reports as it does anywhere else. Only the reading is left
out, so each parameter ends up knowing where in the files it lies.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from offramp._base.origin import ModelFile
from offramp._gate.placer import PLACER, Placer
from offramp._gate.unread import CopiesStayUnread, unread
from offramp._patches import four_bits
from offramp._patches.checked import around

#: On a model: the folder of its files, which tells its revision and its subfolder.
LOADED_FROM = "offramp_loaded_from"
_IN_ORDER = "HF_DEACTIVATE_ASYNC_LOAD"


def load_through_placers() -> None:
    if "transformers" in sys.modules:
        adjust(importlib.import_module("transformers.modeling_utils").PreTrainedModel)


@cache
def adjust(model: type) -> None:
    takes = ["model", "load_config"]
    around(model, "_load_pretrained_model", _load, [*takes, "state_dict", "checkpoint_files"])
    around(model, "_finalize_model_loading", _finalize, takes)
    around(sys.modules[model.__module__], "get_hf_quantizer", _get_quantizer, ["device_map"])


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
