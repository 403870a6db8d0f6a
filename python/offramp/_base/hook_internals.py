"""The private parts of PyTorch's hooks, and of the checkpoints that use those on saved tensors."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_MODULES: Any = torch.nn.modules.module


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pair that is in force."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def can_hook_saved_tensors() -> bool:
    """Not over other hooks, and not inside a transform of `torch.func`."""
    return saved_tensors_hooks() is None and _C._autograd._saved_tensors_hooks_is_enabled()


def has_only_our_hooks() -> bool:
    """Whether further hooks of Offramp's would hide nobody else's."""
    if (hooks := saved_tensors_hooks()) is None:
        return can_hook_saved_tensors()
    return is_ours(getattr(hooks[0], "innermost", hooks[0]))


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


def has_hooks(module: Any, but_those_of: tuple[str, ...]) -> bool:
    """On its calls or their backward. `but_those_of` are the starts of modules' names."""
    tables = (
        *(module._forward_pre_hooks, module._forward_hooks),
        *(module._backward_pre_hooks, module._backward_hooks),
        *(_MODULES._global_forward_pre_hooks, _MODULES._global_forward_hooks),
        *(_MODULES._global_backward_pre_hooks, _MODULES._global_backward_hooks),
    )
    homes = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
    return not all(home.startswith(but_those_of) for home in homes)


def needs_its_cache(layer: Any) -> bool:
    """Whether a layer of Transformers reads its cache under a checkpoint too."""
    return bool(getattr(layer, "_can_checkpoint_with_cache", False))
