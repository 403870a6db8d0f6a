"""A managed parameter after `model.float()`, `.half()` or `.cpu()`.

It shows a copy in the new type or on the new device. The engine keeps its own weights and state, so
training goes on once the parameter is converted back.
"""

import torch
from torch import Tensor

from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout
from offramp._gate.lazy import LazyTensor, Link, Snapshot, Source
from offramp._gate.off_device import Parked


class Converted(Parked):
    def __init__(
        self, home: Source, flat: Tensor, device: torch.device, memory: HostMemory
    ) -> None:
        super().__init__(Snapshot(flat), device, memory)
        self._home, self._is_on_device = home, flat.device == device

    def stands_for(self, tensor: LazyTensor) -> bool:
        return self._home.stands_for(tensor)

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        self._home.assign(tensor, value)

    def expose(self, raw: bool = False) -> Tensor:
        return super().expose(raw and not self._is_on_device)

    def adopt(self, copy: Tensor) -> Tensor:
        return copy if self._is_on_device else super().adopt(copy)


def converted(
    home: Source, value: Tensor, layout: Layout, memory: HostMemory, parks: bool
) -> LazyTensor:
    """A tensor with the values, the type and the device of `value`, whose `.data =` goes to `home`.
    If it `parks`, it takes no room on a GPU."""
    if value.is_cuda and not parks:
        flat = torch.empty(layout.elements, dtype=value.dtype, device=value.device)
    else:
        flat = memory.empty(layout.elements, value.dtype)
    layout.shaped(flat).copy_(value.detach())
    source = Converted(home, flat, value.device, memory)
    return Link(source, value.dtype, value.device, layout.elements).tensor(layout)


def refusal(name: str, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> RuntimeError:
    return RuntimeError(
        f"'{name}' was converted to {parameter.dtype} on {parameter.device}, and the engine trains "
        f"it as {dtype} on {device}. Convert the model back with .to(), or call initialize again"
    )
