"""Checks a model before the engine takes it, and moves the parts that the engine leaves alone."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain

import torch
from torch import Tensor, nn

from offramp import _torch_internals as internals
from offramp._gate import LazyTensor, take_from_gate
from offramp._log import warn
from offramp._off_device import is_parked
from offramp._shelf import is_shelved
from offramp._tensors import DTYPE_NAMES

_CASTABLE = (*DTYPE_NAMES, torch.float64)
_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def on_device(device: torch.device | None) -> Iterator[None]:
    """Inside, `choose_device` gives `device`: the one that a trainer sends its batches to."""
    token = _DEVICE.set(device)
    try:
        yield
    finally:
        _DEVICE.reset(token)


def choose_device(parameters: Iterable[Tensor]) -> torch.device:
    """The GPU that the parameters are on, else this process's GPU, else the CPU."""
    device = _DEVICE.get()
    if device is None:
        device = next((p.device for p in parameters if p.is_cuda), None)
        if device is None and (
            os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available()
        ):
            return torch.device("cpu")
        # A bare `model.cuda()` gives the first GPU on every rank.
        if device is None or device.index == 0:
            device = _own_gpu(torch.cuda.current_device() if device is None else 0)
    if device.type != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device)
    return device


def _own_gpu(otherwise: int) -> torch.device:
    # Some launchers show each rank only its own.
    if torch.cuda.device_count() == 1:
        return torch.device("cuda", 0)
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    return torch.device("cuda", otherwise if local_rank < 0 else local_rank)


def is_waiting(parameter: Tensor) -> bool:
    """Whether it is behind the gate although no engine has it."""
    return is_shelved(parameter) or is_parked(parameter)


def values_of(parameter: Tensor) -> Tensor:
    """Its values, without a detour over the GPU if they are on the host."""
    if isinstance(parameter, LazyTensor) and is_parked(parameter):
        return parameter.exposed()
    return parameter.detach()


def can_stream(parameter: Tensor, precision: torch.dtype | None) -> bool:
    """Whether an engine can hold these weights, and no other one does."""
    return (
        (type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_waiting(parameter))
        and not nn.parameter.is_lazy(parameter)
        and dtype_after_cast(parameter, precision) in DTYPE_NAMES
        and parameter.layout == torch.strided
        and parameter.device.type in ("cpu", "cuda")
    )


def dtype_after_cast(tensor: Tensor, precision: torch.dtype | None) -> torch.dtype:
    return precision if precision and tensor.dtype in _CASTABLE else tensor.dtype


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


def check_values(
    named: Iterable[tuple[str, Tensor]], precision: torch.dtype | None, read_them: bool
) -> None:
    """Reports non-finite weights now, not as a NaN loss hundreds of steps in."""
    with_nan, with_inf = [], []
    for name, parameter in named:
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"parameter '{name}' has no values yet: load it, or run one forward first"
            )
        if (
            read_them
            and parameter.numel()
            and parameter.dtype in _CASTABLE
            and parameter.layout == torch.strided
        ):
            extremes = torch.stack(values_of(parameter).aminmax()).to(
                dtype_after_cast(parameter, precision)
            )
            if extremes.isnan().any():
                with_nan.append(name)
            elif extremes.isinf().any():
                with_inf.append(name)
    if with_nan:
        raise ValueError(
            f"non-finite initial weights in {_listed(with_nan + with_inf)}. "
            "If they came from a file, it is probably damaged"
        )
    if with_inf:  # Masks hold infinities on purpose.
        warn(f"non-finite initial weights (infinity) in {_listed(with_inf)}")


def check_not_scripted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if (
            isinstance(module, torch.jit.ScriptModule)
            and next(module.parameters(), None) is not None
        ):
            raise TypeError(
                f"module '{name}' is TorchScript, which keeps its own copy of its parameters, so "
                "Offramp cannot train it. Pass the module that it was made from"
            )


def check_unshared(trained: dict[str, Tensor], model: nn.Module) -> None:
    """Refuses distinct tensors over the same memory, which would silently come apart."""
    runs = {}
    for name, tensor in chain(model.named_buffers(), model.named_parameters(), trained.items()):
        if (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.numel()
            and internals.is_dense(tensor)
        ):
            runs[id(tensor)] = (str(tensor.device), tensor.data_ptr(), tensor.nbytes, name)
        elif isinstance(tensor, LazyTensor) and tensor.numel() and internals.is_dense(tensor):
            start = int(tensor.storage_offset()) * tensor.itemsize
            runs[id(tensor)] = (str(id(tensor.offramp_link)), start, tensor.nbytes, name)
    last_device, last_end, last_name = "", 0, ""
    for device, start, len_bytes, name in sorted(runs.values()):
        overlaps = device == last_device and start < last_end
        if overlaps and (name in trained or last_name in trained):
            raise ValueError(
                f"'{last_name}' and '{name}' are separate tensors over the same memory. Tie them "
                "by using one Parameter in both places, or separate them with .clone()"
            )
        if not overlaps or start + len_bytes > last_end:
            last_device, last_end, last_name = device, start + len_bytes, name


def place_rest(
    model: nn.Module,
    device: torch.device,
    precision: torch.dtype | None,
    buffer_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Casts and moves what no engine manages, and returns it. Buffers keep their dtype."""
    rest: list[tuple[Tensor, torch.dtype | None]] = []
    for parameter in model.parameters():
        if isinstance(parameter, LazyTensor) and is_waiting(parameter):
            take_from_gate(parameter, parameter.offramp_link.source.expose())
        if not isinstance(parameter, LazyTensor):
            rest.append((parameter, precision))
    for module in model.modules():
        wanted = precision if precision and internals.is_batch_statistics(module) else buffer_dtype
        rest.extend((buffer, wanted) for buffer in module.buffers(recurse=False))
    for tensor, wanted in rest:
        tensor.data = _towards(tensor.data, device).to(device, dtype_after_cast(tensor, wanted))
    move_rest(model, device)
    return [tensor for tensor, _ in rest]


def move_rest(model: nn.Module, device: torch.device) -> None:
    """Moves what no engine manages, with the tensors that only its module knows of, such as a
    metric's state. Parameters and buffers stay the objects that they are."""
    for tensor in chain(model.parameters(), model.buffers()):
        if not isinstance(tensor, LazyTensor) and tensor.device != device:
            tensor.data = tensor.data.to(device)
    internals.convert_tensors(
        model, lambda t: t if isinstance(t, LazyTensor) else _towards(t, device).to(device)
    )


def _towards(tensor: Tensor, device: torch.device) -> Tensor:
    """From one GPU to another over the host, since a direct copy would map each into the other."""
    return tensor.cpu() if tensor.is_cuda and tensor.device != device else tensor


def open_to_cudnn(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            _show_storage(module)
            internals.add_forward_pre_hook(module, _show_storage)  # For its deep copies.


def _show_storage(rnn: nn.Module, *_: object) -> None:
    """Before any dispatch, cuDNN looks whether the storage of an RNN's first weight is large enough
    to hold them all. It is not, so cuDNN copies the weights through operators."""
    first = dict(rnn.named_parameters(recurse=False)).get("weight_ih_l0")
    if isinstance(first, LazyTensor) and first.is_cuda:
        internals.allow_storage_lookup(first)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
