"""What PyTorch keeps for each thread, and so has to be carried over to another."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from offramp._base.hook_internals import is_ours, saved_tensors_hooks

_T = TypeVar("_T")
_TORCH: Any = torch
_C = _TORCH._C


class Settings:
    """The caller's grad mode, autocast, device, stream, hooks, modes and context variables."""

    def __init__(self, device: torch.device) -> None:
        self._has_gradients, self._hooks = torch.is_grad_enabled(), saved_tensors_hooks()
        self._is_inference = torch.is_inference_mode_enabled()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
        ]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._function_modes = _TORCH.overrides._get_current_function_mode_stack()
        self._dispatch_modes = _TORCH.utils._python_dispatch._get_current_dispatch_mode_stack()
        self._variables = contextvars.copy_context()

    def run(self, work: Callable[[], _T]) -> _T:
        """On another thread, which also runs any backward itself."""
        with self._in_force(), torch.autograd.set_multithreading_enabled(False):
            return self._variables.copy().run(work)

    @contextmanager
    def _in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                stack.enter_context(torch.cuda.stream(self._stream))
            for kind, dtype, is_enabled in self._autocasts:
                torch.set_autocast_dtype(kind, dtype)
                if is_enabled:
                    stack.enter_context(torch.autocast(kind, dtype, True, self._caches_casts))
            if self._hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
            # Not as context managers, some of which keep the former state in the mode itself.
            for mode in self._function_modes:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            for mode in self._dispatch_modes:
                _C._push_on_torch_dispatch_stack(mode)
                stack.callback(_C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            yield


def may_have_backward() -> bool:
    """Whether a graph is being recorded, or a custom function may record one in its backward."""
    return torch.is_grad_enabled() or not _C._is_fwd_grad_enabled()


def has_own_hooks(parameter: Any) -> bool:
    """Whether the script looks at its gradient as that arrives."""
    tables = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    hooks = (hook for table in tables for hook in (table or {}).values())
    return not all(is_ours(getattr(hook, "func", hook)) for hook in hooks)
