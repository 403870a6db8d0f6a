"""Times contenders in turn within one run, so that a noisy machine slows them alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path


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


def quartiles(values: Sequence[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive") if values[1:] else [values[0]] * 3


def summary(values: Sequence[float]) -> str:
    """The median, and the range of the middle half."""
    low, median, high = quartiles(values)
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, {len(os.sched_getaffinity(0))} cores, PyTorch {metadata.version('torch')}"
