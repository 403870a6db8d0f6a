"""`deepspeed.get_accelerator()`: the device that an engine would choose."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor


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

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._is_cuda else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._is_cuda else torch.manual_seed)(seed)

    def initial_seed(self) -> int:
        return int((torch.cuda if self._is_cuda else torch).initial_seed())

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        if not self._is_cuda:
            return torch.get_rng_state()
        return torch.cuda.get_rng_state(self.device_name(device_index))

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        if self._is_cuda:
            torch.cuda.set_rng_state(new_state, self.device_name(device_index))
        else:
            torch.set_rng_state(new_state)

    # Without a GPU, the memory is this process's RAM.

    def memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_allocated(device_index) if self._is_cuda else _own_ram("VmRSS")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_allocated(device_index) if self._is_cuda else _own_ram("VmHWM")

    def memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_reserved(device_index) if self._is_cuda else _own_ram("VmRSS")

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_reserved(device_index) if self._is_cuda else _own_ram("VmHWM")

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats(device_index)
        else:
            Path("/proc/self/clear_refs").write_text("5")

    memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        if self._is_cuda:
            return torch.cuda.memory_stats(device_index)
        fields = {"current": "VmRSS", "peak": "VmHWM"}
        return {f"allocated_bytes.all.{name}": _own_ram(field) for name, field in fields.items()}

    def total_memory(self, device_index: int | None = None) -> int:
        if self._is_cuda:
            return torch.cuda.mem_get_info(device_index)[1]
        return _bytes_in("/proc/meminfo", "MemTotal")

    def available_memory(self, device_index: int | None = None) -> int:
        if self._is_cuda:
            return torch.cuda.mem_get_info(device_index)[0]
        return _bytes_in("/proc/meminfo", "MemAvailable")

    def is_bf16_supported(self) -> bool:
        return not self._is_cuda or torch.cuda.is_bf16_supported()

    def communication_backend_name(self) -> str:
        return "nccl" if self._is_cuda else "gloo"


def _own_ram(field: str) -> int:
    return _bytes_in("/proc/self/status", field)


def _bytes_in(path: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path(path).read_text())[0]) << 10
