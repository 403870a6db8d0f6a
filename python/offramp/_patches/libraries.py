"""The modules of other libraries whose DeepSpeed code would train wrongly or fail on Offramp.

Each library's patches are imported only when that library is.
"""

import re

from offramp._patches.importing import Adjust, lazily

#: The release whose behaviour Offramp follows. Libraries compare it with their minimums.
VERSION = "0.20.3+offramp"
#: Each module, and the function in this package that patches it.
_ADJUSTMENTS = {
    "accelerate.accelerator": "accelerate.accelerator.adjust",
    "accelerate.big_modeling": "loading.adjust_empty_weights",
    "diffusers.training_utils": "ema.adjust",
    "lightning.pytorch.strategies.deepspeed": "lightning.lead_to_our_strategy",
    "lightning.fabric.strategies.deepspeed": "lightning.refuse_their_strategy",
    "lightning_fabric.strategies.deepspeed": "lightning.refuse_their_strategy",
    "pytorch_lightning.strategies.deepspeed": "lightning.refuse_their_strategy",
    "peft.tuners.trainable_tokens.layer": "peft.read_tokens_directly",
    "transformers.generation.utils": "transformers.models.let_ranks_differ",
    "transformers.integrations.deepspeed": "transformers.trainer.adjust_config",
    "transformers.modeling_utils": "transformers.models.build_as_anywhere_else",
    "transformers.models.*": "transformers.models.let_ranks_differ",
    "transformers.trainer": "transformers.trainer.adjust",
    "transformers.trainer_seq2seq": "transformers.models.let_ranks_differ",
    "transformers.trainer_utils": "transformers.resuming.skip_unfinished_checkpoints",
}


def adjustment(name: str) -> Adjust | None:
    """What to apply to the module of this name as it is imported."""
    is_model = re.fullmatch(r"transformers\.models\.\w+\.modeling_\w+", name)
    path = _ADJUSTMENTS.get("transformers.models.*" if is_model else name)
    return None if path is None else lazily(path)
