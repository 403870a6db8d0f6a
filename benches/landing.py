"""How fast a later micro-batch's gradients are added: in RAM, and once they have spilled."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import offramp
from offramp._cli._benchmarks.drive import Drive
from offramp._cli._benchmarks.timing import describe_machine, interleaved, ratios, summary
from offramp._cli._benchmarks.updates import memory_loop

TENSORS, TENSOR_ELEMENTS = 16, 16_000_000
GRADIENT_BYTES = 2 * TENSORS * TENSOR_ELEMENTS


def micro_batch(settings: dict[str, Any]) -> tuple[offramp.Engine, Callable[[], object]]:
    model = nn.ParameterList(torch.ones(TENSOR_ELEMENTS).bfloat16() for _ in range(TENSORS))
    config = {"optimizer": {"type": "AdamW"}, **settings}
    engine = offramp.initialize(model=model, config=config)[0]
    gradients = [torch.randn(TENSOR_ELEMENTS).bfloat16() for _ in range(TENSORS)]
    # Autograd would copy a gradient that the script still holds.
    pairs = zip(model, gradients, strict=True)
    loss = torch.stack([_Give.apply(weight, given) for weight, given in pairs]).sum()
    return engine, lambda: engine.backward(loss, retain_graph=True)


class _Give(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        context.gradient = gradient
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.gradient.detach(), None


def in_ram(rounds: int) -> None:
    contenders = {
        "Offramp": micro_batch({})[1],
        "side by side": memory_loop([2, 2], TENSORS * TENSOR_ELEMENTS, side_by_side=True),
        "one by one": memory_loop([2, 2], TENSORS * TENSOR_ELEMENTS, side_by_side=False),
    }
    ours, *loops = interleaved(contenders, rounds).values()
    print(f"in RAM:  {_rate(ours)}, {summary(ratios(min(loops, key=sum), ours))} of the limit")


def spilled(folder: str, rounds: int) -> None:
    offload = {"device": "nvme", "nvme_path": folder}
    zero = {"stage": 2, "offload_optimizer": offload}
    # Room for the weights and for rings of full size, which leaves next to none for gradients.
    engine, run = micro_batch({"zero_optimization": zero, "offramp": {"host_memory": "640MiB"}})
    run()
    before = engine.stats()["disk_written_bytes"]
    contenders = {"Offramp": run, "drive": Drive(Path(folder), GRADIENT_BYTES).cycle}
    ours, drive = interleaved(contenders, rounds, warm_up=0).values()
    share = (engine.stats()["disk_written_bytes"] - before) / rounds / GRADIENT_BYTES
    ours = [seconds / share for seconds in ours]
    print(f"spilled: {_rate(ours)}, {summary(ratios(drive, ours))} of the drive's rate")
    print(f"         {share:.0%} of the gradients cross the drive, and only those are counted")


def _rate(seconds: list[float]) -> str:
    return f"{summary([GRADIENT_BYTES / one / 1e9 for one in seconds])} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to test")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    print(f"{TENSORS} bf16 gradients of {TENSOR_ELEMENTS:,} elements; {describe_machine()}")
    in_ram(arguments.rounds)
    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        spilled(folder, arguments.rounds)


if __name__ == "__main__":
    main()
