"""A tensor that is saved for backward under hooks, where autograd does not notice writes to it."""

from torch import Tensor

from offramp._base import torch_internals as internals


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


def written_since_saved(shape: tuple[int, ...]) -> RuntimeError:
    """In PyTorch's words, which scripts and their authors search for."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {shape} was written after the forward had saved it"
    )
