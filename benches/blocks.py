"""What blocks cost the training thread, and what they upload, on models that hardly compute."""

import argparse
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import offramp
from offramp._cli._benchmarks.timing import describe_machine, ratios, summary

WORDS, TOKENS, WINDOW = 64, 8, 8
SHAPE: dict[str, Any] = {"num_attention_heads": 2, "vocab_size": WORDS, "use_cache": False}
LLAMA = transformers.LlamaConfig(
    **SHAPE, hidden_size=32, intermediate_size=64, num_hidden_layers=32
)
EXPERTS = transformers.Qwen3MoeConfig(
    **SHAPE,
    num_key_value_heads=2,
    hidden_size=128,
    moe_intermediate_size=128,
    num_experts=16,
    num_experts_per_tok=2,
    num_hidden_layers=8,
)


def build(shape: Any, has_adapters: bool) -> Any:
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(shape)
    # Transformers is renaming this method.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    return model.train()


def size_bytes(module: torch.nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters())


def start(model: Any, cache_bytes: float | None) -> offramp.Engine:
    config = {
        "gradient_accumulation_steps": WINDOW,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
        "offramp": {"turns": True} | ({"device_memory": int(cache_bytes)} if cache_bytes else {}),
    }
    return offramp.initialize(model=model, config=config)[0]


def window(model: Any) -> Callable[[], float]:
    """Gives this thread's CPU time for a micro-batch. Only the update is left out."""
    batch = torch.randint(WORDS, (1, TOKENS))
    engine = model if isinstance(model, offramp.Engine) else None

    def run() -> float:
        start = time.thread_time()
        for at in range(WINDOW):
            loss = model(input_ids=batch, labels=batch).loss
            engine.backward(loss) if engine else loss.backward()
            if engine and at + 1 < WINDOW:
                engine.step()
        seconds = time.thread_time() - start
        engine.step() if engine else model.zero_grad()
        return seconds / WINDOW

    return run


def window_in_turns(engine: offramp.Engine) -> Callable[[], float]:
    """The same for all of Python's threads together, and with the start of the update."""
    batches = [torch.randint(WORDS, (1, TOKENS))] * WINDOW

    def seconds_so_far() -> float:
        clocks = (time.pthread_getcpuclockid(one.ident or 0) for one in threading.enumerate())
        return sum(map(time.clock_gettime, clocks))

    def run() -> float:
        start = seconds_so_far()
        engine.run_window(lambda batch: engine(input_ids=batch, labels=batch).loss, batches)
        if engine.stats()["round_size"] != WINDOW:
            raise SystemExit("the window did not go in one round")
        return (seconds_so_far() - start) / WINDOW

    return run


def host_time(has_adapters: bool, rounds: int) -> None:
    sixth_bytes = size_bytes(plain := build(LLAMA, has_adapters)) / 6
    contenders = {
        "plain": window(plain),
        "streamed, in turns": window_in_turns(start(build(LLAMA, has_adapters), sixth_bytes)),
        "streamed": window(start(build(LLAMA, has_adapters), sixth_bytes)),
        "resident": window(start(build(LLAMA, has_adapters), None)),
    }
    turns = [{name: run() for name, run in contenders.items()} for _ in range(1 + rounds)][1:]
    seconds = {name: [turn[name] for turn in turns] for name in contenders}
    print(f"{'LoRA' if has_adapters else 'all weights'}: {summary(seconds['plain'])} s in PyTorch")
    for name in list(contenders)[1:]:
        # A neighbour on the core slows some runs by half, and none of the fastest.
        fastest = min(seconds[name]) / min(seconds["plain"])
        times = summary(ratios(seconds[name], seconds["plain"]))
        print(f"    {name}: {times} times that, and {fastest:.3f} between the fastest runs")


def uploads() -> None:
    base_bytes = size_bytes(base := build(EXPERTS, has_adapters=False))
    engine = start(build(EXPERTS, has_adapters=True), 1.3 * size_bytes(base.model.layers[0]))
    (run := window(engine))()
    before = engine.stats()["upload_bytes"]
    run()
    bases = (engine.stats()["upload_bytes"] - before) / WINDOW / base_bytes
    print(f"LoRA on experts, through 1.3 layers: {bases:.2f} bases uploaded a micro-batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)  # Or the thread would spin while it waits for the others.
    print(describe_machine())
    for has_adapters in (False, True):
        host_time(has_adapters, arguments.rounds)
    uploads()


if __name__ == "__main__":
    main()
