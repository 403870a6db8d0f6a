"""One parameter's gradient: it leaves for the host during backward, and `.grad` stands for it."""

import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offramp import _torch_internals as internals
from offramp._gate import LazyTensor, Link, freeze
from offramp._log import warn
from offramp._shared import ParameterSource, Shared
from offramp._tensors import DTYPE_NAMES, Layout, span


class GradientSlot(ParameterSource):
    """The user may set `.grad` at any time; `reconcile` catches up before it matters."""

    def __init__(
        self, shared: Shared, index: int, parameter: Tensor, layout: Layout, host_dtype: torch.dtype
    ) -> None:
        super().__init__(shared, index, parameter, layout, parameter.dtype)
        self._host_dtype = host_dtype
        #: Set while the host holds a gradient. Weak, to tell whether the user kept a reference.
        self._link: weakref.ref[Link] | None = None
        self._loss_scale = 1.0
        #: Whether it holds micro-batches that `engine.step()` has counted, and others.
        self._has_counted = self._has_uncounted = False
        self._placeholder_set_aside: Tensor | None = None
        self._node_hook: RemovableHandle | None = None
        self._before_write: tuple[Tensor, Tensor] | None = None
        self._hooks = [
            parameter.register_hook(self._before_accumulate),
            parameter.register_post_accumulate_grad_hook(self._after_accumulate),
        ]

    @property
    def is_present(self) -> bool:
        return self._link is not None

    def reconcile(self) -> None:
        """Makes the host gradient what the user has left in `.grad`."""
        self._finish_arrival()
        gradient = self._parameter.grad
        if gradient is None:
            self._clear()
        elif not self._is_placeholder(gradient):
            self.replace(gradient)

    def zero(self, set_to_none: bool) -> None:
        self._finish_arrival()
        if set_to_none:
            self._parameter.grad = None
            self._clear()
        elif self._parameter.grad is not None:
            self._parameter.grad.detach().zero_()

    def replace(self, gradient: Tensor) -> None:
        """Sets the host gradient to unscaled values."""
        # Copied, because its owner may go on to change it while it is on its way.
        flat = self._layout.copy(gradient.to_dense(), self._shared.device, gradient.dtype)
        del gradient
        self.let_go()
        self._shared.native.clear_gradient(self._index)
        self._receive(flat, self._shared.loss_scale)
        self._shared.native.wait_gradients()

    def count(self) -> None:
        """Marks what has arrived as a counted part of the accumulation window."""
        self._has_counted, self._has_uncounted = self.is_present, False

    def let_go(self) -> None:
        """Empties `.grad`. A reference that the user kept gets a copy of the values."""
        link, self._link = self._link, None
        self._parameter.grad = None
        if link is not None:
            freeze(link, self.read)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def full_precision(self) -> Tensor:
        return self._layout.shaped(self._fetch().float() / self._loss_scale)

    def read(self) -> Tensor:
        return self._visible(self._fetch())

    def begin_write(self, only_scales: bool) -> Tensor:
        stored = self._fetch()
        visible = stored if only_scales else self._visible(stored)
        self._before_write = None if visible is stored else (stored, visible.clone())
        return visible

    def end_write(self, flat: Tensor) -> None:
        if self._before_write is not None:
            # What the user left alone keeps the precision that `.grad` could not show.
            (stored, before), self._before_write = self._before_write, None
            untouched = (flat == before) & (flat != 0)
            flat = torch.where(untouched, stored.float(), flat.float() * self._loss_scale)
        native = self._shared.native
        native.clear_gradient(self._index)
        native.push_gradient(self._index, span(flat), DTYPE_NAMES[flat.dtype], 1.0)
        native.wait_gradients()

    def refuses_zeroing(self) -> bool:
        if self._has_counted and self._has_uncounted and not self._shared.warned_of_partial_window:
            self._shared.warned_of_partial_window = True
            warn(
                "zero_grad() came between a backward and its engine.step(), inside an accumulation "
                "window. That backward is already added to the counted micro-batches, so all of "
                "them are kept. Call zero_grad() before backward, or not at all"
            )
        return self._has_counted

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        if tensor is not self._parameter.grad:
            return super().assign(tensor, value)
        # An earlier `.grad.data` keeps the old values, and this very tensor gets the new ones.
        self.replace(value)
        assert isinstance(self._parameter.grad, LazyTensor)
        tensor.offramp_link = self._parameter.grad.offramp_link
        return None

    def _fetch(self) -> Tensor:
        flat = torch.empty(
            self._layout.elements, dtype=self._host_dtype, device=self._shared.device
        )
        self._shared.native.fetch_gradient(self._index, span(flat))
        return flat

    def _visible(self, stored: Tensor) -> Tensor:
        unscaled = stored if self._loss_scale == 1 else stored.float() / self._loss_scale
        return unscaled.to(self._dtype)

    def _is_placeholder(self, gradient: Tensor) -> bool:
        return (
            isinstance(gradient, LazyTensor)
            and self._link is not None
            and gradient.offramp_link is self._link()
            and gradient.stride() == self._layout.strides
        )

    def _show_placeholder(self) -> None:
        link = self._link() if self._link else None
        link = link or self._new_link()
        self._link = weakref.ref(link)
        self._parameter.grad = link.tensor(self._layout)

    def _clear(self) -> None:
        if self.refuses_zeroing():
            self._show_placeholder()
            return
        if self.is_present:
            self.let_go()
        # Even if none seems present: Ctrl-C can come between a push and its placeholder.
        self._shared.native.clear_gradient(self._index)

    def _receive(self, dense: Tensor, scale: float) -> None:
        self._shared.native.push_gradient(self._index, span(dense), DTYPE_NAMES[dense.dtype], scale)
        self._loss_scale, self._has_uncounted = self._shared.loss_scale, True
        self._show_placeholder()

    def _before_accumulate(self, _: Tensor) -> None:
        self.reconcile()
        if self.is_present and (node := internals.running_accumulator(self._parameter)):
            # On the node, so that it runs after the user's own hooks, which may read `.grad`.
            self._node_hook = node.register_prehook(self._set_placeholder_aside)

    def _set_placeholder_aside(self, _: object) -> None:
        # Autograd now stores the new gradient as it is, and the host does the adding.
        self._placeholder_set_aside, self._parameter.grad = self._parameter.grad, None

    def _after_accumulate(self, _: Tensor) -> None:
        gradient = self._parameter.grad
        if gradient is not None and not self._is_placeholder(gradient):
            self._receive(self._layout.dense(gradient), self._shared.missing_factor())
        del gradient
        self._finish_arrival()
        self._shared.pace_backward()

    def _finish_arrival(self) -> None:
        """Undoes `_before_accumulate`, also after a backward that raised half-way through it."""
        if self._node_hook is not None:
            self._node_hook.remove()
            self._node_hook = None
        if self._placeholder_set_aside is not None:
            self._parameter.grad, self._placeholder_set_aside = self._placeholder_set_aside, None
