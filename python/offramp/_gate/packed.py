"""The 4-bit weights of bitsandbytes, which are *packed*: no cast or check of floats may touch them.

The parameter holds the codes. Its `quant_state` has their *scales*, which are no parameter, but are
up to an eighth as large and so go wherever the codes go. The rest of that state is small, and stays
on the device.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offramp._gate.lazy import LazyTensor
from offramp._patches.pytorch import before_conversions

_IS_SCALES = "offramp_is_scales"
#: Whether a layer rearranges its codes as it is evaluated on the CPU, and whether it did so before.
_REPACKS, _REPACKED = "support_avx512bf16_for_cpu", "offramp_repacked"
_STATE_SUFFIX = re.compile(r"\.(absmax|quant_map|nested_\w+|quant_state\.\w+)$")


def key_of_codes(key: str) -> str:
    """If that entry of a `state_dict()` serves to unpack a 4-bit or an 8-bit weight, the weight's
    key. Otherwise its own."""
    return f"{key.removesuffix('SCB')}weight" if key.endswith("SCB") else _STATE_SUFFIX.sub("", key)


def is_description(key: str) -> bool:
    """Whether that entry holds the numbers of a state as text, so that its length varies."""
    return ".quant_state." in key


def state_of(tensor: Tensor) -> Any:
    return vars(tensor).get("quant_state")


def is_packed(tensor: Tensor) -> bool:
    """Whether it holds codes, which may be stored as if they were floats, or their scales."""
    return state_of(tensor) is not None or is_scales(tensor)


def is_scales(tensor: Tensor) -> bool:
    """It knows those that `with_scales` has given."""
    return _IS_SCALES in vars(tensor)


def is_repacked(tensor: Tensor) -> bool:
    """If so, `state_dict()` changes its shape."""
    return getattr(state_of(tensor), "packing_format_for_cpu", False)


def with_scales(name: str, parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The parameter and any scales that it has, under their keys in `state_dict()`."""
    yield name, parameter
    if (state := state_of(parameter)) is not None and not is_repacked(parameter):
        vars(state.absmax)[_IS_SCALES] = True
        yield f"{name}.absmax", state.absmax


def named_weights(module: nn.Module, **options: bool) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters`, with the scales."""
    for name, parameter in module.named_parameters("", **options):
        yield from with_scales(name, parameter)


def weights_of(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    return (weights for _, weights in named_weights(module, recurse=recurse))


def state_tensors(parameter: Tensor) -> list[Tensor]:
    """The scales, and all else that is needed to unpack it."""
    state = state_of(parameter)
    owners = [] if state is None else [state, state.state2] if state.nested else [state]
    return [one for owner in owners for one in vars(owner).values() if isinstance(one, Tensor)]


def read_small_state(parameter: Tensor) -> None:
    """Gives all of its state but the scales memory of its own."""
    state = state_of(parameter)
    state.code = state.code.clone()
    if state.nested:
        state.state2.absmax, state.state2.code = (
            tensor.clone() for tensor in (state.state2.absmax, state.state2.code)
        )


def load_state(name: str, parameter: Tensor, entries: Mapping[str, Any]) -> None:
    """Takes what `entries` of a `state_dict()` have of it, which `load_state_dict` does not."""
    if (state := state_of(parameter)) is None:
        return
    own = {key: entries.get(f"{name}.{key}") for key in state.as_dict(packed=True)}
    own["absmax"] = state.absmax
    if all(entry is not None for entry in own.values()):
        vars(state).update(vars(type(state).from_dict(own, parameter.device)))


def keep_packing(model: nn.Module) -> None:
    """An engine's weights cannot change their shape."""
    for module in model.modules():
        if vars(module).get(_REPACKS) and isinstance(module.weight, LazyTensor):
            vars(module).update({_REPACKS: False, _REPACKED: True})


def allow_repacking(module: nn.Module) -> None:
    if vars(module).pop(_REPACKED, False):
        vars(module)[_REPACKS] = True


def move_state_with_codes() -> None:
    """From now on. Behind the gate, `.to()` misses the method of bitsandbytes that would."""
    before_conversions(_move_state)


def _move_state(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    for codes in module.parameters(recurse=False):
        if isinstance(codes, LazyTensor) and (state := state_of(codes)) is not None:
            device = convert(torch.empty(0, dtype=codes.dtype, device=codes.device)).device
            if isinstance(state.absmax, LazyTensor):
                state.absmax.data = state.absmax.to(device)
            state.to(device)
