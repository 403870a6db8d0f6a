"""Gives a 16-bit model the inputs and outputs that it has under a trainer's mixed precision.

There the weights are fp32, the forward runs under autocast, and its outputs are widened. So a float
input stays whole until it meets a weight, and a label is never rounded. Here the weights are cast,
so the layers that autocast does not cover cast their own inputs. Autocast itself costs memory, and
a model that is given only tokens does without it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals

_WIDE = (torch.float32, torch.float64)
_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.PReLU, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)


def _has_wide_floats(data: Any) -> bool:
    if isinstance(data, Tensor):
        return data.dtype in _WIDE
    if isinstance(data, Mapping):
        return any(map(_has_wide_floats, data.values()))
    if dataclasses.is_dataclass(data):
        return any(_has_wide_floats(getattr(data, one.name)) for one in dataclasses.fields(data))
    return isinstance(data, list | tuple) and any(map(_has_wide_floats, data))


def _cast_at_layers(model: nn.Module, in_blocks: bool = True) -> None:
    """From now on, PyTorch's own layers round a float input to their weights' dtype."""
    for module in model.modules() if in_blocks else _outside_blocks(model):
        if isinstance(module, _LAYERS) and "offramp_casts" not in vars(module):
            vars(module)["offramp_casts"] = True
            module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)


class MixedPrecision:
    """Turns autocast on for good with the first wide input: a cache may keep what came of it."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._dtype, self._device_type = model, dtype, device.type
        self._has_met_floats = self._casts_everywhere = False
        _cast_at_layers(model, in_blocks=False)  # A script may call a head on the model's outputs.

    def expect(self, data: Any) -> None:
        """`data` may reach any part of the model, as through `generate`."""
        if not self._casts_everywhere and _has_wide_floats(data):
            self._casts_everywhere = True
            _cast_at_layers(self._model)

    def receive(self, inputs: Any) -> None:
        if not self._has_met_floats and _has_wide_floats(inputs):
            self._has_met_floats = True
            self.expect(inputs)

    def autocast(self) -> AbstractContextManager[object]:
        if not self._has_met_floats:
            return nullcontext()
        return torch.autocast(self._device_type, self._dtype)


class MixedForward:
    """A model's `forward`. It is no closure, so that the model can be copied and pickled."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: nn.Module, precision: MixedPrecision, widen: Callable[[Any], Any]):
        functools.update_wrapper(self, model.forward, assigned=("__name__", "__doc__"), updated=())
        self.precision, self._widen = precision, widen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Trainer's count of tokens may be a float, but meets no weight.
        self.precision.receive((args, kwargs | {"num_items_in_batch": None}))
        with self.precision.autocast():
            return self._widen(self.__wrapped__(*args, **kwargs))


def _outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if isinstance(module, nn.ModuleList) else module.children():
        yield from _outside_blocks(child)


def _cast_inputs(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    if not _has_wide_floats((args, kwargs)) or (weight := next(layer.parameters(), None)) is None:
        return None
    # Packed codes say nothing of the dtype that their layer computes in.
    if weight.dtype not in (torch.bfloat16, torch.float16) or hasattr(weight, "quant_state"):
        return None
    return internals.map_tensors(
        lambda one: one.to(weight.dtype) if one.dtype in _WIDE else one, (args, kwargs)
    )
