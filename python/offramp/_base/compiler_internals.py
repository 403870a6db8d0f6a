"""The private parts of PyTorch's compiler. Only a script that compiles makes these import it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn

from offramp._base.torch_internals import left_uncompiled

_F = TypeVar("_F", bound=Callable[..., Any])
_TORCH: Any = torch
_FRAMES = _TORCH._C._dynamo.eval_frame

#: Something true, if the caller runs under `torch.compile`. Only `ends_graph` functions may ask.
dynamo_callback: Callable[[], Any] = _FRAMES.get_eval_frame_callback


def ends_graph(function: _F) -> _F:
    """Dynamo neither traces into it nor compiles it, but stays on for whatever it calls."""
    actions = _FRAMES._FrameAction
    strategy = _FRAMES._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    vars(function).update(
        _torchdynamo_disable=True,
        _torchdynamo_disable_msg="Offramp fetches a block's weights between graphs. For whole "
        'blocks, use engine.compile(compile_kwargs={"fullgraph": True})',
    )
    return function


def stays_eager(function: _F) -> _F:
    """`ends_graph`, and Dynamo is off for whatever it calls."""
    return left_uncompiled(ends_graph(function))


def backend_of(callback: Any) -> tuple[object, Callable[[Any], Any]]:
    """The backend that the script gave `torch.compile`, and what compiles a function with it."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback, _TORCH._dynamo.optimize(callback, dynamic=getattr(callback, "dynamic", None))


def recompile_limit(graphs: int) -> AbstractContextManager[object]:
    config = _TORCH._dynamo.config
    names = ("recompile_limit", "accumulated_recompile_limit")
    limits: AbstractContextManager[object] = config.patch(
        {name: max(getattr(config, name), graphs) for name in names}
    )
    return limits


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if it returned `module`."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
