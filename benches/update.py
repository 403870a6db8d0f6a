"""The bf16 update: `offramp.optim.AdamW` beside PyTorch's fused AdamW with its two casts."""

import argparse
import os
from collections.abc import Callable

import torch

import offramp
from timing import describe_machine, interleaved, ratios, summary

TENSOR_ELEMENTS = 4_000_000


def parameters(count: int) -> list[torch.Tensor]:
    tensors = [torch.randn(TENSOR_ELEMENTS).bfloat16().requires_grad_() for _ in range(count)]
    for tensor in tensors:
        tensor.grad = torch.randn(TENSOR_ELEMENTS).bfloat16()
    return tensors


def fused_with_casts(count: int, keep_buffers: bool) -> Callable[[], None]:
    weights = parameters(count)
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def step() -> None:
        for master, weight in zip(masters, weights, strict=True):
            assert weight.grad is not None
            if keep_buffers and master.grad is not None:
                master.grad.copy_(weight.grad)
            else:
                master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.copy_(master)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 4M parameters each")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    contenders = {
        "offramp": offramp.optim.AdamW(parameters(arguments.tensors)).step,
        "torch, casting into kept buffers": fused_with_casts(arguments.tensors, keep_buffers=True),
        "torch, casting with .float()": fused_with_casts(arguments.tensors, keep_buffers=False),
    }
    seconds = interleaved(contenders, arguments.rounds)
    billions = arguments.tensors * TENSOR_ELEMENTS / 1e9
    print(f"{billions * 1000:.0f}M bf16 parameters; {describe_machine()}")
    for name, times in seconds.items():
        rate = summary([billions / time for time in times])
        print(f"{name}: {rate} G parameters/s")
        if name != "offramp":
            print(f"    offramp is {summary(ratios(times, seconds['offramp']))} times as fast")


if __name__ == "__main__":
    main()
