"""Python values as JSON and tensors, so that loading them runs no code.

JSON's own values stand for themselves. Every other is an object whose one key names its type.
"""

import argparse
import base64
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from offramp._checkpoint.inventory import DTYPES_BY_NAME, STORED_TYPES
from offramp._optim.entries import Described

_MAX_DEPTH = 64
_COLLECTIONS: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}


def encode_each(parts: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: _encode(part, name, tensors) for name, part in parts.items()}


def decode_each(parts: dict[str, Any], read_tensor: Callable[[str], Tensor]) -> dict[str, Any]:
    return {name: _decode(part, read_tensor) for name, part in parts.items()}


def _encode(value: Any, path: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, and errors call it `path`."""

    def inner(item: Any, step: str = "") -> Any:
        return _encode(item, path + step, tensors, depth + 1)

    numpy = sys.modules.get("numpy")
    if depth > _MAX_DEPTH:
        raise ValueError(f"{path[:100]} is nested too deeply, or contains itself")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        array = inner(torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("="))))
        return {"array" if isinstance(value, numpy.ndarray) else "array_scalar": array}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.dtype in STORED_TYPES and value.layout == torch.strided:
        tensors[name := f"state/{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, list):
        return [inner(item, f"[{at}]") for at, item in enumerate(value)]
    if isinstance(value, Described):
        return {"object": [value.kind, inner(value.fields)]}
    if isinstance(value, deque):
        return {"deque": [inner(list(value)), value.maxlen]}
    if isinstance(value, torch.Generator):
        return {"generator": [value.device.type, inner(value.get_state())]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: inner(list(value))}
    if isinstance(value, Mapping):
        name = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        return {name: [[inner(key), inner(item, f"[{key!r}]")] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, argparse.Namespace):
        return {"namespace": inner(vars(value))}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype) and value in STORED_TYPES:
        return {"dtype": STORED_TYPES[value]}
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold, since loading one "
        "runs no code. Convert it to numbers, strings, lists, dicts or tensors"
    )


def _decode(encoded: Any, read_tensor: Callable[[str], Tensor]) -> Any:
    if isinstance(encoded, list):
        return [_decode(item, read_tensor) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((name, content),) = encoded.items()
    builders: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "object": lambda parts: Described(*parts),
        "deque": lambda parts: deque(*parts),
        "generator": lambda parts: torch.Generator(parts[0]).set_state(parts[1]),
        "tensor": read_tensor,
        "float": float,
        "array": Tensor.numpy,
        "array_scalar": lambda tensor: tensor.numpy()[()],
        "bytes": base64.b64decode,
        "namespace": lambda attributes: argparse.Namespace(**attributes),
        "path": Path,
        "device": torch.device,
        "dtype": DTYPES_BY_NAME.__getitem__,
    }
    content = _decode(content, read_tensor)
    return _MAPPINGS[name](dict(content)) if name in _MAPPINGS else builders[name](content)
