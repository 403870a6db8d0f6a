"""What the engine costs for each weight tensor, on layers too small to cost anything themselves."""

import argparse
import os
from collections.abc import Callable

import torch
from torch import nn

import offramp
from offramp._cli._benchmarks.timing import describe_machine, interleaved, ratios, summary

WIDTH = 8
SETTINGS = {"resident": {}, "streamed": {"device_memory": 64 * WIDTH * WIDTH * 4}}


def model_of(tensors: int) -> nn.Module:
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(tensors)]
    for layer in layers:
        nn.init.eye_(layer.weight)
    return nn.Sequential(*layers)


def compute_alone(tensors: int) -> Callable[[], None]:
    model = model_of(tensors)

    def step() -> None:
        model(torch.ones(1, WIDTH)).sum().backward()
        model.zero_grad()

    return step


def with_engine(tensors: int, section: dict[str, int]) -> Callable[[], None]:
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-7}},
        "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
        "offramp": section,
    }
    engine = offramp.initialize(model=model_of(tensors), config=config)[0]

    def step() -> None:
        engine.backward(engine(torch.ones(1, WIDTH)).sum())
        engine.step()
        engine.synchronize()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    few, many = arguments.tensors, 10 * arguments.tensors

    contenders = {}
    for tensors in (few, many):
        contenders[f"alone {tensors}"] = compute_alone(tensors)
        for name, section in SETTINGS.items():
            contenders[f"{name} {tensors}"] = with_engine(tensors, section)
    seconds = interleaved(contenders, arguments.rounds)

    print(describe_machine())
    for name in SETTINGS:
        pairs = zip(seconds[f"{name} {few}"], seconds[f"alone {few}"], strict=True)
        extra = [(ours - alone) / few * 1000 for ours, alone in pairs]
        growth = ratios(seconds[f"{name} {many}"], seconds[f"{name} {few}"])
        print(f"{name}: {summary(extra)} ms a weight a step beyond compute alone;")
        print(f"    {many} tensors take {summary(growth)} times as long as {few}")


if __name__ == "__main__":
    main()
