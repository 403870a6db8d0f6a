"""Builds models that fit neither the device nor RAM, with DeepSpeed's names."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from offramp._base.host_memory import HostMemory
from offramp._base.log import logger
from offramp._base.unconfigured import config_for
from offramp._gate.model import can_gate
from offramp._gate.packed import is_packed
from offramp._gate.placer import PLACER, Placer
from offramp._gate.shelf import Shelf
from offramp._params.slot import Slot
from offramp._patches.loading import load_through_placers
from offramp._patches.pytorch import register_copy_hook
from offramp._ranks.first_values import share_values
from offramp._ranks.group import connect, world_size
from offramp._runtime.managed import ManagedModel, manager_of

__all__ = ["GatheredParameters", "Init"]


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
        self._placer: Placer | None = None
        self._blocks: list[ExitStack] = []
        if not enabled:
            return
        if mpu is not None or zero_quantized_weights or zero_quantized_nontrainable_weights:
            raise ValueError("zero.Init has neither model parallelism (mpu) nor quantized weights")
        for group in (data_parallel_group, sequence_data_parallel_group):
            if group is not None and dist.get_world_size(group) != world_size():
                raise ValueError("zero.Init cannot take a group of only some of the job's ranks")
        source = config if config_dict_or_path is None else config_dict_or_path
        settings = None if source is None else Config(source, world_size())
        shelf = None if settings is None else _open_shelf(settings)
        if remote_device == "nvme" and shelf is None:
            raise ValueError(
                'remote_device="nvme" needs a config with zero_optimization.offload_param.nvme_path'
            )
        if settings is None:
            self._placer = Placer(dtype)
        else:
            casts_buffers = settings.buffer_dtype is None  # Else `initialize` casts them.
            dtype = dtype or settings.precision
            self._placer = Placer(dtype, shelf, settings.keep_in_fp32, casts_buffers)
        if module is not None:
            self._placer.place_all(module)
            _share_first_ranks([module])

    def __enter__(self) -> "Init":
        with ExitStack() as block:
            if self._placer is not None:
                load_through_placers()
                block.enter_context(_alike_on_all_ranks())
                block.enter_context(self._placer.watching())
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *failure: Any) -> None:
        self._blocks.pop().__exit__(*failure)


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


def _placing_alone(nvme_path: str | None) -> AbstractContextManager[None]:
    """`Init` for a script that knows nothing of it. It casts nothing, and waits for no rank. Even
    without a folder, the weights stay unread until the plan has found room for them."""
    load_through_placers()
    settings = Config(config_for(nvme_path), 1)
    shelf = _open_shelf(settings) or Shelf(None, None, HostMemory(settings.host_memory_bytes))
    return Placer(None, shelf).watching()


def _open_shelf(settings: Config) -> Shelf | None:
    blobs = _native.Blobs.for_weights(settings.native)
    for notice in _native.take_notices():
        logger.debug(notice)  # `initialize` says the same of this folder.
    memory = HostMemory(settings.host_memory_bytes, settings.swap_folder)
    return None if blobs is None else Shelf(blobs, settings.swap_folder, memory)


@contextmanager
def _alike_on_all_ranks() -> Iterator[None]:
    """Only the outermost block shares what was made, since it sees all of that too."""
    if world_size() == 1 or PLACER.get() is not None:
        yield
        return
    made: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
    with ExitStack() as hooks:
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
