"""Prints how fast this machine's device multiplies, and how fast its bus is, as JSON."""

import json
import sys
import time
from collections.abc import Callable

import torch

from offramp._base import card
from offramp._base.devices import choose_device
from offramp._base.tensors import DTYPES

_LEAST_SECONDS, _MOST_SIDE, _COPIED_BYTES = 0.05, 4096, 64 << 20


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three runs."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _flops(device: torch.device, dtype: torch.dtype, most_bytes: int) -> float:
    side = 128
    while True:
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        seconds = _seconds(lambda matrix=matrix: matrix @ matrix.T, device)  # type: ignore[misc]
        if seconds > _LEAST_SECONDS or side == _MOST_SIDE or 4 * matrix.nbytes > most_bytes:
            return 2 * side**3 / seconds
        side *= 2


def main() -> None:
    device, dtype = choose_device([]), DTYPES[sys.argv[1]]
    if device.type == "cpu":
        print(json.dumps({"flops": _flops(device, dtype, _COPIED_BYTES)}))
        return
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    size_bytes = min(_COPIED_BYTES, free_bytes // 8)
    pinned = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    found = {
        "flops": _flops(device, dtype, size_bytes),
        "bus": size_bytes / _seconds(lambda: pinned.to(device, non_blocking=True), device),
    }
    free_bytes = card.capacity_bytes(device)  # Less now, with cuBLAS loaded.
    print(json.dumps(found | {"gpu_bytes": total_bytes, "free_gpu_bytes": free_bytes}))


if __name__ == "__main__":
    main()
