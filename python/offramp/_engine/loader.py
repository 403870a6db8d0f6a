"""The loader that `initialize` makes for `training_data`."""

import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from offramp._base import torch_internals as internals
from offramp._base.config import Config
from offramp._ranks.group import world_size

_Collate = Callable[[list[Any]], Any] | None
_WORKERS = 2


def make_loader(
    data: Dataset[Any], collate_fn: _Collate, settings: Config, device: torch.device
) -> DataLoader[Any]:
    if settings.micro_batch_size is None:
        raise ValueError(
            "training_data needs train_micro_batch_size_per_gpu or train_batch_size in the config"
        )
    shuffle = not isinstance(data, IterableDataset)
    sampler = _ReshufflingSampler(data) if shuffle and world_size() > 1 else None
    # Each worker would repeat a stream that does not split itself, and none can use CUDA.
    is_on_cpu = shuffle and (device.type == "cpu" or not _uses_cuda(data, collate_fn, settings))
    has_workers = is_on_cpu and not multiprocessing.current_process().daemon
    return DataLoader(
        data,
        settings.micro_batch_size,
        shuffle=shuffle and sampler is None,
        sampler=sampler,
        collate_fn=collate_fn,
        drop_last=settings.drop_last_batch,
        num_workers=_WORKERS * has_workers,
        # Any other way of starting them would run the script again.
        multiprocessing_context="fork" if has_workers else None,
        pin_memory=is_on_cpu and device.type == "cuda",
    )


def _uses_cuda(data: Dataset[Any], collate_fn: _Collate, settings: Config) -> bool:
    """Only a trial batch can tell."""
    with torch.random.fork_rng(devices=[]):
        trial = next(iter(DataLoader(data, settings.micro_batch_size, collate_fn=collate_fn)), None)
    leaves = internals.leaves_of(getattr(trial, "data", trial))  # Tokenizers give a UserDict.
    return any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves)


class _ReshufflingSampler(DistributedSampler[int]):
    """Each rank's share of the data, in a new order at each epoch without `set_epoch`."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.set_epoch(self.epoch + 1)
        return indices
