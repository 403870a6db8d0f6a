"""Which device an engine trains on."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def on_device(device: torch.device | None) -> Iterator[None]:
    """Inside, `choose_device` gives `device`: the one that a trainer sends its batches to."""
    token = _DEVICE.set(device)
    try:
        yield
    finally:
        _DEVICE.reset(token)


def choose_device(parameters: Iterable[Tensor]) -> torch.device:
    """The GPU that the parameters are on, else this process's GPU, else the CPU."""
    device = _DEVICE.get()
    if device is None:
        device = next((p.device for p in parameters if p.is_cuda), None)
        if device is None and (
            os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available()
        ):
            return torch.device("cpu")
        # A bare `model.cuda()` gives the first GPU on every rank.
        if device is None or device.index == 0:
            device = _own_gpu(torch.cuda.current_device() if device is None else 0)
    if device.type != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device)
    return device


def _own_gpu(otherwise: int) -> torch.device:
    # Some launchers show each rank only its own.
    if torch.cuda.device_count() == 1:
        return torch.device("cuda", 0)
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    return torch.device("cuda", otherwise if local_rank < 0 else local_rank)
