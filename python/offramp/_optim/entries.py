"""What an entry of `optimizer.state` may hold, under a script's own optimizer.

Beside tensors, plain values and containers, it may hold *records*: objects that are nothing but
their attributes, such as GaLore's projector. A checkpoint holds a record's attributes and the name
of its class. A load looks that name up among the classes that it has seen an optimizer of this
process make, so a file can neither import a module nor choose a class of its own.
"""

import copy
import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN = (numbers.Real, str, bytes, PurePath, torch.dtype, torch.device, torch.Generator)
#: A class with one of these has more to its objects than their attributes.
_OWN_LIFE = ("__setstate__", "__del__", "__slots__")
_MADE_BY_OPTIMIZERS: dict[str, type] = {}


class Described(NamedTuple):
    """A record or a named tuple, as plain data."""

    kind: str
    fields: dict[str, Any]


def mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value` in which each instance of `kind` is changed."""
    if isinstance(value, kind):
        return change(value)
    return _with_parts(value, lambda part: mapped(kind, change, part))


def with_own_buffers(value: Any) -> Any:
    """A copy that shares none of its generators and NumPy arrays."""
    value = mapped(torch.Generator, torch.Generator.clone_state, value)
    numpy = sys.modules.get("numpy")
    return value if numpy is None else mapped(numpy.ndarray, copy.copy, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [part for part in _walk(value) if isinstance(part, Tensor)]


def oddity_in(value: Any) -> type | None:
    """The class of something in it that could neither leave the device nor be saved."""
    return next((type(part) for part in _walk(value) if not _is_supported(part)), None)


def has_generator(value: Any) -> bool:
    return any(isinstance(part, torch.Generator) for part in _walk(value))


def admit_classes_in(value: Any) -> None:
    """Lets checkpoints name them."""
    kinds = {type(part) for part in _walk(value) if _fields_of(part) is not None}
    _MADE_BY_OPTIMIZERS.update({_name_of(kind): kind for kind in kinds})


def described(value: Any) -> Any:
    """Objects of other classes stay, for a checkpoint to refuse by name."""
    if (fields := _fields_of(value)) is None or _name_of(type(value)) not in _MADE_BY_OPTIMIZERS:
        return _with_parts(value, described)
    return Described(_name_of(type(value)), described(fields))


def revived(value: Any) -> Any:
    def revive(one: Described) -> Any:
        # A class's module changes when a script is imported, or a package is vendored.
        namesakes = [k for k in _MADE_BY_OPTIMIZERS.values() if one.kind.endswith(f":{k.__name__}")]
        if (kind := _MADE_BY_OPTIMIZERS.get(one.kind, next(iter(namesakes), None))) is None:
            raise ValueError(
                f"the saved optimizer state has a {one.kind}, and this optimizer makes none. Use "
                "the optimizer and the settings that saved it, or pass load_optimizer_states=False"
            )
        return _built(kind, revived(dict(one.fields)))

    return mapped(Described, revive, value)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Of a record or a named tuple."""
    kind: Any = type(value)
    if isinstance(value, tuple) and (names := getattr(kind, "_fields", None)) is not None:
        return dict(zip(names, value, strict=True))
    is_record = kind is SimpleNamespace or (
        kind.__new__ is object.__new__
        and hasattr(value, "__dict__")
        and not any(getattr(kind, name, None) for name in _OWN_LIFE)
    )
    return dict(vars(value)) if is_record else None


def _built(kind: type, fields: dict[str, Any]) -> Any:
    """No code of `kind` runs."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    built = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(built).update(fields)
    return built


def _with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, part in value.items():
            copied[key] = change(part)
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    if type(value) is deque:
        return deque(map(change, value), value.maxlen)
    fields = _fields_of(value)
    return value if fields is None else _built(type(value), _with_parts(fields, change))


def _walk(value: Any) -> Iterator[Any]:
    """`value` and all its parts, in the order in which `mapped` meets them."""
    yield value
    holder = value if isinstance(value, dict) else _fields_of(value)
    is_sequence = type(value) in (list, tuple, deque)
    for part in holder.values() if holder is not None else value if is_sequence else ():
        yield from _walk(part)


def _is_supported(part: Any) -> bool:
    if (numpy := sys.modules.get("numpy")) and isinstance(part, numpy.ndarray | numpy.generic):
        return part.dtype.kind in "biufc"
    if type(part) in (set, frozenset):
        return all(isinstance(item, _PLAIN) for item in part)
    is_container = isinstance(part, dict) or type(part) in (list, tuple, deque, torch.Size)
    is_plain = part is None or (isinstance(part, _PLAIN) and not isinstance(part, Enum))
    return is_container or is_plain or type(part) is Tensor or _fields_of(part) is not None
