"""`stats()` against a card whose bus and compute take known times."""

import pytest
import torch
from torch import nn

import offramp

simulated_card = pytest.importorskip("simulated_card")

LAYERS, WIDTH, BATCH, STEPS = 8, 256, 4, 2
LAYER_BYTES, LAYER_FLOPS = 4 * WIDTH * WIDTH, 2 * BATCH * WIDTH * WIDTH
WEIGHTS = {
    "resident": {"zero_optimization": {"stage": 2}},
    "streamed": {
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
        "offramp": {"device_memory": 5 * LAYER_BYTES},
    },
}


@pytest.fixture(params=WEIGHTS)
def timed(request, monkeypatch):
    """Trains with so many seconds for a layer's matrix product, and for a layer's copy."""
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)

    def run(product_seconds, copy_seconds):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        settings = {"train_batch_size": BATCH, "optimizer": {"type": "AdamW"}}
        engine, *_ = offramp.initialize(model=model, config=settings | WEIGHTS[request.param])
        batch = torch.randn(BATCH, WIDTH, device="cuda", requires_grad=True)
        simulated_card.compute(flops=product_seconds and LAYER_FLOPS / product_seconds)
        simulated_card.bus(LAYER_BYTES / copy_seconds / 1e9, 0)
        for _ in range(STEPS):
            engine.backward(engine(batch).sum())
            engine.step()
        stats = engine.stats()
        engine.destroy()
        return stats

    yield run
    simulated_card.compute()
    simulated_card.bus(0, 0)


def test_the_cards_own_work_is_no_copy_and_no_stall(timed):
    stats = timed(product_seconds=0.05, copy_seconds=0.001)
    compute_seconds = STEPS * LAYERS * 3 * 0.05
    assert stats["seconds"] >= compute_seconds
    assert stats["download_bytes"] == STEPS * LAYERS * LAYER_BYTES
    assert stats["upload_bytes"] >= LAYERS * LAYER_BYTES
    assert stats["download_seconds"] < compute_seconds / 6
    assert stats["upload_seconds"] < compute_seconds / 6
    assert stats["limit"] == "compute"


def test_copies_that_hide_behind_the_cards_work_are_no_limit(timed):
    stats = timed(product_seconds=0.08, copy_seconds=0.02)
    assert stats["download_seconds"] >= STEPS * LAYERS * 0.02
    assert stats["limit"] == "compute"


def test_the_time_in_which_the_card_waits_for_blocks_is_stalled(timed):
    stats = timed(product_seconds=0.01, copy_seconds=0.08)
    idle_seconds = stats["seconds"] - STEPS * LAYERS * 3 * 0.01
    assert stats["stalled_seconds"] > 0.75 * idle_seconds


def test_a_slow_bus_is_the_limit(timed):
    stats = timed(product_seconds=0, copy_seconds=0.03)
    for way in ("download", "upload"):
        assert stats[f"{way}_seconds"] >= LAYERS * 0.03
    assert stats["stalled_seconds"] > stats["seconds"] / 3
    assert stats["limit"] in ("download", "upload")
