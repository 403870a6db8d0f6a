"""Optimizers that cannot step one parameter at a time, and so are refused before any change."""

import argparse
import copy

import pytest
import torch
from torch import nn, optim

import offramp
from parity import assert_same_bits, config, loss_of, mlp, train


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


class KeepsAFunction(optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p]["rate"] = lambda: 0.1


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
        (KeepsAFunction, "has a function, which no checkpoint can hold"),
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


class OnlyInItsLastGroup(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[-1]["params"], 1.0)
        return super().step(closure)


def test_one_that_looks_across_only_some_parameters_is_refused_too():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(6)))
    optimizer = OnlyInItsLastGroup([{"params": layer.parameters()} for layer in model])
    with pytest.raises(ValueError, match="all of its parameters at once"):
        offramp.initialize(model=model, optimizer=optimizer, config=config())


class Late(optim.Optimizer):
    """After 20 steps it clips by the norm of all gradients."""

    def __init__(self, params, counts_in):
        super().__init__(params, {})
        self.steps, self.counts_in = 0, counts_in

    def step(self, closure=None):
        self.steps, members = self.steps + 1, self.param_groups[0]["params"]
        for p in members:
            self.state[p]["step"] = self.state[p].get("step", 0) + 1
        if (self.steps if self.counts_in == "attribute" else self.state[p]["step"]) > 20:
            nn.utils.clip_grad_norm_(members, 1e-3)
        for p in members:
            p.data -= 0.01 * p.grad


@pytest.mark.parametrize("counts_in", ["attribute", "state"])
def test_one_that_starts_to_look_across_them_late_raises_before_it_does(counts_in, tmp_path):
    optimizer = Late((model := mlp()).parameters(), counts_in)
    engine = offramp.initialize(model=model, optimizer=optimizer, config=config())[0]
    with pytest.raises(RuntimeError, match=r"Late any further.*all of its parameters at once"):
        train(engine, 21)
    assert engine.global_steps in (19, 20)
    assert loss_of(engine, 0).isfinite()
    engine.save_checkpoint(tmp_path)
