"""How much of the update is hidden, on a model that sleeps instead of computing.

Sleeping leaves the CPU free, as a GPU would. This is a simulation: no GPU is involved.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import offramp
from offramp._cli._benchmarks.drive import Drive
from offramp._cli._benchmarks.timing import describe_machine, interleaved, ratios, summary

LAYERS, LAYER_ELEMENTS = 48, 4_000_000
FORWARD_SECONDS, BACKWARD_SECONDS = 0.008, 0.016
#: Steps in one timing. Each begins with the last one's update still under way.
STEPS = 3


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        output = hidden + weight[0] + weight[-1]  # Reads the weight first, as a kernel would.
        time.sleep(FORWARD_SECONDS)
        return output

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        time.sleep(BACKWARD_SECONDS)
        # A new tensor over old memory, like a GPU's caching allocator gives: it costs no CPU time.
        return outputs[0], context.gradient.detach(), None


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(LAYER_ELEMENTS).bfloat16() for _ in range(LAYERS)
        )
        self.gradients = [torch.randn(LAYER_ELEMENTS).bfloat16() for _ in range(LAYERS)]

    def forward(self) -> Tensor:
        hidden = torch.zeros(())
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            hidden = Sleep.apply(hidden, weight, gradient)
        return hidden


def engine_on(offload: dict[str, str]) -> offramp.Engine:
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 2, "offload_optimizer": offload},
    }
    return offramp.initialize(model=Model(), config=config)[0]


def steady_state(engine: offramp.Engine, seconds: list[float]) -> Callable[[], None]:
    def steps(count: int) -> None:
        for _ in range(count):
            engine.backward(engine())
            engine.step()
            assert (engine.get_global_grad_norm() or 0) > 1, "every step must be clipped"

    def run() -> None:
        steps(1)
        start = time.perf_counter()
        steps(STEPS)
        seconds.append((time.perf_counter() - start) / STEPS)
        engine.synchronize()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to test")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"

    plain = Model()
    losses: list[Tensor] = []

    def backward_alone() -> None:
        losses.pop().backward()
        plain.zero_grad()

    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        on_nvme = engine_on({"device": "nvme", "nvme_path": folder})
        disk_bytes = int(on_nvme.stats()["disk_bytes"])
        ram: list[float] = []
        nvme: list[float] = []
        contenders = {
            "forward": lambda: losses.append(plain()),
            "backward": backward_alone,
            "disk": Drive(Path(folder), disk_bytes).cycle,
            "ram": steady_state(engine_on({"device": "cpu"}), ram),
            "nvme": steady_state(on_nvme, nvme),
        }
        seconds = interleaved(contenders, arguments.rounds, warm_up=1)

    alone = list(zip(seconds["forward"], seconds["backward"], seconds["disk"], strict=True))
    compute = [forward + backward for forward, backward, _ in alone]
    limit = [backward + max(forward, disk) for forward, backward, disk in alone]
    print(f"{LAYERS} sleeping layers of 4M bf16 parameters; {describe_machine()}")
    print(f"compute alone:  {summary(compute)} s a step")
    print(f"state in RAM:   {summary(ram[1:])} s, {summary(ratios(ram[1:], compute))} x compute")
    print(f"the disk alone: {summary(seconds['disk'])} s for {disk_bytes / 1e9:.2f} GB each way")
    print(f"state on NVMe:  {summary(nvme[1:])} s, {summary(ratios(nvme[1:], limit))} x its limit,")
    print("                which is backward + the longer of forward and the disk alone")


if __name__ == "__main__":
    main()
