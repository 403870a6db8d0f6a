"""Trainer's optimizer and scheduler, where the config has a section for them."""

import copy
import dataclasses
from typing import Any

from torch.optim import Optimizer

from offramp._base.config import Config
from offramp._engine import sections
from offramp._patches.accelerate.shared_settings import SCHEDULE_KEYS, params_of

#: The config's schedulers that have the shape of each of Trainer's.
_SAME_SHAPE = {
    "linear": "WarmupDecayLR",
    "cosine": "WarmupCosineLR",
    "constant": "WarmupLR",
    "constant_with_warmup": "WarmupLR",
}
_ADAMS = ("adam", "adamw", "nadam", "radam", "adamax", "muon")


def merged_optimizer(trainer: Any, written: dict[str, Any], is_passed: bool) -> Optimizer:
    """The one that Trainer has just made or was passed, or else the config's with its groups."""
    args, own, section = trainer.args, trainer.optimizer, copy.deepcopy(written["optimizer"])
    given, kind = sections.given_keys(written, "optimizer"), str(section.get("type")).lower()
    asked = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    usual = asked | {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    params = params_of(section)
    if kind in (*_ADAMS, "lion") and is_chosen(args, "adam_beta1", "adam_beta2"):
        asked["betas"] = usual["betas"]
    if kind in _ADAMS and is_chosen(args, "adam_epsilon"):
        asked["eps"] = usual["eps"]
    asked |= {key: value for key, value in usual.items() if params.get(key) == "auto"}
    params.update({key: value for key, value in asked.items() if key not in given})
    wanted = _read(args, {"optimizer": section, "bf16": written.get("bf16")}).optimizer
    assert wanted is not None
    if sections.is_of_kind(wanted, own) or is_passed or not _is_trainers_default(trainer):
        sections.apply_to_optimizer(wanted, given, own)
        return own  # type: ignore[no-any-return]
    groups = [
        {key: value for key, value in group.items() if key not in own.defaults}
        | {key: group[key] for key, value in usual.items() if group[key] != value}
        for group in own.param_groups
    ]
    return sections.build_optimizer(wanted, trainer.model, groups)


def scheduler_of_config(trainer: Any, written: dict[str, Any], steps: int) -> Any:
    """In the place of the one that Trainer has just made, unless the script has chosen that."""
    args, section = trainer.args, copy.deepcopy(written["scheduler"])
    warmup, given = args.get_warmup_steps(steps), sections.given_keys(written, "scheduler")
    asked = {"warmup_max_lr": None, "warmup_num_steps": warmup, "total_num_steps": steps}
    keys, params = SCHEDULE_KEYS.get(str(section.get("type")).lower(), ()), params_of(section)
    params.update({key: asked[key] for key in keys if key not in given})
    wanted = _read(args, {"scheduler": section}).scheduler
    assert wanted is not None
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    if not trainer._created_lr_scheduler:
        raise sections.refuse_second_scheduler(wanted, type(trainer.lr_scheduler).__name__)
    if is_chosen(args, "lr_scheduler_type") and _SAME_SHAPE.get(kind) != wanted["name"]:
        raise sections.refuse_second_scheduler(wanted, f'lr_scheduler_type="{kind}"')
    # Transformers has compared these with its arguments, and the rest is left to the script.
    shapes_it = any(params[key] for key in given.difference(keys))
    if is_chosen(args, "lr_scheduler_type") and not shapes_it:
        return trainer.lr_scheduler
    if args.lr_scheduler_kwargs:
        raise sections.refuse_second_scheduler(wanted, f"{args.lr_scheduler_kwargs}")
    if warmup and not keys:
        raise sections.refuse_second_scheduler(wanted, f"a warm-up of {warmup} steps")
    for group in trainer.optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
    # Trainer demands the rate of an optimizer section, which such a scheduler may then leave.
    is_own_rate = "lr" not in sections.given_keys(written, "optimizer")
    keeps_rate = is_own_rate and (bool(keys) or is_chosen(args, "learning_rate"))
    return sections.schedule_own(wanted, trainer.optimizer, keeps_rate)


def is_chosen(args: Any, *names: str) -> bool:
    """Whether any of these arguments is not at its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return any(getattr(args, name) != defaults[name] for name in names)


def _is_trainers_default(trainer: Any) -> bool:
    if is_chosen(trainer.args, "optim", "optim_args") or trainer.optimizer_cls_and_kwargs:
        return False
    kind, options = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    own = trainer.optimizer
    return type(own) is kind and all(own.defaults.get(key) == options[key] for key in options)


def _read(args: Any, config: dict[str, Any]) -> Config:
    settings = Config(config, args.world_size)
    if args.process_index == 0:
        settings.announce()
    return settings
