"""Finds out whether a script's own optimizer works tensor by tensor, by trying it.

A few small stand-ins take some steps together, as in PyTorch, and then one at a time, as under the
engine. An optimizer that looks across its parameters, as for a global norm, ends up elsewhere. So
does whatever it counts its steps in, unless that is one of its notes.
"""

import inspect
import numbers
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.optimizer_internals import bare_attributes, step_without_hooks
from offramp._optim import alone
from offramp._optim.alone import Member

#: One for each step. Some terms show only with small gradients, and clipping only with large ones.
_GRADIENT_SIZES = [1e-4] * 3 + [1.0] * 11
_GROUPS, _PARAMETERS_OF_A_KIND = 4, 3
#: A stand-in for a parameter with more elements is cut to this length in each dimension.
_MOST_ELEMENTS, _CUT_LENGTH = 1 << 14, 32
_TOLERANCE, _DEEPEST = 1e-5, 6
_WITHOUT_NUMBERS = (type, FunctionType, MethodType, ModuleType, torch.nn.Module, torch.nn.Parameter)


class Verdict(NamedTuple):
    #: Why the engine cannot run it.
    objection: str | None = None
    #: The class of an object in its state that the engine cannot look into.
    oddity: str | None = None


class _Result(NamedTuple):
    """The numbers that the steps have led to."""

    of_parameters: list[Tensor]
    of_the_rest: list[Tensor]
    entries: list[dict[str, Any]]


def try_out(optimizer: Optimizer, device: torch.device, seed: int) -> Verdict:
    """Each rank has a `seed` of its own, which shows up an optimizer that shares its work out among
    the ranks."""
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    for one in arguments:
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            return Verdict(f"its step needs a {one.name}")
    if any(isinstance(one, Optimizer) for one in internals.leaves_of(bare_attributes(optimizer))):
        return Verdict("it wraps another optimizer")
    try:
        try:
            return _judge(partial(_run, optimizer, device, seed, is_cut=True))
        except Exception:  # It may need the true shapes.
            return _judge(partial(_run, optimizer, device, seed, is_cut=False))
    except Exception as failure:
        return Verdict(f"a trial step without a closure raised {failure!r}")


def _judge(run: Callable[[bool], _Result]) -> Verdict:
    together = run(True)
    oddities = list(_oddities(together.entries))
    if subclass := next((one for one in oddities if issubclass(one, Tensor)), None):
        return Verdict(f"its state has a {subclass.__name__}, which is no plain tensor")
    try:
        apart = run(False)
    except alone.Disagreement:
        apart = None
    if apart is None or not _agree(apart.of_parameters, together.of_parameters):
        return Verdict("in a trial, it needed all of its parameters at once")
    if not _agree(apart.of_the_rest, together.of_the_rest):
        return Verdict(
            "it changes an object that all its parameters share, such as a count in a dict. Keep "
            "that in a plain attribute, in its groups, or in each parameter's state"
        )
    return Verdict(None, oddities[0].__name__ if oddities else None)


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    def is_near(one: Tensor, other: Tensor) -> bool:
        one, other = one.nan_to_num(), other.nan_to_num()
        return bool(((one - other).abs() <= _TOLERANCE * other.abs().max()).all())

    shapes = [[one.shape for one in each] for each in (first, second)]
    return shapes[0] == shapes[1] and all(map(is_near, first, second))


def _run(
    optimizer: Optimizer, device: torch.device, seed: int, is_together: bool, is_cut: bool
) -> _Result:
    generator = torch.Generator().manual_seed(seed)

    def noise(shape: list[int], size: float) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").mul_(size).to(device).float()

    members = _chosen(optimizer, _PARAMETERS_OF_A_KIND if is_cut else 2)
    starts = [noise(_shape(member.parameter, is_cut), 0.02) for member in members]
    pairs = [
        (member, alone.stand_in_for(member.parameter, start.clone()))
        for member, start in zip(members, starts, strict=True)
    ]
    trial = alone.copy_of(optimizer, pairs, shares=False)
    for member, stand_in in pairs:
        known = dict(optimizer.state.get(member.parameter) or {})
        trial.state[stand_in] = _fitted(known, member.parameter, stand_in)
    for group in trial.param_groups:
        if group.get("lr") is not None:  # It may be at the start of a warm-up.
            group["lr"] = group.get("initial_lr") or group["lr"] or 1e-3
    if callable(train := getattr(trial, "train", None)):  # Schedule-free ones wait for this.
        train()
    with _own_random_numbers(device), torch.no_grad():
        for size in _GRADIENT_SIZES:
            for at, (_, stand_in) in enumerate(pairs):
                # With a steady part, on which adaptive rates grow.
                stand_in.grad = size * (noise(list(stand_in.shape), 1 + at) + 100 * starts[at])
            step_without_hooks(trial) if is_together else _step_apart(trial)
    entries = [dict(trial.state[stand_in]) for _, stand_in in pairs]
    updates = [pair[1].detach() - start for pair, start in zip(pairs, starts, strict=True)]
    notes = alone.notes_of(trial)
    # An attribute may well hold a figure of the last parameter, such as its norm.
    of_groups = [notes[key] for key in sorted(notes, key=repr) if key[0] != "attribute"]
    values = alone.values_of(trial)
    rest = [values[key] for key in sorted(values.keys() - notes.keys(), key=repr)]
    return _Result(list(_numbers([updates, entries, of_groups])), list(_numbers(rest)), entries)


@contextmanager
def _own_random_numbers(device: torch.device) -> Iterator[None]:
    """So that the verdict on an optimizer that draws some is the same when the job resumes."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        yield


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


def _numbers(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """All that `value` holds, in double precision on the CPU."""
    if depth > _DEEPEST or isinstance(value, _WITHOUT_NUMBERS):
        return
    if isinstance(value, numbers.Real):
        yield torch.tensor(float(value), dtype=torch.float64, device="cpu")
    elif isinstance(value, Tensor):
        if type(value) is Tensor and value.numel() and not value.is_complex():
            yield value.detach().to_dense().cpu().double()
    elif hasattr(value, "tolist"):
        yield from _numbers(value.tolist(), depth + 1)
    else:
        is_collection = isinstance(value, list | tuple | deque)
        mapping = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if is_collection else mapping.values():
            yield from _numbers(item, depth + 1)


def _oddities(value: Any) -> Iterator[type]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _oddities(item)
    elif type(value) not in (Tensor, type(None), str, torch.dtype, torch.device):
        yield from () if isinstance(value, numbers.Real) else [type(value)]


def _chosen(optimizer: Optimizer, count: int) -> list[Member]:
    """Of the first groups, the smallest parameters with each number of dimensions."""
    by_kind: dict[tuple[int, int], list[Member]] = {}
    for member in alone.members_of(optimizer):
        if not torch.nn.parameter.is_lazy(member.parameter) and member.parameter.numel():
            by_kind.setdefault((member.group, member.parameter.dim()), []).append(member)
    groups = sorted({group for group, _ in by_kind})[:_GROUPS]
    chosen = [
        member
        for (group, _), members in by_kind.items()
        for member in sorted(members, key=lambda one: one.parameter.numel())[:count]
        if group in groups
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
