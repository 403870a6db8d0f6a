"""Trains a random Llama of 1.1B parameters in 12 GB of VRAM: Offramp, FSDP2, and compute alone."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import offramp

VRAM_BYTES = 12e9
CONTENDER_LIMIT_SECONDS = 80
WARM_UP_STEPS, STEPS = 2, 5
Step = Callable[[Tensor], None]
Finish = Callable[[], None]


def compute_alone(model: Any) -> tuple[Step, Finish]:
    model.bfloat16()

    def step(batch: Tensor) -> None:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()

    return step, lambda: None


def with_offramp(model: Any) -> tuple[Step, Finish]:
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    }
    engine = offramp.initialize(model=model, config=config)[0]

    def step(batch: Tensor) -> None:
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()

    return step, engine.synchronize


def with_fsdp2(model: Any) -> tuple[Step, Finish]:
    on_gpu = model.device.type == "cuda"
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    meeting = f"file://{tempfile.mkdtemp()}/store"
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo", meeting, rank=0, world_size=1
    )
    policies: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu),
    }
    for module in [*model.model.layers, model]:
        fully_shard(module, **policies)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(batch: Tensor) -> None:
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: None


CONTENDERS = {"compute": compute_alone, "offramp": with_offramp, "fsdp2": with_fsdp2}


def measure(name: str, smoke: bool) -> None:
    device = torch.device("cpu" if smoke else "cuda:0")
    if not smoke:
        torch.cuda.set_device(device)
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, VRAM_BYTES / total_bytes))
    shape: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "vocab_size": 32000,
    }
    if smoke:
        shape = {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "vocab_size": 99,
        }
    with device:
        model = LlamaForCausalLM(LlamaConfig(**shape, num_key_value_heads=4, use_cache=False))
    model.gradient_checkpointing_enable()
    batch = torch.randint(shape["vocab_size"], (4, 16 if smoke else 1024), device=device)
    step, finish = CONTENDERS[name](model.train())

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step(batch)
        finish()
        if not smoke:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    run(WARM_UP_STEPS)
    if not smoke:
        torch.cuda.reset_peak_memory_stats()
    rate = STEPS * batch.numel() / run(STEPS)
    memory = "no GPU" if smoke else f"peak VRAM {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
    print(f"{name:>8}: {rate:9,.0f} tokens/s, {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument(
        "--smoke", action="store_true", help="a tiny model on the CPU, to test this script"
    )
    arguments = parser.parse_args()
    if arguments.smoke:
        os.environ["DS_ACCELERATOR"] = "cpu"
    elif not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    if arguments.only:
        measure(arguments.only, arguments.smoke)
        return
    where = "CPU (smoke test)" if arguments.smoke else torch.cuda.get_device_name(0)
    print(f"{where}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}", flush=True)
    for name in CONTENDERS:  # A process each, so that none inherits another's memory.
        command = [sys.executable, *sys.argv, "--only", name]
        subprocess.run(command, check=True, timeout=CONTENDER_LIMIT_SECONDS)


if __name__ == "__main__":
    main()
