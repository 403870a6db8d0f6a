"""Non-finite gradients skip the step, and fp16's loss scale moves as DeepSpeed's does."""

import json
import math

import pytest
import torch

import offramp
from parity import DTYPES, Twins, assert_same_bits, config, loss_of, mlp, state_of, train

pytestmark = pytest.mark.usefixtures("device")

SCHEDULER = {
    "type": "WarmupDecayLR",
    "params": {
        "warmup_min_lr": 0,
        "warmup_max_lr": 0.01,
        "warmup_num_steps": 4,
        "warmup_type": "linear",
        "total_num_steps": 40,
    },
}


def poisoned_backward(engine, value=math.inf):
    def poison(gradient):
        gradient = gradient.clone()
        gradient[-1, -1] = value
        return gradient

    with engine.module[0].weight.register_hook(poison):  # The last gradient to arrive.
        engine.backward(loss_of(engine, 0, size=1e-3))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_non_finite_gradient_changes_nothing_and_is_named(dtype, value, tmp_path, caplog):
    twins = Twins(mlp(), dtype, swap=tmp_path)
    twins.train(2)
    before = state_of(twins.engine)
    poisoned_backward(twins.engine, value)
    twins.engine.step()
    assert_same_bits(state_of(twins.engine), before)
    assert (twins.engine.global_steps, twins.engine.skipped_steps) == (3, 1)
    assert twins.optimizer.overflow
    norm = math.inf if dtype == torch.float16 else abs(value)
    assert twins.engine.get_global_grad_norm() == pytest.approx(norm, nan_ok=True)
    assert not twins.engine.was_step_applied()
    assert "'0.weight' is not finite" in caplog.text
    twins.train(2)


def test_the_founding_bf16_job_survives_zero_and_nan_norms(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(
        json.dumps(config(torch.bfloat16, scheduler=SCHEDULER, zero_optimization={"stage": 0}))
    )
    engine, _, _, scheduler = offramp.initialize(model=mlp(), config=path)
    train(engine, 2)
    rate = scheduler.get_last_lr()

    poisoned_backward(engine, math.nan)
    engine.step()
    assert scheduler.get_last_lr() == rate

    before = state_of(engine)
    engine.backward(loss_of(engine, 0, size=0))
    engine.step()
    assert (engine.get_global_grad_norm(), engine.skipped_steps) == (0, 1)
    assert scheduler.get_last_lr() > rate
    after = state_of(engine)
    torch.testing.assert_close(after["0.bias.exp_avg"], before["0.bias.exp_avg"] * 0.9)
    assert all(value.isfinite().all() for value in after.values())


def test_gradients_whose_squares_overflow_fp32_are_still_a_step():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    engine.backward(engine.module[2].bias.sum() * 1e30)
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(3**0.5 * 1e30)
    assert engine.skipped_steps == 0


def test_a_long_run_of_skips_stops_the_job():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    for _ in range(2):
        train(engine, 1)
        for _ in range(49):
            poisoned_backward(engine)
            engine.step()
    poisoned_backward(engine)
    with pytest.raises(RuntimeError, match=r"50 steps in a row.*'0\.weight'"):
        engine.step()


def test_non_finite_initial_weights_are_named_at_start_up():
    model = mlp()
    model[2].weight.data[1, 1] = math.nan
    with pytest.raises(ValueError, match=r"non-finite initial weights in '2\.weight'"):
        offramp.initialize(model=model, config=config(torch.bfloat16))
    model[2].weight.data[1, 1] = 1e6
    with pytest.warns(UserWarning, match=r"infinity.*'2\.weight'"):
        offramp.initialize(model=model, config=config(torch.float16))


# The scale after each step, as DeepSpeed 0.20.3's DynamicLossScaler gives it. "x" overflows.
OVERFLOWS = "....x.x.......xx.xxxxx...."
SCALES = {
    (1, False): "16 16 16 32 16 16 8 8 8 8 16 16 16 32 16 8 8 4 2 2 2 2 2 2 2 4",
    (2, False): "16 16 16 32 32 32 16 16 16 16 32 32 32 64 64 32 32 16 8 4 2 2 2 2 2 4",
    (
        3,
        True,
    ): "16 16 16 32 32 32 32 32 32 32 64 64 64 128 128 128 128 128 128 64 32 16 16 16 16 32",
}


@pytest.mark.parametrize(("hysteresis", "consecutive"), SCALES)
def test_the_dynamic_loss_scale_follows_deepspeed(hysteresis, consecutive):
    fp16 = {
        "enabled": True,
        "initial_scale_power": 4,
        "loss_scale_window": 3,
        "min_loss_scale": 2,
        "hysteresis": hysteresis,
        "consecutive_hysteresis": consecutive,
    }
    twins, scales = Twins(mlp(), torch.float16, fp16=fp16), []
    for seed, event in enumerate(OVERFLOWS):
        if event == "x":
            poisoned_backward(twins.engine)
            twins.engine.step()
        else:
            twins.train(1, start=seed)
        scales.append(f"{twins.optimizer.loss_scale:g}")
    assert " ".join(scales) == SCALES[hysteresis, consecutive]
