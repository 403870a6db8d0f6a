"""Autograd's hooks on a trained parameter.

The first takes the placeholder out of the way, so that autograd stores the new gradient as it is.
The second hands that to the host, which does the adding, and puts the placeholder back.
"""

from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offramp._base import torch_internals as internals
from offramp._params.converted import refusal
from offramp._params.gradient import Gradient
from offramp._ranks.reduction import Reduction


class _InGraph(torch.autograd.Function):
    """Ties a placeholder to the gradients that it sums, for `create_graph=True`."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: list[Tensor], earlier: Tensor | None, new: Tensor, factor: float
    ) -> Tensor:
        ctx.factor = factor
        return placeholder[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, upstream if ctx.needs_input_grad[1] else None, upstream * ctx.factor, None


class Arrivals:
    def __init__(self, gradient: Gradient) -> None:
        self._gradient, self._backward, parameter = gradient, gradient.backward, gradient.parameter
        self._backward.parameters[id(parameter)] = parameter
        self._node_hook: RemovableHandle | None = None
        with internals.taking_hooks(parameter):
            self._first = parameter.register_hook(self._before_accumulate)
            self._second = parameter.register_post_accumulate_grad_hook(self._after_accumulate)
        internals.run_hook_first(parameter, self._second)  # So that the user's see the sum.

    def close(self) -> None:
        self._first.remove()
        self._second.remove()
        if self._node_hook is not None:
            self._node_hook.remove()

    # These run for each tensor and micro-batch, so they call nothing that has nothing to do.

    @internals.left_uncompiled
    def _before_accumulate(self, new: Tensor | None) -> None:
        gradient, reduction, thread = self._gradient, self._backward.reduction, get_ident()
        node = internals.running_accumulator(parameter := gradient.parameter)
        if self._node_hook is not None:
            self._node_hook.remove()
            self._node_hook = None
        is_usual = node is not None and new is not None and reduction is None
        if (
            is_usual
            and internals.is_last_hook(self._first)
            and gradient.set_aside_as_left(parameter)
        ):
            gradient.arriving_on = thread
            return
        if gradient.arriving_on not in (None, thread):
            raise RuntimeError(
                "two threads cannot run backward through one managed parameter at once"
            )
        if node is not None and gradient.is_converted:
            raise refusal(gradient.name, parameter, gradient.dtype, gradient.host.device)
        if reduction is not None:
            self._join_round(reduction, node is not None)
        else:
            gradient.reconcile()
            gradient.apply_clip()
        if node is None or new is None or not parameter.requires_grad:
            return  # Autograd stores nothing, and skips the second hook.
        gradient.arriving_on = thread
        if not gradient.is_present:
            return
        if internals.is_last_hook(self._first):
            gradient.set_aside, parameter.grad = parameter.grad, None
        else:  # On the node, so that it runs after the user's own hooks, which may read `.grad`.
            self._node_hook = node.register_prehook(self._set_aside)

    @internals.left_uncompiled
    def _set_aside(self, _: object) -> None:
        gradient, parameter = self._gradient, self._gradient.parameter
        gradient.arriving_on, gradient.set_aside = get_ident(), parameter.grad
        parameter.grad = None

    @internals.left_uncompiled
    def _after_accumulate(self, parameter: Tensor) -> None:
        gradient, backward, new = self._gradient, self._backward, parameter.grad
        factor = backward.join()
        if new is None or (type(new) is not Tensor and gradient.is_placeholder(new)):
            gradient.end_arrival()
        elif torch.is_grad_enabled():
            self._add_in_graph(new, factor)
        else:
            gradient.add(new, factor)
        del new
        if not backward.has_uncounted:
            backward.note_uncounted()
        if backward.outbox.has_pushed:
            backward.outbox.pace()

    def _join_round(self, reduction: Reduction, accumulates: bool) -> None:
        gradient = self._gradient
        gradient.end_arrival()
        if accumulates:
            if gradient.is_present and gradient.parameter.grad is None:
                reduction.finish()  # Cleared since, so an open round is of a backward that raised.
            reduction.begin()

    def _add_in_graph(self, new: Tensor, factor: float) -> None:
        """Under `create_graph=True`, where PyTorch leaves the earlier `.grad` as it is."""
        gradient, parameter = self._gradient, self._gradient.parameter
        parameter.grad = None
        gradient.end_arrival()
        earlier = parameter.grad
        if earlier is not None and self._backward.reduction is None:
            gradient.drop_placeholder(gradient.copy_if_kept())
        elif earlier is not None:  # It cannot be read now, so a graph that needs it must refuse.
            torch.autograd.graph.increment_version(earlier)
        gradient.add(new, factor)
        visible_factor = factor / self._backward.loss_scale
        parameter.grad = _InGraph.apply([parameter.grad], earlier, new, visible_factor)
