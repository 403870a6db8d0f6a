"""What `offramp plan` predicts, beside what the job then takes on a SIMULATED card.

Run it under `gpu/double/on-card --mib 192`, with MALLOC_MMAP_THRESHOLD_=1048576. Each job runs in a
process of its own, with the config and the batch that the plan chose. The card, the bus and the
drive have the rates that the plan was given, which are slow enough to hide the host's own time.
"""

import argparse
import contextlib
import ctypes
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import offramp
import simulated_card
from offramp import _cli, _native

_DECODER: dict[str, Any] = {"max_position_embeddings": 512, "use_cache": False}
_TINY = {"num_hidden_layers": 1, "layer_types": None, "vocab_size": 100}
#: Each model, and the machine's RAM.
SHAPES: dict[str, tuple[Any, str]] = {
    "llama": (
        transformers.LlamaConfig(
            hidden_size=512,
            intermediate_size=1376,
            num_hidden_layers=20,
            num_attention_heads=4,
            vocab_size=4000,
            **_DECODER,
        ),
        "420MiB",
    ),
    "qwen3": (
        transformers.Qwen3Config(
            hidden_size=384,
            intermediate_size=1536,
            num_hidden_layers=24,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=64,
            vocab_size=9000,
            tie_word_embeddings=True,
            **_DECODER,
        ),
        "2GiB",
    ),
    # With dropout in it, the card charges for the masked half of attention, which a GPU skips.
    "gpt2": (
        transformers.GPT2Config(n_embd=256, n_head=4, vocab_size=3000, attn_pdrop=0.0, **_DECODER),
        "1GiB",
    ),
}
LENGTHS, TOKENS_A_STEP = (128, 512), 2048
FLOPS_A_PARAMETER, BUS, READ, WRITE = 1500, 0.05e9, 0.1e9, 0.03e9
STEPS_TO_WARM_UP, TIMED_STEPS = 5, 2


def resident_bytes() -> int:
    """Without the card's memory, and what its kernels have freed on the heap."""
    torch.cuda.synchronize()
    ctypes.CDLL(None).malloc_trim(0)
    found = re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return (int(found[1]) << 10) - simulated_card.resident_bytes()


def build(shape: Any, config: dict[str, Any], checkpoints: bool) -> offramp.Engine:
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    if checkpoints:  # Transformers is renaming this method.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return offramp.initialize(model=model.train(), config=config)[0]


def step(
    engine: offramp.Engine, length: int, after_forward: Callable[[], None] = lambda: None
) -> None:
    """From one update's start to the next's."""

    def loss_of(batch: torch.Tensor) -> Any:
        loss = engine(batch, labels=batch).loss
        after_forward()
        return loss

    batch = torch.randint(100, (engine.train_micro_batch_size_per_gpu() or 1, length)).cuda()
    engine.run_window(loss_of, [batch] * engine.gradient_accumulation_steps())


def peak_bytes(engine: offramp.Engine, length: int) -> dict[str, float]:
    """Of one step. A hook that filled the list would be state, and end the turns."""
    ram: list[int] = []
    torch.cuda.reset_peak_memory_stats()
    step(engine, length, lambda: ram.append(resident_bytes()))
    return {
        "gpu_bytes": torch.cuda.max_memory_allocated(),
        "ram_bytes": max(resident_bytes(), *ram),
    }


def plan(shape: Any, ram: str, length: int, folder: Path, flops: float) -> dict[str, Any]:
    shape.save_pretrained(folder)
    rates = {"tflops": flops / 1e3, "bus": BUS, "drive-read": READ, "drive-write": WRITE}
    words = [str(folder), "--json", f"--seq-len={length}", f"--tokens-per-step={TOKENS_A_STEP}"]
    words += [f"--gpu-memory={torch.cuda.mem_get_info()[1]}", f"--host-memory={ram}"]
    words += [f"--nvme-path={folder}", *(f"--{flag}={rate / 1e9}" for flag, rate in rates.items())]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        _cli.main(["plan", *words])
    return dict(json.loads(output.getvalue()))


def compare(name: str, length: int, is_timed: bool, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    shape, ram = SHAPES[name]
    flops = FLOPS_A_PARAMETER * 12 * shape.num_hidden_layers * shape.hidden_size**2
    planned = plan(shape, ram, length, folder, flops)
    simulated_card.compute(skip_matmuls=True)
    _native.model_drive(str(folder), 1e12, 1e12)
    # What any first step loads, and any first engine starts, is Python's and no part of the plan.
    tiny = type(shape).from_dict(shape.to_dict() | _TINY)
    step(engine := build(tiny, planned["config"], planned["activation_checkpointing"]), 8)
    engine.destroy()
    del engine
    torch.cuda.empty_cache()
    before = resident_bytes()

    engine = build(shape, planned["config"], planned["activation_checkpointing"])
    for _ in range(STEPS_TO_WARM_UP if is_timed else 2):
        step(engine, length)
    measured = peak_bytes(engine, length)
    measured["ram_bytes"] -= before
    planned["ram_bytes"] -= planned["places"]["saving"]["ram_bytes"]  # This job saves nothing.
    if is_timed:
        _native.model_drive(str(folder), READ, WRITE)
        simulated_card.bus(BUS / 1e9)
        simulated_card.compute(flops=flops, skip_matmuls=True)
        step(engine, length)
        start = time.monotonic()
        for _ in range(TIMED_STEPS):
            step(engine, length)
        measured["seconds_per_step"] = (time.monotonic() - start) / TIMED_STEPS
    predicted = planned | planned["predicted"]
    predicted["round_size"] = f"{predicted['round_size']} (ran {engine.stats()['round_size']})"
    chosen = ("micro_batch_size", "round_size", "activation_checkpointing", "cpu_checkpointing")
    return {
        "job": f"{name} {length}",
        "chosen": [predicted[key] for key in (*chosen, "limit")],
        "figures": {key: (predicted[key], value) for key, value in measured.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="such as llama:128; default: all")
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on a drive")
    parser.add_argument("--untimed", action="store_true", help="compare only the memory")
    arguments = parser.parse_args()
    jobs = arguments.jobs or [f"{name}:{length}" for name in SHAPES for length in LENGTHS]
    for name, _, length in (job.partition(":") for job in jobs):
        with (
            tempfile.TemporaryDirectory(dir=arguments.path) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            job = name, int(length), not arguments.untimed, Path(folder).absolute()
            result = pool.submit(compare, *job).result()
        print(f"{result['job']}: batch, round, checkpoints, offload, limit = {result['chosen']}")
        for key, (predicted, measured) in result["figures"].items():
            unit = 1 if key.startswith("seconds") else 1 << 20
            print(
                f"  {key:<17} predicted {predicted / unit:7.1f}, simulated {measured / unit:7.1f}, "
                f"ratio {predicted / measured:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
