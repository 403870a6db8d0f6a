"""The hooks that PyTorch lacks, and the refusals of its that Offramp's own hooks would meet."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from offramp._base.card import SideStream
from offramp._base.hook_internals import is_ours, saved_tensors_hooks
from offramp._base.torch_internals import left_uncompiled, parameter_of
from offramp._patches.checked import around, target

_C: Any = torch._C
_CHECKPOINT: Any = torch.utils.checkpoint
_RESPECTS = "respect_saved_tensors_hooks"


@cache
def before_conversions(hook: Callable[[torch.nn.Module, Callable[[Tensor], Tensor]], None]) -> None:
    """From now on, calls `hook` as `.to()` and its kin reach a module. PyTorch has no such hook."""
    original = target(torch.nn.Module, "_apply", takes=["fn"])

    @wraps(original)
    def apply(module: torch.nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
        hook(module, fn)
        return original(module, fn, *args, **kwargs)

    torch.nn.Module._apply = apply  # type: ignore[method-assign, assignment]


@contextmanager
def register_copy_hook(hook: Callable[[nn.Module], None]) -> Iterator[None]:
    """In this block, calls `hook` with each deep copy of a module, which registers nothing."""
    restore: Any = nn.Module.__setstate__

    def restore_and_tell(module: nn.Module, state: Any) -> None:
        restore(module, state)
        hook(module)

    nn.Module.__setstate__ = restore_and_tell  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__setstate__ = restore  # type: ignore[method-assign]


@contextmanager
def on_module_changes(hook: Callable[[], None]) -> Iterator[None]:
    """In this block, calls `hook` as any module gets another attribute, buffer or hook."""
    set_attribute = nn.Module.__setattr__

    def tell_and_set(module: nn.Module, name: str, value: Any) -> None:
        if vars(module).get(name, hook) is not value:
            hook()
        set_attribute(module, name, value)

    def telling(original: Callable[..., Any]) -> Callable[..., Any]:
        def tell_and_call(*args: Any, **kwargs: Any) -> Any:
            hook()
            return original(*args, **kwargs)

        return tell_and_call

    names = [name for name in vars(nn.Module) if name.startswith("register_")]
    originals = {name: vars(nn.Module)[name] for name in (*names, "__delattr__")}
    ours = {name: telling(original) for name, original in originals.items()}
    try:
        for name, method in (ours | {"__setattr__": tell_and_set}).items():
            setattr(nn.Module, name, method)
        yield
    finally:
        for name, method in (originals | {"__setattr__": set_attribute}).items():
            setattr(nn.Module, name, method)


@cache
def around_backwards(wrapper: Callable[[Any, Any, Any, bool, Callable[[Any], Any]], Any]) -> None:
    """From now on, `wrapper` starts each backward. It gets the outputs, their gradients, any
    `inputs`, whether it adds to `.grad`, and what runs it from such gradients. PyTorch has no hook
    for that."""
    name = "_engine_run_backward"
    target(torch.autograd, "backward", uses=[name])
    original = target(torch.autograd, name)

    @left_uncompiled
    def run(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") and args[2]:
            args = (*args[:2], tuple(map(parameter_of, args[2])), *args[3:])

        def run_from(given: Any) -> Any:
            return original(outputs, given, *args, **kwargs)

        if kwargs.get("accumulate_grad"):
            return wrapper(outputs, gradients, args[2], True, run_from)
        return wrapper(outputs, gradients, None, False, run_from)

    setattr(torch.autograd, name, run)


@cache
def inside_clipping(
    total_norm: Callable[..., Any], with_norm: Callable[..., Any], by_value: Callable[..., Any]
) -> None:
    """From now on these are `get_total_norm`, `clip_grads_with_norm_` and `clip_grad_value_`, and
    get PyTorch's as their first argument. Each of those is a wrapper that turns gradients off. What
    it wraps is replaced, which also reaches a script that has imported it already."""

    def replace(name: str, ours: Callable[..., Any], takes: list[str]) -> None:
        wrapper = target(torch.nn.utils.clip_grad, name, takes)
        theirs = target(wrapper, "__wrapped__")
        (cell,) = (one for one in target(wrapper, "__closure__") if one.cell_contents is theirs)
        cell.cell_contents = partial(ours, theirs)

    parts = ["_get_total_norm", "_clip_grads_with_norm_"]
    target(torch.nn.utils.clip_grad, "clip_grad_norm_", uses=parts)
    replace(parts[0], total_norm, ["tensors", "norm_type"])
    replace(parts[1], with_norm, ["parameters", "max_norm", "total_norm"])
    replace("clip_grad_value_", by_value, ["parameters", "clip_value"])


@cache
def around_unscaling(ours: Callable[[Any, list[Tensor], Tensor, Tensor], None]) -> None:
    """From now on, `ours` unscales for `GradScaler`. It gets PyTorch's function and its arguments:
    the gradients, the flag of an overflow, and the factor."""
    name = "_amp_foreach_non_finite_check_and_unscale_"
    target(torch.amp.GradScaler, "_unscale_grads_", uses=[name])
    around(torch, name, ours)


@cache
def let_transforms_suspend() -> None:
    """`torch.func` refuses to run under hooks on saved tensors, and Liger's chunked losses use it.
    From now on it sets Offramp's aside until it is done."""
    autograd, aside = _C._autograd, threading.local()
    names = ("_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable")
    target(torch.autograd.graph, "disable_saved_tensors_hooks", uses=names)
    disable, enable = (target(autograd, name) for name in names)

    def set_aside_and_disable(*args: Any, **kwargs: Any) -> None:
        while (hooks := saved_tensors_hooks()) is not None and is_ours(hooks[0]):
            vars(aside).setdefault("hooks", []).insert(0, hooks)
            autograd._pop_saved_tensors_default_hooks()
        disable(*args, **kwargs)

    def enable_and_put_back() -> None:
        enable()
        for hooks in vars(aside).pop("hooks", ()):
            autograd._push_saved_tensors_default_hooks(*hooks)

    autograd._saved_tensors_hooks_disable = set_aside_and_disable
    autograd._saved_tensors_hooks_enable = enable_and_put_back


@cache
def let_selective_checkpoints_use_ours() -> None:  # pragma: no cover
    """Newer releases refuse a selective checkpoint under hooks, until the script says whether what
    it keeps goes through them. From now on the answer is yes for Offramp's, which it never set."""
    if not hasattr(_CHECKPOINT, "_current_user_saved_tensors_hooks"):
        return

    def respects(mode: object) -> bool | None:
        said, hooks = vars(mode)[_RESPECTS], _CHECKPOINT._current_user_saved_tensors_hooks()
        return True if said is None and hooks and is_ours(hooks[0]) else said

    mode = target(_CHECKPOINT, "_CachingTorchDispatchMode")
    target(mode, "__init__", uses=[_RESPECTS])
    setattr(mode, _RESPECTS, property(respects, lambda m, said: vars(m).update({_RESPECTS: said})))


@cache
def before_stream_changes(hook: Callable[[torch.cuda.Stream], None]) -> None:
    """From now on, `hook` hears of each stream that `torch.cuda.stream` makes the current one,
    except our own."""
    target(torch.cuda.StreamContext, "__enter__", uses=["set_stream"])
    original = target(torch.cuda, "set_stream", takes=["stream"])

    @wraps(original)
    def set_stream(stream: Any) -> None:
        if not isinstance(stream, SideStream):
            hook(stream)
        original(stream)

    torch.cuda.set_stream = set_stream


@cache
def around_saved_tensors(wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """From now on, `wrapper` makes the `saved_tensors` of each custom autograd function. It gets
    what gives PyTorch's."""
    context = torch.autograd.function.BackwardCFunction
    original = context.saved_tensors
    context.saved_tensors = property(  # type: ignore[assignment]
        left_uncompiled(lambda own: wrapper(lambda: original.__get__(own)))  # type: ignore[attr-defined]
    )
