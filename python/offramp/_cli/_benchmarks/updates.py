"""The update alone, from gradients that are already there."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from offramp import _native, optim
from offramp._base.tensors import Span, span, tensor_at

Run = Callable[[], object]


def build(name: str, dtype: torch.dtype, tensors: int, elements: int) -> Run:
    if name.startswith("memory"):
        # A gradient, a weight, any remainder and copy of the weight, and two moments.
        widths = [2, 2, 2, 2, 4, 4] if dtype == torch.bfloat16 else [4, 4, 4, 4]
        return memory_loop(widths, tensors * elements, side_by_side="side by side" in name)
    weights = [torch.empty(elements, dtype=dtype).uniform_(-1, 1) for _ in range(tensors)]
    for weight in weights:
        weight.requires_grad_().grad = torch.empty_like(weight).uniform_(-1, 1)
    if name == "Offramp":
        return optim.AdamW(weights).step
    masters = weights if dtype == torch.float32 else [w.detach().float() for w in weights]
    if name == "DeepSpeed":
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        step: Run = DeepSpeedCPUAdam(masters, weight_decay=0.01).step
    else:
        step = torch.optim.AdamW(masters, fused=True).step
    if masters is weights:
        return step
    return with_casts(weights, masters, step, keeps_buffers=".float()" not in name)


def with_casts(weights: list[Tensor], masters: list[Tensor], step: Run, keeps_buffers: bool) -> Run:
    @torch.no_grad()
    def run() -> None:
        for master, weight in zip(masters, weights, strict=True):
            assert weight.grad is not None
            if keeps_buffers and master.grad is not None:
                master.grad.copy_(weight.grad)
            else:
                master.grad = weight.grad.float()
        step()
        for master, weight in zip(masters, weights, strict=True):
            weight.copy_(master)

    return run


def memory_loop(widths: list[int], elements: int, side_by_side: bool) -> Run:
    """Reads one array and rewrites the others, on every core. `widths` are in bytes."""
    threads = len(os.sched_getaffinity(0))
    share = elements // threads // 256 * 256

    def stream(element_bytes: int) -> Span:
        arena = _native.Arena(share * element_bytes)
        return span(tensor_at(arena.address(), share * element_bytes, torch.uint8, arena).fill_(1))

    shares = [[stream(width) for width in widths] for _ in range(threads)]
    pool, turns = ThreadPoolExecutor(threads), share // 256 if side_by_side else 1
    return lambda: list(pool.map(lambda own: _native.move_bytes(own[0], own[1:], turns), shares))
