"""A tensor that is saved for backward under hooks, where autograd does not notice writes to it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from offramp._base import torch_internals as internals
from offramp._gate.lazy import LazyTensor

#: PyTorch's hooks that move saved tensors to RAM, and those of TRL and its kin.
_OFFLOADERS = ("save_on_cpu.", "OffloadActivations.")


class Kept:
    """It stays where it is."""

    def __init__(self, tensor: Tensor) -> None:
        # An output refers to the node that saves it, and that circle would never be freed.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = internals.version_of(tensor)

    @property
    def is_written(self) -> bool:
        return internals.version_of(self._tensor) != self._version

    def unpack(self) -> Tensor:
        if self.is_written:
            raise written_since_saved(tuple(self._tensor.shape))
        return self._tensor


def offloads(pack: Callable[..., Any]) -> bool:
    """Whether it is one of another library's hooks that change nothing but a tensor's place."""
    return str(getattr(pack, "__qualname__", "")).startswith(_OFFLOADERS)


def sparing_weights(pack: Callable[..., Any], unpack: Callable[..., Any]) -> saved_tensors_hooks:
    """Such hooks would pin a copy of every weight, which has its place on the host already."""

    @internals.left_uncompiled
    def pack_activation(tensor: Tensor) -> Any:
        is_weight = isinstance(tensor, LazyTensor) or isinstance(
            internals.base_of(tensor), LazyTensor
        )
        return Kept(tensor) if is_weight else pack(tensor)

    @internals.left_uncompiled
    def unpack_activation(packed: Any) -> Any:
        return packed.unpack() if isinstance(packed, Kept) else unpack(packed)

    return saved_tensors_hooks(pack_activation, unpack_activation)


def written_since_saved(shape: tuple[int, ...]) -> RuntimeError:
    """In PyTorch's words, which scripts and their authors search for."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {shape} was written after the forward had saved it"
    )
