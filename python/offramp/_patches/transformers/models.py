"""Takes Transformers' models off the detours that they make for stage 3."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch

from offramp._base.unconfigured import AUTO
from offramp._gate.placer import PLACER
from offramp._patches import four_bits, loading
from offramp._patches.accelerate.auto_ends import end_before_reshaping
from offramp._patches.checked import around, target

_IS_STAGE_3 = "is_deepspeed_zero3_enabled"


@dataclass
class _Load:
    """The running `from_pretrained`."""

    #: What ends with it.
    blocks: ExitStack = field(default_factory=ExitStack)
    #: The script's, which in stage 3 is kept from Transformers until the quantizer is known.
    device_map: Any = None
    #: Under `offramp.auto`, where the model is to say that it is.
    device: torch.device | None = None


_LOAD: ContextVar[_Load | None] = ContextVar("load", default=None)


def let_ranks_differ(module: ModuleType) -> None:
    """To keep DeepSpeed's ranks in step, models run the layers that LayerDrop has dropped, and
    `generate` waits for every rank. Here a rank reads any weight by itself."""
    if _IS_STAGE_3 in vars(module):
        vars(module)[_IS_STAGE_3] = lambda: False


@cache
def build_as_anywhere_else(module: ModuleType) -> None:
    """In stage 3 a model is loaded, initialized and resized by other code, which skips weights,
    leaves some uninitialized and unfreezes others. Here the usual code runs, in `zero.Init`."""
    model = module.PreTrainedModel
    target(model, "_load_pretrained_model", uses=[_IS_STAGE_3])
    around(model, "from_pretrained", _from_pretrained, uses=["get_hf_quantizer"])
    around(module, "get_hf_quantizer", _get_quantizer, ["device_map"])
    around(model, "_from_config", _from_config)
    around(model, "resize_token_embeddings", _resize, ["new_num_tokens", "pad_to_multiple_of"])
    loading.adjust(model)
    let_ranks_differ(module)


def _from_pretrained(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (load := _Load()).blocks:
        load.blocks.callback(_LOAD.reset, _LOAD.set(load))
        if _is_stage_3():
            load.device_map = kwargs.pop("device_map", None)
        loaded = theirs(*args, **kwargs)
    if load.device is not None:
        (loaded[0] if isinstance(loaded, tuple) else loaded).to(load.device)
    return loaded


def _get_quantizer(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only now is it known whether a quantizer places the weights."""
    from transformers.integrations.accelerate import check_and_set_device_map

    quantizer, config, device_map = theirs(*args, **kwargs)
    if (load := _LOAD.get()) is None:
        return quantizer, config, device_map
    wanted = device_map if load.device_map is None else load.device_map
    has_four_bits = (AUTO.is_on or _is_stage_3()) and four_bits.device_for(
        quantizer, wanted
    ) is not None
    if load.device_map is not None and not has_four_bits:
        check_and_set_device_map(load.device_map)  # It refuses any, as it would have.
    if quantizer is None and AUTO.is_on and wanted is not None:
        if "meta" in map(str, loading.places_in(wanted)):
            return quantizer, config, wanted
        load.device, wanted = loading.first_gpu(wanted), None
    if quantizer is None or has_four_bits:
        load.blocks.enter_context(_zero_init())
    return quantizer, config, wanted


def _from_config(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _zero_init() if _LOAD.get() is None else nullcontext():
        return theirs(*args, **kwargs)


def _resize(theirs: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The new rows are random, and a model that gets no engine must be the same on all ranks."""
    from offramp import zero

    if AUTO.is_on:
        _release_if_resized(model, *args, **kwargs)
    embeddings = theirs(model, *args, **kwargs)
    head = model.get_output_embeddings()
    resized = [*embeddings.parameters(), *(() if head is None else head.parameters())]
    is_shared = _is_stage_3() and getattr(model, "hf_quantizer", None) is None
    with zero.GatheredParameters(resized, modifier_rank=0, enabled=is_shared):
        return embeddings


def _release_if_resized(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: Any,
    **__: Any,
) -> None:
    weight = model.get_input_embeddings().weight
    wanted = new_num_tokens or len(weight)
    if wanted + -wanted % (pad_to_multiple_of or 1) != len(weight):
        end_before_reshaping(model, weight)


def _zero_init() -> Any:
    if PLACER.get() is not None or not (_is_stage_3() or AUTO.is_on):
        return nullcontext()
    if not _is_stage_3():
        from offramp.zero import _placing_alone

        return _placing_alone(AUTO.nvme_path)
    import deepspeed
    from transformers.integrations.deepspeed import deepspeed_config

    return deepspeed.zero.Init(config_dict_or_path=deepspeed_config())


def _is_stage_3() -> bool:
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    return bool(is_deepspeed_zero3_enabled())
