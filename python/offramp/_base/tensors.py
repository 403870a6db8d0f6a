"""Tensors as the engine sees them: flat runs of memory."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from offramp._base import torch_internals as internals

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_T = TypeVar("_T")


def as_held(elements: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """What an engine takes a frozen tensor for. It knows only floats, so bytes go in pairs."""
    return (elements // 2, torch.bfloat16) if dtype == torch.uint8 else (elements, dtype)


def current_stream(device: torch.device) -> int:
    """For the engine's copies to follow."""
    if device.type != "cuda":
        return 0
    refuse_capture()
    return int(torch.cuda.current_stream(device).cuda_stream)


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph cannot capture a tensor that Offramp manages: its replays would not wait "
            'for the weights or send the gradients. Use torch.compile(mode="reduce-overhead"), '
            "which leaves those parts out of its graphs"
        )


def outside_inference(call: Callable[..., _T], *args: Any) -> _T:
    """For a call whose tensors may be kept, and written, after the script's `inference_mode`."""
    if not torch.is_inference_mode_enabled():
        return call(*args)
    with torch.inference_mode(False), torch.no_grad():
        return call(*args)


class Span(NamedTuple):
    """A tensor as it crosses the binding."""

    address: int
    size_bytes: int
    #: None for the CPU.
    cuda_ordinal: int | None
    stream: int
    tensor: Tensor
    #: The addresses of a flag on the GPU that forbids an upload, and of a byte in RAM that the
    #: engine sets to 2 if it did, and else to 1. `tensor` keeps both alive.
    veto: tuple[int, int] | None = None


def span(dense: Tensor) -> Span:
    """The engine trusts the address, so this refuses a tensor that lacks the memory behind it."""
    device, size_bytes = dense.device, dense.nbytes
    if size_bytes and not internals.fills_its_memory(dense):
        raise ValueError(
            f"a tensor of shape {tuple(dense.shape)} on {device} has no memory for its elements"
        )
    ordinal = device.index if dense.is_cuda else None
    return Span(dense.data_ptr(), size_bytes, ordinal, current_stream(device), dense)


def tensor_at(address: int, elements: int, dtype: torch.dtype, owner: object) -> Tensor:
    """A flat CPU tensor over memory that lives as long as `owner`, which the tensor holds."""
    if elements == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    memory: Any = (ctypes.c_char * (elements * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=dtype)


class Layout:
    """A parameter's shape, and the order of its elements in memory, which its state shares."""

    def __init__(self, parameter: Tensor) -> None:
        self.shape = parameter.shape
        self.elements = parameter.numel()
        # A format such as channels_last picks the kernels that run, so it has to survive.
        dense = (
            parameter if internals.is_dense(parameter) else torch.empty(self.shape, device="meta")
        )
        self.strides = dense.stride()

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape == self.shape and tensor.stride() == self.strides

    def copy(self, tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
        """The elements of `tensor`, in new memory and in this order."""
        flat = torch.empty(self.elements, dtype=dtype, device=device)
        if internals.is_zero_without_memory(tensor):
            return flat.zero_()
        self.shaped(flat).copy_(tensor.detach())
        return flat

    def dense(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if it can cross the binding in this order, else a copy that can."""
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if internals.is_as_stored(tensor) and tensor.stride() == self.strides:
            return tensor.detach() if tensor.requires_grad else tensor
        return self.copy(tensor, tensor.device, tensor.dtype)


def bits_of(flat: Tensor) -> Tensor:
    return flat.view(_INTEGERS.get(flat.itemsize, torch.int64))


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Of two flat tensors, on the device of the first."""
    return not first.numel() or torch.equal(bits_of(first), bits_of(second.to(first.device)))


def unseen(call: Callable[..., _T], *args: Any) -> _T:
    """`outside_inference`, and hidden from modes such as that of a selective checkpoint."""
    if not (torch.is_inference_mode_enabled() or internals.has_dispatch_modes()):
        return call(*args)
    with internals.without_dispatch_modes():
        return outside_inference(call, *args)
