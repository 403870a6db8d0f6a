"""Runs a block compiled, with real tensors in the place of its managed weights.

Dynamo cannot trace through the gate. So the block's weights are fetched first, outside any graph,
and an autograd function ties each to its parameter. What the compiled code saves of them is made
lazy again, so that they leave the device until backward asks for them.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import compiler_internals as dynamo
from offramp._base import hook_internals
from offramp._base import torch_internals as internals
from offramp._base.log import warn
from offramp._gate.lazy import LazyTensor, values_of_lazy
from offramp._passes.saved import Kept
from offramp._patches.pytorch import let_selective_checkpoints_use_ours

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
#: PyTorch's own limit for one function. A block that knows its index needs that many for itself.
_GRAPHS_A_BLOCK = 8
_CHECKPOINT = "_gradient_checkpointing_func"


class Compiler:
    """One backend, with its graphs. Blocks of one class share theirs."""

    def __init__(self, compile: Compile, blocks: int) -> None:
        self._compile, self._most_graphs = compile, _GRAPHS_A_BLOCK * max(blocks, 1)
        self._compiled: dict[type, Callable[..., Any]] = {}
        let_selective_checkpoints_use_ours()

    @internals.left_uncompiled
    def run(self, block: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        with dynamo.in_the_same_iteration():
            if type(block) not in self._compiled:
                # Dynamo keeps graphs by code, and would count all engines' against one limit.
                own = FunctionType(_call.__code__.replace(), _call.__globals__)
                self._compiled[type(block)] = self._compile(own)
            with _real_weights(block), dynamo.recompile_limit(self._most_graphs):
                return self._compiled[type(block)](forward, args, kwargs)


def _call(forward: Any, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class BlockForward:
    """Takes the place of a block's `forward`. `choose` gets Dynamo's callback, and gives the
    compiler for this call, if there is one."""

    def __init__(self, block: nn.Module, choose: Callable[[Any], Compiler | None], streams: bool):
        self._block, self._choose, self._streams = weakref.ref(block), choose, streams
        self._earlier = vars(block).get("forward")

    @property
    def __wrapped__(self) -> Any:
        block = self._block()
        return self._earlier or type(block).forward.__get__(block)  # type: ignore[union-attr]

    @dynamo.ends_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(dynamo.dynamo_callback(), args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the block is not this engine's."""
        if self._earlier is not None:
            return partial, (self._earlier,)
        return getattr, (self._block(), "forward")

    def remove(self) -> None:
        if (block := self._block()) is not None and vars(block).get("forward") is self:
            del block.forward
            vars(block).update({"forward": self._earlier} if self._earlier else {})

    @internals.left_uncompiled
    def _run(self, callback: Any, args: Any, kwargs: Any) -> Any:
        block, compiler = self._block(), self._choose(callback)
        if block is not None and compiler is not None and _checkpoints_itself(block):
            with _compiling_inside_checkpoint(block, compiler):
                return self.__wrapped__(*args, **kwargs)
        if block is None or compiler is None or (self._streams and _would_keep_casts(block)):
            return self.__wrapped__(*args, **kwargs)
        return compiler.run(block, self.__wrapped__, args, kwargs)


def _checkpoints_itself(block: nn.Module) -> bool:
    """As a layer of Transformers does, in the forward that its class was given."""
    is_on = vars(block).get("gradient_checkpointing") and block.training and torch.is_grad_enabled()
    code = getattr(type(block).forward, "__code__", None)
    return bool(is_on) and code is not None and _CHECKPOINT in code.co_names


@contextmanager
def _compiling_inside_checkpoint(block: nn.Module, compiler: Compiler) -> Iterator[None]:
    """Dynamo would give up on a checkpoint whose function has side effects, as theirs have."""
    checkpoint = vars(block)[_CHECKPOINT]

    def checkpoint_compiled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda *a, **k: compiler.run(block, function, a, k), *args, **kwargs)

    vars(block)[_CHECKPOINT] = checkpoint_compiled
    try:
        yield
    finally:
        vars(block)[_CHECKPOINT] = checkpoint


def _would_keep_casts(block: nn.Module) -> bool:
    is_saving = torch.is_grad_enabled() and internals.backward_id() == -1
    if not is_saving or hook_internals.is_checkpointing():
        return False
    for weight in block.parameters():
        kind = weight.device.type
        is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != weight.dtype
        if is_cast and weight.dim() > 1 and weight.is_floating_point():
            warn(
                "blocks run uncompiled, since compiled ones would keep autocast's copies of all "
                "streamed weights. Enable bf16 in the config, or activation checkpointing"
            )
            return True
    return False


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: LazyTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values_of_lazy(parameter).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


@contextmanager
def _real_weights(block: nn.Module) -> Iterator[None]:
    modules = (one for one in block.modules() if not isinstance(one, nn.RNNBase))  # It keeps them.
    places = [
        (table, name, parameter)
        for table in map(internals.parameter_table, modules)
        for name, parameter in table.items()
        if isinstance(parameter, LazyTensor) and parameter.plain_class is nn.Parameter
    ]
    lazies = {id(parameter): parameter for _, _, parameter in places}
    reals: dict[int, Tensor] = {key: _Fetched.apply(lazy) for key, lazy in lazies.items()}
    marks = [_mark(real) for real in reals.values()]
    try:
        for table, name, parameter in places:
            vars(reals[id(parameter)]).update(parameter.user_attributes())
            table[name] = reals[id(parameter)]
        with _saving_lazily({internals.storage_id(reals[key]): lazies[key] for key in reals}):
            yield
    finally:
        for table, name, parameter in places:
            table[name] = parameter
    if marks != [_mark(real) for real in reals.values()]:
        raise RuntimeError(
            f"{type(block).__name__} writes to its weights in its forward, which Offramp cannot "
            "follow in compiled code. Run the model uncompiled"
        )


def _mark(real: Tensor) -> tuple[int, int]:
    return (0 if real.is_inference() else internals.version_of(real)), real.data_ptr()


def _saving_lazily(by_storage: dict[int, LazyTensor]) -> AbstractContextManager[object]:
    """What a block that is recomputed saves is used at once, so that stays as it is."""
    if not torch.is_grad_enabled() or internals.backward_id() != -1:
        return nullcontext()
    outer_pack, outer_unpack = hook_internals.saved_tensors_hooks() or (Kept, Kept.unpack)

    @internals.left_uncompiled
    def pack(tensor: Tensor) -> Any:
        is_plain = internals.is_as_stored(tensor) and tensor.layout == torch.strided
        weight = by_storage.get(internals.storage_id(tensor)) if is_plain else None
        if weight is not None and weight.dtype == tensor.dtype:
            # A view, so that it has the parameter's version.
            tensor = weight.detach().as_strided(*internals.form_of(tensor)[1:])
        return outer_pack(tensor)

    @internals.left_uncompiled
    def unpack(packed: Any) -> Tensor:
        tensor: Tensor = outer_unpack(packed)
        return values_of_lazy(tensor) if isinstance(tensor, LazyTensor) else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
