"""Optimizers that cannot step one parameter at a time, and so are refused before any change."""

import argparse
import copy

import pytest
import torch
from torch import nn, optim

import offramp
from parity import assert_same_bits, config, mlp


class GlobalNorm(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        return super().step(closure)


class KeepsItsOwn(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.sums = {}

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data -= self.sums.setdefault(p, torch.zeros_like(p)).add_(p.grad)


class LateAndOnlyMatrices(optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        if self.steps > 5:
            nn.utils.clip_grad_norm_([p for p in self.param_groups[0]["params"] if p.dim() > 1], 1)
        return super().step(closure)


class SumsInItsGroup(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["sum"] = 1e-20 * sum(float(p.grad.sum()) for p in group["params"])


class CountsInADict(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.counts = argparse.Namespace(by_kind={"steps": 0})

    def step(self, closure=None):
        self.counts.by_kind["steps"] += 1
        return super().step(closure)


class Wrapping(optim.SGD):
    def __init__(self, params):
        super().__init__(params := list(params))
        self.inner = [optim.Adam(params)]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (optim.LBFGS, "needs a closure"),
        (optim.SparseAdam, "does not support dense gradients"),
        (GlobalNorm, "all of its parameters at once"),
        (KeepsItsOwn, "all of its parameters at once"),
        (LateAndOnlyMatrices, "all of its parameters at once"),
        (SumsInItsGroup, "all of its parameters at once"),
        (CountsInADict, "an object that all its parameters share"),
        (Wrapping, "wraps another optimizer"),
    ],
)
def test_an_optimizer_that_cannot_step_one_parameter_is_refused_by_name(kind, cause):
    model = mlp()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(ValueError, match=f"optimizer {kind.__name__}.*{cause}"):
        offramp.initialize(model=model, optimizer=kind(model.parameters()), config=config())
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert_same_bits((model.state_dict(), torch.get_rng_state()), (before, random_state))
