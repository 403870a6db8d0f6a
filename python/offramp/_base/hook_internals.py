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
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_ours(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", "").startswith("offramp.")
