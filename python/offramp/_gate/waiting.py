"""Keeps a model that `zero.Init` built off the GPU, even if the script moves it there.

Until `initialize`, its parameters are ordinary CPU tensors, so that any code can build them. When
`.to("cuda")` comes, each is parked: it says that it is on the GPU, and its values stay put.
A model that is run instead, such as a teacher, comes to the GPU then, if it fits there with ease.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from offramp._base import card
from offramp._base import torch_internals as internals
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout
from offramp._base.unconfigured import AUTO
from offramp._gate.lazy import LazyTensor, Snapshot
from offramp._gate.model import can_stream, is_waiting, open_to_cudnn
from offramp._gate.off_device import is_parked, park_parameter, unpark
from offramp._gate.packed import move_state_with_codes, weights_of
from offramp._gate.state_dict import add_state_dict_hooks
from offramp._patches.pytorch import before_conversions

#: On the module, where a deep copy keeps it: the `sizes` of its whole model.
_MARK = "offramp_waits"
#: A model below this part of the GPU takes no room that matters.
_LARGE_SHARE = 16


def keep_off_the_gpu(module: nn.Module, sizes: dict[object, int]) -> None:
    """`sizes` has, or will have, the bytes of every parameter that is built along with these."""
    if torch.cuda.is_available():
        vars(module)[_MARK] = sizes
        move_state_with_codes()  # The later hook runs first.
        before_conversions(_park_what_would_move)


def keep_large_models_off_the_gpu() -> None:
    """From now on, however they were built."""
    move_state_with_codes()
    before_conversions(_park_what_would_move)
    before_conversions(_mark_if_large)  # The later hook runs first.


def _mark_if_large(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    if _MARK in vars(module):
        return
    on_host = [p for p in module.parameters() if p.is_cpu and not nn.parameter.is_lazy(p)]
    if not on_host or not (probe := convert(torch.empty(0, device="cpu"))).is_cuda:
        return
    sizes: dict[object, int] = {None: sum(p.nbytes for p in on_host)}
    if sizes[None] * _LARGE_SHARE > card.capacity_bytes(probe.device):
        for part in module.modules():
            vars(part).setdefault(_MARK, sizes)


def stop_waiting(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        internals.remove_forward_pre_hook(module, _move_if_small)


@internals.never_compiled
def _move_if_small(module: nn.Module, *_: object) -> None:
    internals.remove_forward_pre_hook(module, _move_if_small)
    model_bytes = sum(vars(module).get(_MARK, {}).values())
    for parameter in weights_of(module, recurse=False):
        if isinstance(parameter, LazyTensor) and is_parked(parameter):
            if model_bytes > _most_bytes_to_move(parameter.device):
                return
            unpark(parameter)


def _most_bytes_to_move(device: torch.device) -> int:
    """A script that knows nothing of offloading may bring several, as a pipeline's encoders."""
    return card.room_bytes(device) // 4 if AUTO.is_on else card.capacity_bytes(device) // 2


def _park_what_would_move(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    if _MARK not in vars(module):
        return
    for parameter in weights_of(module, recurse=False):
        if not parameter.is_cpu or not can_stream(parameter, None):
            continue
        target = convert(torch.empty(0, dtype=parameter.dtype, device="cpu")).device
        if target.type != "cuda":
            return
        if is_waiting(parameter):
            assert isinstance(parameter, LazyTensor)
            host = parameter.offramp_link.source
        else:
            layout = Layout(parameter)
            dense = layout.dense(parameter.detach())
            dense = dense.clone() if dense.storage_offset() else dense
            host = Snapshot(dense.as_strided((layout.elements,), (1,)))
        park_parameter(parameter, host, parameter, HostMemory.of_latest_engine(), target)
        add_state_dict_hooks(module, {id(parameter)})
        open_to_cudnn(module)
        internals.add_forward_pre_hook(module, _move_if_small)
