"""Tensors whose values still lie in a model's files, and the copies of them that need no read."""

import math
from typing import Any

import torch
from torch import Tensor

from offramp._base.origin import Origin, joined
from offramp._base.tensors import Layout
from offramp._base.torch_internals import DispatchMode, Operator
from offramp._gate.lazy import LazyTensor, Link, Source, put_behind_gate

aten = torch.ops.aten
#: Cutting a tensor into shorter runs would make it slow to read.
_SHORTEST_CUT_BYTES = 64 << 10


class _Unread(Source):
    """Each read goes to the files, until somebody may write."""

    def __init__(self, values: Origin | Tensor) -> None:
        self._values = values

    def origin(self) -> Origin | None:
        return self._values if isinstance(self._values, Origin) else None

    def read(self) -> Tensor:
        return self._values.read() if isinstance(self._values, Origin) else self._values

    def expose(self, raw: bool = False) -> Tensor:
        self._values = self.read()
        return self._values

    def begin_write(self, only_scales: bool) -> Tensor:
        return self.expose()

    def stands_for(self, tensor: LazyTensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        layout, cpu = Layout(value), torch.device("cpu")
        source = _Unread(origin_of(value) or layout.copy(value, cpu, value.dtype))
        put_behind_gate(tensor, Link(source, value.dtype, cpu, layout.elements), layout)


def unread(origin: Origin, shape: Any, device: torch.device | None = None) -> LazyTensor:
    link = Link(_Unread(origin), origin.dtype, device or torch.device("cpu"), origin.elements)
    return link.tensor(Layout(torch.empty(shape, device="meta")))


def is_being_loaded(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyTensor) and isinstance(tensor.offramp_link.source, _Unread)


def origin_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Origin | None:
    """Where the values of `tensor`, cast to `dtype`, lie in their order; None if in no file."""
    if not isinstance(tensor, LazyTensor) or not tensor.is_contiguous() or not tensor.numel():
        return None
    if (origin := tensor.offramp_link.source.origin()) is None or origin.dtype != tensor.dtype:
        return None
    start = int(tensor.storage_offset())
    return origin.part(slice(start, start + tensor.numel())).cast(dtype or tensor.dtype)


class CopiesStayUnread(DispatchMode):
    """Casts, stacks and concatenations of unread tensors are unread too. Whatever else a loader
    does with them reads them, and so gives the same values."""

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, copy = kwargs or {}, None
        if operator in (aten._to_copy.default, aten.clone.default):
            copy = _cast(*args, **kwargs)
        elif operator in (aten.cat.default, aten.stack.default):
            copy = _join(operator, *args, **kwargs)
        return operator(*args, **kwargs) if copy is None else copy


def _cast(tensor: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    stays = options.get("device") in (None, tensor.device) and not options.get("pin_memory")
    in_order = (None, torch.preserve_format, torch.contiguous_format)
    origin = origin_of(tensor, dtype) if options.get("memory_format") in in_order else None
    return unread(origin, tensor.shape) if origin and stays and tensor.is_cpu else None


def _join(operator: Operator, tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    origins = [origin for tensor in tensors if tensor.is_cpu and (origin := origin_of(tensor))]
    if len(origins) < len(tensors):
        return None
    shape = operator([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
    rows = math.prod(shape[:dim])
    cuts = [(origin, origin.elements // rows) for origin in origins]
    if any(
        rows > len(one.runs) and n * one.stored.itemsize < _SHORTEST_CUT_BYTES for one, n in cuts
    ):
        return None
    parts = [one.part(slice(row * n, (row + 1) * n)) for row in range(rows) for one, n in cuts]
    return None if (whole := joined(parts)) is None else unread(whole, shape)
