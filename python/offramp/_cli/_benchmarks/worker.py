"""One contender. For each line of input it runs once, and answers with a line of JSON."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from offramp._cli._benchmarks import models, steps, updates
from offramp._cli._benchmarks.drive import Drive

_STATE_BYTES_A_PARAMETER = 10


def build(
    name: str, workload: str, tensors: int, elements: int, folder: str, device: str
) -> steps.Timed:
    if name == "the drive":
        return _once(Drive(Path(folder), tensors * elements * _STATE_BYTES_A_PARAMETER).cycle)
    if workload in ("bf16", "fp32"):
        dtype = torch.bfloat16 if workload == "bf16" else torch.float32
        return _once(updates.build(name, dtype, tensors, elements))
    model = models.Transformer() if workload == "transformer" else models.Layers(tensors, elements)
    return steps.build(name, model.to(device), folder)


def _once(work: Callable[[], object]) -> steps.Timed:
    def run() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return run


def _figures(file: str) -> dict[str, int]:
    rows = (line.split() for line in Path("/proc/self", file).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def _disk_bytes() -> int:
    figures = _figures("io")
    return figures["read_bytes"] + figures["write_bytes"]


def main(job: dict[str, Any]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # DeepSpeed and its compiler print there.
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    # What PyTorch imports late is no part of any contender's memory.
    torch.optim.AdamW([torch.zeros(1)]).step()
    importlib.import_module(
        "deepspeed" if "DeepSpeed" in job["name"] else "offramp._engine.initialize"
    )
    imports_kib = _figures("status")["VmRSS"]
    run = build(**job)
    for _ in sys.stdin:
        disk_before, seconds = _disk_bytes(), run()
        answer = {
            "seconds": seconds,
            "disk_bytes": (_disk_bytes() - disk_before) / steps.STEPS,
            "peak_bytes": (_figures("status")["VmHWM"] - imports_kib) << 10,
        }
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
