"""What scripts do in and around backward, with PyTorch's result on every tier."""

import itertools
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity import assert_same_bits, average_gradients, loss_of, state_of, train
from tiers import Tower, on_every_tier, twins_on

pytestmark = [on_every_tier, pytest.mark.usefixtures("device")]


class TiledLoss(torch.autograd.Function):
    """Runs the head's backward a tile at a time, inside its own forward."""

    @staticmethod
    def forward(ctx, hidden, head, backward=torch.Tensor.backward):
        hidden, total = hidden.detach().requires_grad_(), 0
        with torch.enable_grad():
            for tile in hidden.split(2):
                backward(loss := (head(tile) - 1).square().sum())
                total += loss.detach()
        ctx.gradient = hidden.grad
        return total

    @staticmethod
    def backward(ctx, upstream):
        return ctx.gradient * upstream, None, None


class Tiled(Tower):
    def __init__(self):
        super().__init__(2)

    def forward(self, seed):
        batch = torch.arange(35.0).view(5, 7).add(seed).sin()
        return TiledLoss.apply(self.layers[0](batch), self.layers[1])


def test_a_backward_inside_the_model_s_forward_is_not_divided(tier, tmp_path):
    twins = twins_on(tier, tmp_path, Tiled(), gradient_accumulation_steps=4)
    for seed in range(8):
        twins.engine.backward(twins.model(seed), scale_wrt_gas=False)
        twins.plain(seed).backward()
        twins.step()


def test_a_tiled_loss_outside_the_model_may_ask_not_to_be_divided(tier, tmp_path):
    def loss(model, seed, backward):
        hidden = model.layers[0](torch.arange(35.0).view(5, 7).add(seed).sin())
        return TiledLoss.apply(hidden, model.layers[1], backward)

    twins = twins_on(tier, tmp_path, Tower(2), gradient_accumulation_steps=4)
    summed = partial(twins.engine.backward, scale_wrt_gas=False)
    for seed in range(8):
        summed(loss(twins.model, seed, summed))
        loss(twins.plain, seed, torch.Tensor.backward).backward()
        twins.step()


class Stepping(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, seed):
        loss_of(self.model, seed).backward()


def test_one_inside_another_forward_or_after_an_interrupted_one_is(tier, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    twins = twins_on(tier, tmp_path, gradient_accumulation_steps=4)
    for seed in range(4):
        Stepping(twins.model)(seed)
        loss = loss_of(twins.model, seed + 9)
        with twins.model.layers[1].register_forward_hook(interrupt), suppress(KeyboardInterrupt):
            loss_of(twins.model, 0)
        loss.backward()
        for own in (seed, seed + 9):
            twins.plain_backward(loss_of(twins.plain, own))
        twins.step()


def test_a_backward_inside_a_plain_one_is_divided_once(tier, tmp_path):
    def loss(model, seed):
        batch = torch.full((2, 7), seed / 4, requires_grad=True)
        return checkpoint(model, batch, use_reentrant=True).sum()

    twins = twins_on(tier, tmp_path, gradient_accumulation_steps=2)
    for seed in range(4):
        loss(twins.model, seed).backward()
        twins.plain_backward(loss(twins.plain, seed))
        twins.step()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("window", [1, 2])
def test_a_penalty_on_gradients_with_a_graph_counts(window, tier, tmp_path):
    def penalty(model):
        return sum(p.grad.square().sum() for p in model.layers.parameters())

    twins = twins_on(tier, tmp_path, gradient_accumulation_steps=window)
    for seed in range(2 * window):
        penalties = []
        for model, share in zip(twins.both, (1, window), strict=True):
            (loss_of(model, seed) / share).backward(create_graph=True)
            first = penalty(model)
            (loss_of(model, seed + 9) / share).backward(create_graph=True)
            penalties.append(first + penalty(model))
        twins.engine.backward(penalties[0], retain_graph=True)
        (penalties[1] / window).backward(retain_graph=True)
        twins.step()


def test_a_gradient_without_memory_counts_as_zeros(tier, tmp_path):
    def loss(model, seed):
        return model.layers[0].weight.sgn().sum() + model.layers[1].weight.square().sum() * seed

    twins_on(tier, tmp_path).train(2, loss, start=1)


def test_a_kept_gradients_data_follows_it_through_a_scaling(tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.backward(loss_of, 0)
    kept = [model.layers[0].weight.grad.data for model in twins.both]
    for model in twins.both:
        model.layers[0].weight.grad.data *= 2
        model.layers[0].weight.grad.add_(1)
    assert_same_bits(*(tensor.clone() for tensor in kept))
    twins.step()


def test_a_save_keeps_a_window_that_is_held_open_by_hand(tier, folder):
    def micro_batch(twins, seed):
        twins.engine.set_gradient_accumulation_boundary(seed == 2)
        twins.backward(loss_of, seed)

    twins = twins_on(tier, folder, gradient_accumulation_steps=4)
    micro_batch(twins, 0)
    micro_batch(twins, 1)
    twins.engine.save_checkpoint(folder / "saved")
    twins.engine.backward(loss_of(twins.model, 7))
    twins.engine.load_checkpoint(folder / "saved")
    twins.engine.zero_grad()
    micro_batch(twins, 2)
    twins.step()


@contextmanager
def signal_at(call, handler):
    """Sends SIGTERM at the block's `call`th call or return, or else at its end."""
    calls, earlier = itertools.count(), signal.signal(signal.SIGTERM, lambda *_: handler())

    def count(*_):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
        if (total := next(calls)) <= call:
            signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, earlier)
        signal_at.calls = total


def test_a_handler_waits_for_a_plain_backward(tier, tmp_path):
    model, seen = twins_on(tier, tmp_path).model, []
    loss = loss_of(model, 0)
    loss.register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    with signal_at(10**9, lambda: seen.append(model.layers[0].weight.grad is not None)):
        loss.backward()
    assert seen == [True, True]


def test_a_handler_that_saves_sees_whole_steps(tier, folder):
    schedule = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01}}
    engine = twins_on(tier, folder, scheduler=schedule).engine

    def whole():
        return state_of(engine), engine.global_steps, engine.micro_steps, engine.get_lr()

    with signal_at(10**9, lambda: None):
        train(engine, 1)
    for call in range(0, signal_at.calls, signal_at.calls // 12):
        before = whole()
        with signal_at(call, lambda: engine.save_checkpoint(folder / "saved", "last")):
            train(engine, 1)
        after = whole()
        engine.load_checkpoint(folder / "saved")
        if engine.global_steps == before[1]:
            assert_same_bits(whole(), before)
            train(engine, 1)
        assert_same_bits(whole(), after)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_by_hand_and_looking_again(foreach, tier, tmp_path):
    twins = twins_on(tier, tmp_path, gradient_accumulation_steps=2)
    for seed in range(4):
        twins.backward(loss_of, seed)
        average_gradients(twins.plain)
        for _ in range(2):
            norms = [
                nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
                for model in twins.both
            ]
            torch.testing.assert_close(*norms)
        twins.step()
