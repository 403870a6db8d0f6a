"""Follows the calls of one model, with hooks on its entrances.

Libraries also call a model's inner parts, as TRL does to chunk its loss. So a *pass* begins at
whichever entrance is reached first.
"""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from offramp._base import compiler_internals as dynamo
from offramp._base import hook_internals
from offramp._base import torch_internals as internals
from offramp._passes.activations import Activations
from offramp._passes.compiled import BlockForward, Compiler
from offramp._passes.outline import outline_of
from offramp._passes.saved import offloads, sparing_weights

#: A backward may recompute the passes from before this many changes between compiled and eager.
_REMEMBERED_CHANGES = 64
_REMEMBERED_PASSES = 256


class _Thread(threading.local):
    def __init__(self) -> None:
        #: How deep in module calls the running pass began, and the id of that entrance.
        self.entrance: tuple[int, int] | None = None
        self.first_operation = 0
        self.hooks = ExitStack()
        self.compiler: Compiler | None = None


class Passes:
    def __init__(
        self, model: nn.Module, activations: Activations | None, most_block_bytes: int | None
    ) -> None:
        """`most_block_bytes` is None if the device keeps all weights."""
        outline = outline_of(model, most_block_bytes or 1 << 62)
        self.activations, self.repeats = activations, outline.repeats
        self._model = weakref.ref(model)
        self._streams = most_block_bytes is not None
        self._blocks = weakref.WeakSet(outline.blocks)
        self._parents = weakref.WeakSet(
            module
            for module in model.modules()
            if any(dynamo.uncompiled(child) in self._blocks for child in module.children())
        )
        self._thread, self._forwards = _Thread(), list[BlockForward]()
        self._compilers: list[tuple[object, Compiler]] = []
        #: That of `engine.compile`.
        self._own: Compiler | None = None
        #: That of the passes that began after each count of operations.
        self._history = deque[tuple[int, Compiler | None]]([(0, None)], _REMEMBERED_CHANGES)
        #: The operations of the latest passes.
        self._operations = deque[range](maxlen=_REMEMBERED_PASSES)
        #: Hears of what a pass raises.
        self.on_error: Callable[[BaseException], None] = lambda _: None
        hooks = ExitStack()
        for entrance in outline.entrances:
            hooks.enter_context(entrance.register_forward_pre_hook(_Hook(self, Passes.enter)))
            leave = _Hook(self, Passes.leave)
            hooks.enter_context(entrance.register_forward_hook(leave, always_call=True))
        self._remove_hooks = weakref.finalize(self, hooks.close)

    def compile(self, options: dict[str, Any]) -> None:
        """From now on, blocks run under `torch.compile` with these options."""
        torch.compile(_do_nothing, **options)  # It refuses bad options now.
        compile = partial(torch.compile, **dynamo.without_cuda_graphs(options))
        self._own = Compiler(compile, len(self._blocks))
        self._take_over_blocks()

    def close(self) -> None:
        self._remove_hooks()
        self._thread.hooks.close()
        for forward in self._forwards:
            forward.remove()

    def is_running(self) -> bool:
        """On this thread. Ctrl-C ends a pass without its last hook, so its call must be there."""
        entrance = self._thread.entrance
        return entrance is not None and entrance in enumerate(internals.called_modules()[::-1])

    def is_training(self) -> bool:
        return (model := self._model()) is None or model.training

    def has_made(self, node: Any) -> bool:
        """Whether a recent pass has added it to a graph, or has run as its forward."""
        number = internals.operation_of(node)
        return any(number in operations for operations in list(self._operations))

    def enter(self, _: nn.Module, callback: Any) -> None:
        thread, calls = self._thread, list(enumerate(internals.called_modules()[::-1]))
        if thread.entrance not in calls[:-1]:
            thread.hooks.close()  # Ctrl-C ends a pass without its last hook.
            thread.entrance, thread.compiler = calls[-1], None
            # Without gradients, it may be the forward of the latest operation.
            thread.first_operation = internals.operations_so_far() - (not torch.is_grad_enabled())
            self._offload_from_here()
        if callback:
            thread.compiler = self._compiler_of(callback)
        if not self._forwards and (callback or self._has_compiled_blocks()):
            self._take_over_blocks()
        if internals.backward_id() == -1 and thread.compiler is not self._history[-1][1]:
            self._history.append((internals.operations_so_far(), thread.compiler))

    def leave(self, entrance: nn.Module, _: object) -> None:
        thread = self._thread
        if thread.entrance == (len(internals.called_modules()) - 1, id(entrance)):
            thread.entrance = thread.compiler = None
            self._operations.append(range(thread.first_operation, internals.operations_so_far()))
            thread.hooks.close()
            if (error := sys.exc_info()[1]) is not None:  # PyTorch calls this while it handles one.
                self.on_error(error)

    def _offload_from_here(self) -> None:
        """Not over anyone else's hooks, which may be those of a checkpoint around the model."""
        if not torch.is_grad_enabled() or internals.backward_id() != -1:
            return
        if self.activations is not None and hook_internals.can_hook_saved_tensors():
            self._thread.hooks.enter_context(self.activations.hooks())
        elif (theirs := hook_internals.saved_tensors_hooks()) and offloads(theirs[0]):
            self._thread.hooks.enter_context(sparing_weights(*theirs))

    def _has_compiled_blocks(self) -> bool:
        return any(dynamo.is_compiled(one) for own in self._parents for one in own.children())

    def _take_over_blocks(self) -> None:
        choose = partial(_choose, weakref.ref(self))
        for block in () if self._forwards else self._blocks:
            self._forwards.append(BlockForward(block, choose, self._streams))
            block.forward = self._forwards[-1]

    def choose(self, callback: Any) -> Compiler | None:
        if self._own is not None:
            return self._own
        if callback:
            return self._compiler_of(callback)
        # A checkpoint hides the script's `torch.compile` from the blocks inside it.
        if (operation := internals.running_operation()) is None:
            return self._thread.compiler
        return next((one for start, one in reversed(self._history) if start <= operation), None)

    def _compiler_of(self, callback: Any) -> Compiler:
        backend, compile = dynamo.backend_of(callback)
        for known, compiler in self._compilers:
            if known == backend:
                return compiler
        self._compilers.append((backend, Compiler(compile, len(self._blocks))))
        return self._compilers[-1][1]


def _choose(passes: "weakref.ref[Passes]", callback: Any) -> Compiler | None:
    return None if (own := passes()) is None else own.choose(callback)


class _Hook:
    """A copy of the model is no part of the engine, and gets a hook that does nothing."""

    def __init__(self, passes: Passes, method: Callable[[Passes, nn.Module, Any], None]) -> None:
        self._passes, self._method = weakref.ref(passes), method

    @dynamo.ends_graph
    def __call__(self, entrance: nn.Module, *_: object) -> None:
        self._run(entrance, dynamo.dynamo_callback())

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_hook, ()

    @internals.left_uncompiled
    def _run(self, entrance: nn.Module, callback: Any) -> None:
        if (passes := self._passes()) is not None:
            self._method(passes, entrance, callback)


def _idle_hook() -> Callable[..., None]:
    """Pickled models refer to it by this name."""
    return _do_nothing


def _do_nothing(*_: object) -> None:
    pass
