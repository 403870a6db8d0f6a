"""Streamed weights, on one rank here, and on two and three through test_ranks.py."""

import copy
import math
import os
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, softplus
from torch.utils.checkpoint import checkpoint

import offramp
from offramp.utils import safe_get_full_grad, safe_get_full_optimizer_state
from parity import (
    RANK,
    RANKS,
    Reference,
    Twins,
    assert_same_bits,
    assert_same_state,
    average_gradients,
    config,
    loss_of,
    mlp,
    state_of,
    train,
)

pytestmark = pytest.mark.usefixtures("device")
MATES = int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def stage3(swap=None, **section):
    offload = {"device": "nvme", "nvme_path": str(swap)} if swap else {"device": "cpu"}
    zero = {"stage": 3, "offload_optimizer": offload, "offload_param": offload}
    return {"zero_optimization": zero, "offramp": {"device_memory": 1} | section}


def held_share():
    """The most that this rank holds of its machine's one copy of the weights."""
    return math.ceil(RANKS / MATES) / RANKS


def random_on_this_rank(seed, *shape):
    generator = torch.Generator().manual_seed(seed * RANKS + RANK)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


@pytest.mark.parametrize("on_disk", [False, True])
def test_sizes_that_do_not_divide_by_the_ranks(on_disk, tmp_path):
    model = nn.ParameterList(torch.randn(size) for size in (0, 1, 2, 3, 5, 7, 0, 97, 65_537))

    def loss(model, seed):
        return sum((p * random_on_this_rank(seed, len(p))).sin().sum() for p in model)

    Twins(model, **stage3(tmp_path if on_disk else None)).train(3, loss)


class MaskedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(23, 5), nn.LayerNorm(5), nn.Linear(5, 23)
        self.head.weight = self.table.weight
        self.temperature = nn.Parameter(torch.ones(1))

    def loss(self, seed, head=None):
        tokens = (random_on_this_rank(seed, 9).abs() * 50).long() % 23
        hidden = self.norm(self.table(tokens.masked_fill(tokens % 3 == 0, 0)))
        return cross_entropy((head or self.head)(hidden) * self.temperature, tokens)


@pytest.mark.parametrize("stage", range(4))
def test_tied_weights_train_alike_at_every_stage(stage):
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}}
    twins = Twins(MaskedLanguageModel(), zero_optimization=zero, gradient_accumulation_steps=2)
    twins.train(6, MaskedLanguageModel.loss)


def test_a_weight_used_outside_its_module():
    twins = Twins(MaskedLanguageModel(), **stage3())
    twins.train(3, lambda model, seed: model.loss(seed, lambda h: linear(h, model.table.weight)))


def test_the_founding_gan_loop_runs_unchanged():
    def make_optimizer(named):
        return torch.optim.Adam(named.values(), lr=2e-3, betas=(0.5, 0.999), eps=1e-5)

    settings = stage3() | {"optimizer": None, "make_optimizer": make_optimizer}
    up = [nn.ConvTranspose2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 1, 2)]
    down = [nn.Conv2d(1, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 3)]
    generator, critic = (Twins(nn.Sequential(*layers), **settings) for layers in (up, down))
    pairs = list(zip(generator.both, critic.both, strict=True))
    critic_backwards = (critic.engine.backward, critic.plain_backward)
    generator_backwards = (generator.engine.backward, generator.plain_backward)

    for seed in range(4):
        real, noise = random_on_this_rank(seed, 6, 1, 4, 4), random_on_this_rank(seed, 6, 3, 1, 1)
        fakes = []
        for (g, d), backward in zip(pairs, critic_backwards, strict=True):
            d.zero_grad()
            backward(softplus(-d(real)).mean())
            fakes.append(g(noise))
            backward(softplus(d(fakes[-1].detach())).mean())
        critic.engine.step()
        critic.reference.step()
        critic.reference.check(critic.engine)
        for (g, d), backward, fake in zip(pairs, generator_backwards, fakes, strict=True):
            g.zero_grad()
            backward(softplus(-d(fake)).mean())
        generator.step()
        if seed % 2:
            torch.testing.assert_close(*(g(noise).detach() for g in generator.both))
        for twins in (generator, critic):
            torch.testing.assert_close(*(dict(model.named_buffers()) for model in twins.both))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(7, 7).requires_grad_(False)
        self.down, self.up = nn.Linear(7, 2, bias=False), nn.Linear(2, 7, bias=False)

    def forward(self, hidden):
        return (self.base(hidden) + self.up(self.down(hidden))).tanh()


@pytest.mark.parametrize("reentrant", [True, False])
def test_adapters_on_a_frozen_base_under_checkpointing(reentrant, tmp_path):
    def loss(model, seed):
        hidden = random_on_this_rank(seed, 4, 7).requires_grad_()
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
        return hidden.square().sum()

    twins = Twins(nn.ModuleList(Adapted() for _ in range(3)), **stage3(tmp_path))
    twins.train(3, loss)
    assert safe_get_full_optimizer_state(twins.model[0].base.weight, "exp_avg") is None
    assert_same_state(twins.model[0].base.state_dict(), twins.plain[0].base.state_dict())


def test_a_frozen_tensor_takes_room_for_its_weights_only(tmp_path):
    model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
    engine, *_ = offramp.initialize(model=model, config=config(**stage3(tmp_path)))
    assert 0 < engine.stats()["disk_bytes"] < 1.1 * 4 * 600 * 600 * held_share()


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("backward", ["engine", "plain"])
def test_ranks_route_to_different_experts(backward, tight, monkeypatch):
    if tight:  # Buckets then go before their gradients are in, and those come late.
        monkeypatch.setattr(offramp._ranks.reduction, "BUCKET_BYTES", 300)
        monkeypatch.setattr(offramp._ranks.reduction, "WAITING_BYTES", 100)

    def loss(model, seed):
        route = random.Random(seed * RANKS + RANK).choices(range(4), k=3)  # Never the fifth.
        hidden = random_on_this_rank(seed, 2, 7).requires_grad_()
        for expert in route:
            hidden = checkpoint(model[expert], hidden.tanh(), use_reentrant=True)
        return hidden.square().sum()

    twins = Twins(nn.ModuleList(nn.Linear(7, 7) for _ in range(5)), **stage3())
    for seed in range(8):
        (twins.engine.backward if backward == "engine" else torch.Tensor.backward)(
            loss(twins.model, seed)
        )
        twins.plain_backward(loss(twins.plain, seed))
        assert [p.grad is None for p in twins.model.parameters()] == [
            p.grad is None for p in twins.plain.parameters()
        ]
        if seed % 3:
            twins.step()


def test_only_rank_0_looks_at_weights_gradients_and_state():
    twins = Twins(mlp(), **stage3())
    for seed in range(3):
        twins.backward(loss_of, seed)
        if RANK == 0:
            ours, theirs = twins.model[0].weight, twins.plain[0].weight
            assert repr(ours) == repr(theirs)
            assert_same_bits(twins.model.state_dict()["0.weight"].cpu(), theirs.detach().cpu())
            torch.testing.assert_close(ours.grad.clone(), theirs.grad)
            torch.testing.assert_close(safe_get_full_grad(ours), theirs.grad)
            assert safe_get_full_optimizer_state(ours, "exp_avg").any() == (seed > 0)
        twins.step()


def test_an_infinity_on_the_last_rank_skips_the_step_on_all(caplog):
    twins = Twins(mlp(), scheduler={"type": "WarmupLR"}, **stage3())
    train(twins.engine, 2)
    before, rate = state_of(twins.engine), twins.scheduler.get_last_lr()
    poison = torch.zeros(13, 7)
    poison[0, 0] = torch.inf if RANK == RANKS - 1 else 0
    with twins.model[0].weight.register_hook(lambda gradient: gradient + poison):
        train(twins.engine, 1)
    assert_same_bits(state_of(twins.engine), before)
    assert (twins.engine.skipped_steps, twins.scheduler.get_last_lr()) == (1, rate)
    assert "'0.weight' is not finite" in caplog.text


def test_ranks_start_from_the_weights_and_buffers_of_rank_0():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Adapted(), nn.BatchNorm1d(7))
        model[1].running_mean.normal_()
        return model

    for settings in ({}, stage3()):
        engine, *_ = offramp.initialize(model=build(RANK), config=config(**settings))
        torch.testing.assert_close(
            engine.module.state_dict(), build(0).state_dict(), rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize("when", ["before initialize", "after initialize"])
def test_gathered_parameters_take_the_modifiers_values(when, tmp_path):
    settings = config(**stage3(tmp_path))
    with offramp.zero.Init(config_dict_or_path=settings):
        model = mlp()
    if when == "after initialize":
        engine, *_ = offramp.initialize(model=model, config=settings)
    with offramp.zero.GatheredParameters(model[2].parameters(), modifier_rank=RANKS - 1):
        assert model[2].weight.shape == (3, 13)
        model[2].bias.data.fill_(RANK + 1)
    assert model[2].bias.tolist() == [RANKS] * 3
    if when == "before initialize":
        engine, *_ = offramp.initialize(model=model, config=settings)
    engine.optimizer.param_groups[0]["lr"] = 0
    train(engine, 1)
    assert model[2].bias.tolist() == [RANKS] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tier_spills_in_order_and_changes_no_bit(dtype, tmp_path):
    model, results, disk_bytes = mlp(width=60_001), [], []
    weight_bytes = sum(p.numel() for p in model.parameters()) * dtype.itemsize
    for room in (None, 2.6, 1.6, 0.6):  # In copies of the weights.
        cap = {"host_memory": MATES * int(weight_bytes * room / RANKS + (1 << 20))} if room else {}
        settings = config(dtype, **stage3(tmp_path if room else None, **cap))
        engine, *_ = offramp.initialize(model=copy.deepcopy(model), config=settings)
        train(engine, 2)
        results.append(state_of(engine))
        disk_bytes.append(engine.stats()["disk_bytes"])
        assert engine.stats()["host_bytes"] <= cap.get("host_memory", 1e12)
    for result in results[1:]:
        assert_same_bits(result, results[0])
    assert disk_bytes[0] == 0
    assert disk_bytes[1] <= disk_bytes[2] <= disk_bytes[3]
    assert disk_bytes[3] * RANKS > 2.6 * weight_bytes


def test_a_job_that_cannot_fit_is_refused_with_the_figures(tmp_path):
    for swap in (None, tmp_path):
        with pytest.raises(ValueError, match=r"host_memory allows \d+ bytes.*needs \d+ bytes"):
            offramp.initialize(model=mlp(5000), config=config(**stage3(swap, host_memory=3000)))


def test_the_cache_is_bounded_and_filled_ahead():
    layer_bytes = 4 * (7 * 7 + 7)
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(20)))
    reference = Reference(copy.deepcopy(model))
    settings = config(**stage3(device_memory=4 * layer_bytes))
    engine, *_ = offramp.initialize(model=model, config=settings)
    misses = []
    for seed in range(3):
        before = engine.stats()["cache_misses"]
        train(engine, 1, seed)
        misses.append(engine.stats()["cache_misses"] - before)
        loss_of(reference.model, seed).backward()
        average_gradients(reference.model)
        reference.step()
    reference.check(engine, tolerance=1e-4)
    assert 3 * layer_bytes < engine.stats()["cache_peak_bytes"] <= 4 * layer_bytes
    assert misses[0] > 30
    assert misses[1:] == [1, 1]  # Only the first block of a step is not foreseen.
