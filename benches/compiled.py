"""A Llama's step on the CPU, compiled and eager, with resident and with streamed weights."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import offramp
from offramp._cli._benchmarks.timing import describe_machine, interleaved, ratios, summary

SHAPE: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "vocab_size": 2000,
    "use_cache": False,
}
SETTINGS = {"resident": {}, "streamed": {"device_memory": "8MiB"}}


def stepper(section: dict[str, str], compiles: bool, tokens: int) -> Callable[[], None]:
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}, "offramp": section}
    engine = offramp.initialize(model=LlamaForCausalLM(LlamaConfig(**SHAPE)), config=config)[0]
    if compiles:
        engine.compile()
    batch = torch.randint(SHAPE["vocab_size"], (1, tokens))

    def step() -> None:
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
        engine.synchronize()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    contenders = {
        f"{name} {compiles}": stepper(section, compiles, arguments.tokens)
        for name, section in SETTINGS.items()
        for compiles in (False, True)
    }
    seconds = interleaved(contenders, arguments.rounds)
    print(describe_machine())
    for name in SETTINGS:
        eager, compiled = seconds[f"{name} False"], seconds[f"{name} True"]
        print(f"{name}: eager {summary(eager)} s, compiled {summary(compiled)} s;")
        print(f"    compiled takes {summary(ratios(compiled, eager))} of eager's time")


if __name__ == "__main__":
    main()
