"""Carries an optimizer's values over to a copy of it that has stand-ins for its parameters."""

import copy
import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor

_MOST_NOTED_ELEMENTS = 16


def is_note(value: Any) -> bool:
    """Whether it is small and plain, like a count or a rate."""
    if type(value) is tuple:
        return all(map(is_note, value))
    if type(value) is Tensor:
        return value.numel() <= _MOST_NOTED_ELEMENTS and not value.requires_grad
    return value is None or isinstance(value, numbers.Real | str)


def carried(
    value: Any,
    stand_ins: Mapping[int, Any],
    memo: dict[int, Any] | None = None,
    copies_notes: bool = True,
) -> Any:
    """`value` with stand-ins for the objects that have these ids, and for the ids themselves. With
    a `memo` for `deepcopy`, it has copies of everything else too."""
    shares = memo is None
    if id(value) in stand_ins:
        return stand_ins[id(value)]
    if type(value) is int and value in stand_ins:
        return id(stand_ins[value])
    if isinstance(value, MethodType) and id(value.__self__) in stand_ins:
        return MethodType(value.__func__, stand_ins[id(value.__self__)])
    if type(value) is Tensor and not value.requires_grad:
        return value.clone() if (copies_notes and is_note(value)) or not shares else value
    if not isinstance(value, dict) and type(value) not in (list, tuple, set, frozenset):
        if not shares and not isinstance(value, Tensor | torch.nn.Module):
            with suppress(Exception):  # Such as a file or a process group.
                return copy.deepcopy(value, memo)
        return value
    is_dict = isinstance(value, dict)
    items = [part for pair in value.items() for part in pair] if is_dict else list(value)
    new = [carried(item, stand_ins, memo, copies_notes) for item in items]
    if shares and all(one is old for one, old in zip(new, items, strict=True)):
        return value
    if not is_dict:
        return type(value)(new)
    (copied := value.copy()).clear()
    copied.update(dict(zip(new[::2], new[1::2], strict=True)))
    return copied


class Roster:
    """A copy of a flat list, set or dict that mentions parameters or their ids. It shows one
    stand-in at a time, at a cost that does not grow with its length."""

    def __init__(self, container: Any) -> None:
        self.shown = container.copy()
        #: By a parameter's id: the places that have it as their value, and the keys that it is.
        self._places: defaultdict[int, list[Any]] = defaultdict(list)
        self._keys: defaultdict[int, list[Any]] = defaultdict(list)
        places: Iterable[tuple[Any, Any]] = enumerate(container) if type(container) is list else ()
        for place, item in container.items() if isinstance(container, dict) else places:
            self._places[_meant_id(item)].append(place)
        for key in () if type(container) is list else container:
            self._keys[_meant_id(key)].append(key)

    @staticmethod
    def can_hold(value: Any, known: Mapping[int, type]) -> bool:
        """`known` has the ids of all that may get a stand-in, with `Tensor` for parameters."""
        if not isinstance(value, dict) and type(value) not in (list, set):
            return False
        return all(
            known.get(_meant_id(item)) is Tensor or carried(item, known) is item
            for item in (*value, *(value.values() if isinstance(value, dict) else ()))
        )

    @contextmanager
    def showing(self, parameter: Tensor, stand_in: Tensor) -> Iterator[None]:
        shown, by_id = self.shown, {id(parameter): stand_in}
        items = [(place, shown[place]) for place in self._places.get(id(parameter), ())]
        keys = [(key, carried(key, by_id)) for key in self._keys.get(id(parameter), ())]
        for place, item in items:
            shown[place] = carried(item, by_id)
        self._rename(keys)
        try:
            yield
        finally:
            self._rename([(new, old) for old, new in keys])
            for place, item in items:
                shown[place] = item

    def _rename(self, keys: list[tuple[Any, Any]]) -> None:
        for old, new in keys:
            if isinstance(self.shown, dict):
                self.shown[new] = self.shown.pop(old)
            else:
                self.shown.remove(old)
                self.shown.add(new)


def _meant_id(item: Any) -> int:
    return item if type(item) is int else id(item)
