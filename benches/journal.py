"""What a step moves through the drive, with no idle time between steps and with plenty."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import offramp
from offramp._cli._benchmarks.timing import describe_machine

LAYERS, LAYER_ELEMENTS, STEPS = 48, 4_000_000, 16


def measure(folder: str, idle_seconds: float) -> str:
    model = nn.ParameterList(torch.ones(LAYER_ELEMENTS).bfloat16() for _ in range(LAYERS))
    offload = {"device": "nvme", "nvme_path": folder}
    config = {
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 2, "offload_optimizer": offload},
    }
    engine = offramp.initialize(model=model, config=config)[0]
    gradient = torch.randn(LAYER_ELEMENTS).bfloat16()

    def step() -> tuple[float, int]:
        """The seconds of its update, and the bytes written in them."""
        time.sleep(idle_seconds)
        torch.autograd.backward(list(model), [gradient] * LAYERS)
        start, before = time.perf_counter(), engine.stats()["disk_written_bytes"]
        engine.step()
        engine.synchronize()
        return time.perf_counter() - start, engine.stats()["disk_written_bytes"] - before

    for _ in range(4):  # Until every page has been written once.
        step()
    before = engine.stats()
    seconds, urgent_bytes = map(sum, zip(*(step() for _ in range(STEPS)), strict=True))
    after, elements = engine.stats(), STEPS * LAYERS * LAYER_ELEMENTS
    read, written = (
        (after[key] - before[key]) / elements for key in ("disk_read_bytes", "disk_written_bytes")
    )
    engine.destroy()
    return f"{read:8.2f}{written:10.2f}{urgent_bytes / elements:24.2f}{seconds / STEPS:18.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to test")
    parser.add_argument("--idle-seconds", type=float, default=3, help="between two steps")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    print(f"Bytes a parameter a step, of {LAYERS} layers of 4M in bf16; {describe_machine()}")
    print(f"{'idle':>6}{'read':>8}{'written':>10}{'of them in the update':>24}{'its seconds':>18}")
    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        for idle_seconds in (0, arguments.idle_seconds):
            print(f"{idle_seconds:4.0f} s{measure(folder, idle_seconds)}", flush=True)


if __name__ == "__main__":
    main()
