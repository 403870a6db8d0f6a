"""DeepSpeed's loader has workers and pins its batches.

That of `offramp.initialize` does neither, since only some datasets survive a fork.
"""

import multiprocessing
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from offramp._base import torch_internals as internals


def add_workers(loader: DataLoader[Any], device: torch.device) -> None:
    # Each worker would repeat a stream that does not split itself, and none can use CUDA.
    if isinstance(loader.dataset, IterableDataset) or (
        device.type == "cuda" and _uses_cuda(loader)
    ):
        return
    loader.pin_memory = device.type == "cuda"
    if not multiprocessing.current_process().daemon:
        loader.num_workers = loader.prefetch_factor = 2
        loader.multiprocessing_context = "fork"  # Any other way would run the script again.


def _uses_cuda(loader: DataLoader[Any]) -> bool:
    """Only a trial batch can tell."""
    in_order = DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    with torch.random.fork_rng(devices=[]):
        trial = next(iter(in_order), None)
    leaves = internals.leaves_of(getattr(trial, "data", trial))  # Tokenizers give a UserDict.
    return any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves)
