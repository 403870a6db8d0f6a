"""The share of time in which a SIMULATED RTX 3060 computes, on a Llama 7B in the usual order.

Run it under `gpu/double/on-card --mib 192`. The model is an eighth as wide, so it has 1/64 of the
bytes, and so have the card and the RAM. The rates of the card, the bus and the drive are divided by
64 too, and then by --slowdown, which keeps the host's own time small. Only matrix products cost
time. The batch is tiny, and the card's rate is scaled so that it stands for the tokens.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import offramp
import simulated_card
from offramp import _native

SHAPE: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 1376,
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
    "vocab_size": 4000,
    "use_cache": False,
}
SHRINK, REAL_TOKENS = 64, 4
FLOPS, READ_RATE, WRITE_RATE = 22e12, 6.5e9, 1.8e9
HOST_MEMORY_BYTES = 26 << 30
#: The journal's pages take turns over four steps, so any later step is as long as the next.
STEPS_TO_WARM_UP = 6


@dataclass(frozen=True)
class Job:
    micro_batches: int
    tokens: int
    bus_gb_per_second: float
    #: With none, the state is in RAM.
    drives: int


JOBS = {
    "16x2048": Job(16, 2048, 12, drives=1),
    "4x16384": Job(4, 16384, 12, drives=1),
    "ram-12": Job(1, 2048, 12, drives=0),
    "ram-24": Job(1, 1024, 24, drives=0),
    "two-drives": Job(16, 2048, 12, drives=2),
}


def build(job: Job, folders: list[str], sections: dict[str, Any] | None = None) -> offramp.Engine:
    config: dict[str, Any] = {
        "gradient_accumulation_steps": job.micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "offload_param": {"device": "cpu"},
            # What Trainer makes of "auto", and DeepSpeed's default.
            "stage3_prefetch_bucket_size": 0.9 * SHAPE["hidden_size"] ** 2,
            "stage3_max_live_parameters": 1e9 / SHRINK,
        },
    }
    if folders:
        config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": folders}
        config["offramp"] = {"host_memory": HOST_MEMORY_BYTES // SHRINK}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    # Transformers is renaming this method.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return offramp.initialize(model=model.train(), config=config | (sections or {}))[0]


def set_rates(job: Job, folders: list[str], divisor: float) -> None:
    for drive in folders:
        _native.model_drive(drive, READ_RATE / divisor, WRITE_RATE / divisor)
    simulated_card.bus(job.bus_gb_per_second / divisor)
    simulated_card.compute(flops=FLOPS / divisor * REAL_TOKENS / job.tokens, skip_matmuls=True)


def measure(job: Job, folder: Path, slowdown: float, steps: int) -> str:
    folders = [str(folder / str(at)) for at in range(job.drives)]
    set_rates(job, folders, divisor=1)
    engine = build(job, folders)
    batch = torch.randint(SHAPE["vocab_size"], (1, REAL_TOKENS), device="cuda")

    def fill_window() -> None:
        engine.backward(engine(batch, labels=batch).loss)
        while not engine.is_gradient_accumulation_boundary():
            engine.step()
            engine.backward(engine(batch, labels=batch).loss)

    def step() -> None:
        """From one update's start to the next's."""
        engine.step()
        fill_window()

    fill_window()
    for _ in range(STEPS_TO_WARM_UP):
        step()
    set_rates(job, folders, SHRINK * slowdown)
    start, before = time.monotonic(), engine.stats()
    with simulated_card.trace() as rows:
        for _ in range(steps):
            step()
        seconds, after = time.monotonic() - start, engine.stats()
    busy_seconds = sum(row.end - row.start for row in rows if row.kind == "kernel")
    engine.destroy()
    gigabytes = [
        (after[f"{key}_bytes"] - before[f"{key}_bytes"]) * SHRINK / steps / 1e9
        for key in ("upload", "disk_read", "disk_written")
    ]
    figures = [100 * busy_seconds / seconds, seconds / steps / slowdown, *gigabytes]
    return "".join(f"{figure:12.1f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; default: all")
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on a drive")
    parser.add_argument("--slowdown", type=float, default=1)
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Idle threads of the simulated kernels would spin.
    columns = ("GPU busy, %", "s a step", "GB uploaded", "GB read", "GB written")
    print(f"{'simulated':<12}" + "".join(f"{name:>12}" for name in columns), flush=True)
    for name in arguments.jobs or JOBS:
        with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
            figures = measure(JOBS[name], Path(folder), arguments.slowdown, arguments.steps)
        print(f"{name:<12}{figures}", flush=True)


if __name__ == "__main__":
    main()
