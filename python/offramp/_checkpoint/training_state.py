"""The training state as plain data, and back."""

import copy
from typing import Any

from offramp._base.log import warn
from offramp._base.optimizer_internals import mark_stepped
from offramp._base.rules import RULES
from offramp._checkpoint.inventory import Item
from offramp._runtime.state import TrainingState

_COUNTERS = ("global_steps", "micro_steps", "skipped_steps")
#: These schedulers save nothing else, so one can go on where another has stopped.
_ONLY_A_POSITION = {"LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"}
RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")


def counters(training: TrainingState) -> dict[str, int]:
    return {name: getattr(training, name) for name in _COUNTERS}


def capture(
    training: TrainingState, items: list[Item], extra_state: dict[str, Any]
) -> dict[str, Any]:
    scheduler = training.scheduler
    return {
        "counters": counters(training),
        "added_samples": training.added_samples,
        **({"end_of_turns": training.end_of_turns} if training.end_of_turns else {}),
        "window_position": training.window.position(training.micro_steps),
        "groups": _groups_by_name(training, items),
        "scheduler": (type(scheduler).__name__, scheduler.state_dict())
        if hasattr(scheduler, "state_dict")
        else None,
        "extra_state": extra_state,
    } | ({} if training.rule in RULES else {"optimizer": training.rule.name})


def split_groups(training: TrainingState, items: list[Item], state: dict[str, Any]) -> None:
    """Divides a single saved group as the optimizer's are. For a config's optimizer, DeepSpeed
    makes one group where a trainer has several. Each part keeps the saved options."""
    # DeepSpeed's is there once for each group that has some of its parameters.
    if len({tuple(group["params"]) for group in state["groups"]}) == 1 and len(training.groups) > 1:
        saved, own = state["groups"][0], _groups_by_name(training, items)
        known = set(saved["params"])
        if known <= {name for group in own for name in group["params"]}:
            state["groups"] = [
                saved | {"params": [name for name in group["params"] if name in known]}
                for group in own
            ]


def difference(
    training: TrainingState, items: list[Item], state: dict[str, Any], groups: bool, scheduler: bool
) -> tuple[str, str] | None:
    """Why the saved `groups` or `scheduler` do not fit, and the flag that leaves them out."""
    if not all(isinstance(state["counters"][name], int) for name in _COUNTERS):
        raise TypeError("a step count is no whole number")
    if scheduler and state["scheduler"] is not None and training.scheduler is not None:
        saved, ours = state["scheduler"][0], type(training.scheduler).__name__
        if saved != ours and not {saved, ours} <= _ONLY_A_POSITION:
            return f"its scheduler is {saved}, not {ours}", "load_lr_scheduler_states"
        if failure := _try_scheduler(training, state["scheduler"][1]):
            return f"its {saved} does not fit this one ({failure!r})", "load_lr_scheduler_states"
    if not groups or training.client is None:
        return None
    own_groups, flag = _groups_by_name(training, items), "load_optimizer_states"
    if state.get("optimizer") != (None if training.rule in RULES else training.rule.name):
        saved = state.get("optimizer", "Adam, Lion or Adagrad")
        return f"it holds the state of {saved}, which is not this {training.rule.name}'s", flag
    if len(own_groups) != len(state["groups"]):
        return f"it has {len(state['groups'])} parameter groups, not {len(own_groups)}", flag
    known = {item.name for item in items} & {name for g in state["groups"] for name in g["params"]}
    for at, (own, saved) in enumerate(zip(own_groups, state["groups"], strict=True)):
        if moved := sorted(known.intersection(saved["params"]).difference(own["params"])):
            return f"it trains '{moved[0]}' in group {at}, and this optimizer does not", flag
        training.rule.read_group(own | saved)
    return None


def restore(training: TrainingState, state: dict[str, Any], groups: bool, scheduler: bool) -> None:
    for name in _COUNTERS:
        setattr(training, name, state["counters"][name])
    training.added_samples = state.get("added_samples", 0)
    if groups:
        training.end_of_turns = state.get("end_of_turns")
    # Without its gradients, a window starts afresh.
    position = state.get("window_position", training.micro_steps % training.window.length)
    training.window.resume(training.micro_steps, position if groups else 0)
    has_scheduler = training.scheduler is not None
    loads_scheduler = scheduler and has_scheduler and state["scheduler"] is not None
    if loads_scheduler:
        training.scheduler.load_state_dict(state["scheduler"][1])
    if training.client is None:
        return
    is_same_scheduler = (
        loads_scheduler and state["scheduler"][0] == type(training.scheduler).__name__
    )
    fits = len(state["groups"]) == len(training.groups)
    for group, saved in zip(training.groups, state["groups"] * fits, strict=False):
        # A schedule's rates belong to it: they come with it, or stay with the one that is kept.
        takes_rates = is_same_scheduler if has_scheduler else groups
        for key in saved.keys() - {"params", "param_names"}:
            if takes_rates if key in RATES else groups:
                group[key] = saved[key]
    # The service commits a step before the scheduler has followed it.
    if loads_scheduler and (lr_kwargs := state.get("scheduler_step")) is not None:
        mark_stepped(training.client)
        try:
            training.scheduler.step(**lr_kwargs)
        except Exception as failure:  # It may be what ended the trainer.
            warn(f"the scheduler could not follow the last step: {failure!r}")


def _try_scheduler(training: TrainingState, saved: dict[str, Any]) -> Exception | None:
    """What loading `saved` would raise. The scheduler and its rates are left as they are."""
    scheduler, groups = (
        training.scheduler,
        training.groups,
    )
    own, own_groups = scheduler.state_dict(), [dict(group) for group in groups]
    try:
        scheduler.load_state_dict(copy.deepcopy(saved))
    except Exception as failure:
        return failure
    finally:
        scheduler.load_state_dict(own)
        for group, own_group in zip(groups, own_groups, strict=True):
            group.update(own_group)
    return None


def _groups_by_name(training: TrainingState, items: list[Item]) -> list[dict[str, Any]]:
    names = {id(item.tensor): item.name for item in items if item.kind == "trained"}
    return [
        group | {"params": [names[id(p)] for p in group["params"] if id(p) in names]}
        for group in training.groups
    ]
