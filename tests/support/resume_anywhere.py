"""A job whose result does not depend on its ranks, so that any number can take it over."""

import torch

import offramp
from parity import config, state_of
from test_checkpoints import Awkward


def start(seed=0, **settings):
    torch.manual_seed(seed)
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}}
    job = config(torch.bfloat16, gradient_clipping=0, scheduler=schedule, **settings)
    return offramp.initialize(model=Awkward(), config=job)[0]


def step(engine):
    """Every gradient is a multiple of 3/8, which 1, 2 or 3 ranks divide and add up exactly."""
    trained = [p for p in engine.parameters() if p.requires_grad]
    pattern = [(torch.arange(p.numel()) + engine.global_steps) % 5 * 0.375 - 0.75 for p in trained]
    engine.backward(sum((p.flatten() * g).sum() for p, g in zip(trained, pattern, strict=True)))
    engine.step()


def result(engine):
    return state_of(engine), dict(engine.named_buffers()), engine.global_steps, engine.get_lr()
