"""PyTorch's functions that measure and scale gradients, done without moving a managed one.

The host has each gradient's sum of squares, and the update applies each one's factor. PyTorch's
own function, `theirs`, gets all other tensors. None of this is a collective.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from offramp._base import compiler_internals as dynamo
from offramp._base.interrupts import handlers_deferred
from offramp._gate.lazy import LazyTensor
from offramp._gate.lock import GATE_LOCK
from offramp._params.gradient import Gradient, sum_of_squares
from offramp._patches.pytorch import around_unscaling, inside_clipping
from offramp._runtime.clipping import EPSILON
from offramp._runtime.managed import manager_of

Theirs = Callable[..., Any]
Tensors = Tensor | Iterable[Tensor]


def follow_scalings() -> None:
    inside_clipping(_total_norm, _clip_with_norm, _clip_value)
    around_unscaling(_unscale)


def _total_norm(
    theirs: Theirs, tensors: Tensors, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    if _has_lazy(tensors := _listed(tensors)):
        tensors = _norms_of_parts(tensors, float(norm_type))
    return theirs(tensors, norm_type, *args, **kwargs)


@dynamo.stays_eager
def _norms_of_parts(tensors: list[Tensor], norm_type: float) -> list[Tensor]:
    """In fp32 at least, as for the gradients of masters."""
    measured, others = _split(tensors, lambda one: norm_type == 2 and one.is_summed())
    norms = [
        torch.linalg.vector_norm(one, norm_type, dtype=torch.promote_types(one.dtype, torch.float))
        for one in others
    ]
    if measured:
        norm = math.sqrt(sum_of_squares(map(_source_of, measured)))
        norms.insert(0, torch.tensor(norm, dtype=torch.float32, device=tensors[0].device))
    return norms


def _clip_with_norm(
    theirs: Theirs, parameters: Tensors, max_norm: float, total_norm: Tensor, *args: Any, **kw: Any
) -> None:
    if _has_lazy(parameters := _listed(parameters)):
        parameters = _clip_managed(parameters, float(max_norm), total_norm)
    theirs(parameters, max_norm, total_norm, *args, **kw)


@dynamo.stays_eager
def _clip_managed(parameters: list[Tensor], max_norm: float, total_norm: Tensor) -> list[Tensor]:
    """Returns the parameters that it has left alone."""
    managed, _ = _split([p.grad for p in parameters if p.grad is not None])
    if managed:
        _scale(managed, min(max_norm / (float(total_norm) + EPSILON), 1.0))  # A NaN stays one.
    _note_limit(parameters, max_norm)
    done = set(map(id, managed))
    return [p for p in parameters if id(p.grad) not in done]


def _clip_value(
    theirs: Theirs, parameters: Tensors, clip_value: float, *args: Any, **kwargs: Any
) -> None:
    theirs(parameters := _listed(parameters), clip_value, *args, **kwargs)
    if _has_lazy(parameters):
        _note_limit(parameters, float(clip_value))


@dynamo.stays_eager
def _note_limit(parameters: list[Tensor], limit: float) -> None:
    """Scripts also clip with no limit, to learn the norm."""
    for managed in set(map(manager_of, parameters)) if limit < math.inf else ():
        if managed is not None:
            managed.is_clipped_by_script = True


def _unscale(theirs: Theirs, gradients: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    if not _has_lazy(gradients):
        return theirs(gradients, found_inf, factor)  # type: ignore[no-any-return]
    managed, others = _split(gradients, Gradient.is_summed)
    if not math.isfinite(sum_of_squares(map(_source_of, managed))):
        found_inf.fill_(1)
    _scale(managed, float(factor))
    for gradient in others:  # Together they may not fit the device.
        theirs([gradient], found_inf, factor)
    return None


def _scale(gradients: list[Tensor], factor: float) -> None:
    with handlers_deferred(), GATE_LOCK:
        for gradient in gradients:
            _source_of(gradient).scale_by(factor, is_by_script=True)
    torch.autograd.graph.increment_version(gradients)


def _split(
    tensors: list[Tensor], accepts: Callable[[Gradient], bool] = lambda _: True
) -> tuple[list[Tensor], list[Tensor]]:
    """Those that stand for all of a managed gradient which it `accepts`, and the others."""
    managed: list[Tensor] = []
    others: list[Tensor] = []
    for one in tensors:
        source = one.offramp_link.source if isinstance(one, LazyTensor) and one.is_whole() else None
        (managed if isinstance(source, Gradient) and accepts(source) else others).append(one)
    return managed, others


def _source_of(tensor: Any) -> Gradient:
    source: Gradient = tensor.offramp_link.source
    return source


def _has_lazy(tensors: list[Tensor]) -> bool:
    return any(isinstance(one, LazyTensor) for one in tensors)


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
