"""`state_dict()` of a managed model: ordinary tensors, which any program can save and load."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _torch_internals as internals
from offramp._aliases import Alias
from offramp._gate import LazyTensor
from offramp._host_memory import HostMemory
from offramp._tensors import Layout, same_bits


def add_state_dict_hooks(model: nn.Module, managed_ids: Set[int]) -> None:
    for module in model.modules():
        if any(id(parameter) in managed_ids for parameter in module.parameters(recurse=False)):
            internals.add_state_dict_hook(module, expose_state_dict)
    if any(buffer.is_cuda for buffer in model.buffers()):
        internals.add_state_dict_hook(model, buffers_follow_weights)


def expose_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(entry, LazyTensor) and id(entry) != id(parameter):
            state[prefix + name] = entry.exposed()


def buffers_follow_weights(model: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """If the entries of the weights are on the CPU, puts those of the buffers there too."""
    entries = ((p, state.get(prefix + name)) for name, p in model.named_parameters())
    if not any(p.is_cuda and isinstance(entry, Tensor) and entry.is_cpu for p, entry in entries):
        return
    sync_buffer_copies()
    for name, buffer in model.named_buffers(remove_duplicate=False):
        entry = state.get(prefix + name)
        if type(entry) is Tensor and entry.is_cuda and internals.is_same_view(entry, buffer):
            if id(buffer) not in _BUFFER_COPIES:
                _BUFFER_COPIES[id(buffer)] = _BufferCopy(model, buffer)
            state[prefix + name] = _BUFFER_COPIES[id(buffer)].alias.hand_out().detach()


def copy_for_saving(tensor: Tensor, memory: HostMemory) -> Tensor:
    """A copy on the CPU that takes no RAM from the job, and no room in the cache."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        return tensor.detach().to("cpu", copy=True)
    flat = memory.empty_in_file(tensor.numel(), tensor.dtype)
    if isinstance(tensor, LazyTensor) and tensor.is_whole():
        tensor.offramp_link.source.copy_into(flat)
        return tensor.over(flat)
    return Layout(tensor).shaped(flat).copy_(tensor.detach())


class _BufferCopy:
    """A GPU buffer's entry on the CPU. Writes to it reach the buffer before the next forward."""

    def __init__(self, model: nn.Module, buffer: Tensor) -> None:
        self._buffer = buffer
        with torch.inference_mode(False):
            self.alias = Alias(buffer.detach().cpu())
            self._before = self.alias.flat.clone()
        self._hook = model.register_forward_pre_hook(_before_forward)

    def sync(self, refresh: bool) -> bool:
        """Returns whether anyone still holds the entry."""
        entry, buffer = self.alias.flat, self._buffer.data
        if entry.shape == buffer.shape:
            if not same_bits(entry.reshape(-1), self._before.reshape(-1)):
                buffer.copy_(self._before.copy_(entry))
            elif refresh:
                self._before.copy_(entry.copy_(buffer))
        if not (is_held := self.alias.is_held() and entry.shape == buffer.shape):
            self._hook.remove()
        return is_held


#: By the `id` of their buffers, which they keep alive.
_BUFFER_COPIES: dict[int, _BufferCopy] = {}


def sync_buffer_copies(refresh: bool = True) -> None:
    """Gives buffers what was written to their entries and, with `refresh`, the other way round."""
    for key, copy in list(_BUFFER_COPIES.items()):
        if not copy.sync(refresh):
            del _BUFFER_COPIES[key]


@internals.never_compiled
def _before_forward(*_: object) -> None:
    sync_buffer_copies(refresh=False)  # A refresh would wait for the GPU.
