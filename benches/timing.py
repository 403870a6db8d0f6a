"""Times contenders in turn within one run, so that a noisy machine slows them alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 2
) -> dict[str, list[float]]:
    """Each contender's seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(-warm_up, rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if round_index >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def summary(values: list[float]) -> str:
    """The median, and the range of the middle half."""
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}"
