"""Small gradients leave together, and a placeholder that nobody keeps serves the next step."""

import copy
import weakref

import pytest
import torch
from torch import nn

import offramp
from parity import DTYPES, Twins, assert_near, assert_same_bits, config, loss_of, mlp, state_of

pytestmark = pytest.mark.usefixtures("device")

SHAPES = [(), (0,), (3, 0), (5,), (7, 3), (4, 3), (2, 9), (2, 3, 4), (16_001,), (200_000,), (1, 1)]


class Mixed(nn.Module):
    """More than one parcel, of all shapes and layouts."""

    def __init__(self):
        super().__init__()
        values = [torch.randn(shape) for shape in SHAPES + [(15_001,)] * 80]
        values += [
            torch.randn(3, 5).t(),
            torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        ]
        self.all = nn.ParameterList(values)

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        factors = (
            torch.randn(p.shape, generator=generator, device="cpu").to(p.device) for p in self.all
        )
        return sum((p * factor).sum() for p, factor in zip(self.all, factors, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_parcels_have_the_bits_of_single_gradients(dtype, monkeypatch):
    def train(model):
        settings = config(dtype, gradient_accumulation_steps=3)
        engine = offramp.initialize(model=model, config=settings)[0]
        for seed in range(6):
            engine.backward(engine(seed)) if seed % 2 else engine(seed).backward()
            engine.step()
        return state_of(engine), engine.get_global_grad_norm()

    together = train(copy.deepcopy(model := Mixed()))
    monkeypatch.setattr("offramp._params.outbox._PARCEL_BYTES", 0)
    assert_same_bits(together, train(model))


def test_every_shape_and_layout_arrives_in_its_place():
    twins = Twins(Mixed(), gradient_accumulation_steps=2)
    twins.train(2, lambda model, seed: model(seed))


def test_a_hook_reads_a_gradient_that_has_not_left_yet():
    twins, seen = Twins(mlp(), gradient_accumulation_steps=2), []
    for model in twins.both:
        model[0].weight.register_hook(lambda _, last=model[2]: seen.append(last.bias.grad.clone()))
    twins.train(2)
    for ours, plain in zip(seen[::2], seen[1::2], strict=True):
        assert_near(ours, plain, "the bias")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("is_discarded", [False, True])
def test_those_of_a_backward_that_raised_count_unless_cleared(error, is_discarded):
    def fail(_):
        raise error

    twins = Twins(mlp())
    for model in twins.both:
        with model[0].bias.register_hook(fail), pytest.raises(error):
            loss_of(model, 0).backward()
        if is_discarded:
            model.zero_grad()
    twins.train(2, start=1)


def test_a_parameter_that_is_frozen_after_its_forward_keeps_its_grad():
    twins = Twins(mlp())
    for model in twins.both:
        loss_of(model, 0).backward()
        loss = loss_of(model, 1)
        model[2].bias.requires_grad_(False)
        loss.backward()
        model[2].bias.requires_grad_(True)
    assert_near(twins.model[2].bias.grad, twins.plain[2].bias.grad, "the bias")
    twins.step()


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.data, lambda g: g[1:], torch.detach])
def test_only_a_placeholder_that_nobody_keeps_is_used_again(keep):
    twins = Twins(mlp())
    twins.backward(loss_of, 0)
    ours, plain = (keep(model[0].bias.grad) for model in twins.both)
    unkept = weakref.ref(twins.model[2].bias.grad)
    twins.model[2].weight.grad.note = "of the first step"
    twins.step()
    twins.backward(loss_of, 1)
    assert_near(ours, plain, "the kept gradient")
    assert twins.model[2].bias.grad is unkept()
    assert not hasattr(twins.model[2].weight.grad, "note")
    twins.step()


def captured(model):
    return torch.autograd.grad(loss_of(model, 1), list(model.parameters()))


def clipping_after_it(model):
    captured(model)
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01


def clearing_after_it(model):
    captured(model)
    model.zero_grad()
    loss_of(model, 2).backward()


def assigning_it(model):
    for p, gradient in zip(model.parameters(), captured(model), strict=True):
        p.grad = gradient


def clearing_after_an_error_between_the_hooks(model):
    def fail(_):
        raise ValueError("between")

    loss = loss_of(model, 1)
    node = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    with node.register_prehook(fail), pytest.raises(ValueError, match="between"):
        loss.backward()
    clearing_after_it(model)


@pytest.mark.parametrize(
    "habit",
    [clipping_after_it, clearing_after_it, assigning_it, clearing_after_an_error_between_the_hooks],
)
def test_a_backward_that_adds_nothing_leaves_the_gradients_in_sight(habit):
    twins = Twins(mlp())
    twins.backward(loss_of, 0)
    for model in twins.both:
        habit(model)
    twins.step()


def test_the_captured_gradient_of_a_parameter_that_was_just_unfrozen_is_not_divided():
    model = mlp()
    plain, bias = copy.deepcopy(model), model[0].bias.requires_grad_(False)
    settings = config(gradient_accumulation_steps=4) | {"optimizer": None}
    optimizer = torch.optim.AdamW(model.parameters())
    _engine = offramp.initialize(model=model, optimizer=optimizer, config=settings)
    bias.requires_grad_(True)
    assert_same_bits(captured(model), captured(plain))
