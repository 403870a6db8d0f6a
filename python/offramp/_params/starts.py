"""How each running backward was started, which says what its gradients lack.

`engine.backward` divides the loss by the accumulation steps and multiplies it by the fp16 loss
scale. A plain `loss.backward()` gets the scale here, as it starts: later, small gradients have
already become zero. Tensors that no engine trains then have their gradients scaled back.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from offramp._base import torch_internals as internals
from offramp._base.interrupts import handlers_deferred
from offramp._base.log import logger
from offramp._patches.pytorch import around_backwards

#: In the metadata of the node that gives a loss its scale.
SCALED_BY = "offramp_loss_scale"
#: On a tensor that hands its gradient on to a parameter.
PASSES_ON = "offramp_passes_on"


class Forwards(Protocol):
    """The calls of an engine's model."""

    def is_running(self) -> bool: ...

    def is_training(self) -> bool: ...

    def has_made(self, node: Any) -> bool: ...


class Receiver(Protocol):
    """An engine's side of a backward."""

    loss_scale: float
    accumulation_steps: int
    #: Those whose gradients it takes, by their ids.
    parameters: "weakref.WeakValueDictionary[int, Tensor]"
    forwards: Forwards
    #: The most that a plain backward may be scaled by, after other tensors' gradients overflowed.
    most_hidden_factor: float


@dataclass(frozen=True)
class Start:
    #: What the gradients carry, beyond what the script's loss gives.
    factor: float = 1.0
    #: Whether no engine has started it, and so none has divided the loss.
    is_plain: bool = True
    #: The ids of the receivers whose model's forward has started it.
    inside: frozenset[int] = frozenset()
    #: Whether `factor` is there without the script's knowledge.
    is_hidden: bool = False

    def missing_factor(self, receiver: Receiver) -> float:
        """What the gradients lack, to be as the receiver's own `engine.backward` makes them."""
        # A tiled loss divides by whatever it needs to.
        is_divided = not self.is_plain or id(receiver) in self.inside
        steps = 1 if is_divided else receiver.accumulation_steps
        return receiver.loss_scale / steps / self.factor


_RECEIVERS: "weakref.WeakSet[Receiver]" = weakref.WeakSet()
#: By the ids of running backwards. A GPU's hooks are not on the thread that started theirs.
_RUNNING: dict[int, Start] = {}
_ANNOUNCED = threading.local()


def add_receiver(receiver: Receiver) -> None:
    _RECEIVERS.add(receiver)
    around_backwards(_start)


def current() -> Start:
    return _RUNNING.get(internals.backward_id()) or Start()


@contextmanager
def by_an_engine(loss_scale: float) -> Iterator[None]:
    """The next backward of this thread is that of a loss which has its share and this scale."""
    _ANNOUNCED.start = Start(loss_scale, is_plain=False)
    try:
        yield
    finally:
        vars(_ANNOUNCED).clear()


def _start(outputs: Any, gradients: Any, inputs: Any, run: Callable[[Any], Any]) -> Any:
    start: Start | None = vars(_ANNOUNCED).pop("start", None)
    receivers = [one for one in _RECEIVERS if one.parameters]
    if not receivers or not all(map(_is_in_graph, outputs)):
        return run(gradients)
    roots = [(o if isinstance(o, GradientEdge) else get_gradient_edge(o)).node for o in outputs]
    strangers: list[Any] = []
    if start is None:
        inside = frozenset(id(one) for one in receivers if one.forwards.is_running())
        start = current() if internals.backward_id() != -1 else Start(inside=inside)
    if start.is_hidden:  # A reentrant checkpoint hands its other leaves' gradients on.
        leaves = _strangers(_nodes_below(roots), receivers)
        strangers = [one for one in leaves if isinstance(one.variable, torch.nn.Parameter)]
    elif start.is_plain and start.factor == 1 and any(one.loss_scale != 1 for one in receivers):
        start, strangers = _with_loss_scale(start, _nodes_below(roots), inputs, receivers)
        if start.is_hidden:
            gradients = tuple(one if one is None else one * start.factor for one in gradients)
    with handlers_deferred(), ExitStack() as undo:  # Or one might save half of this backward.
        for root in roots:
            undo.enter_context(root.register_prehook(partial(_note_running, start, undo)))
        are_finite: list[Tensor] = []
        for leaf in strangers:
            unscale = partial(_unscale, leaf.variable, start.factor, are_finite)
            undo.enter_context(leaf.register_prehook(unscale))
        result = run(gradients)
    if not all(are_finite):
        _back_off(start.factor, receivers)
    return result


def _back_off(factor: float, receivers: list[Receiver]) -> None:
    """An engine's own scale falls only as its own steps overflow."""
    logger.warning(
        "a plain backward with the fp16 loss scale %g has overflowed in a tensor that no engine "
        "trains, so the next has a lower one. torch.autograd.grad has no scale",
        factor,
    )
    for one in receivers:
        one.most_hidden_factor = min(one.most_hidden_factor, max(factor / 4, 1))


def _is_in_graph(output: Any) -> bool:
    return isinstance(output, GradientEdge) or bool(output.requires_grad)


@internals.left_uncompiled
def _note_running(start: Start, undo: ExitStack, _: object) -> None:
    if _RUNNING.setdefault(running := internals.backward_id(), start) is start:
        undo.callback(_RUNNING.pop, running, None)


def _with_loss_scale(
    start: Start, nodes: set[Any], inputs: Any, receivers: list[Receiver]
) -> tuple[Start, list[Any]]:
    """And the leaves that must not keep that scale."""
    if scales := [node.metadata[SCALED_BY] for node in nodes if SCALED_BY in node.metadata]:
        return replace(start, factor=scales[0]), []
    leaves = (node.variable for node in nodes if hasattr(node, "variable"))
    ids, strangers = set(map(id, inputs or leaves)), _strangers(nodes, receivers)
    # A reentrant checkpoint shows its parameters only as its own backward begins.
    opaque = [] if inputs else [node for node in nodes if isinstance(node, BackwardCFunction)]
    factors = [
        min(start.missing_factor(one), one.most_hidden_factor if strangers else math.inf)
        for one in receivers
        if one.loss_scale != 1
        and (not ids.isdisjoint(one.parameters) or any(map(one.forwards.has_made, opaque)))
        # In evaluation it is the other tensors' gradients that are wanted, as for saliency.
        and (not strangers or one.forwards.is_training())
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


def _strangers(nodes: set[Any], receivers: list[Receiver]) -> list[Any]:
    """The nodes that add to the `.grad` of a tensor which no engine trains."""
    leaves = (node for node in nodes if hasattr(node, "variable"))
    return [
        leaf
        for leaf in leaves
        if PASSES_ON not in vars(leaf.variable)
        and not any(id(leaf.variable) in one.parameters for one in receivers)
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
