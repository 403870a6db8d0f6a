"""Which of a model's parameters can stand behind the gate, and in which type."""

import re
from itertools import chain

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._base.tensors import DTYPE_NAMES, outside_inference
from offramp._gate.lazy import LazyTensor, Snapshot
from offramp._gate.off_device import is_parked, read_on_host
from offramp._gate.packed import allow_repacking, is_packed, is_repacked
from offramp._gate.shelf import is_shelved
from offramp._gate.state_dict import buffers_follow_weights, expose_state_dict

CASTABLE = (*DTYPE_NAMES, torch.float64)
_KEPT_IN_FP32 = "offramp_kept_in_fp32"


def is_waiting(parameter: Tensor) -> bool:
    """Whether it is behind the gate although no engine has it."""
    if not isinstance(parameter, LazyTensor) or "offramp_manager" in vars(parameter):
        return False
    is_left = isinstance(parameter.offramp_link.source, Snapshot)
    return is_left or is_shelved(parameter) or is_parked(parameter)


def values_of(parameter: Tensor) -> Tensor:
    """Its values, without a detour over the GPU if they are on the host."""
    if isinstance(parameter, LazyTensor) and is_parked(parameter):
        return parameter.over(outside_inference(read_on_host, parameter.offramp_link.source))
    return parameter.detach()


def can_stream(parameter: Tensor, precision: torch.dtype | None) -> bool:
    """Whether an engine can hold these weights, and no other one does."""
    return can_gate(parameter) and has_engine_type(parameter, precision)


def has_engine_type(parameter: Tensor, precision: torch.dtype | None) -> bool:
    if is_repacked(parameter):
        return False
    if parameter.dtype == torch.uint8:
        return is_packed(parameter) and parameter.numel() % 2 == 0
    return dtype_after_cast(parameter, precision) in DTYPE_NAMES


def can_gate(parameter: Tensor) -> bool:
    return (
        (type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_waiting(parameter))
        and not nn.parameter.is_lazy(parameter)
        and parameter.layout == torch.strided
        and parameter.device.type in ("cpu", "cuda")
    )


def dtype_after_cast(tensor: Tensor, precision: torch.dtype | None) -> torch.dtype:
    if tensor.dtype not in CASTABLE or is_packed(tensor):
        return tensor.dtype
    return torch.float32 if _KEPT_IN_FP32 in vars(tensor) else precision or tensor.dtype


def keep_in_fp32(
    model: nn.Module, precision: torch.dtype | None, patterns: list[str] | None
) -> list[Tensor]:
    """Marks the tensors that `dtype_after_cast` then gives fp32, and returns them. Without
    `patterns`, those are the ones that Transformers or diffusers would keep."""
    is_narrow = precision in (torch.bfloat16, torch.float16)
    listed = _listed_by(model, precision) if patterns is None else [("", one) for one in patterns]
    try:
        scoped = [(at, re.compile(one.replace("*", ".*"))) for at, one in listed if is_narrow]
    except re.error as cause:
        raise ValueError(f"data_types.keep_in_fp32_modules: {cause.pattern!r}: {cause}") from None
    kept = []
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        vars(tensor).pop(_KEPT_IN_FP32, None)
        if any(name.startswith(at) and pattern.search(name, len(at)) for at, pattern in scoped):
            vars(tensor)[_KEPT_IN_FP32] = True
            kept.append(tensor)
    return kept


def _listed_by(model: nn.Module, precision: torch.dtype | None) -> list[tuple[str, str]]:
    """Each pattern, after the prefix of the module that lists it."""
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (precision == torch.half)
    return [
        (prefix and f"{prefix}.", pattern)
        for prefix, module in model.named_modules()
        for pattern in _patterns_of(module, lists)
    ]


def _patterns_of(module: nn.Module, lists: list[str]) -> list[str]:
    if any(kind.__name__ == "ModelMixin" for kind in type(module).__mro__):
        # diffusers keeps them in any precision, and matches whole names.
        return [rf"\b{one}\b" for one in getattr(module, "_keep_in_fp32_modules", None) or ()]
    return [pattern for name in lists for pattern in getattr(module, name, None) or ()]


def check_trainable(label: str, parameter: Tensor, dtype: torch.dtype) -> None:
    """Refuses a parameter that cannot be trained in `dtype`."""
    if dtype not in DTYPE_NAMES:
        raise TypeError(
            f"parameter {label} is {dtype}; Offramp trains float32, bfloat16 and float16"
        )
    if parameter.layout != torch.strided:
        raise TypeError(f"parameter {label} is {parameter.layout}; Offramp trains dense tensors")
    if type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(
        parameter, LazyTensor
    ):
        raise TypeError(
            f"parameter {label} is a {type(parameter).__name__}, which Offramp cannot train"
        )
    if parameter.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"parameter {label} is on {parameter.device}; Offramp needs the CPU or CUDA"
        )


def open_to_cudnn(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            _show_storage(module)
            internals.add_forward_pre_hook(module, _show_storage)  # For its deep copies.


def remove_hooks(model: nn.Module) -> None:
    """Takes Offramp's off each module whose parameters all have memory of their own."""
    for module in model.modules():
        lazies = (p for p in module.parameters(recurse=False) if isinstance(p, LazyTensor))
        if all(isinstance(p.offramp_link.source, Snapshot) for p in lazies):
            internals.remove_state_dict_hook(module, expose_state_dict)
            internals.remove_forward_pre_hook(module, _show_storage)
            allow_repacking(module)
    internals.remove_state_dict_hook(model, buffers_follow_weights)


def _show_storage(rnn: nn.Module, *_: object) -> None:
    """Before any dispatch, cuDNN looks whether the storage of an RNN's first weight is large enough
    to hold them all. It is not, so cuDNN copies the weights through operators."""
    first = dict(rnn.named_parameters(recurse=False)).get("weight_ih_l0")
    if isinstance(first, LazyTensor) and first.is_cuda:
        internals.allow_storage_lookup(first)
