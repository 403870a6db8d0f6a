"""Casts the parameters that are made or loaded inside `zero.Init`, and keeps them off the GPU."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from offramp._base.progress import byte_progress
from offramp._base.tensors import Layout
from offramp._gate.buffer_types import BufferTypes
from offramp._gate.lazy import LazyTensor, Link, Snapshot, put_behind_gate, take_from_gate
from offramp._gate.model import can_stream, dtype_after_cast, has_engine_type, keep_in_fp32
from offramp._gate.packed import weights_of, with_scales
from offramp._gate.shelf import Shelf, is_shelved
from offramp._gate.unread import is_being_loaded, origin_of, unread
from offramp._gate.waiting import keep_off_the_gpu
from offramp._patches.pytorch import before_conversions

#: Numbers tensors as they are met, which is in the same order on every rank.
_SERIALS = itertools.count()
#: That of the outermost block, whose hooks come first.
PLACER: "ContextVar[Placer | None]" = ContextVar("placer", default=None)
_IS_LOADING = ContextVar("is_loading", default=False)
_IS_INITIALIZING = ContextVar("is_initializing", default=False)
_IS_LEFT_ALONE = ContextVar("is_left_alone", default=False)


@contextmanager
def leaving_parameters_alone() -> Iterator[None]:
    """For those that are only made to be replaced."""
    token = _IS_LEFT_ALONE.set(True)
    try:
        yield
    finally:
        _IS_LEFT_ALONE.reset(token)


class Placer:
    def __init__(
        self,
        dtype: torch.dtype | None,
        shelf: Shelf | None = None,
        fp32_patterns: list[str] | None = None,
        casts_buffers: bool = True,
    ) -> None:
        self._dtype, self._shelf, self._fp32_patterns = dtype, shelf, fp32_patterns
        self._casts_buffers = casts_buffers and dtype in (torch.bfloat16, torch.float16)
        self._types: BufferTypes | None = None
        self._sizes: dict[object, int] = {}
        #: The modules that were seen, and whether each is a part of another.
        self._built: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as block:
            block.callback(PLACER.reset, PLACER.set(PLACER.get() or self))
            block.enter_context(register_module_parameter_registration_hook(self._place))
            replaces: Any = _place_buffer  # PyTorch's annotation lacks the result.
            block.enter_context(register_module_buffer_registration_hook(replaces))
            if self._casts_buffers and self._dtype is not None:
                self._types = types = BufferTypes(self._dtype)
                block.callback(types.cast_buffers)
                block.enter_context(types)
                block.enter_context(register_module_buffer_registration_hook(types.note_buffer))
            block.enter_context(register_module_module_registration_hook(self._note_part))
            block.callback(self._widen_kept)
            yield

    @contextmanager
    def loading(self, model: nn.Module, initializes: bool = False) -> Iterator[None]:
        """In this block the parameters of `model` keep the types that its loader gives them, so
        that it computes what it would anywhere else. If it `initializes`, they keep their
        devices too, whose random numbers they get. `place_all` must follow."""
        keep_in_fp32(model, self._dtype, self._fp32_patterns)
        if self._types is not None:
            self._types.cast_buffers()  # A loader's buffer gets the type of the one it replaces.
        with ExitStack() as block:
            block.callback(_IS_LOADING.reset, _IS_LOADING.set(True))
            block.callback(_IS_INITIALIZING.reset, _IS_INITIALIZING.set(initializes))
            yield

    def place_all(self, model: nn.Module) -> None:
        keep_in_fp32(model, self._dtype, self._fp32_patterns)
        unread_bytes = sum(p.nbytes for p in weights_of(model) if is_being_loaded(p))
        with byte_progress("Reading weights", unread_bytes) as advance:
            for owner in model.modules():
                for name, parameter in owner.named_parameters(recurse=False):
                    parts = (weights for _, weights in with_scales(name, parameter))
                    size_bytes = sum(part.nbytes for part in parts if is_being_loaded(part))
                    if is_shelved(parameter):
                        self._cast(parameter)
                    self._place(owner, name, parameter)
                    advance(size_bytes)
                for name, buffer in owner.named_buffers(recurse=False):
                    if is_being_loaded(buffer):  # It was put there past the hooks.
                        setattr(owner, name, _place_buffer(owner, name, buffer))

    def _note_part(self, whole: nn.Module, name: str, part: nn.Module | None) -> None:
        self._built.setdefault(whole, False)
        if part is not None:
            self._built[part] = True

    def _widen_kept(self) -> None:
        """Names are known only once a model is whole."""
        models = [module for module, is_part in self._built.items() if not is_part]
        self._built.clear()
        for model in models:
            for tensor in keep_in_fp32(model, self._dtype, self._fp32_patterns):
                self._cast(tensor)

    def _cast(self, tensor: Tensor) -> None:
        if (dtype := dtype_after_cast(tensor, self._dtype)) != tensor.dtype:
            tensor.data = tensor.data.to(dtype)

    def _place(self, owner: nn.Module, name: str, parameter: Tensor) -> None:
        if _IS_LEFT_ALONE.get():
            return
        self._built.setdefault(owner, False)
        for key, weights in with_scales(name, parameter):
            self._place_weights(owner, key, weights)

    def _place_weights(self, owner: nn.Module, name: str, parameter: Tensor) -> None:
        dtype = dtype_after_cast(parameter, self._dtype)
        if not nn.parameter.is_lazy(parameter):
            self._sizes[id(owner), name] = parameter.numel() * dtype.itemsize
        keep_off_the_gpu(owner, self._sizes)
        _number(parameter)
        if parameter.is_cuda and _IS_INITIALIZING.get():
            return
        is_plain = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
        if is_plain and can_stream(parameter, self._dtype):
            self._move(parameter, parameter.dtype if _IS_LOADING.get() else dtype)
        elif is_being_loaded(parameter) and not _IS_LOADING.get():
            self._move(parameter, dtype)

    def _move(self, parameter: Tensor, dtype: torch.dtype) -> None:
        if self._shelf is not None and has_engine_type(parameter, self._dtype):
            self._shelf.put(parameter, parameter.detach(), dtype)
            before_conversions(_cast_what_is_unread)
        elif isinstance(parameter, LazyTensor):
            layout, origin = Layout(parameter), origin_of(parameter, dtype)
            flat = layout.copy(parameter, "cpu", dtype) if origin is None else origin.read()
            put_behind_gate(parameter, Link(Snapshot(flat), dtype, flat.device, len(flat)), layout)
            take_from_gate(parameter, flat)
        else:
            parameter.data = parameter.data.to("cpu", dtype)


def _place_buffer(owner: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    if isinstance(lazy := buffer, LazyTensor) and is_being_loaded(lazy):
        buffer = lazy.exposed()
        vars(buffer).update(lazy.user_attributes())
    _number(buffer)
    return buffer


def _number(tensor: Tensor | None) -> None:
    if tensor is not None:
        vars(tensor).setdefault("offramp_serial", next(_SERIALS))


def _cast_what_is_unread(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Or `model.to(dtype)` would read the whole model, and write it to the shelf."""
    for parameter in module.parameters(recurse=False):
        if origin_of(parameter) and parameter.grad is None:
            dtype = convert(torch.empty(0, dtype=parameter.dtype, device="cpu")).dtype
            if dtype != parameter.dtype and (origin := origin_of(parameter, dtype)):
                parameter.data = unread(origin, parameter.shape, parameter.device)
