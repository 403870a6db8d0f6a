"""What `offramp plan` predicts, beside what the job then takes on a SIMULATED card.

Run it under `gpu/double/on-card --mib 192`, with MALLOC_MMAP_THRESHOLD_=1048576. Each job runs in a
process of its own, with the config and the batch that the plan chose. The card, the bus and the
drive have the rates that the plan was given, which are slow enough to hide the host's own time.
Flux is the yardstick's, on that one's machine and without a config.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import offramp
import simulated_card
import yardstick
from busy import FLOPS, HOST_MEMORY_BYTES, READ_RATE, SHRINK, WRITE_RATE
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
    "qlora": (
        transformers.LlamaConfig(
            hidden_size=1280,
            intermediate_size=4480,
            num_hidden_layers=16,
            num_attention_heads=10,
            num_key_value_heads=2,
            vocab_size=4000,
            **_DECODER,
        ),
        "1GiB",
    ),
    "experts": (
        transformers.Qwen3MoeConfig(
            hidden_size=384,
            moe_intermediate_size=192,
            num_experts=32,
            num_experts_per_tok=4,
            num_hidden_layers=20,
            num_attention_heads=6,
            num_key_value_heads=2,
            vocab_size=6000,
            **_DECODER,
        ),
        "320MiB",
    ),
}
#: The jobs that train adapters on a model in files: the plan's flag, and the adapted layers.
ADAPTERS = {
    "qlora": ("--qlora", ["all-linear"]),
    "experts": ("--lora", ["q_proj", "k_proj", "v_proj", "o_proj"]),
}
FLUX, RANK = "flux", 8
#: Of the whole machine, as in the yardstick, where the simulator's own time would be in the way.
SLOWDOWNS = {"qlora": 2, "experts": 2}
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


def start_measuring() -> int:
    """Returns the RAM that is no part of the plan. The model that warmed up must be gone."""
    gc.collect()
    if left_bytes := torch.cuda.memory_allocated():
        raise SystemExit(f"the warm-up has left {left_bytes} bytes on the card")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return resident_bytes()


def four_bit_kernels() -> Any:
    """The card cannot run those of bitsandbytes. These allocate what they do, and like the skipped
    products compute nothing. They last as long as the result."""
    import bitsandbytes  # noqa: F401

    def quantize(weight: Any, block: int, _: str, storage: torch.dtype) -> tuple[Any, Any]:
        codes = weight.new_zeros(weight.numel() // 2 // storage.itemsize, 1, dtype=storage)
        return codes, weight.new_ones(weight.numel() // block, dtype=torch.float32)

    def unpack(codes: Any, _: Any, __: int, ___: str, shape: list[int], dtype: Any) -> Any:
        return codes.new_empty(shape, dtype=dtype)

    def multiply(inputs: Any, codes: Any, shape: list[int], *_: Any) -> Any:
        return torch.nn.functional.linear(inputs, codes.new_empty(shape, dtype=inputs.dtype))

    library = torch.library.Library("bitsandbytes", "IMPL")
    kernels = {"quantize_4bit": quantize, "dequantize_4bit": unpack, "gemm_4bit": multiply}
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CUDA", allow_override=True)
    return library


def load(name: str, shape: Any, config: dict[str, Any], folder: Path) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_config(shape, dtype=torch.bfloat16)
    if name not in ADAPTERS:
        return model
    model.save_pretrained(folder)
    flag, targets = ADAPTERS[name]
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    options = {"quantization_config": bits} if flag == "--qlora" else {}
    with offramp.zero.Init(config_dict_or_path=config):
        model = loader.from_pretrained(folder, dtype=torch.bfloat16, **options)
    layers = "all-linear" if targets == ["all-linear"] else targets
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=layers))


def build(name: str, shape: Any, planned: dict[str, Any], folder: Path) -> offramp.Engine:
    config, checkpoints = planned["config"], planned["activation_checkpointing"]
    model = load(name, shape, config, folder)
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
    """After one more step. A hook that filled the list would be state, and end the turns."""
    ram: list[int] = []
    step(engine, length, lambda: ram.append(resident_bytes()))
    return {
        "gpu_bytes": torch.cuda.max_memory_allocated(),
        "ram_bytes": max(resident_bytes(), *ram),
    }


def plan(folder: Path, ram: object, rates: tuple[float, ...], *job: str) -> dict[str, Any]:
    """The rates are those of the card, the bus, and the drive's reads and writes."""
    flags = {"tflops": 1e12, "bus": 1e9, "drive-read": 1e9, "drive-write": 1e9}
    words = [str(folder / "model"), "--json", f"--nvme-path={folder}", f"--host-memory={ram}"]
    words += [f"--gpu-memory={torch.cuda.mem_get_info()[1]}", *job]
    words += [f"--{flag}={rate / flags[flag]}" for flag, rate in zip(flags, rates, strict=True)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        _cli.main(["plan", *words])
    return dict(json.loads(output.getvalue()))


def compare(name: str, length: int, is_timed: bool, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    shape, ram = SHAPES[name]
    flops = FLOPS_A_PARAMETER * 12 * shape.num_hidden_layers * shape.hidden_size**2
    rates = tuple(rate / SLOWDOWNS.get(name, 1) for rate in (flops, BUS, READ, WRITE))
    shape.save_pretrained(folder / "model")
    job = [f"--seq-len={length}", f"--tokens-per-step={TOKENS_A_STEP}"]
    if name in ADAPTERS:
        job += [f"{ADAPTERS[name][0]}={RANK}", "--lora-targets", *ADAPTERS[name][1]]
    planned = plan(folder, ram, rates, *job)
    simulated_card.compute(skip_matmuls=True)
    _kernels = four_bit_kernels()
    _native.model_drive(str(folder), 1e12, 1e12)
    # What any first step loads, and any first engine starts, is Python's and no part of the plan.
    tiny = type(shape).from_dict(shape.to_dict() | _TINY)
    step(engine := build(name, tiny, planned, folder / "tiny"), 8)
    engine.destroy()
    del engine
    before = start_measuring()

    engine = build(name, shape, planned, folder / "model")
    for _ in range(STEPS_TO_WARM_UP if is_timed else 2):
        step(engine, length)
    # A cache that grows is largest in the first steps. Whole gradients may pile up there instead.
    if name not in ADAPTERS:
        torch.cuda.reset_peak_memory_stats()
    measured = peak_bytes(engine, length)
    measured["ram_bytes"] -= before
    if is_timed:
        _native.model_drive(str(folder), *rates[2:])
        simulated_card.bus(rates[1] / 1e9)
        simulated_card.compute(flops=rates[0], skip_matmuls=True)
        step(engine, length)
        start = time.monotonic()
        for _ in range(TIMED_STEPS):
            step(engine, length)
        measured["seconds_per_step"] = (time.monotonic() - start) / TIMED_STEPS
    return beside(f"{name} {length}", planned, measured, engine)


def compare_flux(is_timed: bool, folder: Path) -> dict[str, Any]:
    import yardstick_flux as flux

    torch.set_num_threads(1)
    narrowing, engines, ram = yardstick.NARROWING, list[Any](), list[int]()
    flux.save_model(folder / "model", narrowing)
    flux.save_model(folder / "tiny", narrowing, num_layers=1, num_single_layers=1)
    side = 16 * flux.SIDE_TOKENS
    job = [
        f"--resolution={side}x{side // narrowing}",
        f"--seq-len={flux.PROMPT_TOKENS // narrowing}",
    ]
    job += [f"--lora={16 // narrowing}", "--lora-targets", *flux.TARGETS]
    rates = FLOPS / narrowing, yardstick.BUS_GB_PER_SECOND * 1e9, READ_RATE, WRITE_RATE
    # A quarter of so little is left to the system.
    ram_bytes = HOST_MEMORY_BYTES // SHRINK * 4 // 3
    planned = plan(folder, ram_bytes, tuple(rate / SHRINK for rate in rates), *job)
    yardstick.switch_on_auto(folder)
    meter = yardstick.Meter(folder, TIMED_STEPS, is_lora=True)

    def before_step(step: int, optimizer: Any) -> None:
        engines[:] = [vars(optimizer)["offramp_link"].engine]
        if step == 2:
            ram.append(resident_bytes())
        if is_timed:
            meter.before_step(step, optimizer)

    flux.train(folder / "tiny", narrowing, 2, before_step)
    engines.pop().destroy()
    before = start_measuring()
    steps = meter.all_steps if is_timed else 3
    flux.train(folder / "model", narrowing, steps, before_step)
    measured: dict[str, float] = {"gpu_bytes": torch.cuda.max_memory_allocated()}
    measured["ram_bytes"] = ram[0] - before
    if is_timed:
        measured["seconds_per_step"] = meter.figures[yardstick.COLUMNS.index("s a step")]
    return beside(FLUX, planned, measured, engines[0])


def beside(
    job: str, planned: dict[str, Any], measured: dict[str, float], engine: offramp.Engine
) -> dict[str, Any]:
    predicted = planned | planned["predicted"]
    predicted["ram_bytes"] -= planned["places"]["saving"]["ram_bytes"]  # This job saves nothing.
    predicted["round_size"] = f"{predicted['round_size']} (ran {engine.stats()['round_size']})"
    chosen = ("micro_batch_size", "round_size", "activation_checkpointing", "cpu_checkpointing")
    return {
        "job": job,
        "chosen": [predicted[key] for key in (*chosen, "limit")],
        "figures": {key: (predicted[key], value) for key, value in measured.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="such as llama:128 or flux; default: all")
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on a drive")
    parser.add_argument("--untimed", action="store_true", help="compare only the memory")
    arguments = parser.parse_args()
    every_job = [*(f"{name}:{length}" for name in SHAPES for length in LENGTHS), FLUX]
    for name, _, length in (job.partition(":") for job in arguments.jobs or every_job):
        with (
            tempfile.TemporaryDirectory(dir=arguments.path) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            compared = compare_flux if name == FLUX else partial(compare, name, int(length))
            result = pool.submit(compared, not arguments.untimed, Path(folder).absolute()).result()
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
