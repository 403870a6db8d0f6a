"""The arguments that give a training script the batch of a plan."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any


def for_trainer(batch: dict[str, Any], dtype: str, has_gpu: bool) -> list[str]:
    words = ["--per_device_train_batch_size", str(batch["samples"])]
    words += ["--per_device_eval_batch_size", str(batch["samples"])]
    words += ["--gradient_accumulation_steps", str(batch["accumulation_steps"])]
    # TRL's default is bf16, and its flag needs a value.
    words += ["--bf16", str(dtype == "bf16").lower()]
    words += ["--fp16", "true"] if dtype == "fp16" else []
    words += [_checkpointing_flag(), str(batch["checkpoints"]).lower()]
    return words + ([] if has_gpu else ["--use_cpu"])


def for_diffusers(batch: dict[str, Any], dtype: str) -> list[str]:
    """As its examples name them."""
    words = ["--train_batch_size", str(batch["samples"])]
    words += ["--gradient_accumulation_steps", str(batch["accumulation_steps"])]
    words += ["--mixed_precision", "no" if dtype == "fp32" else dtype]
    return words + ["--gradient_checkpointing"] * batch["checkpoints"]


def _checkpointing_flag() -> str:
    """The releases that have the new name deprecate the old. An import would take seconds."""
    found = find_spec("transformers")
    if found and found.origin:
        source = Path(found.origin).with_name("training_args.py")
        if source.is_file() and b"\n    activation_checkpointing:" not in source.read_bytes():
            return "--gradient_checkpointing"
    return "--activation_checkpointing"
