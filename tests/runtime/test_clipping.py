"""A script's own clipping, beside that of the config."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import offramp
from marks import ON_CUDA
from offramp.utils import safe_get_full_grad
from parity import DTYPES, Reference, Twins, assert_near, average_gradients, config, loss_of, mlp
from plain_loop import gradient_traffic

pytestmark = pytest.mark.usefixtures("device")


def amsgrad(named):
    return torch.optim.Adam(named.values(), amsgrad=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("device", "optimizer"),
    [
        ("cpu", None),
        ("served", None),
        ("streamed", amsgrad),
        pytest.param("cuda", None, marks=ON_CUDA),
    ],
    indirect=["device"],
)
def test_the_engine_s_clipping_is_that_of_the_masters_and_moves_no_gradient(optimizer, dtype):
    twins = Twins(mlp(), dtype, optimizer, gradient_clipping=0)
    for seed, limit in enumerate([0.05, 100, 0.3]):
        twins.backward(loss_of, seed)
        with gradient_traffic() as sizes:
            norm = twins.engine.clip_grad_norm_(limit)
        assert not sizes
        twins.reference.clip = limit
        twins.step()
        assert norm == twins.engine.get_global_grad_norm()


def mask(model):
    model[2].weight.grad[0] = 0.01


def replace(model):
    model[0].bias.grad = torch.ones_like(model[0].bias)


@pytest.mark.parametrize("then", [mask, replace, "backward", "clip", "save"])
def test_what_comes_after_it_sees_clipped_gradients(then, folder):
    twins = Twins(mlp(), gradient_clipping=0.04)
    twins.engine.set_gradient_accumulation_boundary(False)
    twins.backward(loss_of, 0)
    twins.engine.clip_grad_norm_(0.05)
    nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.05)
    for ours in (twins.model[0].weight.grad, safe_get_full_grad(twins.model[0].weight)):
        assert_near(ours, twins.plain[0].weight.grad, "a clipped gradient")
    if then == "backward":
        twins.backward(loss_of, 1)
    elif then == "clip":
        assert twins.engine.clip_grad_norm_(0.01) == pytest.approx(0.05, 2e-5)
        nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.01)
    elif then == "save":
        twins.engine.save_checkpoint(folder)
        twins.engine.load_checkpoint(folder)
    else:
        for model in twins.both:
            then(model)
    assert twins.engine.clip_grad_norm_(math.inf) == pytest.approx(
        float(nn.utils.clip_grad_norm_(twins.plain.parameters(), math.inf)), 2e-5
    )
    twins.optimizer.step()
    twins.reference.step()
    twins.reference.norm = twins.engine.get_global_grad_norm()  # It is from before any clipping.
    twins.reference.check(twins.engine)


def by_parts(parameters, limit):
    norm = get_total_norm([p.grad for p in parameters])
    clip_grads_with_norm_(parameters, max_norm=limit, total_norm=norm)
    return norm


def in_two_groups(parameters, limit):
    return clip_grad_norm_(parameters[:2], limit) + clip_grad_norm_(parameters[2:], limit / 3)


CLIPS = {
    "all": clip_grad_norm_,
    "foreach": partial(clip_grad_norm_, foreach=True, error_if_nonfinite=True),
    "by parts": by_parts,
    "one": lambda parameters, limit: clip_grad_norm_(parameters[0], limit),
    "two groups": in_two_groups,
    "largest": partial(clip_grad_norm_, norm_type=math.inf),
    "sum": partial(clip_grad_norm_, norm_type=1),
}


@pytest.mark.parametrize(
    ("device", "optimizer", "dtype"),
    [
        ("cpu", None, torch.bfloat16),
        ("served", None, torch.float16),
        ("streamed", amsgrad, torch.float32),
        pytest.param("cuda", None, torch.float32, marks=ON_CUDA),
    ],
    indirect=["device"],
)
@pytest.mark.parametrize("way", CLIPS)
def test_pytorch_s_clipping_is_that_of_the_masters(way, optimizer, dtype):
    twins = Twins(mlp(), dtype, optimizer, gradient_clipping=0.2)
    reference, strangers = twins.reference, [nn.Parameter(torch.ones(3)) for _ in range(2)]
    for seed, limit in enumerate([0.05, 100, 0.3]):
        twins.backward(loss_of, seed)
        for p, master in reference.pairs():
            master.grad, p.grad = p.grad.float() / twins.optimizer.loss_scale, None
        for stranger in strangers:
            stranger.grad = torch.full_like(stranger, 0.25)
        with gradient_traffic() as sizes:
            norm = CLIPS[way]([*twins.model.parameters(), strangers[0]], limit)
        with gradient_traffic() as in_step:
            twins.engine.step()
        assert bool(sizes) == (way in ("largest", "sum"))
        assert bool(in_step) == bool(optimizer)  # The script's own has to be shown them.
        expected = CLIPS[way]([*reference.masters.values(), strangers[1]], limit)
        assert_near(norm, expected, "the norm")
        assert_near(*(stranger.grad for stranger in strangers), "a gradient that no engine has")
        reference.norm = float(clip_grad_norm_(reference.masters.values(), 0.2))
        reference.optimizer.step()
        reference.check(twins.engine)


def test_a_norm_that_is_not_finite_raises_if_asked_to_and_else_skips_the_step():
    twins = Twins(mlp())
    twins.engine.backward(loss_of(twins.model, 0) + twins.model[2].bias.sum() * math.inf)
    with pytest.raises(RuntimeError, match="non-finite, so it cannot be clipped"):
        clip_grad_norm_(twins.model.parameters(), 1, error_if_nonfinite=True)
    assert not clip_grad_norm_(twins.model.parameters(), 1).isfinite()
    twins.engine.step()
    assert twins.engine.skipped_steps == 1
    twins.train(1)


@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_", by_parts])
def test_the_script_s_limit_takes_the_place_of_the_default(clip):
    settings, reference = config(), Reference(mlp())
    del settings["gradient_clipping"]
    (model := mlp()).load_state_dict(reference.model.state_dict())
    engine, *_ = offramp.initialize(model=model, config=settings)
    for seed, (limit, default) in enumerate([(5, 0), (math.inf, 1), (5, 0)]):
        for each in (model, reference.model):
            loss_of(each, seed, size=100).backward()
        average_gradients(reference.model)
        for each in (model, reference.model):
            (clip if callable(clip) else getattr(nn.utils, clip))(list(each.parameters()), limit)
        reference.clip = default
        engine.step()
        reference.step()
        reference.check(engine)


@pytest.mark.parametrize("limit", [-1, math.nan])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(ValueError, match="max_norm must be 0 or more"):
        Twins(mlp()).engine.clip_grad_norm_(limit)
