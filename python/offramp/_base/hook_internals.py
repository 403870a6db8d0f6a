"""The private parts of PyTorch's hooks on saved tensors, and of the checkpoints that use them."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pair that is in force."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def can_hook_saved_tensors() -> bool:
    """Not over other hooks, and not inside a transform of `torch.func`."""
    return saved_tensors_hooks() is None and _C._autograd._saved_tensors_hooks_is_enabled()


def is_checkpointing() -> bool:
    """Whether the caller is inside a checkpoint that is not reentrant."""
    hooks = saved_tensors_hooks()
    pack = None if hooks is None else hooks[0]
    pack = getattr(pack, "innermost", pack)  # Offramp's may lie over it.
    return getattr(pack, "__module__", "") == "torch.utils.checkpoint"


def pass_for(pack: Any, other: Callable[..., Any]) -> None:
    """Has a selective checkpoint take `pack` for its own hook, if `other` is that."""
    for name in ("_checkpoint_internal", "_user_hooks"):
        if hasattr(other, name):  # pragma: no cover
            setattr(pack, name, getattr(other, name))


def is_ours(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", "").startswith("offramp.")
