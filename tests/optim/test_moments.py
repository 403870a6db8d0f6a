"""Compact moments: near fp32's, and the same bits wherever they live."""

import copy

import pytest
import torch
from torch import nn

import offramp
from offramp.utils import safe_get_full_optimizer_state
from parity import MOMENTS, assert_same_bits, config, state_of

#: The widest gap between two neighbouring values, as a share of the smaller.
SPACING = {"bf16": 2**-7, "int8": 2**-3}
KEPT = {"AdamW": MOMENTS, "Lion": ["exp_avg"], "Adagrad": ["sum"]}
each_format = pytest.mark.parametrize("moments", SPACING)


class Flat(nn.Module):
    """Its gradients depend on the seed alone, so two runs differ only by their optimizers."""

    def __init__(self, sizes=(5, 70_001, 0, 33)):
        super().__init__()
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.weights = nn.ParameterList(torch.linspace(-1, 1, size) for size in sizes)

    def forward(self, seed):
        random = torch.Generator().manual_seed(seed)
        return sum((p * torch.randn(p.shape, generator=random)).sum() for p in self.weights)


def start(moments, name="AdamW", model=None, swap=None, **section):
    settings = config(
        torch.bfloat16, swap, optimizer={"type": name}, offramp={"moments": moments, **section}
    )
    return offramp.initialize(model=model or Flat(), config=settings)[0]


def train(engine, steps, first=0):
    for seed in range(first, first + steps):
        engine.backward(engine(seed))
        engine.step()
    return engine


@each_format
@pytest.mark.parametrize("name", KEPT)
def test_a_step_moves_weights_exactly_and_rounds_moments_without_bias(name, moments):
    exact, compact = (state_of(train(start(m, name), 1), KEPT[name]) for m in ("fp32", moments))
    assert_same_bits(compact["weights.1.master"], exact["weights.1.master"])
    for key in KEPT[name]:
        ours, theirs = compact[f"weights.1.{key}"], exact[f"weights.1.{key}"]
        in_range = theirs.abs() > theirs.abs().max() * 2**-15
        error = (ours / theirs - 1)[in_range]
        assert SPACING[moments] / 2 < error.abs().max() < SPACING[moments]
        assert error.mean().abs() < SPACING[moments] / 100


@each_format
def test_tier_pages_threads_and_instruction_set_change_no_bit(moments, tmp_path, monkeypatch):
    expected = state_of(train(start(moments), 3))
    on_disk = start(moments, swap=tmp_path, host_memory=500_000, threads=1)
    assert_same_bits(state_of(train(on_disk, 3)), expected)
    assert on_disk.stats()["disk_read_bytes"] > 0
    monkeypatch.setenv("OFFRAMP_SIMD", "scalar")
    assert_same_bits(state_of(train(start(moments, device_memory=1), 3)), expected)


@each_format
@pytest.mark.parametrize("name", KEPT)
def test_a_state_dict_resumes_with_the_same_bits(name, moments):
    first, second = train(start(moments, name), 2), start(moments, name)
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert_same_bits(*(state_of(train(e, 2, first=2), KEPT[name]) for e in (second, first)))


@pytest.mark.parametrize("moments", ["fp32", *SPACING])
@pytest.mark.parametrize("name", KEPT)
def test_a_checkpoint_resumes_on_another_tier_with_the_same_bits(name, moments, tmp_path):
    first = train(start(moments, name), 2)
    first.save_checkpoint(tmp_path / "saved")
    second = start(moments, name, swap=tmp_path, host_memory=700_000)
    train(second, 1, first=9).load_checkpoint(tmp_path / "saved")
    assert_same_bits(*(state_of(train(e, 2, first=2), KEPT[name]) for e in (second, first)))


@each_format
def test_compact_moments_load_into_fp32_exactly(moments, tmp_path):
    compact, exact = train(start(moments), 2), start("fp32")
    compact.save_checkpoint(tmp_path)
    exact.load_checkpoint(tmp_path)
    assert_same_bits(state_of(exact), state_of(compact))


@each_format
def test_fp32_moments_load_rounded_to_nearest(moments, tmp_path):
    exact, compact = train(start("fp32"), 3), start(moments)
    exact.save_checkpoint(tmp_path)
    compact.load_checkpoint(tmp_path)
    ours, theirs = (
        safe_get_full_optimizer_state(e.module.weights[1], "exp_avg_sq") for e in (compact, exact)
    )
    torch.testing.assert_close(ours, theirs, rtol=SPACING[moments] / 2, atol=0)


@pytest.mark.parametrize(("moments", "limit"), [("fp32", 20.5), ("bf16", 12.5), ("int8", 8.7)])
def test_disk_traffic(moments, limit, tmp_path):
    elements = 36 << 19  # More pages than the ring holds.
    engine = start(moments, model=Flat([elements]), swap=tmp_path)
    moved = []
    for _ in range(3):
        engine.module.weights[0].grad = torch.ones(elements, dtype=torch.bfloat16)
        engine.step()
        engine.synchronize()
        stats = engine.stats()
        moved.append(stats["disk_read_bytes"] + stats["disk_written_bytes"])
    assert limit / 2 < (moved[2] - moved[1]) / elements <= limit
