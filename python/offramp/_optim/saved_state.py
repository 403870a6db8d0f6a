"""The format of an optimizer's `state_dict()`, which is PyTorch's."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from offramp._base.rules import RULES, Rule

_ANY_MOMENT = {name for rule in RULES for name in rule.moments}
_OF_OTHERS = {"momentum_buffer"}


def pack_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    packed, start = [], 0
    for group in groups:
        end = start + len(group["params"])
        packed.append(group | {"params": list(range(start, end))})
        start = end
    return packed


def loose_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What a script keeps in `optimizer.state` under no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def restore_loose_state(state: MutableMapping[Any, Any], state_dict: dict[str, Any]) -> None:
    known = {key for group in state_dict["param_groups"] for key in group["params"]}
    state.update({key: value for key, value in state_dict["state"].items() if key not in known})


def match_saved_state(
    rule: Rule, groups: list[dict[str, Any]], state_dict: dict[str, Any]
) -> dict[int, dict[str, Any]]:
    """The saved state by the `id` of its parameter. Raises unless all of it fits."""
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in of] for of in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the saved groups have {saved_sizes} parameters, and the optimizer's {sizes}"
        )
    matched = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        rule.read_group(group | saved_group)
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            if state := state_dict["state"].get(key):
                is_external = rule.is_external(group)
                needed = set() if is_external else {"step", *rule.moments}
                # One without any such key holds only the script's own.
                has_stepped = not state.keys().isdisjoint(needed | _ANY_MOMENT | _OF_OTHERS)
                if has_stepped and (missing := needed - state.keys()):
                    raise ValueError(
                        f"the saved state of parameter {key} lacks {sorted(missing)}; "
                        f"is it {rule.name}'s?"
                    )
                if not is_external and (foreign := (_ANY_MOMENT & state.keys()) - needed):
                    raise ValueError(
                        f"the saved state of parameter {key} has {sorted(foreign)}, "
                        f"so it is not {rule.name}'s"
                    )
                for field in {*rule.moments, "master"} & state.keys():
                    if state[field].shape != parameter.shape:
                        raise ValueError(
                            f"the saved {field} of parameter {key} has shape "
                            f"{tuple(state[field].shape)}, not {tuple(parameter.shape)}"
                        )
                matched[id(parameter)] = state
    return matched


def restore_groups(groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> None:
    """Sets the hyperparameters in place, since schedulers and wrappers hold the groups."""
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        group.update(copy.deepcopy(saved), params=group["params"])
