"""One parameter's gradient: it leaves for the host during backward, and `.grad` stands for it.

A gradient is absent, present, or present with counted micro-batches. Only four events move it:

    arrive    a backward, or the user, gives values    absent -> present
    count     `engine.step()` inside a window          present -> counted
    clear     `.grad = None`, as by `zero_grad()`      any -> absent, but counted ones refuse
                                                       until another backward has come
    consume   the update, or a load                    any -> absent

Without a config, `optimizer.step()` consumes nothing, as in PyTorch.

While it is present, `.grad` is a *placeholder*, a lazy tensor with this as its source. PyTorch lets
the user assign `.grad` unseen, so `reconcile` turns what it finds there into `arrive` or `clear`
before anything depends on the state. A placeholder that the user keeps past `clear` or `consume`
gets values of its own, and one that nobody keeps serves the next step.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offramp._base import torch_internals as internals
from offramp._base.tensors import Layout, same_bits
from offramp._gate.followers import Assigned
from offramp._gate.lazy import SHOWN_GRADIENT, LazyTensor, Link, Source, freeze
from offramp._gate.off_device import park
from offramp._params.backward import Backward
from offramp._params.connection import ParameterSource
from offramp._params.sharded import HostGradient

#: The parameter holds the idle placeholder. Its source cannot, as that would be a circle.
_IDLE = "offramp_idle_gradient"


class _Copy(NamedTuple):
    """The values on the device, which may come back changed."""

    #: What the user sees: without the loss scale, and in the parameter's type.
    visible: Tensor
    stored: Tensor
    #: `visible` as it was handed out, wherever that is compared with.
    before: Tensor


class _Values(ParameterSource):
    """The host's sum as the script sees it: unscaled, clipped, in the parameter's type."""

    host: HostGradient
    _loss_scale = 1.0
    #: A factor that the values count as having, although the host's do not.
    factor = 1.0
    #: The part of it that is not the engine's own clipping.
    script_factor = 1.0
    edits = 0
    #: From `begin_write` to `end_write`.
    _written: _Copy | None = None
    #: From `expose` until the next `reconcile` or write.
    _lent: _Copy | None = None

    def full_precision(self) -> Tensor:
        return self._layout.shaped(self.host.read().float() / (self._loss_scale / self.factor))

    def read(self) -> Tensor:
        return self._visible(self.host.read()) if self._lent is None else self._lent.visible

    def expose(self, raw: bool = False) -> Tensor:
        if raw and self._lent is None:
            visible = self._visible(stored := self.host.read())
            self._lent = _Copy(visible, stored, visible.clone())
        return self.read()

    def begin_write(self, only_scales: bool) -> Tensor:
        self._take_back_lent()
        stored = self.host.read()
        visible = stored if only_scales else self._visible(stored)
        self._written = _Copy(visible, stored, visible if visible is stored else visible.clone())
        return visible

    def end_write(self, flat: Tensor) -> None:
        copy, self._written, self._lent = self._written or self._lent, None, None
        if copy is not None and copy.visible is not copy.stored:
            # What the user left alone keeps the precision that `.grad` could not show.
            untouched = (flat == copy.before) & (flat != 0)
            scaled = flat.float() * (self._loss_scale / self.factor)
            flat = torch.where(untouched, copy.stored.float(), scaled)
        self.host.overwrite(flat)
        self.edits += 1

    def defer(self, method: str, factors: list[Any]) -> bool:
        self._take_back_lent()
        if method == "zero_":  # Or the next backward would fetch the zeros, to scale them.
            self.factor = self.script_factor = 1.0
        self.edits += (is_deferred := self.host.defer(method, factors))
        return is_deferred

    def note_edit(self) -> None:
        self.edits += 1

    def scale_by(self, factor: float, is_by_script: bool) -> None:
        if factor == 1:
            return
        self._take_back_lent()
        self.factor, self.edits = self.factor * factor, self.edits + 1
        self.script_factor *= factor if is_by_script else 1
        if not 0 < abs(self.factor) < math.inf:  # No edit could be divided by it.
            self.apply_factor()

    def apply_factor(self) -> None:
        if self.factor != 1:
            self._take_back_lent()
            self.host.scale(self.factor)
        self.factor = self.script_factor = 1.0

    def is_summed(self) -> bool:
        """Whether the engines' sums of squares are of these values, less their factor."""
        self._take_back_lent()
        return not self.host.has_edits

    def _take_back_lent(self) -> None:
        if (lent := self._lent) is not None and not same_bits(lent.visible, lent.before):
            self.end_write(lent.visible)
        self._lent = None

    def _visible(self, stored: Tensor) -> Tensor:
        divisor = self._loss_scale / self.factor
        return (stored if divisor == 1 else stored.float() / divisor).to(self.dtype)


class Gradient(_Values):
    def __init__(
        self,
        backward: Backward,
        host: HostGradient,
        index: int,
        name: str,
        parameter: Tensor,
        layout: Layout,
    ) -> None:
        super().__init__(backward.connection, index, parameter, layout, parameter.dtype)
        self.backward, self.host, self.name = backward, host, name
        self._is_cuda = parameter.is_cuda
        earlier, parameter.grad = parameter.grad, None
        vars(parameter)[SHOWN_GRADIENT] = earlier
        self.is_present = self.has_counted = self._was_converted = False
        self.assigned: Assigned | None = None
        #: The placeholder's. Weak, to tell whether the user kept a reference.
        self._link: weakref.ref[Link] | None = None

    def reconcile(self) -> None:
        """Makes the host gradient what the user has left in `.grad`."""
        if internals.grad_field(parameter := self.parameter) is not None:
            self._refuse_field()
        if (gradient := parameter.__dict__[SHOWN_GRADIENT]) is None:
            # Even if none seems present: Ctrl-C can come between a push and its placeholder.
            if self.is_present or self.host.has_additions:
                self._clear()
        elif not self.is_placeholder(gradient) and not self.is_converted:
            self._take_assigned(gradient)
        if self._lent is not None:
            self._take_back_lent()

    def is_as_left(self, parameter: Tensor, new: Tensor) -> bool:
        """As for most arrivals: whether `send` is all that this one needs."""
        return (
            self.is_placeholder(parameter.__dict__[SHOWN_GRADIENT])
            and (self._lent or self.assigned or self._connection.reduction) is None
            and self.factor == 1
            and new.dtype is self.dtype
            and new.is_cuda is self._is_cuda
        )

    def zero(self, set_to_none: bool) -> None:
        if set_to_none:
            self.parameter.grad = None
            self.reconcile()
        elif self.parameter.grad is not None:
            if self.parameter.grad.grad_fn is not None:
                self.parameter.grad.detach_()
            self.parameter.grad.detach().zero_()

    def replace(self, gradient: Tensor) -> None:
        """Sets the host gradient to unscaled values."""
        # Copied, because its owner may go on to change it while it is on its way.
        flat = self._layout.copy(gradient.to_dense(), self._connection.device, gradient.dtype)
        del gradient
        self.drop_placeholder(self.copy_if_kept())
        self.host.overwrite(flat, self.backward.loss_scale)
        self.edits += 1
        self.arrive()

    def add(self, gradient: Tensor, factor: float) -> None:
        """Adds `factor` times this rank's gradient of one backward."""
        self.send(gradient, factor)
        self.arrive()

    def send(self, gradient: Tensor, factor: float) -> None:
        dense, reduction = self._layout.dense(gradient), self._connection.reduction
        if self.backward.round is not None:
            self.backward.round.add(self, dense, factor)
        elif reduction is not None:
            reduction.take(self, dense.as_strided((self._layout.elements,), (1,)), factor)
        elif self._is_cuda:
            self.backward.add(self.host, dense, factor, self.is_present)
        else:
            self.host.add(dense, factor)

    def add_use(self, gradient: Tensor, factor: float, is_later: bool) -> None:
        """`add` for one use of a tied weight, whose gradient autograd may still need."""
        if self.backward.round is None:
            return self.add(gradient, factor)
        self.backward.round.add_use(self, self._layout.dense(gradient), factor, is_later)
        return self.arrive()

    def arrive(self) -> None:
        """Shows values that the host has been given."""
        self.is_present, self._loss_scale = True, self.backward.loss_scale
        if self._link is None or self.parameter.grad is None:
            self.show_placeholder()
        if self.assigned is not None:
            self._share_with_assigned()

    def copy_if_kept(self) -> Source | None:
        """Empties `.grad`, and copies the values if the user still refers to them. This is the part
        of `consume` that can fail, and `show_placeholder` undoes it."""
        parameter = self.parameter
        shown, parameter.grad = [parameter.grad], None
        if self.is_placeholder(shown[0]) and internals.is_untouched(shown, "offramp_link"):
            self._link, vars(parameter)[_IDLE] = None, shown[0]
        del shown
        if self._link is None or self._link() is None:
            return None
        return self.host.keep(self.read())

    def consume(self, kept: Source | None) -> None:
        """Hears that the engine has used or dropped it. `kept` is from `copy_if_kept`."""
        self.drop_placeholder(kept)
        self.is_present = self.has_counted = self.host.has_additions = False

    def end_round(self, used: bool) -> None:
        """Hears whether any rank had a gradient in a backward that has been reduced."""
        self.backward.outbox.flush()  # Other ranks are about to read it.
        if used:
            self.backward.note_uncounted()
        if used and self.is_present:
            self._share_with_assigned()
        elif used:
            self.arrive()
        elif not self.is_present:
            self.host.clear()  # It only got zeros.

    def release(self, keep: bool) -> Tensor | None:
        """Stops managing the gradient. With `keep`, returns a tensor that still has its values."""
        gradient = self.parameter.grad if keep else None
        if keep:
            self._take_back_lent()
            self.consume(self.copy_if_kept())
        for name in (SHOWN_GRADIENT, _IDLE):
            vars(self.parameter).pop(name, None)
        return gradient

    def _refuse_field(self) -> None:
        if internals.backward_id() == -1:  # Or it is about to arrive.
            internals.set_grad_field(self.parameter, None)
            raise RuntimeError(
                f"C++ code has set the gradient of '{self.name}', as DistributedDataParallel does. "
                "Train the model without that wrapper: the engine reduces the gradients itself"
            )

    def _take_assigned(self, gradient: Tensor) -> None:
        was_converted, self._was_converted = self._was_converted and self.is_present, False
        if was_converted and torch.equal(gradient, self._layout.shaped(self.read())):
            return self.show_placeholder()  # There and back again is no edit.
        assigned = Assigned(gradient, "gradient", self.name)
        self.replace(gradient)
        self.assigned = assigned
        return None

    def _share_with_assigned(self) -> None:
        if self.assigned is not None and isinstance(self.parameter.grad, LazyTensor):
            self.assigned.share(self.parameter.grad)

    def _clear(self) -> None:
        if self.refuses_zeroing():
            self.show_placeholder()
        else:
            kept = self.copy_if_kept()
            self.host.clear()
            self.consume(kept)

    # The placeholder, and what the gate asks about it.

    def show_placeholder(self) -> None:
        parameter, link = self.parameter, self._link and self._link()
        idle = None if link else vars(parameter).pop(_IDLE, None)
        link = link or (self._new_link() if idle is None else idle.offramp_link)
        self._link = weakref.ref(link)
        if not self.is_converted:
            vars(parameter)[SHOWN_GRADIENT] = link.tensor(self._layout) if idle is None else idle

    def drop_placeholder(self, kept: Source | None) -> None:
        if self._link is not None and kept is not None:
            freeze(self._link, lambda: kept)
        self._link = self._written = self._lent = self.assigned = None
        self.edits, self.factor, self.script_factor = 0, 1.0, 1.0

    def is_placeholder(self, gradient: Tensor | None) -> bool:
        return (
            isinstance(gradient, LazyTensor)
            and self._link is not None
            and gradient.offramp_link is self._link()
            and gradient.stride() == self._layout.strides
        )

    def refuses_zeroing(self) -> bool:
        return self.has_counted and not self.backward.has_uncounted

    def stands_for(self, tensor: LazyTensor) -> bool:
        return not self.is_orphan and tensor is self.parameter.grad

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        tensor.check_assignable(value)
        if (value.dtype, value.device) != (tensor.dtype, tensor.device):
            self._was_converted = True
            kept = park(self._layout.copy(value, value.device, value.dtype), self.host.memory)
            link = Link(kept, value.dtype, value.device, self._layout.elements)
            return tensor.relink(link.tensor(self._layout))
        # An earlier `.grad.data` keeps the old values, and this very tensor gets the new ones.
        self.replace(value)
        assert isinstance(self.parameter.grad, LazyTensor)
        tensor.offramp_link = self.parameter.grad.offramp_link
        self.assigned = Assigned(value, "gradient", self.name)
        return None


def sum_of_squares(
    gradients: Iterable[Gradient], factor_of: Callable[[Gradient], float] = lambda one: one.factor
) -> float:
    """Of gradients that are summed, as the script sees them. It reads none of their values."""
    by_engine: dict[Backward, list[Gradient]] = {}
    for gradient in gradients:
        by_engine.setdefault(gradient.backward, []).append(gradient)
    total = 0.0
    for backward, own in by_engine.items():
        for gradient in own:
            gradient.host.send_back()
        squares = backward.squares()
        for gradient in own:
            factor = factor_of(gradient) / gradient._loss_scale
            total += squares[gradient._index] * factor * factor
    return total
