"""CUDA graphs, which only a real GPU has. The bundle runs this."""

import pytest
import torch

from conftest import simulated_card
from parity import assert_near, assert_same_bits
from test_compile import llama, start, step

pytestmark = [
    pytest.mark.skipif(bool(simulated_card), reason="the simulated card has no CUDA graphs"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
    pytest.mark.parametrize("section", [{}, {"device_memory": 1}], ids=["resident", "streamed"]),
]


@pytest.fixture
def engines(section, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setattr("parity.OFFRAMP_SECTION", section)
    torch.compiler.reset()
    return start(llama()), start(llama())


def test_reduce_overhead_trains_and_evaluates_as_eager_mode(engines):
    (eager, engine), tokens = engines, torch.arange(1, 7, device="cuda")[None]
    compiled = torch.compile(engine.module, mode="reduce-overhead")
    for seed in range(4):  # A graph warms up, is recorded, and only then replays.
        step(eager, eager, seed)
        step(engine, compiled, seed)
        assert engine.get_global_grad_norm() == pytest.approx(eager.get_global_grad_norm(), 1e-4)
        with torch.no_grad():
            assert_near(compiled(tokens).logits, eager(tokens).logits, "the logits", 1e-4)


def test_generate_with_a_static_cache(engines):
    model, tokens = engines[0].module.eval(), torch.arange(1, 7, device="cuda")[None]
    options = {"max_new_tokens": 6, "do_sample": False, "use_cache": True}
    expected = model.generate(tokens, **options)
    assert_same_bits(model.generate(tokens, **options, cache_implementation="static"), expected)


def test_a_capture_by_hand_raises_and_training_goes_on(engines):
    (untouched, engine), rows = engines, torch.ones(1, 16, device="cuda")
    for one in engines:  # The workers are still at the update as the capture begins.
        step(one, one, 1)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        engine.module.lm_head(rows * 2)
    for one in engines:
        step(one, one, 0)
    assert engine.get_global_grad_norm() == pytest.approx(untouched.get_global_grad_norm(), 2e-5)
