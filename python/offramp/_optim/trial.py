"""Finds out whether a script's own optimizer works tensor by tensor, by trying it.

A few small stand-ins take some steps together, as in PyTorch, and then one at a time, as under the
engine. An optimizer that looks across its parameters, as for a global norm, ends up elsewhere. So
does whatever it counts its steps in, unless that is one of its notes.

The first trial is long, and has few stand-ins. A short one then has a stand-in for every parameter,
in case one is special. Another comes before each step, with the counts of that moment, in case the
optimizer changes its ways late in a run.
"""

import inspect
import numbers
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.optimizer_internals import bare_attributes, step_without_hooks
from offramp._optim import alone, entries
from offramp._optim.alone import Member
from offramp._optim.carrying import is_note
from offramp._optim.muon import MuonWithAuxAdam

#: One for each step. Some terms show only with small gradients, and clipping only with large ones.
_GRADIENT_SIZES, _SHORT_SIZES = [1e-4] * 3 + [1.0] * 11, [1.0] * 2
_GROUPS, _PARAMETERS_OF_A_KIND = 4, 3
#: A stand-in for a parameter with more elements is cut to this length in each dimension.
_MOST_ELEMENTS, _CUT_LENGTH = 1 << 14, 32
#: A short trial may have thousands of stand-ins, so it cuts them all, and further.
_SHORT_LENGTH = 8
#: With no more groups, it costs little to show each parameter's turn all of them.
_FEW_GROUPS = 8
_MOST_HELD_BYTES = 1 << 20
_TOLERANCE, _DEEPEST = 1e-5, 6
_WITHOUT_NUMBERS = (type, FunctionType, MethodType, ModuleType, torch.nn.Module, torch.nn.Parameter)


class _Plan(NamedTuple):
    members: list[Member]
    gradient_sizes: list[float]
    is_cut: bool = True
    #: Whether stand-ins make their own state, and take only the counts of the parameters'.
    is_afresh: bool = False
    #: Whether a parameter's turn has only its own group. Such a trial keeps the present rates.
    skips_groups: bool = False


class _Result(NamedTuple):
    """The numbers that the steps have led to."""

    of_parameters: list[Tensor]
    of_the_rest: list[Tensor]
    entries: list[dict[str, Any]]


def objection_to(optimizer: Optimizer, device: torch.device, rank: int, ranks: int) -> str | None:
    """Why the engine cannot run it. Each rank draws other numbers, which shows up an optimizer
    that shares its work out among the ranks."""
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    for one in arguments:
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            return f"its step needs a {one.name}"
    if any(isinstance(one, Optimizer) for one in internals.leaves_of(bare_attributes(optimizer))):
        return "it wraps another optimizer"
    judge = partial(_judge, optimizer, device, rank, ranks)
    try:
        try:
            objection = judge(_Plan(_chosen(optimizer, _PARAMETERS_OF_A_KIND), _GRADIENT_SIZES))
        except Exception:  # It may need the true shapes.
            objection = judge(_Plan(_chosen(optimizer, 2), _GRADIENT_SIZES, is_cut=False))
    except Exception as failure:
        return f"a trial step without a closure raised {failure!r}"
    if objection or can_skip_groups(optimizer, device, rank, ranks):
        return objection
    return _short_trial(optimizer, judge, _steppable(optimizer))


def can_skip_groups(optimizer: Optimizer, device: torch.device, rank: int, ranks: int) -> bool:
    """Whether its next step is the same if each parameter's turn has only that one's group."""
    if alone.is_pytorchs(optimizer):
        return True
    if len(optimizer.param_groups) > _FEW_GROUPS:
        plan = _Plan(_steppable(optimizer), _SHORT_SIZES, is_afresh=True, skips_groups=True)
        with suppress(Exception):
            return _judge(optimizer, device, rank, ranks, plan) is None
    return False


def state_types(optimizer: Optimizer, device: torch.device) -> dict[int, list[torch.dtype]]:
    """By each parameter's id, the types of the tensors of its shape that a first step will make.
    Only for PyTorch's own and Muon: on a small stand-in, another's low rank may look full."""
    if not alone.is_pytorchs(optimizer) and not isinstance(optimizer, MuonWithAuxAdam):
        return {}
    members = _steppable(optimizer)
    kinds = [(one.group, one.parameter.dim()) for one in members]
    samples = dict(
        sorted(zip(kinds, members, strict=True), key=lambda one: one[1].parameter.numel())
    )
    in_order = sorted(samples.items(), key=lambda one: (one[1].group, one[1].position))
    plan = _Plan([member for _, member in in_order], _SHORT_SIZES, is_afresh=True)
    try:
        made = _run(optimizer, device, 0, plan, is_together=True).entries
    except Exception:
        return {}
    types = {
        kind: [
            t.dtype for t in entries.tensors_in(entry) if [*t.shape] == _shape(one.parameter, plan)
        ]
        for (kind, one), entry in zip(in_order, made, strict=True)
    }
    return {id(one.parameter): types[kind] for one, kind in zip(members, kinds, strict=True)}


def is_cheap_to_try(optimizer: Optimizer) -> bool:
    """A trial copies all that it holds beside its state."""
    held = internals.leaves_of(list(alone.values_of(optimizer).values()))
    return sum(one.nbytes for one in held if type(one) is Tensor) <= _MOST_HELD_BYTES


def late_objection_to(
    optimizer: Optimizer, device: torch.device, rank: int, ranks: int
) -> str | None:
    """Why the engine cannot run its next step. It takes two trials, so that no chance of rounding
    stops a job."""
    objection, members = None, _chosen(optimizer, 2)
    for seed in (rank, rank + ranks):
        judge = partial(_judge, optimizer, device, seed, ranks, is_late=True)
        if (objection := _short_trial(optimizer, judge, members)) is None:
            break
    return objection


def _short_trial(
    optimizer: Optimizer, judge: Callable[[_Plan], str | None], members: list[Member]
) -> str | None:
    """A failure proves nothing here, and the real step reports any that is real."""
    plans = [_Plan(members, _SHORT_SIZES, is_afresh=True), _Plan(members, _SHORT_SIZES)]
    for plan in (*plans, _Plan(_chosen(optimizer, 2), _SHORT_SIZES, is_cut=False)):
        with suppress(Exception):
            return judge(plan)
    return None


def _judge(
    optimizer: Optimizer,
    device: torch.device,
    seed: int,
    ranks: int,
    plan: _Plan,
    is_late: bool = False,
) -> str | None:
    run = partial(_run, optimizer, device, seed, plan)
    together = run(is_together=True)
    if oddity := entries.oddity_in(together.entries):
        if issubclass(oddity, Tensor):
            return f"its state has a {oddity.__name__}, which is no plain tensor"
        return (
            f"its state has a {oddity.__name__}, which no checkpoint can hold. Keep tensors, "
            "numbers, strings, containers and plain objects of those there"
        )
    if ranks > 1 and entries.has_generator(together.entries):
        return "its state has a Generator, which ranks cannot share"
    if not is_late:  # A new process could not load what only a late trial has seen.
        entries.admit_classes_in(together.entries)
    try:
        apart = run(is_together=False)
    except alone.Disagreement:
        apart = None
    if apart is None or not _agree(apart.of_parameters, together.of_parameters):
        return "in a trial, it needed all of its parameters at once"
    if not _agree(apart.of_the_rest, together.of_the_rest):
        return (
            "it changes an object that all its parameters share, such as a count in a dict. Keep "
            "that in a plain attribute, in its groups, or in each parameter's state"
        )
    return None


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    def is_near(one: Tensor, other: Tensor) -> bool:
        one, other = one.nan_to_num(), other.nan_to_num()
        return bool(((one - other).abs() <= _TOLERANCE * other.abs().max()).all())

    shapes = [[one.shape for one in each] for each in (first, second)]
    return shapes[0] == shapes[1] and all(map(is_near, first, second))


def _run(
    optimizer: Optimizer, device: torch.device, seed: int, plan: _Plan, is_together: bool
) -> _Result:
    generator = torch.Generator().manual_seed(seed)

    def noise(shape: list[int], size: float) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").mul_(size).to(device).float()

    members = plan.members
    starts = [noise(_shape(member.parameter, plan), 0.02) for member in members]
    pairs = [
        (member, alone.stand_in_for(member.parameter, start.clone()))
        for member, start in zip(members, starts, strict=True)
    ]
    trial = alone.copy_of(optimizer, pairs)
    known = [dict(optimizer.state.get(member.parameter) or {}) for member in members]
    for (member, stand_in), entry in zip(pairs, known, strict=True):
        if not plan.is_afresh:
            trial.state[stand_in] = _fitted(entry, member.parameter, stand_in)
    for group in () if plan.skips_groups else trial.param_groups:
        if group.get("lr") is not None:  # It may be at the start of a warm-up.
            group["lr"] = group.get("initial_lr") or group["lr"] or 1e-3
    if callable(train := getattr(trial, "train", None)):  # Schedule-free ones wait for this.
        train()
    with _own_random_numbers(device), torch.no_grad():
        for turn, size in enumerate(plan.gradient_sizes):
            for at, (_, stand_in) in enumerate(pairs):
                # With a steady part, on which adaptive rates grow.
                stand_in.grad = size * (noise(list(stand_in.shape), 1 + at) + 100 * starts[at])
                if plan.is_afresh and turn == 1:
                    _take_counts(trial.state[stand_in], known[at])
            step_without_hooks(trial) if is_together else _step_apart(trial, plan.skips_groups)
    states = [dict(trial.state[stand_in]) for _, stand_in in pairs]
    updates = [pair[1].detach() - start for pair, start in zip(pairs, starts, strict=True)]
    notes = alone.notes_of(trial)
    # An attribute may well hold a figure of the last parameter, such as its norm.
    of_groups = [notes[key] for key in sorted(notes, key=repr) if key[0] != "attribute"]
    values = alone.values_of(trial)
    rest = [values[key] for key in sorted(values.keys() - notes.keys(), key=repr)]
    return _Result(list(_numbers([updates, states, of_groups])), list(_numbers(rest)), states)


def _take_counts(entry: dict[str, Any], known: dict[str, Any]) -> None:
    for key in entry.keys() & known.keys():
        if isinstance(own := entry[key], Tensor):
            if own.dim() == 0 and is_note(known[key]):
                own.fill_(float(known[key]))
        elif is_note(known[key]):
            entry[key] = known[key]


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


def _step_apart(trial: Optimizer, skips_groups: bool) -> None:
    changes, soloist = [], alone.Soloist(trial, skips_groups)
    for member in alone.members_of(trial):
        parameter = member.parameter
        stand_in = alone.stand_in_for(parameter, parameter.detach().clone())
        stand_in.grad, parameter.grad = parameter.grad, None
        # A copy, as under the engine, where nothing in an entry is shared with another.
        entry = entries.mapped(Tensor, Tensor.clone, trial.state[parameter])
        trial.state[parameter], changed = soloist.step(member, stand_in, entry)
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


def _steppable(optimizer: Optimizer) -> list[Member]:
    return [
        member
        for member in alone.members_of(optimizer)
        if not torch.nn.parameter.is_lazy(member.parameter) and member.parameter.numel()
    ]


def _chosen(optimizer: Optimizer, count: int) -> list[Member]:
    """Of the first groups, the smallest parameters with each number of dimensions."""
    by_kind: dict[tuple[int, int], list[Member]] = {}
    for member in _steppable(optimizer):
        by_kind.setdefault((member.group, member.parameter.dim()), []).append(member)
    groups = sorted({group for group, _ in by_kind})[:_GROUPS]
    chosen = [
        member
        for (group, _), members in by_kind.items()
        for member in sorted(members, key=lambda one: one.parameter.numel())[:count]
        if group in groups
    ]
    return sorted(chosen, key=lambda member: (member.group, member.position))


def _shape(parameter: Tensor, plan: _Plan) -> list[int]:
    is_short = plan.gradient_sizes is _SHORT_SIZES
    if not plan.is_cut or not (is_short or parameter.numel() > _MOST_ELEMENTS):
        return list(parameter.shape)
    return [min(length, _SHORT_LENGTH if is_short else _CUT_LENGTH) for length in parameter.shape]


def _fitted(entry: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """A copy of the state that the parameter has already, for its stand-in."""

    def fitted(tensor: Tensor) -> Tensor:
        if tensor.shape == parameter.shape:
            tensor = tensor[tuple(map(slice, stand_in.shape))]
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(stand_in.device, dtype, copy=True)

    return {
        key: entries.mapped(Tensor, Tensor.clone if key == "step" else fitted, value)
        for key, value in entries.with_own_buffers(entry).items()
    }
