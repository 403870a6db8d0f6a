"""The private parts of PyTorch's hooks on saved tensors, and of the checkpoints that use them."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.utils.checkpoint

from offramp._base import patches

_C: Any = torch._C
_CHECKPOINT: Any = torch.utils.checkpoint
_RESPECTS = "respect_saved_tensors_hooks"


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pair that is in force."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def can_hook_saved_tensors() -> bool:
    """Not over other hooks, and not inside a transform of `torch.func`."""
    return saved_tensors_hooks() is None and _C._autograd._saved_tensors_hooks_is_enabled()


@cache
def let_transforms_suspend(pack: Callable[..., Any]) -> None:
    """`torch.func` refuses to run under hooks on saved tensors, and Liger's chunked losses use it.
    From now on it sets those aside whose first hook is this method, until it is done."""
    autograd, aside = _C._autograd, threading.local()
    names = ("_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable")
    patches.target(torch.autograd.graph, "disable_saved_tensors_hooks", uses=names)
    disable, enable = (patches.target(autograd, name) for name in names)

    def set_aside_and_disable(*args: Any, **kwargs: Any) -> None:
        hooks = saved_tensors_hooks()
        if hooks is not None and getattr(hooks[0], "__func__", None) is pack:
            aside.hooks = hooks
            autograd._pop_saved_tensors_default_hooks()
        disable(*args, **kwargs)

    def enable_and_put_back() -> None:
        enable()
        if hooks := vars(aside).pop("hooks", None):
            autograd._push_saved_tensors_default_hooks(*hooks)

    autograd._saved_tensors_hooks_disable = set_aside_and_disable
    autograd._saved_tensors_hooks_enable = enable_and_put_back


def is_checkpointing() -> bool:
    """Whether the caller is inside a checkpoint that is not reentrant."""
    hooks = saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@cache
def let_selective_checkpoints_use_ours() -> None:  # pragma: no cover
    """Newer releases refuse a selective checkpoint under hooks, until the script says whether what
    it keeps goes through them. From now on the answer is yes for Offramp's, which it never set."""
    if not hasattr(_CHECKPOINT, "_current_user_saved_tensors_hooks"):
        return

    def respects(mode: object) -> bool | None:
        said, hooks = vars(mode)[_RESPECTS], _CHECKPOINT._current_user_saved_tensors_hooks()
        is_ours = hooks and getattr(hooks[0], "__module__", "").startswith("offramp.")
        return True if said is None and is_ours else said

    mode = patches.target(_CHECKPOINT, "_CachingTorchDispatchMode")
    patches.target(mode, "__init__", uses=[_RESPECTS])
    setattr(mode, _RESPECTS, property(respects, lambda m, said: vars(m).update({_RESPECTS: said})))
