"""The start and the end of every backward in the process.

`engine.backward` divides the loss by the accumulation steps and multiplies it by the fp16 loss
scale. A plain `loss.backward()` gets the scale here, as it starts: later, small gradients have
already become zero. Tensors that no engine trains then have their gradients scaled back.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._base.interrupts import handlers_deferred
from offramp._base.log import logger
from offramp._params.backward import STARTS, Backward, Start, current_start
from offramp._passes.sites import close_backward
from offramp._patches.pytorch import around_backwards
from offramp._runtime.growth import train_newcomers_early
from offramp._runtime.managed import ManagedModel, live_models
from offramp._runtime.newcomers import PASSES_ON
from offramp._turns.round import HERE

#: In the metadata of the node that gives a loss its scale.
_SCALED_BY = "offramp_loss_scale"
#: Has the `loss_scale` of this thread's next backward, if an engine starts that.
_ANNOUNCED = threading.local()
#: The thread and the roots of each running backward.
_RUNNING: list[tuple[int, list[Any]]] = []


def follow_backwards() -> None:
    around_backwards(_run)


def scaled(managed: ManagedModel, loss: Tensor) -> Tensor:
    if (scale := managed.backward.loss_scale) == 1:
        return loss
    if (result := loss.float() * scale).grad_fn is not None:
        result.grad_fn.metadata[_SCALED_BY] = scale  # type: ignore[index]
    return result


def run_backward(managed: ManagedModel, loss: Tensor, **options: bool) -> None:
    """Runs the backward of a loss that has its share of the window already."""
    backward = managed.backward
    backward.conclude()
    with handlers_deferred():
        if backward.round is None:
            train_newcomers_early(managed)
        if backward.reduction is not None:
            backward.reduction.begin()  # Also on a rank whose loss reaches none of the parameters.
        backward.note_uncounted()
        try:
            _ANNOUNCED.loss_scale = backward.loss_scale
            scaled(managed, loss).backward(**options)
        except Exception as error:
            managed.passes.explain(error)
            raise
        finally:
            vars(_ANNOUNCED).clear()
        backward.conclude()


@contextmanager
def _ending(models: list[ManagedModel], reached: set[Backward]) -> Iterator[None]:
    is_outermost = internals.backward_id() == -1
    try:
        yield
    except KeyboardInterrupt:  # It can come between autograd and the hook that takes its gradient.
        for slot in (slot for managed in models for slot in managed.trained):
            if not slot.weights.is_orphan:
                internals.set_grad_field(slot.parameter, None)
        raise
    finally:
        if is_outermost:
            close_backward()
    for managed in models if is_outermost else ():
        if managed.backward in reached and managed.backward.round is None:
            train_newcomers_early(managed)


def _run(outputs: Any, gradients: Any, inputs: Any, adds: bool, run: Callable[[Any], Any]) -> Any:
    models, start = live_models(), current_start()
    receivers = [one for one in models if one.backward.parameters] if adds else []
    loss_scale = vars(_ANNOUNCED).pop("loss_scale", None)
    if not receivers or not all(map(_is_in_graph, outputs)):
        with _ending(models, set()):
            return run(gradients)
    if loss_scale is not None:
        start = Start(loss_scale, is_plain=False, reached=start.reached)
    elif internals.backward_id() == -1:
        start = Start(
            inside=frozenset(one.backward for one in receivers if one.passes.is_running())
        )
    roots = [(o if isinstance(o, GradientEdge) else get_gradient_edge(o)).node for o in outputs]
    strangers: list[Any] = []
    has_scale = any(one.backward.loss_scale != 1 for one in receivers)
    if start.is_hidden:  # A reentrant checkpoint hands its other leaves' gradients on.
        leaves = _strangers(_nodes_below(roots), receivers)
        strangers = [one for one in leaves if isinstance(one.variable, torch.nn.Parameter)]
    elif start.is_plain and start.factor == 1 and has_scale:
        start, strangers = _with_loss_scale(start, _nodes_below(roots), inputs, receivers)
        if start.is_hidden:
            gradients = tuple(one if one is None else one * start.factor for one in gradients)
    # Or a handler might save half of this backward.
    with handlers_deferred(), _ending(models, start.reached), ExitStack() as undo:
        undo.enter_context(dynamo.without_compiled_autograd())
        on_cpu = [one for one in receivers if one.connection.device.type == "cpu"]
        if on_cpu and HERE.turn is None:
            undo.enter_context(_alone(roots, on_cpu))
        for managed in () if inputs or internals.backward_id() != -1 else receivers:
            if managed.ties.candidates:
                managed.ties.divert(_nodes_below(roots), undo)
        for root in roots:
            undo.enter_context(root.register_prehook(partial(_note_running, start, undo)))
        are_finite: list[Tensor] = []
        for leaf in strangers:
            unscale = partial(_unscale, leaf.variable, start.factor, are_finite)
            undo.enter_context(leaf.register_prehook(unscale))
        try:
            result = run(gradients)
        except torch.OutOfMemoryError as error:
            if start.is_plain and internals.backward_id() == -1:
                receivers[0].passes.explain(error)
            raise
    if not all(are_finite):
        _back_off(start.factor, receivers)
    return result


@contextmanager
def _alone(roots: list[Any], receivers: list[ManagedModel]) -> Iterator[None]:
    """On the CPU each backward runs on its caller's thread, and would add to a gradient that
    another is taking from autograd."""

    def trained_below(nodes: list[Any]) -> set[int]:
        ids = {id(node.variable) for node in _nodes_below(nodes) if hasattr(node, "variable")}
        return {one for one in ids if any(one in m.backward.parameters for m in receivers)}

    _RUNNING.append(own := (threading.get_ident(), roots))
    try:
        others = [root for thread, some in list(_RUNNING) if thread != own[0] for root in some]
        if others and trained_below(others) & trained_below(roots):
            raise RuntimeError(
                "two threads cannot run backward through one managed parameter at once"
            )
        yield
    finally:
        _RUNNING.remove(own)


def _back_off(factor: float, receivers: list[ManagedModel]) -> None:
    """An engine's own scale falls only as its own steps overflow."""
    logger.warning(
        "a plain backward with the fp16 loss scale %g has overflowed in a tensor that no engine "
        "trains, so the next has a lower one. torch.autograd.grad has no scale",
        factor,
    )
    for one in (managed.backward for managed in receivers):
        one.most_hidden_factor = min(one.most_hidden_factor, max(factor / 4, 1))


def _is_in_graph(output: Any) -> bool:
    return isinstance(output, GradientEdge) or bool(output.requires_grad)


@internals.left_uncompiled
def _note_running(start: Start, undo: ExitStack, _: object) -> None:
    if STARTS.setdefault(running := internals.backward_id(), start) is start:
        undo.callback(STARTS.pop, running, None)


def _with_loss_scale(
    start: Start, nodes: set[Any], inputs: Any, receivers: list[ManagedModel]
) -> tuple[Start, list[Any]]:
    """And the leaves that must not keep that scale."""
    if scales := [node.metadata[_SCALED_BY] for node in nodes if _SCALED_BY in node.metadata]:
        return replace(start, factor=scales[0]), []
    leaves = (node.variable for node in nodes if hasattr(node, "variable"))
    ids, strangers = set(map(id, inputs or leaves)), _strangers(nodes, receivers)
    # A reentrant checkpoint shows its parameters only as its own backward begins.
    opaque = [] if inputs else [node for node in nodes if isinstance(node, BackwardCFunction)]
    factors = [
        min(start.missing_factor(one), one.most_hidden_factor if strangers else math.inf)
        for one, passes in ((managed.backward, managed.passes) for managed in receivers)
        if one.loss_scale != 1
        and (not ids.isdisjoint(one.parameters) or any(map(passes.has_made, opaque)))
        # In evaluation it is the other tensors' gradients that are wanted, as for saliency.
        and (not strangers or passes.is_training())
    ]
    if not factors:
        return start, []
    return replace(start, factor=min(factors), is_hidden=True), strangers


def _nodes_below(roots: Iterable[Any]) -> set[Any]:
    found = set(unvisited := list(roots))
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                unvisited.append(node)
    return found


def _strangers(nodes: set[Any], receivers: list[ManagedModel]) -> list[Any]:
    """The nodes that add to the `.grad` of a tensor which no engine trains."""
    leaves = (node for node in nodes if hasattr(node, "variable"))
    return [
        leaf
        for leaf in leaves
        if PASSES_ON not in vars(leaf.variable)
        and not any(id(leaf.variable) in one.backward.parameters for one in receivers)
    ]


@internals.left_uncompiled
def _unscale(
    leaf: Tensor, factor: float, are_finite: list[Tensor], gradients: tuple[Tensor | None]
) -> tuple[Tensor] | None:
    if (gradient := gradients[0]) is None:
        return None
    if gradient.layout == torch.strided and factor > 1:
        are_finite.append(gradient.isfinite().all())
        if isinstance(leaf, torch.nn.Parameter):  # Its optimizer would not skip this step.
            gradient = gradient.where(are_finite[-1], 0)
    return (gradient / factor,)
