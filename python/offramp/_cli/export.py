"""Write a checkpoint's model as ordinary safetensors.

It does not need the model's code, and needs PyTorch only for a checkpoint of DeepSpeed's. Tied
weights are written under each of their names, and buffers keep their type. A LoRA model's folder
also gets the adapter, as PEFT saves it.
"""

import argparse

from offramp import _native
from offramp._base.progress import byte_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a save_dir, or the folder of one of its tags")
    parser.add_argument("out", help="a folder for from_pretrained, or a .safetensors file")
    parser.add_argument("--tag", help="default: the latest")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="default: the model's")


def run(arguments: argparse.Namespace) -> int:
    checkpoint = _open(arguments.checkpoint, arguments.tag)
    if checkpoint is None:
        raise FileNotFoundError(
            f"{arguments.checkpoint} has neither a file 'latest' nor a manifest. Name a tag"
        )
    with byte_progress("exporting", None) as progress:
        path = checkpoint.export(arguments.out, arguments.dtype, progress)
    print(f"wrote {path}")
    return 0


def _open(root: str, tag: str | None) -> _native.Checkpoint | None:
    if (folder := _native.Checkpoint.find_foreign(root, tag)) is None:
        return _native.Checkpoint.open(root, tag, 0, 1)
    from offramp._checkpoint.foreign import SavedByDeepSpeed

    return SavedByDeepSpeed(folder, with_configs=True).native
