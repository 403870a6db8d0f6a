"""The gradients of parameters that the optimizer has and the engine does not train yet.

PyTorch tells nobody when a script unfreezes one. So each has a hook from the start, which gives its
gradients the factor that the engine's get, and has the engine grow as that backward ends.
"""

import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offramp._base import torch_internals as internals
from offramp._params.backward import Backward

#: On a tensor that hands its gradient on to a parameter.
PASSES_ON = "offramp_passes_on"


class Watch:
    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self._hooks: dict[int, RemovableHandle] = {}

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._hooks and parameter.is_floating_point():
                # Weak, or a frozen model would keep the engine of its dropped adapters.
                hook = partial(_scale, weakref.ref(self), weakref.ref(parameter))
                with internals.taking_hooks(parameter):
                    self._hooks[id(parameter)] = parameter.register_hook(hook)
                self._backward.parameters[id(parameter)] = parameter

    def remove(self, parameter: Tensor) -> bool:
        """Returns whether it was watched."""
        if (hook := self._hooks.pop(id(parameter), None)) is not None:
            hook.remove()
        return hook is not None

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def scale(self, parameter: Tensor, gradient: Tensor) -> Tensor | None:
        if not internals.is_accumulating(parameter) or _is_trained(parameter):
            return None
        factor = self._backward.join()
        self._backward.note_uncounted()
        return None if factor == 1 else gradient * factor


def _is_trained(parameter: Tensor) -> bool:
    """By any engine."""
    managed = vars(parameter).get("offramp_manager")
    return managed is not None and managed.trained_slot(parameter) is not None


def _scale(
    watch_ref: "weakref.ref[Watch]", parameter_ref: "weakref.ref[Tensor]", gradient: Tensor | None
) -> Tensor | None:
    watch, parameter = watch_ref(), parameter_ref()
    if watch is None or parameter is None or gradient is None:
        return None
    return watch.scale(parameter, gradient)


def pass_gradients_on(former: Tensor, parameter: Tensor) -> None:
    """A graph from before the engine took `parameter` over leads to its `former` self."""

    target = weakref.ref(parameter)

    def pass_on(former: Tensor) -> None:
        gradient, former.grad = former.grad, None
        if gradient is not None and (own := target()) is not None and own.requires_grad:
            torch.autograd.backward(own, gradient.to(own.device, own.dtype))

    internals.drop_hooks(former)
    former.grad, vars(former)[PASSES_ON] = None, True
    if former.requires_grad:
        former.register_post_accumulate_grad_hook(pass_on)
