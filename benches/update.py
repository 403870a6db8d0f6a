"""The update: `offramp.optim.AdamW` beside PyTorch's fused AdamW, which needs two casts in bf16."""

import argparse
import os
from collections.abc import Callable

import torch

import offramp
from timing import describe_machine, interleaved, ratios, summary

TENSOR_ELEMENTS = 4_000_000


def parameters(count: int, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    tensors = [torch.randn(TENSOR_ELEMENTS).to(dtype).requires_grad_() for _ in range(count)]
    for tensor in tensors:
        tensor.grad = torch.randn(TENSOR_ELEMENTS).to(dtype)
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


def contenders_for(dtype: str, count: int) -> dict[str, Callable[[], object]]:
    if dtype == "fp32":
        return {
            "offramp": offramp.optim.AdamW(parameters(count, torch.float32)).step,
            "torch": torch.optim.AdamW(parameters(count, torch.float32), fused=True).step,
        }
    return {
        "offramp": offramp.optim.AdamW(parameters(count)).step,
        "torch, casting into kept buffers": fused_with_casts(count, keep_buffers=True),
        "torch, casting with .float()": fused_with_casts(count, keep_buffers=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 4M parameters each")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    seconds = interleaved(contenders_for(arguments.dtype, arguments.tensors), arguments.rounds)
    billions = arguments.tensors * TENSOR_ELEMENTS / 1e9
    print(f"{billions * 1000:.0f}M {arguments.dtype} parameters; {describe_machine()}")
    for name, times in seconds.items():
        rate = summary([billions / time for time in times])
        print(f"{name}: {rate} G parameters/s")
        if name != "offramp":
            print(f"    offramp is {summary(ratios(times, seconds['offramp']))} times as fast")


if __name__ == "__main__":
    main()
