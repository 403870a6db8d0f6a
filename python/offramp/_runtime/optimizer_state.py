"""`optimizer.state`: an ordinary dict, whose moments are lazy tensors over the engine's.

Operators on those reach the engine by themselves. What the script does to the dict is unseen, so
`reconcile` looks for it before anything depends on the state. As in PyTorch, an entry appears with
a parameter's first step, and one that has gone starts afresh. The script's own keys are left alone.
"""

from collections import defaultdict
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from offramp._gate.followers import Assigned
from offramp._params.moment import Moment
from offramp._params.slot import TrainedSlot
from offramp._runtime import external_state

State = MutableMapping[Tensor, Any]


class _Entry(dict[str, Any]):
    """It answers to "master" without listing it, so that no loop which resets the state sees it."""

    def __init__(self, parameter: object) -> None:
        self._parameter = parameter

    def __missing__(self, key: str) -> Tensor:
        managed = getattr(self._parameter, "offramp_manager", None)
        if (
            key != "master"
            or managed is None
            or not (slot := managed.trained_slot(self._parameter))
        ):
            raise KeyError(key)
        master: Tensor = slot.read_master()
        return master

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Entries(defaultdict[Any, Any]):
    """PyTorch's `defaultdict(dict)`, with such entries."""

    def __missing__(self, parameter: object) -> Any:
        return self.setdefault(parameter, _Entry(parameter))

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))


def reconcile(state: State, slots: Iterable[TrainedSlot], fresh_moment: float) -> None:
    """Makes the engine's state what the script has left in `state`."""
    replaced: list[tuple[Moment, Tensor | None, str]] = []
    recounted: dict[TrainedSlot, int | None] = {}
    for slot in slots:
        entry = state.get(slot.parameter) or {}
        if slot.is_external:
            external_state.reconcile(slot, entry)
            continue
        has_entry = "step" in entry or not entry.keys().isdisjoint(slot.moments)
        if not has_entry and slot.shown_steps is None:
            continue
        earlier = len(replaced)
        for name, moment in slot.moments.items():
            moment.collect_raw_write()
            if not moment.is_shown_by(value := entry.get(name)):
                replaced.append((moment, _checked(slot, name, value), slot.name))
        steps = _checked_steps(slot, entry.get("step", 0)) if has_entry else None
        if steps != slot.shown_steps or len(replaced) > earlier:
            recounted[slot] = steps
    # All first, since one entry may have been given another's tensor.
    for moment, _, _ in replaced:
        moment.leave_to_holders()
    for moment, values, owner in replaced:
        moment.replace(fresh_moment if values is None else values)
        moment.assigned = None if values is None else Assigned(values, "state", owner)
    for slot, steps in recounted.items():
        slot.connection.native.set_step_count(slot.index, steps or 0)
        show(state, slot, steps)


def show(state: State, slot: TrainedSlot, steps: int | None) -> None:
    """Makes the entry stand for the engine's state, which has `steps`. None means no state."""
    slot.shown_steps = steps
    if steps is None:
        return
    if (entry := state.get(slot.parameter)) is None:
        entry = state[slot.parameter] = _Entry(slot.parameter)
    if isinstance(step := entry.get("step"), Tensor) and not step.is_inference():
        step.fill_(steps)
    else:
        with torch.inference_mode(False):
            entry["step"] = torch.tensor(steps, dtype=torch.float32, device="cpu")
    for name, moment in slot.moments.items():
        if not moment.is_shown_by(entry.get(name)):
            entry[name] = moment.tensor()


def count_step(state: State, slots: Iterable[TrainedSlot]) -> None:
    """Shows an update of these parameters, whose entries were reconciled just before it."""
    for slot in slots:
        for moment in slot.state_tensors:
            moment.is_edited = False
            moment.refresh()
        if slot.is_external:
            continue
        step = slot.shown_steps and state.get(slot.parameter, {}).get("step")
        if slot.shown_steps and isinstance(step, Tensor) and not step.is_inference():
            slot.shown_steps += 1
            step.fill_(slot.shown_steps)
        else:
            show(state, slot, (slot.shown_steps or 0) + 1)


def replace(state: State, entries: dict[TrainedSlot, dict[str, Any]], fresh_moment: float) -> None:
    """Gives each parameter the state in its entry, which may be empty."""
    take_out(state, entries)
    for slot, entry in entries.items():
        if slot.is_external:
            entry = external_state.in_full_precision(entry)
            set_entry(state, slot.parameter, external_state.adopt(slot, entry))
            continue
        steps = _checked_steps(slot, entry["step"]) if "step" in entry else None
        slot.connection.native.set_step_count(slot.index, steps or 0)
        for name, moment in slot.moments.items():
            moment.replace(entry.get(name, fresh_moment))
        show(state, slot, steps)
        restore_own_keys(state, slot.parameter, own_keys(entry, slot.moments))


def take_out(state: State, slots: Iterable[TrainedSlot]) -> None:
    """Drops the entries, as the engine's state is about to be replaced or to go."""
    for slot in slots:
        state.pop(slot.parameter, None)
        slot.shown_steps = None
        for moment in slot.state_tensors:
            moment.leave_to_holders()


def set_entry(state: State, parameter: Tensor, values: dict[str, Any]) -> None:
    """In place, since the script may hold the entry."""
    if values or parameter in state:
        entry = state.setdefault(parameter, _Entry(parameter))
        entry.clear()
        entry.update(values)


def show_loaded(state: State, slots: Iterable[TrainedSlot]) -> None:
    for slot in slots:
        for moment in slot.moments.values():
            moment.stored.forget_edits()
        show(state, slot, slot.connection.native.step_count(slot.index) or None)


def own_keys(entry: dict[str, Any] | None, moments: Iterable[str]) -> dict[str, Any]:
    """What the script keeps in an entry for itself."""
    engines = ("step", "master", *moments)
    return {key: value for key, value in (entry or {}).items() if key not in engines}


def restore_own_keys(state: State, parameter: Tensor, saved: dict[str, Any]) -> None:
    """Tensors go to the parameter's device, as PyTorch's `load_state_dict` moves them."""
    for key, value in saved.items():
        is_moved = isinstance(value, Tensor) and key != "step"
        state.setdefault(parameter, _Entry(parameter))[key] = (
            value.to(parameter.device) if is_moved else value
        )


def _checked(slot: TrainedSlot, name: str, value: object) -> Tensor | None:
    if value is None or (isinstance(value, Tensor) and value.shape == slot.layout.shape):
        return value
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    raise ValueError(
        f"optimizer.state has {found} as the {name} of '{slot.name}', which needs a tensor of "
        f"shape {tuple(slot.layout.shape)}"
    )


def _checked_steps(slot: TrainedSlot, value: Any) -> int:
    if not (steps := float(value)).is_integer() or steps < 0:
        raise ValueError(f"optimizer.state has {steps} as the step count of '{slot.name}'")
    return int(steps)
