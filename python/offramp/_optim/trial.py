"""Finds out whether a script's own optimizer works tensor by tensor, by trying it.

A few small stand-ins take some steps together, as in PyTorch, and then one at a time, as under the
engine. An optimizer that looks across its parameters, as for a global norm, ends up elsewhere.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.optimizer_internals import bare_attributes, step_without_hooks
from offramp._optim import alone
from offramp._optim.alone import Member

_STEPS, _GROUPS, _PARAMETERS_A_GROUP = 3, 4, 2
#: A stand-in for a parameter with more elements is cut to this length in each dimension.
_MOST_ELEMENTS, _CUT_LENGTH = 1 << 16, 32


def objection_to(optimizer: Optimizer, device: torch.device, seed: int) -> str | None:
    """Why the engine cannot run it, if it cannot. Each rank has a `seed` of its own, which shows up
    an optimizer that shares its work out among the ranks."""
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    for one in arguments:
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            return f"its step needs a {one.name}"
    if any(isinstance(one, Optimizer) for one in internals.leaves_of(bare_attributes(optimizer))):
        return "it wraps another optimizer"
    try:
        try:
            return _difference(partial(_run, optimizer, device, seed, is_cut=True))
        except Exception:  # It may need the true shapes.
            return _difference(partial(_run, optimizer, device, seed, is_cut=False))
    except Exception as failure:
        return f"a trial step without a closure raised {failure!r}"


def _difference(run: Callable[[bool], object]) -> str | None:
    together, apart = run(True), run(False)
    try:
        torch.testing.assert_close(apart, together, rtol=1e-5, atol=1e-9, equal_nan=True)
    except (AssertionError, TypeError, ValueError):
        return "in a trial, it needed all of its parameters at once"
    return None


def _run(
    optimizer: Optimizer, device: torch.device, seed: int, is_together: bool, is_cut: bool
) -> object:
    generator = torch.Generator().manual_seed(seed)

    def noise(shape: list[int], size: float) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").mul_(size).to(device).float()

    pairs = [
        (one, alone.stand_in_for(one.parameter, noise(_shape(one.parameter, is_cut), 0.02)))
        for one in _chosen(optimizer)
    ]
    trial = alone.copy_of(optimizer, pairs, shares=False)
    for member, stand_in in pairs:
        known = dict(optimizer.state.get(member.parameter) or {})
        trial.state[stand_in] = _fitted(known, member.parameter, stand_in)
    for group in trial.param_groups:
        if "lr" in group and group["lr"] is not None and not group["lr"]:  # A warm-up's start.
            group["lr"] = group.get("initial_lr") or 1e-3
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        for _ in range(_STEPS):
            for at, (_, stand_in) in enumerate(pairs):
                stand_in.grad = noise(list(stand_in.shape), 1 + at)
            step_without_hooks(trial) if is_together else _step_apart(trial)
    notes = {key: v for key, v in alone.notes_of(trial).items() if key[0] != "attribute"}
    results = [(stand_in.detach(), dict(trial.state[stand_in])) for _, stand_in in pairs]
    leaves = internals.leaves_of((results, [notes[key] for key in sorted(notes, key=repr)]))
    numbers = (one for one in leaves if isinstance(one, Tensor | int | float))
    return [one.cpu() if isinstance(one, Tensor) else one for one in numbers]


def _step_apart(trial: Optimizer) -> None:
    changes = []
    for member in alone.members_of(trial):
        parameter = member.parameter
        stand_in = alone.stand_in_for(parameter, parameter.detach().clone())
        stand_in.grad, parameter.grad = parameter.grad, None
        trial.state[parameter], changed = alone.step_alone(
            trial, member, stand_in, trial.state[parameter]
        )
        parameter.copy_(stand_in)
        changes.append((member, changed))
    alone.take_notes(trial, alone.merged(changes))


def _chosen(optimizer: Optimizer) -> list[Member]:
    """The smallest parameters of the first groups, in their order."""
    by_group: dict[int, list[Member]] = {}
    for member in alone.members_of(optimizer):
        if not torch.nn.parameter.is_lazy(member.parameter) and member.parameter.numel():
            by_group.setdefault(member.group, []).append(member)
    chosen = [
        member
        for members in list(by_group.values())[:_GROUPS]
        for member in sorted(members, key=lambda one: one.parameter.numel())[:_PARAMETERS_A_GROUP]
    ]
    return sorted(chosen, key=lambda member: (member.group, member.position))


def _shape(parameter: Tensor, is_cut: bool) -> list[int]:
    is_large = is_cut and parameter.numel() > _MOST_ELEMENTS
    return [min(length, _CUT_LENGTH) if is_large else length for length in parameter.shape]


def _fitted(entry: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """A copy of the state that the parameter has already, for its stand-in."""

    def fitted(tensor: Tensor) -> Tensor:
        if tensor.shape == parameter.shape:
            tensor = tensor[tuple(map(slice, stand_in.shape))]
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(stand_in.device, dtype, copy=True)

    return {
        key: internals.map_tensors(Tensor.clone if key == "step" else fitted, value)
        for key, value in entry.items()
    }
