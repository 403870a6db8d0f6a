"""What the loader needs for a model whose linear layers bitsandbytes keeps in 4 bits."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from offramp._base.devices import choose_device
from offramp._base.heap import note_freed
from offramp._base.tensors import Layout
from offramp._gate.lazy import LazyTensor, put_behind_gate, values_of_lazy
from offramp._gate.packed import read_small_state
from offramp._patches.checked import around

#: The device maps that ask for as many devices as the model needs.
SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
#: That of the running load.
_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


def device_for(quantizer: Any, device_map: Any) -> torch.device | None:
    """Where a 4-bit model is to compute. None for any other, or if the map names several places."""
    if not any(cls.__name__ == "Bnb4BitHfQuantizer" for cls in type(quantizer).__mro__):
        return None
    place, *others = set(device_map.values()) if isinstance(device_map, dict) else [device_map]
    if others or place in ("disk", "meta"):
        return None
    return choose_device([]) if place in (None, "cuda", *SPREADING) else torch.device(place)


@contextmanager
def loading_for(device: torch.device) -> Iterator[None]:
    _adjust()
    token = _DEVICE.set(device)
    try:
        yield
    finally:
        _DEVICE.reset(token)


@cache
def _adjust() -> None:
    operations = importlib.import_module("transformers.integrations.bitsandbytes")
    around(operations.Bnb4bitQuantize, "convert", _quantize, ["input_dict"])
    codes = importlib.import_module("bitsandbytes.nn").Params4bit
    around(codes, "from_prequantized", _from_codes, ["data"])


def _quantize(
    theirs: Callable[..., Any], operation: Any, input_dict: dict[str, Any], *args: Any, **kw: Any
) -> Any:
    """On the device that a plain run uses, since each rounds in its own way."""

    def read(values: Tensor | list[Tensor]) -> Any:
        if isinstance(values, list):
            return list(map(read, values))
        note_freed(values.nbytes)
        return (values_of_lazy(values) if isinstance(values, LazyTensor) else values).to(device)

    if (device := _DEVICE.get()) is not None:
        input_dict = {name: read(values) for name, values in input_dict.items()}
    return theirs(operation, input_dict, *args, **kw)


def _from_codes(theirs: Callable[..., Any], cls: type, data: Tensor, *args: Any, **kw: Any) -> Any:
    """PyTorch makes no parameter of another class from a lazy tensor."""
    if _DEVICE.get() is None or not isinstance(data, LazyTensor):
        return theirs(cls, data, *args, **kw)
    codes = theirs(cls, _stand_in(data), *args, **kw)
    put_behind_gate(codes, data.offramp_link, Layout(data))
    if isinstance(unread := codes.quant_state.absmax, LazyTensor):
        codes.quant_state.absmax = _stand_in(unread)
        put_behind_gate(codes.quant_state.absmax, unread.offramp_link, Layout(unread))
    read_small_state(codes)
    return codes


def _stand_in(lazy: LazyTensor) -> Tensor:
    assert lazy.is_whole()
    return torch.empty(0, dtype=lazy.dtype, device="cpu")
