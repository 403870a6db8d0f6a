"""Compact moments beside fp32's: held-out loss after fine-tuning, and the speed of the update."""

import argparse
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import offramp
from offramp._cli._benchmarks.timing import describe_machine, interleaved, ratios, summary

FORMATS = ("fp32", "bf16", "int8")
BATCH, LENGTH, HELD_OUT_SEQUENCES = 2, 64, 64
TENSORS, TENSOR_ELEMENTS = 16, 4_000_000


def config(moments: str) -> dict[str, Any]:
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-5, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "offramp": {"moments": moments},
    }


def shuffled_sequences(model_name: str) -> torch.Tensor:
    """Python's own manual. It repeats some passages, which must not be on both sides."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    text = "\n\n".join(dict.fromkeys(paragraphs))
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    sequences = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    return sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]


def fine_tune(
    model_name: str, moments: str, sequences: torch.Tensor, steps: int
) -> tuple[float, float]:
    """The held-out loss before and after. Every format gets the same batches and dropout."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    engine, _, _, _ = offramp.initialize(model=model, config=config(moments))
    sequences = sequences.to(engine.device)
    held_out, batches = sequences[:HELD_OUT_SEQUENCES], sequences[HELD_OUT_SEQUENCES:].split(BATCH)

    @torch.no_grad()
    def held_out_loss() -> float:
        engine.eval()
        losses = [engine(batch, labels=batch).loss for batch in held_out.split(8)]
        return float(torch.stack(losses).mean())

    before = held_out_loss()
    engine.train()
    torch.manual_seed(0)
    for step in range(steps):
        batch = batches[step % len(batches)]
        engine.backward(engine(batch, labels=batch, use_cache=False).loss)
        engine.step()
    after = held_out_loss()
    engine.destroy()
    return before, after


def phases(moments: str) -> dict[str, Callable[[], None]]:
    """One step of a bf16 model with its state in RAM, with the update on its own."""
    model = nn.ParameterList(torch.randn(TENSOR_ELEMENTS).bfloat16() for _ in range(TENSORS))
    engine, _, _, _ = offramp.initialize(model=model, config=config(moments))
    gradient = torch.randn(TENSOR_ELEMENTS, device=engine.device).bfloat16()

    def land_gradients() -> None:
        for parameter in model:
            parameter.backward(gradient)
        engine.synchronize()

    def update() -> None:
        engine.step()
        engine.synchronize()

    return {f"{moments} gradients": land_gradients, moments: update}


def compare_speeds(rounds: int) -> None:
    contenders = {name: run for moments in FORMATS for name, run in phases(moments).items()}
    seconds = interleaved(contenders, rounds)
    for moments in FORMATS:
        rate = summary([TENSORS * TENSOR_ELEMENTS / 1e9 / time for time in seconds[moments]])
        ratio = summary(ratios(seconds["fp32"], seconds[moments]))
        print(f"{moments}: updates {rate} G parameters/s, {ratio} times fp32's", flush=True)


def compare_losses(model_name: str, steps: int) -> None:
    sequences, losses = shuffled_sequences(model_name), {}
    for moments in FORMATS:
        before, losses[moments] = fine_tune(model_name, moments, sequences, steps)
        gap = losses[moments] / losses["fp32"] - 1
        print(
            f"{moments}: held-out loss {before:.4f} -> {losses[moments]:.4f}, {gap:+.3%} on fp32's",
            flush=True,
        )
        if not abs(gap) <= 0.01:
            raise SystemExit(f"{moments} moments ended more than 1% from fp32's loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=300, help="of fine-tuning; 0 skips it")
    parser.add_argument("--rounds", type=int, default=30, help="of timing; 0 skips it")
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.rounds:
        compare_speeds(arguments.rounds)
    if arguments.steps:
        compare_losses(arguments.model, arguments.steps)


if __name__ == "__main__":
    main()
