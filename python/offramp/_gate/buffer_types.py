"""Gives buffers made under `zero.Init` the training dtype, unless the model asked for another.

`torch.zeros(n, d)` asks for nothing, and a model adds it to activations of the training dtype.
`torch.arange(n).float()` asks for fp32, and rotary frequencies need it. So this follows which
tensors are fp32 by default alone. They are computed in fp32 all the same, and rounded once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from offramp._base import torch_internals as internals
from offramp._gate.model import dtype_after_cast

_ASK_FOR_A_TYPE = (Tensor.float, Tensor.double, Tensor.type, Tensor.type_as)


class BufferTypes(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._by_default: Any = WeakIdKeyDictionary()
        self._buffers: Any = WeakIdKeyDictionary()

    def note_buffer(self, owner: object, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and buffer in self._by_default:
            self._buffers[buffer] = True

    def cast_buffers(self) -> None:
        for buffer in list(self._buffers):
            if buffer in self._by_default:
                buffer.data = buffer.data.to(dtype_after_cast(buffer, self._dtype))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        made = result if type(result) in (list, tuple) else [result]
        made = [one for one in made if type(one) is Tensor and one.dtype == torch.float32]
        if not made:
            return result
        given = internals.leaves_of((args, kwargs))
        if function in _ASK_FOR_A_TYPE or any(isinstance(one, torch.dtype) for one in given):
            for tensor in made:  # `.float()` may return the very tensor that it was given.
                self._by_default.pop(tensor, None)
            return result
        tensors = [one for one in given if isinstance(one, Tensor)]
        # As in type promotion, a scalar does not decide for tensors with dimensions.
        floats = [one for one in tensors if one.is_floating_point()]
        floats = [one for one in floats if one.dim()] or floats
        if not tensors or (floats and all(one in self._by_default for one in floats)):
            for tensor in made:
                self._by_default[tensor] = True
        return result
