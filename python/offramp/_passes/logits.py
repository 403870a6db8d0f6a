"""Logits that have no memory until something reads them.

They are behind the gate, and in the graph like any other tensor. Views, casts, and the arithmetic
that scales or caps them are only noted. `cross_entropy` then runs the head, those steps and the
loss a chunk at a time, so no model's forward and no loss function has to be replaced. Any other
use computes them whole, and its gradient reaches the head through their own place in the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from offramp._base import hook_internals
from offramp._base import torch_internals as internals
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout
from offramp._gate.lazy import LazyTensor, Link, Source
from offramp._passes.chunks import Chunks, Sequel

aten = torch.ops.aten
_Step = Callable[[Tensor], Tensor]
#: With numbers for their other arguments, they treat each logit alone.
_STEPS = {aten.mul, aten.div, aten.tanh, aten.clone, aten._to_copy}
_WATCHERS = (Tensor.register_hook, Tensor.retain_grad)


class Head:
    """One call of a model's head."""

    def __init__(
        self, module: nn.Module, hidden: Tensor, chunk_bytes: int, on_read: Callable[[], None]
    ) -> None:
        self._shape, self._tokens = hidden.shape[:-1], hidden.reshape(-1, hidden.shape[-1])
        self._chunks, self.on_read = Chunks(module, self._tokens, chunk_bytes), on_read
        self.count, self.device = len(self._tokens), hidden.device
        weights = map(internals.parameter_of, module.parameters())
        #: What the logits come from, by id, with the version that it had.
        self._versions = {
            id(one): (one, internals.writes_to(one)) for one in (self._tokens, *weights)
        }
        #: Whether a hook waits for the logits' gradient, and whether a loss has gone past them.
        self.is_watched = self.is_bypassed = False

    def logits(self) -> Tensor:
        sample = self._chunks.sample(self._tokens)
        self.words = sample.shape[-1]
        logits = _Values(self, None, ()).tensor((*self._shape, self.words), sample.dtype)
        logits = self._chunks.attach(logits, self._tokens)
        if logits.grad_fn is not None:
            logits.grad_fn.metadata[Head] = id(self)  # type: ignore[index]
        return logits

    def keep_weights(self, changing: set[int], memory: HostMemory) -> None:
        """A script may read the logits after the step. `changing` has the ids of parameters."""
        for key in changing & self._versions.keys():
            weight, version = self._versions[key]
            if internals.writes_to(weight) == version:
                self._chunks.old_weights[key] = Layout(weight).shaped(memory.copy(weight))
                del self._versions[key]

    def run(self, sequel: Sequel, has_gradients: bool) -> Tensor:
        if any(internals.writes_to(one) != version for one, version in self._versions.values()):
            raise RuntimeError(
                "these logits were too large to be kept, and the head's weights or its input have "
                "been written since the forward. Read or clone the logits before that write"
            )
        with torch.set_grad_enabled(has_gradients):
            return self._chunks.run(self._tokens, sequel)

    def watch(self) -> None:
        """Hears that something wants the logits' gradient."""
        if self.is_bypassed:
            raise RuntimeError(
                "the loss took these logits in chunks, so they get no gradient of their own. "
                "Call retain_grad() on them before the loss is computed, as in a hook on the head"
            )
        self.is_watched = True

    def leads_to(self, node: Any) -> bool:
        """Whether only PyTorch's own nodes lie between the head's and this one."""
        while node is not None and not isinstance(node, BackwardCFunction):
            node = node.next_functions[0][0] if node.next_functions else None
        is_own = node is not None and node.metadata.get(Head) == id(self)
        return is_own and not self._chunks.old_weights


class _Values(Source):
    """Some rows of a head's output, after some steps. None stands for all rows, in their order."""

    def __init__(self, head: Head, rows: Tensor | None, steps: tuple[_Step, ...]) -> None:
        self.head, self.rows, self.steps = head, rows, steps
        self.flat: Tensor | None = None

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        meta = torch.empty(shape, device="meta")
        return _Link(self, dtype, self.head.device, meta.numel()).tensor(Layout(meta))

    def read(self) -> Tensor:
        if self.flat is None:
            self.head.on_read()
            self.flat = self.for_each_row(lambda logits, _: logits).view(-1)
        return self.flat

    def for_each_row(self, reduce: Sequel, has_gradients: bool = False) -> Tensor:
        """All rows are computed, so that a dropout in the head always has the same masks."""
        results = self.head.run(partial(_after_steps, self.steps, reduce), has_gradients)
        return results if self.rows is None else results[self.rows.to(results.device)]


def _after_steps(steps: tuple[_Step, ...], reduce: Sequel, logits: Tensor, span: slice) -> Tensor:
    for step in steps:
        logits = step(logits)
    return reduce(logits, span)


class _Link(Link):
    def view(self, form: internals.Form, cls: type[LazyTensor] | None = None) -> LazyTensor:
        return super().view(form, Logits)


class Logits(LazyTensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with internals.without_torch_function():
            if function is functional.cross_entropy and (values := _unread(args[0])) is not None:
                loss = _cross_entropy(values, args[0], args[1], _Options(**kwargs))
                if loss is not None:
                    return loss
            elif function in _WATCHERS and isinstance(own := args[0].offramp_link.source, _Values):
                own.head.watch()
            elif function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
                inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
                for one in internals.leaves_of(inputs):
                    if isinstance(one, Logits) and isinstance(one.offramp_link.source, _Values):
                        one.offramp_link.source.head.watch()
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if packet is aten._unsafe_view:
            operator = aten.view.default
        elif (packet in _STEPS or packet is aten.argmax) and not internals.traits_of(
            operator
        ).written:
            first, *others = args
            values = _unread(first)
            if values is not None and not any(isinstance(one, Tensor) for one in others):
                if packet is not aten.argmax:
                    result = _noted(values, first, operator, others, kwargs)
                    if result is not None:
                        return result
                elif others in ([-1], [first.dim() - 1]) and not kwargs:
                    best = values.for_each_row(lambda logits, _: logits.argmax(-1))
                    return best.view(first.shape[:-1])
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _unread(tensor: Any) -> _Values | None:
    """Those of logits that have no values yet, and show whole rows, each of them once."""
    source = tensor.offramp_link.source if isinstance(tensor, Logits) else None
    if not isinstance(source, _Values) or source.flat is not None:
        return None
    head, (dtype, shape, strides, offset) = source.head, internals.form_of(tensor)
    steps = [stride for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    has_rows = len(shape) > 1 and (shape[-1], strides[-1]) == (head.words, 1) and all(steps)
    is_aligned = not any(one % head.words for one in (*steps, offset))
    if not (has_rows and is_aligned and dtype == tensor.offramp_link.dtype and tensor.numel()):
        return None
    if tensor.is_contiguous() and tensor.is_whole():
        return source
    rows = torch.arange(head.count, device="cpu") if source.rows is None else source.rows
    row_strides = [stride // head.words for stride in strides[:-1]]
    rows = rows.as_strided(shape[:-1], row_strides, offset // head.words).flatten().clone()
    return _Values(head, rows, source.steps) if len(rows.unique()) == len(rows) else None


def _noted(
    values: _Values, logits: Tensor, operator: Any, others: list[Any], options: dict[str, Any]
) -> Tensor | None:
    dtype = options.get("dtype") or logits.dtype
    if not dtype.is_floating_point or options.get("device") not in (None, logits.device):
        return None
    steps = (*values.steps, lambda chunk: operator(chunk, *others, **options))
    return _Values(values.head, values.rows, steps).tensor(logits.shape, dtype)


class _Options(NamedTuple):
    """Those of `cross_entropy`."""

    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


def _cross_entropy(
    values: _Values, logits: Tensor, target: Tensor, options: _Options
) -> Tensor | None:
    """None where it needs the whole logits, or where PyTorch is to refuse the arguments."""
    head, ignored, reduction = values.head, options.ignore_index, options.reduction
    has_gradients = torch.is_grad_enabled() and logits.requires_grad
    is_usual = (
        all(one is None for one in (options.weight, options.size_average, options.reduce))
        and reduction in ("mean", "sum", "none")
        and (target.shape, target.dtype) == (logits.shape[:-1], torch.int64)
        and (target.dim(), target.device) == (1, logits.device)
        # Its second run must save the same things, though the logits may have been read by then.
        and not hook_internals.is_checkpointing()
    )
    if not is_usual or (has_gradients and (head.is_watched or not head.leads_to(logits.grad_fn))):
        return None
    head.is_bypassed |= has_gradients
    labels = target.new_full((head.count,), ignored)
    labels[slice(None) if values.rows is None else values.rows.to(labels.device)] = target
    dtype = torch.float32 if torch.is_autocast_enabled(head.device.type) else logits.dtype
    dtype = torch.promote_types(dtype, logits.dtype)

    def losses_of(chunk: Tensor, span: slice) -> Tensor:
        each = options._replace(reduction="none")._asdict()
        return functional.cross_entropy(chunk.to(dtype), labels[span], **each).to(dtype)

    losses = values.for_each_row(losses_of, has_gradients)
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(dtype, torch.float32))
    return (total if reduction == "sum" else total / (target != ignored).sum()).to(dtype)
