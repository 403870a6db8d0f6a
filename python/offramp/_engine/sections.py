"""The config's `optimizer` and `scheduler` sections, and how they meet the script's own."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from offramp import optim
from offramp._optim.muon import MuonWithAuxAdam
from offramp.schedulers import build_scheduler

#: A section as the config's reader resolves it.
Section = Mapping[str, Any]
#: The arguments of schedulers that are rates, and no factors of a group's own.
_PEAKS = ("warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr", "max_lr")


def build_optimizer(wanted: Section, model: nn.Module, parameters: list[Any]) -> Optimizer:
    if wanted.get("name") == "Muon":
        return MuonWithAuxAdam(model, parameters, wanted["params"])
    options = _options_of(wanted)
    if "name" in wanted:
        built: Optimizer = getattr(torch.optim, wanted["name"])(parameters, **options)
        return built
    if wanted["type"] == "Lion":
        return optim.Lion(parameters, **options)
    if wanted["type"] == "Adagrad":
        return optim.Adagrad(parameters, **options)
    corrects, decouples = options.pop("bias_correction"), options.pop("decoupled_decay")
    built = optim.Adam(parameters, **options, decoupled_weight_decay=decouples)
    for group in built.param_groups:
        group.setdefault("bias_correction", corrects)
    return built


def is_of_kind(wanted: Section, optimizer: Optimizer) -> bool:
    """Whether both name one update, whoever implements it and however it keeps its moments."""
    theirs = str(wanted.get("name", wanted.get("type"))).lower()
    options, defaults = _options_of(wanted), optimizer.defaults
    own = re.sub(r"paged|fused|deepspeedcpu|\d+bit|fp8", "", type(optimizer).__name__.lower())
    if not {own, theirs} <= {"adam", "adamw"}:
        return own == theirs
    decays = options.get("weight_decay") or any(g["weight_decay"] for g in optimizer.param_groups)
    decouples = theirs == "adamw" or options.get("decoupled_decay", False)
    return not decays or decouples == defaults.get("decoupled_weight_decay", own == "adamw")


def apply_to_optimizer(wanted: Section, given: Iterable[str], optimizer: Optimizer) -> None:
    """Gives the script's optimizer the section's values for the keys in `given`, where the script
    has left them at their defaults. A group's own value holds."""
    if not is_of_kind(wanted, optimizer):
        name = "AdamW" if wanted.get("decoupled_decay") else wanted.get("name", wanted.get("type"))
        raise ValueError(
            f"the config's optimizer is {name}, but the script's is {type(optimizer).__name__}. "
            "Remove the config's \"optimizer\" section, or the script's choice"
        )
    options, groups = _options_of(wanted), optimizer.param_groups
    signature = inspect.signature(type(optimizer)).parameters
    for key in sorted(options.keys() & set(given)):
        value, own = options[key], optimizer.defaults.get(key)
        if own == value or any(group.get(key) == value for group in groups):
            continue
        if key != "lr" and (key not in signature or own == signature[key].default):
            for group in (group for group in groups if group.get(key) == own):
                group[key] = optimizer.defaults[key] = value
        if all(group.get(key) != value for group in groups):
            raise ValueError(
                f"the config's optimizer.params.{key} is {value}, but the script's optimizer has "
                f'{groups[0].get(key)}. Set the config\'s to "auto", or make them equal'
            )


def schedule_own(wanted: Section, optimizer: Optimizer, keeps_rate: bool = False) -> Any:
    """The section's scheduler, for groups that the script has made. Their rates are its peaks,
    unless it names one. With `keeps_rate`, that must be the script's."""
    name, params = wanted["name"], dict(wanted["params"])
    if name in ("WarmupLR", "WarmupDecayLR"):
        params.setdefault("warmup_max_lr", None)
    groups = [group for group in optimizer.param_groups if group["params"]]
    rates = sorted({float(group["lr"]) for group in groups})
    for key in (key for key in (*_PEAKS, "warmup_min_lr") if type(params.get(key)) in (int, float)):
        if key in _PEAKS:
            differs = len(rates) > 1 or (keeps_rate and rates != [params[key]])
        else:
            differs = len(rates) > 1 and params[key] > rates[0]
        if differs:
            raise ValueError(
                f"the config's scheduler.params.{key} is {params[key]}, which would replace the "
                f"script's learning rates, {rates}. Remove that key or the scheduler section, or "
                "give the key a list with a rate for each parameter group"
            )
    return build_scheduler(name, params, optimizer)


def refuse_second_scheduler(wanted: Section, own: str) -> ValueError:
    return ValueError(
        f"the config's scheduler is {wanted['name']}, but the script asks for {own}. Remove the "
        "config's \"scheduler\" section, or the script's choice"
    )


def given_keys(config: Mapping[str, Any], section: str) -> set[str]:
    """The arguments in a section that are left neither to the script nor to their defaults."""
    params = (config.get(section) or {}).get("params") or {}
    return {key for key, value in params.items() if value not in ("auto", None)}


def _options_of(wanted: Section) -> dict[str, Any]:
    options = wanted["params"] if "name" in wanted else wanted
    return {k: tuple(v) if isinstance(v, list) else v for k, v in options.items() if k != "type"}
