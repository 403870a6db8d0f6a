"""Trains a Llama of 1.1B parameters, with 15 GB of training state, in under 4 GiB of RAM."""

import argparse
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import offramp
from offramp._cli._benchmarks.timing import describe_machine

SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "use_cache": False,
}
#: The training state, and the weights once more while the model is being built.
DISK_BYTES_A_PARAMETER = 14 + 2
GIB = 1 << 30


def peak_rss_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB


def train(folder: str, steps: int) -> None:
    nvme = {"device": "nvme", "nvme_path": folder}
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme},
        "offramp": {"host_memory": "1GiB", "device_memory": "512MiB"},
    }
    start = time.perf_counter()
    with offramp.zero.Init(config_dict_or_path=config):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE))
    engine = offramp.initialize(model=model.train(), config=config)[0]
    print(f"built in {time.perf_counter() - start:.1f} s, peak RSS {peak_rss_gib():.2f} GiB")

    batch = torch.randint(SHAPE["vocab_size"], (1, 4))  # Most CPUs are very slow at bf16.
    for step in range(1, steps + 1):
        start = time.perf_counter()
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        engine.synchronize()
        print(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s")
    stats = engine.stats()
    print(f"swap {int(stats['disk_bytes']) / 1e9:.1f} GB")
    print(f"peak device cache {int(stats['cache_peak_bytes']) >> 20} MiB")
    print(f"peak RSS {peak_rss_gib():.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to use")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    with torch.device("meta"):
        parameters = LlamaForCausalLM(LlamaConfig(**SHAPE)).num_parameters()
    needed, free = parameters * DISK_BYTES_A_PARAMETER, shutil.disk_usage(arguments.path).free
    if free < needed:
        raise SystemExit(
            f"this needs {needed / 1e9:.0f} GB in {arguments.path}; {free / 1e9:.0f} are free"
        )
    print(f"{parameters / 1e9:.2f}B bf16 parameters; {describe_machine()}")
    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        train(folder, arguments.steps)


if __name__ == "__main__":
    main()
