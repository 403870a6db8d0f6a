"""Follows the calls of one model, with hooks on its entrances.

Libraries also call a model's inner parts, as TRL does to chunk its loss. So a *pass* begins at
whichever entrance is reached first.
"""

import threading
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._passes.activations import Activations
from offramp._passes.compiled import BlockForward, Compiler
from offramp._passes.outline import outline_of

#: By entrance. A copy of a model has the hooks too, and there they do nothing.
_PASSES: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Passes]]" = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        #: How deep in module calls the running pass began, and the id of that entrance.
        self.entrance: tuple[int, int] | None = None
        self.hooks = ExitStack()
        self.compiler: Compiler | None = None


class Passes:
    def __init__(
        self, model: nn.Module, activations: Activations | None, most_block_bytes: int | None
    ) -> None:
        """`most_block_bytes` is None if the device keeps all weights."""
        outline = outline_of(model, most_block_bytes or 1 << 62)
        self.activations, self.repeats = activations, outline.repeats
        self._streams = most_block_bytes is not None
        self._blocks = weakref.WeakSet(outline.blocks)
        self._entrances = weakref.WeakSet(outline.entrances)
        self._parents = weakref.WeakSet(
            module
            for module in model.modules()
            if any(dynamo.uncompiled(child) in self._blocks for child in module.children())
        )
        self._thread, self._forwards = _Thread(), list[BlockForward]()
        self._compilers: list[tuple[object, Compiler]] = []
        #: That of `engine.compile`, and that of the last pass which a backward may recompute.
        self._own: Compiler | None = None
        self._of_training: Compiler | None = None
        for entrance in outline.entrances:
            _PASSES[entrance] = weakref.ref(self)
            internals.add_forward_pre_hook(entrance, _enter)
            internals.add_forward_hook(entrance, _leave)

    def compile(self, options: dict[str, Any]) -> None:
        """From now on, blocks run under `torch.compile` with these options."""
        torch.compile(_leave, **options)  # It refuses bad options now.
        self._own = Compiler(partial(torch.compile, **options), len(self._blocks))
        self._take_over_blocks()

    def close(self) -> None:
        for entrance in self._entrances:
            if (own := _PASSES.get(entrance)) is not None and own() is self:
                internals.remove_forward_pre_hook(entrance, _enter)
                internals.remove_forward_hook(entrance, _leave)
        for forward in self._forwards:
            forward.remove()

    def enter(self, callback: Any) -> None:
        thread, calls = self._thread, list(enumerate(internals.called_modules()[::-1]))
        if thread.entrance not in calls[:-1]:
            thread.hooks.close()  # Ctrl-C ends a pass without its last hook.
            thread.entrance, thread.compiler = calls[-1], None
            self._offload_from_here()
        if callback:
            thread.compiler = self._compiler_of(callback)
        if not self._forwards and (callback or self._has_compiled_blocks()):
            self._take_over_blocks()
        if torch.is_grad_enabled() and internals.backward_id() == -1:
            self._of_training = thread.compiler

    def leave(self, entrance: nn.Module) -> None:
        thread = self._thread
        if thread.entrance == (len(internals.called_modules()) - 1, id(entrance)):
            thread.entrance = thread.compiler = None
            thread.hooks.close()

    def _offload_from_here(self) -> None:
        """Not over anyone else's hooks, which may be those of a checkpoint around the model."""
        is_saving = torch.is_grad_enabled() and internals.backward_id() == -1
        if self.activations is not None and is_saving and internals.can_hook_saved_tensors():
            self._thread.hooks.enter_context(self.activations.hooks())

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
        return self._thread.compiler if internals.backward_id() == -1 else self._of_training

    def _compiler_of(self, callback: Any) -> Compiler:
        backend, compile = dynamo.backend_of(callback)
        for known, compiler in self._compilers:
            if known == backend:
                return compiler
        self._compilers.append((backend, Compiler(compile, len(self._blocks))))
        return self._compilers[-1][1]


def _choose(passes: "weakref.ref[Passes]", callback: Any) -> Compiler | None:
    return None if (own := passes()) is None else own.choose(callback)


def _passes_of(entrance: nn.Module) -> Passes | None:
    known = _PASSES.get(entrance)
    return None if known is None else known()


@dynamo.ends_graph
def _enter(entrance: nn.Module, _: object) -> None:
    _enter_uncompiled(entrance, dynamo.dynamo_callback())


@internals.left_uncompiled
def _enter_uncompiled(entrance: nn.Module, callback: Any) -> None:
    if (passes := _passes_of(entrance)) is not None:
        passes.enter(callback)


@internals.left_uncompiled
@dynamo.ends_graph
def _leave(entrance: nn.Module, *_: object) -> None:
    if (passes := _passes_of(entrance)) is not None:
        passes.leave(entrance)
