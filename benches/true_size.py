"""Trains a Llama of 8B parameters on a simulated card, and reports its peak memory.

Run it under gpu/double/on-card. Matrix products are skipped, so the sizes are true and the times
and losses mean nothing. A real GPU adds its context and cuBLAS's workspaces.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.initialization import no_init_weights

import offramp
import simulated_card

SHAPE: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "use_cache": False,
}
STEPS = 2
SAMPLE_SECONDS = 0.02
#: A model is there twice, in a scratch file and in the save. A checkpoint has three fp32 values.
SAVED_BYTES_A_PARAMETER = {"model": 4, "checkpoint": 12}
GIB = 1 << 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to use")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=2048, help="in a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=2, help="in a step")
    parser.add_argument("--host-memory", default="9GiB")
    parser.add_argument("--moments", default="int8")
    parser.add_argument("--save", choices=SAVED_BYTES_A_PARAMETER, help="after the steps")
    arguments = parser.parse_args()
    if arguments.layers < 1 or arguments.tokens < 2 or not arguments.path.is_dir():
        parser.error("it needs a layer, two tokens, and a --path that is a folder")
    return arguments


def ram_bytes() -> tuple[int, int] | None:
    """All that is resident, and the part that no file backs, both without the card's own memory.

    None if the card's share moved too far meanwhile for the difference to hold.
    """
    card_bytes = simulated_card.resident_bytes()
    status = Path("/proc/self/status").read_text()
    if abs(simulated_card.resident_bytes() - card_bytes) > 16 << 20:
        return None
    sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
    return sizes["VmRSS"] - card_bytes, sizes["RssAnon"] + sizes["RssShmem"] - card_bytes


class Table:
    """Prints the peaks of each phase as it ends, and keeps the highest."""

    _COLUMNS = ("RAM, all", "anon+shared", "VRAM allocated", "VRAM reserved")

    def __init__(self) -> None:
        self.peaks = [0] * len(self._COLUMNS)
        print(f"\n{'simulated, GiB':<16}" + "".join(f"{name:>16}" for name in self._COLUMNS))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        samples: list[tuple[int, int]] = []
        has_ended = threading.Event()

        def sample() -> None:
            while not (has_ended.wait(SAMPLE_SECONDS) and samples):
                samples.extend(filter(None, [ram_bytes()]))

        torch.cuda.reset_peak_memory_stats()
        start, sampler = time.perf_counter(), threading.Thread(target=sample)
        sampler.start()
        try:
            yield
        finally:
            has_ended.set()
            sampler.join()
        peaks = [max(column) for column in zip(*samples, strict=True)]
        peaks += [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
        self.peaks = [max(pair) for pair in zip(self.peaks, peaks, strict=True)]
        self.row(name, peaks, f"{time.perf_counter() - start:7.0f} s")

    def row(self, name: str, sizes: list[int], note: str = "") -> None:
        print(f"{name:<16}" + "".join(f"{size / GIB:16.2f}" for size in sizes) + note, flush=True)


def check_disk(folder: Path, config: Path, parameters: int, saved: str | None) -> None:
    command = [sys.executable, "-m", "offramp", "plan", "--json", "--config", str(config)]
    command += ["--params", str(parameters), "--gpu-memory", str(torch.cuda.mem_get_info()[1])]
    planned = subprocess.run(command, capture_output=True, text=True)
    if not planned.stdout:
        raise SystemExit(planned.stderr)
    plan = json.loads(planned.stdout)
    if plan["problems"]:
        raise SystemExit("\n".join(plan["problems"]))
    saved_bytes = parameters * SAVED_BYTES_A_PARAMETER[saved] if saved else 0
    needed, free = plan["disk_bytes"] + saved_bytes, shutil.disk_usage(folder).free
    if free < needed:
        raise SystemExit(
            f"this needs {needed / 1e9:.1f} GB in {folder.parent}; {free / 1e9:.1f} are free"
        )


def build(shape: LlamaConfig, config: Path) -> offramp.Engine:
    def fill(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        parameter.detach().fill_(0.01)  # Drawing random weights would take minutes.

    with (
        nn.modules.module.register_module_parameter_registration_hook(fill),
        offramp.zero.Init(config_dict_or_path=config),
        no_init_weights(),
    ):
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    # Transformers is renaming this method.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return offramp.initialize(model=model.train(), config=config)[0]


def step(engine: offramp.Engine, micro_batches: int, tokens: int) -> None:
    batches = torch.randint(SHAPE["vocab_size"], (micro_batches, 1, tokens), device="cuda")
    engine.run_window(lambda batch: engine(batch, labels=batch).loss, batches)
    if not 0 < (norm := engine.get_global_grad_norm() or 0) < math.inf:
        raise SystemExit(f"the gradient's norm is {norm}, so no update was measured")


def save_model(engine: offramp.Engine, folder: Path, parameters: int) -> None:
    """What Trainer's `save_model` does."""
    model: Any = engine.module
    model.save_pretrained(folder, state_dict=engine._zero3_consolidated_16bit_state_dict())
    if (size := sum(file.stat().st_size for file in folder.glob("*.safetensors"))) < 2 * parameters:
        raise SystemExit(f"the save has only {size} bytes")
    shutil.rmtree(folder)


def measure(folder: Path, arguments: argparse.Namespace) -> None:
    nvme = {"device": "nvme", "nvme_path": str(folder / "swap")}
    settings = {
        "bf16": {"enabled": True},
        "gradient_accumulation_steps": arguments.micro_batches,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme},
        "offramp": {"host_memory": arguments.host_memory, "moments": arguments.moments},
    }
    (config := folder / "config.json").write_text(json.dumps(settings))
    shape = LlamaConfig(**SHAPE, num_hidden_layers=arguments.layers)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(shape).num_parameters()
    check_disk(folder, config, parameters, arguments.save)
    print(
        f"{parameters / 1e9:.2f}B bf16 parameters and {arguments.micro_batches} micro-batches of "
        f"{arguments.tokens} tokens on a SIMULATED card of "
        f"{torch.cuda.mem_get_info()[1] / GIB:.0f} GiB, with matrix products skipped"
    )

    simulated_card.compute(skip_matmuls=True)
    table = Table()
    with table.phase("Python alone"):
        pass
    with table.phase("build"):
        engine = build(shape, config)
    for number in range(1, STEPS + 1):
        with table.phase(f"step {number}"):
            step(engine, arguments.micro_batches, arguments.tokens)
    if arguments.save == "model":
        with table.phase("save_model"):
            save_model(engine, folder / "saved", parameters)
    if arguments.save == "checkpoint":
        with table.phase("save_checkpoint"):
            engine.save_checkpoint(folder / "checkpoint")
    stats = engine.stats()
    table.row("peak", table.peaks)
    table.row("plan", 2 * [stats["host_bytes"]] + 2 * [stats["device_bytes"]])
    print(
        f"\nThe plan leaves out Python and activations. Swap: {stats['disk_bytes'] / 1e9:.1f} GB."
    )
    print(f"The last round had {stats['round_size']} micro-batches.")


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="true-size-", dir=arguments.path) as folder:
        measure(Path(folder), arguments)


if __name__ == "__main__":
    main()
