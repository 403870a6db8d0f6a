"""The tensors of a model that the engine leaves alone: buffers, and some frozen parameters."""

from itertools import chain

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._gate.lazy import LazyTensor, take_from_gate
from offramp._gate.model import dtype_after_cast, is_waiting
from offramp._gate.off_device import read_on_host
from offramp._gate.packed import (
    keep_packing,
    move_state_with_codes,
    state_of,
    state_tensors,
    weights_of,
)
from offramp._ranks.group import Ranks


def place_rest(
    model: nn.Module,
    device: torch.device,
    precision: torch.dtype | None,
    buffer_dtype: torch.dtype | None,
    ranks: Ranks,
) -> None:
    """Casts and moves them, and gives all ranks the first one's. Buffers keep their dtype."""
    rest: list[tuple[Tensor, torch.dtype | None]] = []
    for weights in weights_of(model):
        if isinstance(weights, LazyTensor) and is_waiting(weights):
            take_from_gate(weights, read_on_host(weights.offramp_link.source))
    for parameter in model.parameters():
        if not isinstance(parameter, LazyTensor):
            rest.append((parameter, precision))
        rest.extend((t, None) for t in state_tensors(parameter) if not isinstance(t, LazyTensor))
    for module in model.modules():
        wanted = precision if precision and internals.is_batch_statistics(module) else buffer_dtype
        rest.extend((buffer, wanted) for buffer in module.buffers(recurse=False))
    for tensor, wanted in rest:
        tensor.data = _towards(tensor.data, device).to(device, dtype_after_cast(tensor, wanted))
    move_rest(model, device)
    keep_packing(model)
    move_state_with_codes()
    for tensor, _ in rest:
        _copy_from_first_rank(tensor, ranks)


def move_rest(model: nn.Module, device: torch.device) -> None:
    """Moves what no engine manages, with the tensors that only its module knows of, such as a
    metric's state. Parameters and buffers stay the objects that they are."""
    for tensor in chain(model.parameters(), model.buffers()):
        if not isinstance(tensor, LazyTensor) and tensor.device != device:
            tensor.data = tensor.data.to(device)
        if (state := state_of(tensor)) is not None:
            state.to(device)
    internals.convert_tensors(
        model, lambda t: t if isinstance(t, LazyTensor) else _towards(t, device).to(device)
    )


def _towards(tensor: Tensor, device: torch.device) -> Tensor:
    """From one GPU to another over the host, since a direct copy would map each into the other."""
    return tensor.cpu() if tensor.is_cuda and tensor.device != device else tensor


def _copy_from_first_rank(tensor: Tensor, ranks: Ranks) -> None:
    if ranks.size > 1 and tensor.layout == torch.strided:
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        ranks.broadcast(dense, 0)
        if ranks.rank != 0 and internals.is_dense(tensor):
            tensor.data.copy_(dense)
