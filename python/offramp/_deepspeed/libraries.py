"""The modules of other libraries whose DeepSpeed code would train wrongly or fail on Offramp.

Each library's patches are in a `for_*` module, which is imported only when that library is.
"""

import functools
import importlib
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from offramp._base import patches

#: The release whose behaviour Offramp follows. Libraries compare it with their minimums.
VERSION = "0.20.3+offramp"
_ADJUSTMENTS = {
    "accelerate.accelerator": "for_accelerate.adjust",
    "lightning.pytorch.strategies.deepspeed": "for_lightning.lead_to_our_strategy",
    "lightning.fabric.strategies.deepspeed": "for_lightning.refuse_their_strategy",
    "lightning_fabric.strategies.deepspeed": "for_lightning.refuse_their_strategy",
    "pytorch_lightning.strategies.deepspeed": "for_lightning.refuse_their_strategy",
    "peft.tuners.trainable_tokens.layer": "for_models.read_tokens_directly",
    "transformers.generation.utils": "for_models.let_ranks_differ",
    "transformers.integrations.deepspeed": "for_trainer.adjust_config",
    "transformers.modeling_utils": "for_models.resize_as_in_place",
    "transformers.models.*": "for_models.let_ranks_differ",
    "transformers.trainer": "for_trainer.adjust",
    "transformers.trainer_seq2seq": "for_models.let_ranks_differ",
    "transformers.trainer_utils": "for_resuming.skip_unfinished_checkpoints",
}


def adjustment(name: str) -> Callable[[ModuleType], None] | None:
    """What to apply to the module of this name as it is imported."""
    is_model = re.fullmatch(r"transformers\.models\.\w+\.modeling_\w+", name)
    if (path := _ADJUSTMENTS.get("transformers.models.*" if is_model else name)) is None:
        return None
    home, function = path.split(".")
    return lambda module: getattr(importlib.import_module(f"{__package__}.{home}"), function)(
        module
    )


def around(
    owner: Any,
    name: str,
    ours: Callable[..., Any],
    takes: Iterable[str] = (),
    uses: Iterable[str] = (),
) -> None:
    """Replaces a function of a module or a class with `ours`, which gets it as first argument."""
    theirs = patches.target(owner, name, takes, uses)

    @functools.wraps(theirs)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    setattr(owner, name, replacement)
