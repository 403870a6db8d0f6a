"""One parameter's gradient: it leaves for the host during backward, and `.grad` stands for it."""

import threading
import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offramp import _torch_internals as internals
from offramp._gate import LazyTensor, Link, Snapshot, Source, freeze
from offramp._host_memory import HostMemory
from offramp._log import warn
from offramp._off_device import on_device
from offramp._ranks import Ranks, Request
from offramp._shared import ParameterSource, Shared
from offramp._tensors import DTYPE_NAMES, Layout, same_bits, span


class GradientSlot(ParameterSource):
    """The user may set `.grad` at any time; `reconcile` catches up before it matters."""

    def __init__(
        self, shared: Shared, index: int, parameter: Tensor, layout: Layout, host_dtype: torch.dtype
    ) -> None:
        super().__init__(shared, index, parameter, layout, parameter.dtype)
        self.host_dtype, self.elements = host_dtype, layout.elements
        self._edits = 0
        #: A copy for those who keep `.grad` past the step, made before the step begins.
        self._kept: Source | None = None
        #: Set while the host holds a gradient. Weak, to tell whether the user kept a reference.
        self._link: weakref.ref[Link] | None = None
        self._loss_scale = 1.0
        #: Whether it holds micro-batches that `engine.step()` has counted, and others.
        self._has_counted = self._has_uncounted = False
        self._placeholder_set_aside: Tensor | None = None
        self._node_hook: RemovableHandle | None = None
        self._arriving_on_thread: int | None = None
        #: A copy that was handed out as raw memory, and its values at that time.
        self._raw: tuple[Tensor, Tensor] | None = None
        self._before_write: tuple[Tensor, Tensor] | None = None
        self._hooks = [
            parameter.register_hook(self._before_accumulate),
            parameter.register_post_accumulate_grad_hook(self._after_accumulate),
        ]
        internals.run_hook_first(parameter, self._hooks[1])  # So that the user's see the sum.

    @property
    def is_present(self) -> bool:
        return self._link is not None

    @property
    def history(self) -> int:
        """Equal on all ranks if they have done the same to this gradient."""
        return self.is_present * (1 + self._edits)

    @property
    def has_counted(self) -> bool:
        return self._has_counted

    @property
    def has_uncounted(self) -> bool:
        return self._has_uncounted

    def reconcile(self) -> None:
        """Makes the host gradient what the user has left in `.grad`."""
        self._finish_arrival()
        gradient = self._parameter.grad
        if gradient is None:
            self._clear()
        elif not self._is_placeholder(gradient):
            self.replace(gradient)
        self._take_back_raw()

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
        self._overwrite(flat, self._shared.loss_scale)
        self._note_arrival()

    def count(self) -> None:
        """Marks what has arrived as a counted part of the accumulation window."""
        self._has_counted, self._has_uncounted = self.is_present, False

    def adopt_restored(self) -> None:
        """Shows counted micro-batches that a checkpoint has given the engine."""
        self._note_arrival()
        self.count()

    def let_go(self) -> None:
        """Empties `.grad`. A reference that the user kept gets a copy of the values."""
        self._parameter.grad = None
        if self._link is not None:
            freeze(self._link, lambda: self._kept or self._snapshot())
        self._link = self._kept = self._raw = None
        self._edits = 0

    def prepare_to_consume(self) -> None:
        """Does the part of `consume` that can fail. `keep_after_all` undoes it."""
        self._parameter.grad = None
        if self._link is not None and self._link() is not None:
            self._kept = self._snapshot()

    def keep_after_all(self) -> None:
        self._kept = None
        self._show_placeholder()

    def consume(self) -> None:
        self.let_go()
        self.count()

    def release(self, keep: bool) -> Tensor | None:
        """Stops managing the gradient. With `keep`, returns a tensor that still has its values."""
        for hook in self._hooks:
            hook.remove()
        gradient = self._parameter.grad if keep else None
        if keep:
            self._take_back_raw()
            self.let_go()
        self._parameter.grad = None
        return gradient

    def push(self, shard: Tensor, scale: float = 1.0) -> None:
        """Adds to this rank's shard."""
        self._shared.native.push_gradient(self._index, span(shard), DTYPE_NAMES[shard.dtype], scale)

    def end_round(self, used: bool) -> None:
        """Hears whether any rank had a gradient in a backward that has been reduced."""
        if used and not self.is_present:
            self._note_arrival()
        elif not self.is_present:
            self._shared.native.clear_gradient(self._index)  # It only got zeros.
        self._has_uncounted |= used

    def gather(self) -> Tensor:
        return self._shared.ranks.gather(self._fetch_shard(), self.elements)

    def full_precision(self) -> Tensor:
        return self._layout.shaped(self._fetch().float() / self._loss_scale)

    def read(self) -> Tensor:
        return self._visible(self._fetch()) if self._raw is None else self._raw[0]

    def expose(self, raw: bool = False) -> Tensor:
        if raw and self._raw is None:
            flat = self.begin_write(only_scales=False)
            self._raw = flat, flat.clone()
        return self.read()

    def begin_write(self, only_scales: bool) -> Tensor:
        self._take_back_raw()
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
        self._overwrite(flat, 1.0)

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
        tensor.check_assignable(value)
        # An earlier `.grad.data` keeps the old values, and this very tensor gets the new ones.
        self.replace(value)
        assert isinstance(self._parameter.grad, LazyTensor)
        tensor.offramp_link = self._parameter.grad.offramp_link
        return None

    def _take_back_raw(self) -> None:
        if self._raw is not None:
            (flat, before), self._raw = self._raw, None
            if not same_bits(flat, before):
                self.end_write(flat)

    def _overwrite(self, flat: Tensor, scale: float) -> None:
        self._shared.native.clear_gradient(self._index)
        self.push(flat[self._shared.ranks.shard(self.elements)], scale)
        self._shared.native.wait_gradients()
        self._edits += 1

    def _fetch(self) -> Tensor:
        self._shared.ranks.meet(Request.GRADIENT, self._index)
        return self.gather()

    def _fetch_shard(self) -> Tensor:
        length = self._shared.ranks.shard_length(self.elements)
        shard = torch.empty(length, dtype=self.host_dtype, device=self._shared.device)
        self._shared.native.fetch_gradient(self._index, span(shard))
        return shard

    def _snapshot(self) -> Source:
        ranks, device, memory = self._shared.ranks, self._shared.device, self._shared.memory
        shard = memory.copy(self._visible(self._fetch_shard()))
        if ranks.size == 1:
            return on_device(Snapshot(shard), device, memory)
        return on_device(
            _KeptShard(shard, ranks, self._index, self.elements, memory), device, memory
        )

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

    def _note_arrival(self) -> None:
        self._loss_scale, self._has_uncounted = self._shared.loss_scale, True
        self._show_placeholder()

    def _before_accumulate(self, _: Tensor) -> None:
        node, reduction = internals.running_accumulator(self._parameter), self._shared.reduction
        if self._arriving_on_thread not in (None, threading.get_ident()):
            raise RuntimeError(
                "two threads cannot run backward through one managed parameter at once"
            )
        if reduction is None:
            self.reconcile()
        elif node is not None:
            self._finish_arrival()
            if self.is_present and self._parameter.grad is None:
                reduction.finish()  # Cleared since, so an open round is of a backward that raised.
            reduction.begin()
        self._arriving_on_thread = None if node is None else threading.get_ident()
        if self.is_present and node is not None:
            # On the node, so that it runs after the user's own hooks, which may read `.grad`.
            self._node_hook = node.register_prehook(self._set_placeholder_aside)

    def _set_placeholder_aside(self, _: object) -> None:
        # Autograd now stores the new gradient as it is, and the host does the adding.
        self._placeholder_set_aside, self._parameter.grad = self._parameter.grad, None

    def _after_accumulate(self, _: Tensor) -> None:
        gradient = self._parameter.grad
        if gradient is not None and not self._is_placeholder(gradient):
            dense, factor = self._layout.dense(gradient), self._shared.missing_factor()
            if self._shared.reduction is None:
                self.push(dense, factor)
            else:
                self._shared.reduction.take(self, dense.as_strided((self.elements,), (1,)), factor)
            self._note_arrival()
            del dense
        del gradient
        self._finish_arrival()
        self._shared.pace_backward()

    def _finish_arrival(self) -> None:
        """Undoes `_before_accumulate`, also after a backward that raised half-way through it."""
        self._arriving_on_thread = None
        if self._node_hook is not None:
            self._node_hook.remove()
            self._node_hook = None
        if self._placeholder_set_aside is not None:
            self._parameter.grad, self._placeholder_set_aside = self._placeholder_set_aside, None


class _KeptShard(Snapshot):
    """One rank's part of a gradient that the user kept. They are joined if it is used."""

    def __init__(
        self, shard: Tensor, ranks: Ranks, index: int, elements: int, memory: HostMemory
    ) -> None:
        super().__init__(shard)
        self._ranks, self._index, self._elements = ranks, index, elements
        self._memory, self._is_whole = memory, False

    def read(self) -> Tensor:
        if not self._is_whole:
            self._ranks.meet(Request.KEPT_GRADIENT, self._index)
            whole = self._ranks.gather(self._flat, self._elements)
            self._flat, self._is_whole = self._memory.copy(whole), True
        return self._flat
