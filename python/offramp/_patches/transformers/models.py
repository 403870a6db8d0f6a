"""Takes Transformers' models off the detours that they make for stage 3."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from offramp._gate.placer import PLACER
from offramp._patches import loading
from offramp._patches.checked import around, target

_IS_STAGE_3 = "is_deepspeed_zero3_enabled"
#: What ends with the running `from_pretrained`.
_LOAD: ContextVar[ExitStack | None] = ContextVar("load", default=None)


def let_ranks_differ(module: ModuleType) -> None:
    """To keep DeepSpeed's ranks in step, models run the layers that LayerDrop has dropped, and
    `generate` waits for every rank. Here a rank reads any weight by itself."""
    if _IS_STAGE_3 in vars(module):
        vars(module)[_IS_STAGE_3] = lambda: False


def build_as_anywhere_else(module: ModuleType) -> None:
    """In stage 3 a model is loaded, initialized and resized by other code, which skips weights,
    leaves some uninitialized and unfreezes others. Here the usual code runs, in `zero.Init`."""
    model = module.PreTrainedModel
    target(model, "_load_pretrained_model", uses=[_IS_STAGE_3])
    around(model, "from_pretrained", _from_pretrained, uses=["get_init_context"])
    around(model, "get_init_context", _get_init_context, ["dtype", "is_quantized"])
    around(model, "_from_config", _from_config)
    around(model, "resize_token_embeddings", _resize)
    loading.adjust(model)
    let_ranks_differ(module)


def _from_pretrained(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as load:
        load.callback(_LOAD.reset, _LOAD.set(load))
        return theirs(*args, **kwargs)


def _get_init_context(
    theirs: Callable[..., Any], cls: type, dtype: Any, is_quantized: bool, *args: Any, **kwargs: Any
) -> Any:
    """Only now is it known whether a quantizer places the weights."""
    if not is_quantized and (load := _LOAD.get()) is not None:
        load.enter_context(_zero_init())
    return theirs(cls, dtype, is_quantized, *args, **kwargs)


def _from_config(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _zero_init() if _LOAD.get() is None else nullcontext():
        return theirs(*args, **kwargs)


def _resize(theirs: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The new rows are random, and a model that gets no engine must be the same on all ranks."""
    import deepspeed
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    embeddings = theirs(model, *args, **kwargs)
    head = model.get_output_embeddings()
    resized = [*embeddings.parameters(), *(() if head is None else head.parameters())]
    is_shared = is_deepspeed_zero3_enabled() and getattr(model, "hf_quantizer", None) is None
    with deepspeed.zero.GatheredParameters(resized, modifier_rank=0, enabled=is_shared):
        return embeddings


def _zero_init() -> Any:
    import deepspeed
    from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

    is_wanted = is_deepspeed_zero3_enabled() and PLACER.get() is None
    return deepspeed.zero.Init(config_dict_or_path=deepspeed_config(), enabled=is_wanted)
