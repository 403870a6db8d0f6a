"""Builds models that fit neither the device nor RAM, with DeepSpeed's names."""

import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from offramp import _native
from offramp._base.config import Config
from offramp._base.devices import choose_device
from offramp._base.log import logger
from offramp._gate.buffer_types import BufferTypes
from offramp._gate.model import can_gate, can_stream, dtype_after_cast, is_packed, keep_in_fp32
from offramp._gate.shelf import Shelf
from offramp._gate.waiting import keep_off_the_gpu
from offramp._params.slot import Slot
from offramp._patches.pytorch import register_copy_hook
from offramp._ranks.first_values import share_values
from offramp._ranks.group import connect, world_size
from offramp._runtime.managed import ManagedModel, manager_of

__all__ = ["GatheredParameters", "Init"]

#: Numbers tensors as `Init` meets them, which is in the same order on every rank.
_SERIALS = itertools.count()
_IS_INSIDE = ContextVar("is_inside_init", default=False)


class Init(AbstractContextManager["Init"]):
    """Inside, each new parameter is cast, and goes straight to where the config keeps weights.

    With an NVMe folder for weights, the model is never whole in RAM. It is never on the GPU,
    even after `.to("cuda")`. Buffers get the same dtype, unless the model asks for another.
    `module` gives an existing model the same treatment. `dtype` overrides the config's precision.
    All ranks must enter it, and leave with the first rank's parameters and buffers. DeepSpeed's
    other arguments only tune its own partitioning, and cannot change a result.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
    ) -> None:
        self._enabled, self._dtype = enabled, dtype
        self._shelf: Shelf | None = None
        self._casts_buffers = True
        self._sizes: dict[object, int] = {}
        self._fp32_patterns: list[str] | None = None
        #: The modules that were seen, and whether each is a part of another.
        self._built: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._blocks: list[ExitStack] = []
        if not enabled:
            return
        if mpu is not None or zero_quantized_weights or zero_quantized_nontrainable_weights:
            raise ValueError("zero.Init has neither model parallelism (mpu) nor quantized weights")
        for group in (data_parallel_group, sequence_data_parallel_group):
            if group is not None and dist.get_world_size(group) != world_size():
                raise ValueError("zero.Init cannot take a group of only some of the job's ranks")
        source = config if config_dict_or_path is None else config_dict_or_path
        if source is not None:
            settings = Config(source, world_size())
            self._dtype, self._fp32_patterns = dtype or settings.precision, settings.keep_in_fp32
            self._casts_buffers = settings.buffer_dtype is None  # Else `initialize` casts them.
            native = _native.Shelf.open(settings.native)
            self._shelf = None if native is None else Shelf(native)
            for notice in _native.take_notices():
                logger.debug(notice)  # `initialize` says the same of this folder.
        if remote_device == "nvme" and self._shelf is None:
            raise ValueError(
                'remote_device="nvme" needs a config with zero_optimization.offload_param.nvme_path'
            )
        if module is not None:
            keep_in_fp32(module, self._dtype, self._fp32_patterns)
        for owner in module.modules() if module is not None else ():
            for name, parameter in owner.named_parameters(recurse=False):
                self._place(owner, name, parameter)
        if module is not None:
            _share_first_ranks([module])

    def __enter__(self) -> "Init":
        self._blocks.append(block := ExitStack())
        if not self._enabled:
            return self
        block.enter_context(_alike_on_all_ranks())
        block.enter_context(register_module_parameter_registration_hook(self._place))
        block.enter_context(register_module_buffer_registration_hook(lambda *b: _number(b[-1])))
        if self._casts_buffers and self._dtype in (torch.bfloat16, torch.float16):
            types = BufferTypes(self._dtype)
            block.callback(types.cast_buffers)
            block.enter_context(types)
            block.enter_context(register_module_buffer_registration_hook(types.note_buffer))
        block.enter_context(register_module_module_registration_hook(self._note_part))
        block.callback(self._widen_kept)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._blocks.pop().__exit__(*failure)

    def _note_part(self, whole: nn.Module, name: str, part: nn.Module | None) -> None:
        self._built.setdefault(whole, False)
        if part is not None:
            self._built[part] = True

    def _widen_kept(self) -> None:
        """Names are known only once a model is whole, and that is before its weights are loaded."""
        models = [module for module, is_part in self._built.items() if not is_part]
        self._built.clear()
        for model in models:
            for tensor in keep_in_fp32(model, self._dtype, self._fp32_patterns):
                if (dtype := dtype_after_cast(tensor, self._dtype)) != tensor.dtype:
                    tensor.data = tensor.data.to(dtype)

    def _place(self, owner: nn.Module, name: str, parameter: Tensor) -> None:
        self._built.setdefault(owner, False)
        dtype = dtype_after_cast(parameter, self._dtype)
        if not nn.parameter.is_lazy(parameter):
            self._sizes[id(owner), name] = parameter.numel() * dtype.itemsize
        keep_off_the_gpu(owner, self._sizes)
        _number(parameter)
        is_plain = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not is_plain or not can_stream(parameter, self._dtype):
            return
        if self._shelf is None:
            parameter.data = parameter.data.to("cpu", dtype)
        else:
            self._shelf.put(parameter, parameter.detach(), dtype)


class GatheredParameters(AbstractContextManager[None]):
    """A block in which `params` may be changed on `modifier_rank` alone; all ranks must enter it.

    Weights can be read anywhere without it, and so it gathers nothing. On exit, every rank gets
    the values that `modifier_rank` left. Without one, writes count as they do anywhere else.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [params] if isinstance(params, Tensor) else params or ()
        self._parameters = (
            list({id(p): p for p in listed if p is not None}.values()) if enabled else []
        )
        self._modifier_rank = modifier_rank
        size = world_size()
        if enabled and modifier_rank is not None and not 0 <= modifier_rank < size:
            raise ValueError(f"modifier_rank is {modifier_rank}, but the job has {size} ranks")

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None or self._modifier_rank is None:
            return
        by_manager: dict[ManagedModel, list[Slot]] = {}
        unmanaged = []
        # Transformers passes a list made from a set, whose order differs between ranks.
        for parameter in sorted(self._parameters, key=lambda p: vars(p).get("offramp_serial", -1)):
            if (managed := manager_of(parameter)) and (slot := managed.find_slot(parameter)):
                by_manager.setdefault(managed, []).append(slot)
            else:
                unmanaged.append(parameter)
        if unmanaged and world_size() > 1:
            connect(choose_device(unmanaged))
            share_values(unmanaged, self._modifier_rank, "the end of zero.GatheredParameters")
        for managed, slots in by_manager.items():
            managed.share_writes(sorted(slots, key=lambda slot: slot.index), self._modifier_rank)

    def __enter__(self) -> None:
        return None


def _number(tensor: Tensor | None) -> None:
    if tensor is not None:
        vars(tensor).setdefault("offramp_serial", next(_SERIALS))


@contextmanager
def _alike_on_all_ranks() -> Iterator[None]:
    """Only the outermost block shares what was made, since it sees all of that too."""
    if world_size() == 1 or _IS_INSIDE.get():
        yield
        return
    made: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
    with ExitStack() as hooks:
        hooks.callback(_IS_INSIDE.reset, _IS_INSIDE.set(True))
        for register in (
            register_module_parameter_registration_hook,
            register_module_buffer_registration_hook,
            register_module_module_registration_hook,
            register_copy_hook,
        ):
            hooks.enter_context(register(lambda module, *_: made.setdefault(module)))
        yield
    gc.collect()  # Or a model that was thrown away might be left on some ranks only.
    _share_first_ranks(list(made))


def _share_first_ranks(models: list[nn.Module]) -> None:
    tensors = {id(t): t for one in models for t in (*one.parameters(), *one.buffers())}
    share_values([t for t in tensors.values() if can_gate(t) and not is_packed(t)], 0, "zero.Init")
