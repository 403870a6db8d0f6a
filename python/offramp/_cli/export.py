"""Write a checkpoint's model as ordinary safetensors.

It needs neither the model's code nor PyTorch. Tied weights are written under each of their names,
and buffers keep their type.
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
    checkpoint = _native.Checkpoint.open(arguments.checkpoint, arguments.tag, 0, 1)
    if checkpoint is None:
        raise FileNotFoundError(
            f"{arguments.checkpoint} has neither a file 'latest' nor a manifest. Name a tag"
        )
    with byte_progress("exporting", None) as progress:
        path = checkpoint.export(arguments.out, arguments.dtype, progress)
    print(f"wrote {path}")
    return 0
