"""Takes PEFT's layers off the detours that they make for stage 3."""

from types import ModuleType

from offramp._patches.checked import target


def read_tokens_directly(module: ModuleType) -> None:
    """PEFT's detour for trainable tokens broadcasts them, and needs the weights on a GPU."""
    name = "check_deepspeed_zero3_enabled"
    target(module.TrainableTokensLayer, "update_layer", uses=[name])
    vars(module)[name] = lambda: False
