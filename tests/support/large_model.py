"""A model of 128 MiB for a card of 96, and what plain PyTorch makes of it on the CPU."""

import contextlib
import functools
import re
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from offramp.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from parity import MOMENTS, RANK, Reference, assert_near, config

MIB = 1 << 20
WIDTH, DEPTH = 1024, 32
LAYER_BYTES, WEIGHT_BYTES = 4 * WIDTH * WIDTH, 4 * WIDTH * WIDTH * DEPTH


class Tower(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))
        self.register_buffer("gain", torch.full((WIDTH,), 0.5, dtype=torch.float32))
        self.checkpoints = False

    def forward(self, hidden):
        for layer in self.layers:
            block = functools.partial(self.block, layer)
            if self.checkpoints:
                hidden = checkpoint(block, hidden, use_reentrant=False)
            else:
                hidden = block(hidden)
        return hidden

    def block(self, layer, hidden):
        return hidden + self.gain.to(hidden.dtype) * layer(hidden).tanh()


def tower(depth=DEPTH):
    torch.manual_seed(0)
    return Tower(depth)


def streaming(swap=None, **section):
    offload = {"device": "nvme", "nvme_path": str(swap)} if swap else {"device": "cpu"}
    zero = {"stage": 3, "offload_optimizer": offload, "offload_param": offload}
    return config(zero_optimization=zero, offramp=section)


def start(model=None, **section):
    return offramp.initialize(model=model or tower(), config=streaming(**section))[0]


def loss_of(model, seed, rows=2):
    weight = next(model.parameters())
    generator = torch.Generator().manual_seed(seed + 1000 * RANK)
    batch = torch.randn(rows, WIDTH, generator=generator)
    return model(batch.to(weight.device, weight.dtype)).float().square().mean()


def train(engine, steps, start=0):
    for seed in range(start, start + steps):
        engine.backward(loss_of(engine, seed))
        engine.step()


@functools.lru_cache(maxsize=1)
def plain_run(steps):
    reference = Reference(tower())
    for seed in range(steps):
        loss_of(reference.model, seed).backward()
        reference.step()
    return reference


def assert_trained_like_pytorch(engine):
    reference = plain_run(engine.global_steps)
    assert abs(engine.get_global_grad_norm() - reference.norm) <= 1e-4 * reference.norm
    for name in (f"layers.{at}.weight" for at in (0, DEPTH // 2, DEPTH - 1)):
        ours, master = engine.module.get_parameter(name), reference.masters[name]
        assert_near(safe_get_full_fp32_param(ours), master, name, 1e-3)
        for key in MOMENTS:
            expected = reference.optimizer.state[master][key]
            assert_near(safe_get_full_optimizer_state(ours, key), expected, f"{name} {key}", 1e-3)


@contextlib.contextmanager
def vram_below(mebibytes):
    """Holds the block to that much more than was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield
    assert (torch.cuda.max_memory_allocated() - before) / MIB <= mebibytes


def resident_bytes():
    """Mapped files included."""
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextlib.contextmanager
def ram_growth():
    """Gives a list that gets the peak and the final growth of the block, in bytes."""
    growth, before = [], resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    yield growth
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    growth += [peak - before, resident_bytes() - before]
