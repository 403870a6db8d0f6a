"""A plain PyTorch loop, with and without the one line that gives it to Offramp."""

import contextlib
import copy
from unittest import mock

import torch
from torch.nn.utils import clip_grad_norm_

import offramp
from offramp._params.sharded import HostGradient
from offramp.utils import safe_get_full_fp32_param
from parity import ADAMW, MOMENTS, assert_near, average_gradients

WINDOW, LIMIT = 2, 0.05


@contextlib.contextmanager
def gradient_traffic():
    """Gives a list that gets the bytes of each gradient that the block reads or rewrites."""
    sizes = []

    def counted(name):
        def method(host, *args):
            sizes.append(host.elements * host.dtype.itemsize)
            return original(host, *args)

        original = getattr(HostGradient, name)
        return method

    names = ("_read_own", "read_own_into", "store_own")
    with mock.patch.multiple(HostGradient, **{name: counted(name) for name in names}):
        yield sizes


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4)


class Loops:
    """`model` on Offramp, and a copy that PyTorch trains through fp32 masters."""

    def __init__(self, model, loss_of, fused=None, **arguments):
        self.model, self.plain, self.loss_of = model, copy.deepcopy(model), loss_of
        self.masters = [p.detach().float().clone() for p in self.plain.parameters()]
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=fused)
        self.plain_optimizer = torch.optim.AdamW(self.masters, **ADAMW)
        self.schedulers = [warm_up(self.optimizer), warm_up(self.plain_optimizer)]
        offramp.initialize(model=model, optimizer=self.optimizer, **arguments)

    def backward(self, step):
        for seed in range(step * WINDOW, (step + 1) * WINDOW):
            # Ranks average each backward's gradients, and only then add them up.
            earlier = {p: p.grad for p in self.plain.parameters() if p.grad is not None}
            self.plain.zero_grad()
            for model in (self.model, self.plain):
                (self.loss_of(model, seed) / WINDOW).backward()
            average_gradients(self.plain)
            for p, gradient in earlier.items():
                p.grad = gradient if p.grad is None else gradient + p.grad
        for p, master in zip(self.plain.parameters(), self.masters, strict=True):
            master.grad = None if p.grad is None else p.grad.float()

    def train(self, steps, start=0, tolerance=2e-5):
        for step in range(start, start + steps):
            self.backward(step)
            with gradient_traffic() as sizes:
                norm = clip_grad_norm_(self.model.parameters(), LIMIT)
                expected = clip_grad_norm_(self.masters, LIMIT)
                self.step(tolerance)
            assert sum(sizes) == 0
            assert_near(norm, expected, "the norm", tolerance)
            assert norm > LIMIT
            self.optimizer.zero_grad()
            self.plain.zero_grad()

    def step(self, tolerance=2e-5):
        for one in (self.optimizer, self.plain_optimizer, *self.schedulers):
            one.step()
        self.check(tolerance)

    def check(self, tolerance=2e-5):
        rows = zip(self.model.parameters(), self.plain.parameters(), self.masters, strict=True)
        for p, plain, master in rows:
            assert p.dtype == plain.dtype
            assert_near(safe_get_full_fp32_param(p), master, "a master", tolerance)
            for key in MOMENTS if master in self.plain_optimizer.state else ():
                expected = self.plain_optimizer.state[master][key]
                assert_near(self.optimizer.state[p][key], expected, key, tolerance)
            plain.data.copy_(p.detach())  # Masters that agree can still round apart.
