"""A model as a manifest describes it: its tensors, and what an export needs beside them.

What only an export needs must not cost a checkpoint. So where another library fails here, the
manifest gets the cause, and the export reports it.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import hub
from offramp._checkpoint import layout
from offramp._checkpoint.adapters import Adapter, Keys, UnmergeableError, active_adapter
from offramp._checkpoint.inventory import Item
from offramp._gate.lazy import LazyTensor, values_of_lazy
from offramp._patches.loading import LOADED_FROM

_TRACED_ELEMENTS = 1 << 20


def describe_model(model: nn.Module, items: list[Item], without_frozen: bool) -> dict[str, Any]:
    tensors = [item.describe() for item in items]
    described = {"tensors": tensors, "without_frozen": without_frozen, "config": _config_of(model)}
    return described | describe_origin(model)


def add_traces(described: dict[str, Any], left_out: Iterable[Item]) -> None:
    """Of the frozen weights that a merge will take from the base, so that it knows another one."""
    merge = ((described.get("adapter") or {}).get("merging") or {}).get("possible")
    if merge is None or merge["is_quantized"]:
        return
    with suppress(torch.OutOfMemoryError, OSError):
        floats = (item for item in left_out if item.tensor.is_floating_point())
        traces = [(item.keys, _trace_of(item.tensor)) for item in floats]
        merge["traces"] = {key: trace for keys, trace in traces for key in keys}


def _trace_of(weight: Tensor) -> dict[str, Any]:
    values = values_of_lazy(weight) if isinstance(weight, LazyTensor) else weight.detach()
    dtype = torch.float16 if (is_fp16 := values.dtype == torch.float16) else torch.bfloat16
    parts = values.reshape(-1).split(_TRACED_ELEMENTS)
    squares = sum(part.to(dtype).view(torch.int16).int().square_().sum() for part in parts)
    return {"elements": values.numel(), "is_fp16": is_fp16, "squares": int(squares) % 2**64}


def describe_origin(model: Any) -> dict[str, Any]:
    """The manifest's `origin` and `adapter`."""
    if (adapter := active_adapter(model)) is None:
        if _config_of(model) is None:
            return {"origin": None, "adapter": None}
        entries = model.state_dict(keep_vars=True).items()
        state = {key: entry for key, entry in entries if isinstance(entry, Tensor)}
        source = _source_of(model, {})
        tensors = _lay_out(model, state, {key: Keys(key, key) for key in state}, source)
        return {"origin": source | tensors, "adapter": None}

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    source, tensors = _source_of(base, adapter.config), {"tensors": []}
    merging: dict[str, Any]
    try:
        state = _weights_of(model)
        updates = adapter.updates(state)
        path = next(path for path, module in model.named_modules() if module is base)
        keys = {name.removeprefix(f"{path}."): k for name, k in adapter.merged_keys(state).items()}
        tensors = _lay_out(base, state, keys, source, _unpacked_shapes(base))
        merging = {"possible": _merge(base, adapter, tensors["tensors"]) | {"updates": updates}}
    except Exception as cause:
        merging = {"refused": str(cause) if isinstance(cause, UnmergeableError) else repr(cause)}
    described = {"name": adapter.name, "config": adapter.config, "merging": merging}
    return {"origin": source | tensors, "adapter": described}


def _config_of(model: nn.Module) -> dict[str, Any] | None:
    to_json = getattr(getattr(model, "config", None), "to_json_string", None)
    # A wrapper passes the attribute on, but its own keys are not the ones that the config implies.
    if to_json is None or "config" not in vars(model):
        return None
    config: dict[str, Any] = json.loads(to_json(), parse_constant=lambda name: {"__float__": name})
    return config | {"architectures": [type(model).__name__]}


def _weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its `state_dict()`, less what hooks make up, such as the scales of quantized weights."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    state = model.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if id(tensor) in registered}


def _source_of(model: Any, adapter_config: dict[str, Any]) -> dict[str, Any]:
    name = adapter_config.get("base_model_name_or_path") or vars(model).get("name_or_path") or ""
    name = os.path.abspath(name) if os.path.isdir(name) else name
    revision = getattr(vars(model).get("config"), "_commit_hash", None)
    if (folder := vars(model).get(LOADED_FROM)) and os.path.isdir(name):
        name = folder if folder.startswith(name + os.sep) else name
    elif snapshot := re.search(r"/snapshots/(\w{40})", folder or ""):
        revision = snapshot[1]
    generation_config = None
    with suppress(AttributeError, TypeError):  # It has none, or a value that JSON lacks.
        generation_config = model.generation_config.to_json_string()
    return {
        "source": os.fsencode(name).decode(errors="replace") or None,
        "revision": revision or adapter_config.get("revision"),
        "generation_config": generation_config,
        "prefix": getattr(model, "base_model_prefix", ""),
    }


@torch.inference_mode(False)  # In it, an operator that copies may look like a view.
def _lay_out(
    model: nn.Module,
    state: dict[str, Tensor],
    keys: dict[str, Keys],
    source: dict[str, Any],
    shapes_by_id: dict[int, tuple[int, int]] | None = None,
) -> dict[str, Any]:
    """The origin's `tensors`, and its `remark`. `keys` has an entry for each of `model`'s names."""
    tensors = {}
    for name, (_, key) in keys.items():
        shape = (shapes_by_id or {}).get(id(state[key]), state[key].shape)
        tensors[name] = key, torch.empty(shape, dtype=state[key].dtype, device="meta")
    found: dict[str, tuple[list[int], layout.Recipe]]
    found, remark = {name: (list(t.shape), key) for name, (key, t) in tensors.items()}, {}
    if hasattr(model, "base_model_prefix"):  # It is one of Transformers'.
        try:
            folder = hub.folder_of(source["source"], source["revision"])
            found = layout.trace(model, tensors, folder)
        except Exception as cause:
            remark = {"remark": repr(cause)}
    return {"tensors": _with_ties(found, state, list(keys.values())), **remark}


def _unpacked_shapes(model: nn.Module) -> dict[int, tuple[int, int]]:
    """By id, those of the linear layers' weights that have the shape of their 4-bit codes."""
    layers = (one for one in model.modules() if isinstance(one, nn.Linear))
    packed = (one for one in layers if getattr(one, "quant_state", None) is not None)
    return {id(one.weight): (one.out_features, one.in_features) for one in packed}


def _with_ties(
    found: dict[str, tuple[list[int], layout.Recipe]], state: dict[str, Tensor], keys: list[Keys]
) -> list[dict[str, Any]]:
    """`keys` are in the model's order, where an embedding comes before the head that repeats it."""
    names = {recipe: name for name, (_, recipe) in found.items() if isinstance(recipe, str)}
    tensors: dict[str, dict[str, Any]]
    tensors = {name: {"name": name, "shape": s, "recipe": r} for name, (s, r) in found.items()}
    first_names: dict[int, str] = {}
    seen = set()
    for in_base, own in (one for one in keys if one.own in names):
        name = names[own]
        if (first := first_names.setdefault(id(state[in_base]), name)) != name:
            tensors[name] |= {"tied_to": first, "is_repeat": id(state[own]) in seen}
        seen.add(id(state[own]))
    return list(tensors.values())


def _merge(base: nn.Module, adapter: Adapter, tensors: list[dict[str, Any]]) -> dict[str, Any]:
    config = _config_of(base)
    is_quantized = bool(config and config.pop("quantization_config", None))
    if config and any("tied_to" in one and not one["is_repeat"] for one in tensors):
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
    return {
        "config": config,
        "is_quantized": is_quantized or bool(_unpacked_shapes(base)),
        "base_changed_by": adapter.base_changed_by,
    }
