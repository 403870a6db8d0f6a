"""One parameter's gradient: it leaves for the host during backward, and `.grad` stands for it.

A gradient's states are those of `Holds`, and only four events move it:

    arrive    a backward, or the user, gives values    NOTHING -> FRESH, COUNTED -> BOTH
    count     `engine.step()` inside a window          FRESH, BOTH -> COUNTED
    clear     `.grad = None`, as by `zero_grad()`      any -> NOTHING, but counted ones refuse
                                                       until another backward has come
    consume   the update, or a load                    any -> NOTHING

In every state but NOTHING, `.grad` is a *placeholder*, a lazy tensor with this as its source.
PyTorch lets the user assign `.grad` unseen, so `reconcile` turns what it finds there into `arrive`
or `clear` before anything depends on the state. A placeholder that the user keeps past `clear` or
`consume` gets values of its own.

Two short cycles run beside that. `_Arrival` takes the placeholder out of autograd's way, and
`_Access` says who has a copy of the values on the device that may come back changed.
"""

import threading
import weakref
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offramp._base import torch_internals as internals
from offramp._base.tensors import Layout, same_bits
from offramp._gate.followers import Assigned
from offramp._gate.lazy import LazyTensor, Link, Source, freeze
from offramp._gate.off_device import park
from offramp._params.backward import Backward
from offramp._params.connection import ParameterSource
from offramp._params.converted import refusal
from offramp._params.sharded import HostGradient


class Holds(Enum):
    NOTHING = auto()
    #: Only backwards since the last `engine.step()`.
    FRESH = auto()
    #: Only micro-batches that `engine.step()` has counted into the open window.
    COUNTED = auto()
    #: Fresh ones added to counted ones, which cannot be taken apart again.
    BOTH = auto()

    def after_arrival(self) -> "Holds":
        return Holds.BOTH if self.has_counted else Holds.FRESH

    def after_counting(self) -> "Holds":
        return self if self is Holds.NOTHING else Holds.COUNTED

    @property
    def has_counted(self) -> bool:
        return self is Holds.COUNTED or self is Holds.BOTH


class _Access(Enum):
    #: From `begin_write` to `end_write`.
    OPERATOR = auto()
    #: From `expose` until the next `reconcile` or write, which compares the copy with `before`.
    RAW_POINTER = auto()


class _Copy(NamedTuple):
    access: _Access
    #: What the user sees: without the loss scale, and in the parameter's type.
    visible: Tensor
    stored: Tensor
    #: `visible` as it was handed out, wherever that is compared with.
    before: Tensor


class _Arrival(NamedTuple):
    """From a parameter's hook until autograd has stored its gradient, or has raised."""

    thread: int
    node_hook: RemovableHandle | None = None
    placeholder_set_aside: Tensor | None = None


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


class Gradient(ParameterSource):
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
        self._backward, self.host, self._name = backward, host, name
        self.assigned: Assigned | None = None
        self.holds = Holds.NOTHING
        #: The placeholder's. Weak, to tell whether the user kept a reference.
        self._link: weakref.ref[Link] | None = None
        self._loss_scale = 1.0
        #: A factor that the values count as having, although the host's do not.
        self.clip = 1.0
        backward.parameters[id(parameter)] = parameter
        self._edits, self._was_converted = 0, False
        self._arrival: _Arrival | None = None
        self._copy: _Copy | None = None
        with internals.taking_hooks(parameter):
            self._hooks = [
                parameter.register_hook(self._before_accumulate),
                parameter.register_post_accumulate_grad_hook(self._after_accumulate),
            ]
        internals.run_hook_first(parameter, self._hooks[1])  # So that the user's see the sum.

    @property
    def is_present(self) -> bool:
        return self.holds is not Holds.NOTHING

    @property
    def history(self) -> int:
        """Equal on all ranks if they have done the same to this gradient."""
        return self.is_present * (1 + self._edits)

    # The events.

    def reconcile(self) -> None:
        """Makes the host gradient what the user has left in `.grad`."""
        self._finish_arrival()
        gradient = self.parameter.grad
        if gradient is None:
            self._clear()
        elif not self._is_placeholder(gradient) and not self.is_converted:
            self._take_assigned(gradient)
        self._take_back_raw()

    def zero(self, set_to_none: bool) -> None:
        self._finish_arrival()
        if set_to_none:
            self.parameter.grad = None
            self._clear()
        elif self.parameter.grad is not None:
            if self.parameter.grad.grad_fn is not None:
                self.parameter.grad.detach_()
            self.parameter.grad.detach().zero_()

    def replace(self, gradient: Tensor) -> None:
        """Sets the host gradient to unscaled values."""
        # Copied, because its owner may go on to change it while it is on its way.
        flat = self._layout.copy(gradient.to_dense(), self._connection.device, gradient.dtype)
        del gradient
        self._drop_placeholder(self.copy_if_kept())
        self._overwrite(flat, self._backward.loss_scale)
        self.arrive()

    def add(self, gradient: Tensor, factor: float) -> None:
        """Adds `factor` times this rank's gradient of one backward."""
        dense, reduction = self._layout.dense(gradient), self._backward.reduction
        if reduction is None:
            self._backward.add(self.host, dense, factor, self.is_present)
        else:
            reduction.take(self, dense.as_strided((self._layout.elements,), (1,)), factor)
        self.arrive()

    def arrive(self) -> None:
        """Shows values that the host has been given."""
        self.holds, self._loss_scale = self.holds.after_arrival(), self._backward.loss_scale
        self.show_placeholder()
        self._share_with_assigned()

    def note_edit(self) -> None:
        self._edits += 1

    def clip_by(self, factor: float) -> None:
        if self.is_present and factor != 1:
            self.clip, self._edits = self.clip * factor, self._edits + 1
        if not self.clip:  # No edit could be divided by it.
            self.apply_clip()

    def apply_clip(self) -> None:
        if self.clip != 1:
            self._take_back_raw()
            self.host.scale(self.clip)
            self.clip = 1.0

    def count(self) -> None:
        self.holds = self.holds.after_counting()

    def copy_if_kept(self) -> Source | None:
        """Empties `.grad`, and copies the values if the user still refers to them. This is the part
        of `consume` that can fail, and `show_placeholder` undoes it."""
        self.parameter.grad = None
        if self._link is None or self._link() is None:
            return None
        return self.host.keep(self.read())

    def consume(self, kept: Source | None) -> None:
        """`kept` is from `copy_if_kept`."""
        self._drop_placeholder(kept)
        self.holds = Holds.NOTHING

    def end_round(self, used: bool) -> None:
        """Hears whether any rank had a gradient in a backward that has been reduced."""
        if used:
            self._backward.note_uncounted()
        if used and self.is_present:
            self.holds = self.holds.after_arrival()
            self._share_with_assigned()
        elif used:
            self.arrive()
        elif not self.is_present:
            self.host.clear()  # It only got zeros.

    def release(self, keep: bool) -> Tensor | None:
        """Stops managing the gradient. With `keep`, returns a tensor that still has its values."""
        for hook in self._hooks:
            hook.remove()
        gradient = self.parameter.grad if keep else None
        if keep:
            self._take_back_raw()
            self.consume(self.copy_if_kept())
        self.parameter.grad = None
        return gradient

    def _take_assigned(self, gradient: Tensor) -> None:
        was_converted, self._was_converted = self._was_converted and self.is_present, False
        if was_converted and torch.equal(gradient, self._layout.shaped(self.read())):
            return self.show_placeholder()  # There and back again is no edit.
        assigned = Assigned(gradient, "gradient", self._name)
        self.replace(gradient)
        self.assigned = assigned
        return None

    def _share_with_assigned(self) -> None:
        if self.assigned is not None and isinstance(self.parameter.grad, LazyTensor):
            self.assigned.share(self.parameter.grad)

    def _clear(self) -> None:
        if self.refuses_zeroing():
            self.show_placeholder()
            return
        if self.is_present:
            self.consume(self.copy_if_kept())
        # Even if none seems present: Ctrl-C can come between a push and its placeholder.
        self.host.clear()

    # The placeholder, and what the gate asks of its source.

    def show_placeholder(self) -> None:
        link = self._link() if self._link else None
        link = link or self._new_link()
        self._link = weakref.ref(link)
        if not self.is_converted:
            self.parameter.grad = link.tensor(self._layout)

    def full_precision(self) -> Tensor:
        return self._layout.shaped(self.host.read().float() / self._divisor)

    def read(self) -> Tensor:
        lent = self._lent()
        return self._visible(self.host.read()) if lent is None else lent.visible

    def expose(self, raw: bool = False) -> Tensor:
        if raw and self._lent() is None:
            visible = self._visible(stored := self.host.read())
            self._copy = _Copy(_Access.RAW_POINTER, visible, stored, visible.clone())
        return self.read()

    def begin_write(self, only_scales: bool) -> Tensor:
        self._take_back_raw()
        stored = self.host.read()
        visible = stored if only_scales else self._visible(stored)
        before = visible if visible is stored else visible.clone()
        self._copy = _Copy(_Access.OPERATOR, visible, stored, before)
        return visible

    def end_write(self, flat: Tensor) -> None:
        copy, self._copy = self._copy, None
        if copy is not None and copy.visible is not copy.stored:
            # What the user left alone keeps the precision that `.grad` could not show.
            untouched = (flat == copy.before) & (flat != 0)
            flat = torch.where(untouched, copy.stored.float(), flat.float() * self._divisor)
        self._overwrite(flat, 1.0)

    def defer(self, method: str, factors: list[Any]) -> bool:
        self._take_back_raw()
        self._edits += (is_deferred := self.host.defer(method, factors))
        return is_deferred

    def refuses_zeroing(self) -> bool:
        return self.holds.has_counted and not self._backward.has_uncounted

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
        self.assigned = Assigned(value, "gradient", self._name)
        return None

    def _drop_placeholder(self, kept: Source | None) -> None:
        if self._link is not None and kept is not None:
            freeze(self._link, lambda: kept)
        self._link, self._copy, self._edits, self.assigned = None, None, 0, None
        self.clip = 1.0

    def _lent(self) -> _Copy | None:
        copy = self._copy
        return copy if copy is not None and copy.access is _Access.RAW_POINTER else None

    def _take_back_raw(self) -> None:
        if (lent := self._lent()) is not None:
            if not same_bits(lent.visible, lent.before):
                self.end_write(lent.visible)
            self._copy = None

    def _overwrite(self, flat: Tensor, scale: float) -> None:
        self.host.overwrite(flat, scale)
        self._edits += 1

    @property
    def _divisor(self) -> float:
        return self._loss_scale / self.clip

    def _visible(self, stored: Tensor) -> Tensor:
        unscaled = stored if self._divisor == 1 else stored.float() / self._divisor
        return unscaled.to(self.dtype)

    def _is_placeholder(self, gradient: Tensor) -> bool:
        return (
            isinstance(gradient, LazyTensor)
            and self._link is not None
            and gradient.offramp_link is self._link()
            and gradient.stride() == self._layout.strides
        )

    # Autograd's hooks.

    @internals.left_uncompiled
    def _before_accumulate(self, _: Tensor) -> None:
        node, reduction = internals.running_accumulator(self.parameter), self._backward.reduction
        if self._arrival is not None and self._arrival.thread != threading.get_ident():
            raise RuntimeError(
                "two threads cannot run backward through one managed parameter at once"
            )
        if node is not None and self.is_converted:
            raise refusal(self._name, self.parameter, self.dtype, self._connection.device)
        if reduction is None:
            self.reconcile()
            self.apply_clip()
        elif node is not None:
            self._finish_arrival()
            if self.is_present and self.parameter.grad is None:
                reduction.finish()  # Cleared since, so an open round is of a backward that raised.
            reduction.begin()
        if node is None:
            self._finish_arrival()
            return
        # On the node, so that it runs after the user's own hooks, which may read `.grad`.
        hook = node.register_prehook(self._set_placeholder_aside) if self.is_present else None
        self._arrival = _Arrival(threading.get_ident(), hook)

    @internals.left_uncompiled
    def _set_placeholder_aside(self, _: object) -> None:
        # Autograd now stores the new gradient as it is, and the host does the adding.
        if self._arrival is not None:
            self._arrival = self._arrival._replace(placeholder_set_aside=self.parameter.grad)
            self.parameter.grad = None

    @internals.left_uncompiled
    def _after_accumulate(self, _: Tensor) -> None:
        gradient = self.parameter.grad
        if gradient is not None and not self._is_placeholder(gradient):
            factor = self._backward.missing_factor()
            if torch.is_grad_enabled():
                self._add_in_graph(gradient, factor)
            else:
                self.add(gradient, factor)
        del gradient
        self._finish_arrival()
        self._backward.pace()

    def _add_in_graph(self, gradient: Tensor, factor: float) -> None:
        """Under `create_graph=True`, where PyTorch leaves the earlier `.grad` as it is."""
        self.parameter.grad = None
        self._finish_arrival()
        earlier = self.parameter.grad
        if earlier is not None and self._backward.reduction is None:
            self._drop_placeholder(self.copy_if_kept())
        elif earlier is not None:  # It cannot be read now, so a graph that needs it must refuse.
            torch.autograd.graph.increment_version(earlier)
        self.add(gradient, factor)
        visible_factor = factor / self._loss_scale
        self.parameter.grad = _InGraph.apply(
            [self.parameter.grad], earlier, gradient, visible_factor
        )

    def _finish_arrival(self) -> None:
        """Undoes `_before_accumulate`, also after a backward that raised half-way through it."""
        arrival, self._arrival = self._arrival, None
        if arrival is not None and arrival.node_hook is not None:
            arrival.node_hook.remove()
        if arrival is not None and arrival.placeholder_set_aside is not None:
            self.parameter.grad = arrival.placeholder_set_aside
