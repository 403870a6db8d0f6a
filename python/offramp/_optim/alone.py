"""Has a script's own optimizer step one parameter, as if it had no others.

The optimizer itself never steps. A shallow copy of it does, with a stand-in for the parameter. What
a step changes beside the parameter's state, such as a count in its group, must happen once a step
and not once a parameter. So every copy starts from the same *notes*, and the optimizer takes the
changed ones when all parameters are done.
"""

import copy
import numbers
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.optimizer_internals import bare_attributes, step_without_hooks

#: Values by their owner and key. The owner is a group's index, "state" or "attribute".
Notes = dict[tuple[int | str, Any], Any]
_MOST_NOTED_ELEMENTS = 16


class Member(NamedTuple):
    parameter: Tensor
    group: int
    #: In that group.
    position: int


def members_of(optimizer: Optimizer) -> list[Member]:
    return [
        Member(parameter, at, position)
        for at, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
    ]


def step_alone(
    optimizer: Optimizer, member: Member, stand_in: Tensor, entry: dict[str, Any]
) -> tuple[dict[str, Any], Notes]:
    """Updates `stand_in` from its `.grad`. Returns its new state, and the notes that changed."""
    twin, before = copy_of(optimizer, [(member, stand_in)]), notes_of(optimizer)
    twin.state[stand_in] = entry
    with torch.no_grad():
        step_without_hooks(twin)
    changed = {
        key: internals.map_tensors(Tensor.cpu, value)
        for key, value in notes_of(twin).items()
        if key not in before or not _is_same(before[key], value)
    }
    return dict(twin.state.get(stand_in, {})), changed


def stand_in_for(parameter: Tensor, values: Tensor) -> Tensor:
    stand_in = torch.nn.Parameter(values)
    own = (name for name in vars(parameter) if not name.startswith(("offramp_", "_is_param")))
    vars(stand_in).update({name: vars(parameter)[name] for name in own})
    return stand_in


def copy_of(
    optimizer: Optimizer, stand_ins: list[tuple[Member, Tensor]], shares: bool = True
) -> Optimizer:
    """An optimizer of the `stand_ins` alone, without their state. If it `shares`, it has the very
    objects of `optimizer`, except notes, and containers that mention a stand-in's parameter."""
    twin = object.__new__(type(optimizer))
    by_id: dict[int, Any] = {id(member.parameter): stand_in for member, stand_in in stand_ins}
    by_id[id(optimizer)] = twin
    memo = None if shares else {id(p): p for p, _, _ in members_of(optimizer)} | by_id
    vars(twin).update(_carried(bare_attributes(optimizer), by_id, memo))
    loose = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    twin.state, twin.param_groups = defaultdict(dict, _carried(loose, by_id, memo)), []
    for at, group in enumerate(optimizer.param_groups):
        own = [pair for pair in stand_ins if pair[0].group == at]
        copied = _carried(group | {"params": []}, by_id, memo)
        copied["params"] = [stand_in for _, stand_in in own]
        if "param_names" in group:
            copied["param_names"] = [group["param_names"][member.position] for member, _ in own]
        twin.param_groups.append(copied)
    return twin


def values_of(optimizer: Optimizer) -> Notes:
    """All that it has, beside its parameters and their state."""
    return {
        (name, key): value
        for name, owner in _owners(optimizer).items()
        for key, value in owner.items()
        if not isinstance(key, Tensor) and key not in ("params", "param_groups", "state")
    }


def notes_of(optimizer: Optimizer) -> Notes:
    return {key: value for key, value in values_of(optimizer).items() if _is_note(value)}


class Disagreement(RuntimeError):
    """Two parameters have led to different notes, so the optimizer looks across them."""


def merged(changes: Iterable[tuple[Member, Notes]]) -> Notes:
    """A group's own parameters have the last word on it."""
    notes: Notes = {}
    own: Notes = {}
    for member, changed in changes:
        for key, value in changed.items():
            if key[0] not in (member.group, "state"):
                notes[key] = value
            elif not _is_same(own.setdefault(key, value), value):
                raise Disagreement(f"its {key[1]!r} depends on all of its parameters at once")
    return notes | own


def take_notes(optimizer: Optimizer, notes: Notes) -> None:
    owners = _owners(optimizer)
    for (name, key), value in notes.items():
        known = owners[name].get(key)
        is_moved = isinstance(known, Tensor) and isinstance(value, Tensor)
        owners[name][key] = value.to(known.device) if is_moved else value


def _owners(optimizer: Optimizer) -> dict[int | str, Any]:
    return {
        "state": optimizer.state,
        "attribute": vars(optimizer),
        **dict(enumerate(optimizer.param_groups)),
    }


def _is_note(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_note, value))
    if type(value) is Tensor:
        return value.numel() <= _MOST_NOTED_ELEMENTS and not value.requires_grad
    return value is None or isinstance(value, numbers.Real | str)


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, Tensor):
        return torch.equal(first.cpu().nan_to_num(), second.cpu().nan_to_num())
    return repr(first) == repr(second)  # A NaN too.


def _carried(value: Any, stand_ins: dict[int, Any], memo: dict[int, Any] | None) -> Any:
    """`value` with stand-ins for parameters, for their ids and for the optimizer, and with copies
    of its notes. With a `memo` for `deepcopy`, it has copies of everything else too."""
    shares = memo is None
    if id(value) in stand_ins:
        return stand_ins[id(value)]
    if type(value) is int and value in stand_ins:
        return id(stand_ins[value])
    if isinstance(value, MethodType) and id(value.__self__) in stand_ins:
        return MethodType(value.__func__, stand_ins[id(value.__self__)])
    if type(value) is Tensor and not value.requires_grad:
        return value.clone() if _is_note(value) or not shares else value
    if not isinstance(value, dict) and type(value) not in (list, tuple, set, frozenset):
        if not shares and not isinstance(value, Tensor | torch.nn.Module):
            with suppress(Exception):  # Such as a file or a process group.
                return copy.deepcopy(value, memo)
        return value
    is_dict = isinstance(value, dict)
    items = [part for pair in value.items() for part in pair] if is_dict else list(value)
    carried = [_carried(item, stand_ins, memo) for item in items]
    if shares and all(new is old for new, old in zip(carried, items, strict=True)):
        return value
    if not is_dict:
        return type(value)(carried)
    (copied := value.copy()).clear()
    copied.update(dict(zip(carried[::2], carried[1::2], strict=True)))
    return copied
