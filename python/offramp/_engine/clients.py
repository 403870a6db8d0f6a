"""Which of the engine's rules a script's optimizer follows."""

import inspect
import sys
from typing import Any

import torch
from torch.optim import Optimizer

from offramp._base.log import logger
from offramp._base.rules import ADAGRAD, ADAM, LION, Rule
from offramp._optim.optimizer import HostOptimizer


def check_client(client: Any) -> Rule:
    """The rule that `client` follows. Refuses one whose update the engine would not reproduce."""
    rule = isinstance(client, Optimizer) and (_exact_rule(client) or _compact_rule(client))
    if not rule:
        package = _package_of(client)
        raise ValueError(
            f"Offramp does not implement the optimizer {type(client).__name__}"
            f"{'' if package == 'torch' else f' of {package}'}. Use Adam, AdamW or Adagrad, from "
            "torch.optim or offramp.optim, or offramp.optim.Lion"
        )
    for group in client.param_groups:
        rule.read_group(group)
    return rule


def announce_client(client: Optimizer, moment_format: str) -> None:
    if _exact_rule(client) is None:
        logger.info(
            "%s of %s runs on Offramp's own kernels, with %s moments that are off the GPU. "
            'offramp.moments in the config chooses between "fp32", "bf16" and "int8"',
            *(type(client).__name__, _package_of(client), moment_format),
        )


def _exact_rule(client: Optimizer) -> Rule | None:
    if isinstance(client, HostOptimizer) and _inherits(client, HostOptimizer, "step"):
        return client.rule
    rules = {torch.optim.Adam: ADAM, torch.optim.AdamW: ADAM, torch.optim.Adagrad: ADAGRAD}
    return next((rule for kind, rule in rules.items() if _inherits(client, kind, "step")), None)


def _compact_rule(client: Any) -> Rule | None:
    """For the optimizers that differ from ours only in how and where they keep their moments."""
    bits, ao = map(sys.modules.get, ("bitsandbytes.optim.optimizer", "torchao.optim.adam"))
    if ao and _inherits(client, ao._AdamBase, "step"):
        rule, is_decoupled = ADAM, client.is_adamw
    elif (
        bits and _inherits(client, bits.Optimizer8bit, "step") and (found := _in_bits(client, bits))
    ):
        rule, is_decoupled = found, True  # Its Adam decays as its AdamW does.
    else:
        return None
    if any(client.state.values()):
        raise ValueError(
            f"Offramp cannot read the moments that this {type(client).__name__} has already. Pass "
            "one that has not stepped or loaded a state"
        )
    for options in (client.defaults, *client.param_groups):
        options.setdefault("decoupled_weight_decay", is_decoupled)
    return rule


def _in_bits(client: Any, bits: Any) -> Rule | None:
    kinds = {"adam": (bits.Optimizer2State, ADAM), "lion": (bits.Optimizer1State, LION)}
    kind, rule = kinds.get(getattr(client, "optimizer_name", ""), (None, None))
    if kind is None or not _inherits(client, kind, "update_step"):
        return None
    options = [key for key in ("max_unorm", "skip_zeros") if getattr(client.args, key, None)]
    members = {id(p) for group in client.param_groups for p in group["params"]}
    overrides = dict(client.mng.pid2config)
    for module, name, override in client.mng.module_weight_config_triple:
        overrides[id(getattr(module, name))] = override
    for member in members & overrides.keys():
        options += overrides[member].keys() - {"optim_bits", "min_8bit_size"}
    if options:
        raise ValueError(
            f"Offramp does not implement bitsandbytes' own setting of {options[0]}. Leave it out, "
            "or use parameter groups"
        )
    return rule


def _inherits(client: Optimizer, base: type, method: str) -> bool:
    return inspect.unwrap(getattr(type(client), method)) is inspect.unwrap(getattr(base, method))


def _package_of(client: object) -> str:
    return type(client).__module__.partition(".")[0]
