"""Has a script's own optimizer step one parameter, as if it had no others.

The optimizer itself never steps. A shallow copy of it does, with a stand-in for the parameter. What
a step changes beside the parameter's state, such as a count in its group, must happen once a step
and not once a parameter. So every copy starts from the same *notes*, and the optimizer takes the
changed ones when all parameters are done.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.optimizer_internals import bare_attributes, step_without_hooks
from offramp._optim.carrying import Roster, carried, is_note
from offramp._optim.saved_state import loose_state

#: Values by their owner and key. The owner is a group's index, "state" or "attribute".
Notes = dict[tuple[int | str, Any], Any]
_MEMBERS = ("params", "param_names")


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


def is_pytorchs(optimizer: Optimizer) -> bool:
    """Whether it has a step of PyTorch's, which looks at one group and one parameter at a time."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


class Soloist:
    """Serves one step. It looks through the optimizer once, so that a parameter's turn costs the
    same however many others there are. If it `skips_groups`, only the first turn has the other
    groups too, which advances the counts of any that have no gradient."""

    def __init__(self, optimizer: Optimizer, skips_groups: bool) -> None:
        self._optimizer, self._skips_groups, self._needs_all_groups = optimizer, skips_groups, True
        self._values = _bare_values(optimizer)
        known: dict[int, type] = {id(p): Tensor for p, _, _ in members_of(optimizer)}
        known[id(optimizer)] = Optimizer
        self._rosters: dict[int, Roster] = {}
        #: For each owner, the keys of the values that a copy cannot share.
        self._unshared: defaultdict[int | str, list[Any]] = defaultdict(list)
        for owner, values in self._values.items():
            for key, value in values.items():
                if carried(value, known) is not value:
                    self._unshared[owner].append(key)
                    if Roster.can_hold(value, known):
                        self._rosters[id(value)] = Roster(value)

    def step(
        self, member: Member, stand_in: Tensor, entry: dict[str, Any]
    ) -> tuple[dict[str, Any], Notes]:
        """Updates `stand_in` from its `.grad`. Returns its new state, and the changed notes."""
        optimizer = self._optimizer
        twin = object.__new__(type(optimizer))
        by_id = {known: roster.shown for known, roster in self._rosters.items()}
        by_id |= {id(member.parameter): stand_in, id(optimizer): twin}
        owners = self._values if self._needs_all_groups else ("state", "attribute", member.group)
        values = {owner: dict(self._values[owner]) for owner in owners}
        for owner, own in values.items():
            for key in self._unshared.get(owner, ()):
                own[key] = carried(own[key], by_id)
        _furnish(twin, values, optimizer, [(member, stand_in)])
        twin.state[stand_in] = entry
        with torch.no_grad(), ExitStack() as stack:
            for roster in self._rosters.values():
                stack.enter_context(roster.showing(member.parameter, stand_in))
            step_without_hooks(twin)
        self._needs_all_groups = not self._skips_groups
        values |= {"state": loose_state(twin.state), "attribute": vars(twin)}
        changed = {
            (owner, key): internals.map_tensors(Tensor.cpu, value)
            for owner, own in values.items()
            for key, value in changed_notes(self._values[owner], own).items()
        }
        return dict(twin.state.get(stand_in, {})), changed


def changed_notes(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in after.items()
        if (key not in before or not _is_same(before[key], value)) and is_note(value)
    }


def stand_in_for(parameter: Tensor, values: Tensor) -> Tensor:
    stand_in = torch.nn.Parameter(values)
    own = (name for name in vars(parameter) if not name.startswith(("offramp_", "_is_param")))
    vars(stand_in).update({name: vars(parameter)[name] for name in own})
    return stand_in


def copy_of(optimizer: Optimizer, stand_ins: list[tuple[Member, Tensor]]) -> Optimizer:
    """An optimizer of the `stand_ins` alone, without their state, that shares nothing."""
    twin = object.__new__(type(optimizer))
    by_id: dict[int, Any] = {id(member.parameter): stand_in for member, stand_in in stand_ins}
    by_id[id(optimizer)] = twin
    memo = {id(p): p for p, _, _ in members_of(optimizer)} | by_id
    _furnish(twin, carried(_bare_values(optimizer), by_id, memo), optimizer, stand_ins)
    return twin


def _bare_values(optimizer: Optimizer) -> dict[int | str, dict[Any, Any]]:
    groups = (
        {key: value for key, value in group.items() if key not in _MEMBERS}
        for group in optimizer.param_groups
    )
    loose, attributes = loose_state(optimizer.state), bare_attributes(optimizer)
    return {"state": loose, "attribute": attributes, **dict(enumerate(groups))}


def _furnish(
    twin: Optimizer,
    values: dict[int | str, dict[Any, Any]],
    optimizer: Optimizer,
    stand_ins: list[tuple[Member, Tensor]],
) -> None:
    """The groups in `values` become those of `twin`."""
    vars(twin).update(values["attribute"])
    twin.state, twin.param_groups = defaultdict(dict, values["state"]), []
    for at, group in values.items():
        if isinstance(at, int):
            twin.param_groups.append(group)
            group["params"] = []
            if "param_names" in optimizer.param_groups[at]:
                group["param_names"] = []
    for (_, at, position), stand_in in stand_ins:
        values[at]["params"].append(stand_in)
        if "param_names" in values[at]:
            values[at]["param_names"].append(optimizer.param_groups[at]["param_names"][position])


def values_of(optimizer: Optimizer) -> Notes:
    """All that it has, beside its parameters and their state."""
    return {
        (name, key): value
        for name, owner in _owners(optimizer).items()
        for key, value in owner.items()
        if not isinstance(key, Tensor) and key not in ("params", "param_groups", "state")
    }


def notes_of(optimizer: Optimizer) -> Notes:
    return {key: value for key, value in values_of(optimizer).items() if is_note(value)}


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


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, Tensor):
        return torch.equal(first.cpu().nan_to_num(), second.cpu().nan_to_num())
    return is_note(first) and repr(first) == repr(second)  # A NaN too.
