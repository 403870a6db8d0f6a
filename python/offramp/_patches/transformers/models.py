"""Takes Transformers' models off the detours that they make for stage 3."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from offramp._patches.checked import around

_IS_STAGE_3 = "is_deepspeed_zero3_enabled"


def let_ranks_differ(module: ModuleType) -> None:
    """To keep DeepSpeed's ranks in step, models run the layers that LayerDrop has dropped, and
    `generate` waits for every rank. Here a rank reads any weight by itself."""
    if _IS_STAGE_3 in vars(module):
        vars(module)[_IS_STAGE_3] = lambda: False


def resize_as_in_place(module: ModuleType) -> None:
    """In stage 3 an embedding gets a new parameter, which trains even if the old one was frozen.
    It is no longer tied either, so the head is then resized as if it were a weight of its own."""
    model, size = module.PreTrainedModel, "new_num_tokens"
    around(model, "_get_resized_embeddings", _resize_embeddings, ["old_embeddings"], [_IS_STAGE_3])
    around(model, "_get_resized_lm_head", _resize_head, ["old_lm_head", size, "transposed"])


def _resize_embeddings(
    theirs: Callable[..., Any], model: Any, old_embeddings: Any, *args: Any, **kwargs: Any
) -> Any:
    old = old_embeddings.weight
    resized = theirs(model, old_embeddings, *args, **kwargs)
    if resized.weight is not old:
        new = old if resized.weight.shape == old.shape else resized.weight
        resized.weight = new.requires_grad_(old.requires_grad)
        for owner in model.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                if parameter is old:
                    setattr(owner, name, new)
    return resized


def _resize_head(
    theirs: Callable[..., Any],
    model: Any,
    old_lm_head: Any,
    new_num_tokens: int | None = None,
    transposed: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if new_num_tokens is None or old_lm_head.weight.shape[int(transposed)] != new_num_tokens:
        return theirs(model, old_lm_head, new_num_tokens, transposed, *args, **kwargs)
    old_lm_head.out_features = new_num_tokens
    return old_lm_head
