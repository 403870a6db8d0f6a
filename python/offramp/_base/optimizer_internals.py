"""The private parts of PyTorch's optimizers and schedulers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE_HOOKS = tuple(
    f"_optimizer_{call}_{when}_hooks"
    for call in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)
_HOOKS = _STEP_HOOKS + _STATE_HOOKS
#: The attribute by which a fused optimizer asks `GradScaler` for gradients that are still scaled.
UNSCALES_ITSELF = "_step_supports_amp_scaling"


def share_hooks(source: Optimizer, target: Optimizer) -> None:
    vars(target).update({name: vars(source)[name] for name in _HOOKS})


def save_with_hooks(optimizer: Optimizer, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    saved = save()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        saved = saved if (changed := after(optimizer, saved)) is None else changed
    return saved


def load_with_hooks(
    optimizer: Optimizer, load: Callable[[dict[str, Any]], None], saved: dict[str, Any]
) -> None:
    saved = dict(saved)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = saved if (changed := before(optimizer, saved)) is None else changed
    load(saved)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


@contextmanager
def without_state_hooks(optimizer: Optimizer) -> Iterator[None]:
    kept = [(hooks := vars(optimizer)[name], dict(hooks)) for name in _STATE_HOOKS]
    for hooks, _ in kept:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in kept:
            hooks.update(entries)


class Overlay(partial[Any]):
    """What Offramp has put over a method that a script's optimizer adds to PyTorch's."""


def bare_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without its groups, its state, and the methods that were put over its class's. Its tables of
    hooks are empty."""
    return {
        name: OrderedDict() if name in _HOOKS else value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups")
        and not (callable(getattr(Optimizer, name, None)) or isinstance(value, Overlay))
    }


def step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def mark_stepped(optimizer: Any) -> None:
    """Tells PyTorch's schedulers that the optimizer stepped before they did."""
    optimizer._opt_called = True


def mark_scheduler_aware(step: Any) -> None:
    """Keeps PyTorch's schedulers from wrapping `step`, or warning that it was replaced."""
    step._wrapped_by_lr_sched = True
