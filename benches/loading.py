"""What it costs to start LoRA on a base that is twice the job's RAM.

Run it under gpu/double/on-card. Matrix products are skipped, so the forward only moves weights.
"""

import argparse
import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.initialization import no_init_weights

import offramp
import simulated_card
from offramp import _native
from offramp._base.heap import collect_dropped_engines
from offramp._cli._benchmarks.drive import BLOCK_BYTES, THREADS
from offramp._cli._benchmarks.timing import describe_machine, ratios, summary

SHAPE: dict[str, Any] = {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000}
#: The layers of Llama 3 8B and of Qwen3-30B-A3B, but fewer.
MODELS = {
    "dense": transformers.LlamaConfig(**SHAPE, intermediate_size=14336, num_hidden_layers=18),
    "experts": transformers.Qwen3MoeConfig(**SHAPE, num_hidden_layers=6),
}


def write_base(shape: Any, folder: Path) -> None:
    with no_init_weights():
        model: Any = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.fill_(2**-8)
    model.save_pretrained(folder, max_shard_size="1GB")
    os.sync()


def seconds_to_read(files: list[Path]) -> float:
    """Past the page cache, with enough threads to fill the drive."""

    def share(thread: int) -> None:
        buffer = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for path in files:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            for offset in range(0, path.stat().st_size, BLOCK_BYTES)[thread::THREADS]:
                os.preadv(file, [buffer], offset)
            os.close(file)

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(share, range(THREADS)))
    return time.perf_counter() - start


def written_bytes() -> int:
    return int(re.findall(r"^write_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[0])


def start_lora(folder: Path, ram_bytes: int) -> tuple[float, int]:
    """The seconds until the first forward has ended, and the bytes written until the first step."""
    offload = {"device": "nvme", "nvme_path": str(folder / "swap")}
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
        "offramp": {"host_memory": ram_bytes},
    }
    start, before_bytes = time.perf_counter(), written_bytes()
    with offramp.zero.Init(config_dict_or_path=config):
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    engine = offramp.initialize(model=model, config=config)[0]
    batch = torch.arange(8, device=engine.device)[None]
    loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    engine.backward(loss)
    engine.step()
    engine.synchronize()
    return seconds, written_bytes() - before_bytes


def report(
    label: str, folder: Path, base_bytes: int, read: Callable[[], float], rounds: int
) -> None:
    reads, starts = [], []
    for _ in range(rounds):
        reads.append(read())
        starts.append(start_lora(folder, base_bytes // 2))
        collect_dropped_engines()
    seconds = [one for one, _ in starts]
    print(
        f"{label}: one read {summary(reads)} s; to the end of the first forward "
        f"{summary(seconds)} s, or {summary(ratios(seconds, reads))} reads; "
        f"{max(written for _, written in starts) / base_bytes:.4f} bases written"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modelled-gb-per-second", type=float, default=2)
    arguments = parser.parse_args()
    print(describe_machine())
    simulated_card.compute(skip_matmuls=True)
    transformers.logging.disable_progress_bar()
    for name in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.path) as temporary:
            write_base(MODELS[name], folder := Path(temporary))
            files = list(folder.glob("*.safetensors"))
            base_bytes = sum(path.stat().st_size for path in files)
            label = f"{name}, {base_bytes / 1e9:.1f} GB"
            report(label, folder, base_bytes, partial(seconds_to_read, files), arguments.rounds)
            rate = arguments.modelled_gb_per_second * 1e9
            _native.model_drive(str(folder), rate, rate)
            report(
                "  on a modelled drive", folder, base_bytes, partial(truediv, base_bytes, rate), 1
            )


if __name__ == "__main__":
    main()
