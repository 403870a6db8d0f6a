"""`deepspeed.get_accelerator()`: the device that an engine would choose."""

import os
from typing import NoReturn

import torch


class Accelerator:
    def __init__(self) -> None:
        self._is_cuda = os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()
        self._backend = torch.cuda if self._is_cuda else torch.cpu

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Offramp does not have deepspeed.get_accelerator().{name}")

    def is_available(self) -> bool:
        return True

    def device_name(self, device_index: int | None = None) -> str:
        if not self._is_cuda:
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device(self) -> int | str:
        return torch.cuda.current_device() if self._is_cuda else "cpu"

    def current_device_name(self) -> str:
        return f"cuda:{torch.cuda.current_device()}" if self._is_cuda else "cpu"

    def set_device(self, device_index: int) -> None:
        self._backend.set_device(device_index)

    def device_count(self) -> int:
        return int(self._backend.device_count())

    def synchronize(self, device_index: int | None = None) -> None:
        self._backend.synchronize(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._is_cuda else torch.manual_seed)(seed)

    def is_bf16_supported(self) -> bool:
        return not self._is_cuda or torch.cuda.is_bf16_supported()

    def communication_backend_name(self) -> str:
        return "nccl" if self._is_cuda else "gloo"
