"""What crosses the bus and the drive for a model that is larger than the card."""

import os

import pytest
import torch

import offramp
from large_model import (
    DEPTH,
    LAYER_BYTES,
    MIB,
    WEIGHT_BYTES,
    assert_trained_like_pytorch,
    loss_of,
    streaming,
    tower,
    train,
)

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")


def start(model=None, zero=None, **section):
    # The cap makes the ring's slots much smaller than a weight.
    settings = streaming(**{"host_memory": "1GiB"} | section)
    settings["zero_optimization"] |= zero or {}
    return offramp.initialize(model=model or tower(), config=settings)[0]


def upload_sizes(engine, step):
    """Of the engine's own threads, in one step."""
    with simulated_card.trace() as rows:
        train(engine, 1, step)
        engine.synchronize()
    return {row.bytes for row in rows if row.kind == "h2d" and row.thread.startswith("offramp")}


def test_a_weight_is_one_copy_except_while_a_fork_could_inherit_it():
    engine = start()
    assert upload_sizes(engine, 0) == {LAYER_BYTES}
    entry = engine.module.layers[0].state_dict()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    assert max(upload_sizes(engine, 1)) < LAYER_BYTES
    del entry
    train(engine, 1, 2)
    with torch.no_grad():
        for _ in range(20):  # Pinning waits until it would have paid.
            loss_of(engine, 0)
    assert upload_sizes(engine, 3) == {LAYER_BYTES}
    assert_trained_like_pytorch(engine)


def test_weights_are_pinned_again_after_any_number_of_saves_but_not_between_frequent_ones():
    engine = start(tower(8), device_memory="8MiB")
    for _ in range(6):
        assert upload_sizes(engine, 0) == {LAYER_BYTES}
        for _ in range(2):
            engine.module.state_dict()
            train(engine, 1)
            assert max(upload_sizes(engine, 0)) < LAYER_BYTES
        train(engine, 4)


def test_weights_are_fetched_as_far_ahead_as_the_cache_has_room():
    engine = start(zero={"stage3_prefetch_bucket_size": 0})
    train(engine, 2)
    before = engine.stats()
    train(engine, 1, 2)
    after = engine.stats()
    assert after["cache_misses"] - before["cache_misses"] == 1, "only the first cannot be foreseen"
    assert after["cache_prefetches"] - before["cache_prefetches"] >= DEPTH - 1


def test_weights_spill_before_gradients_and_the_card_keeps_those(tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    engine = start(zero={"offload_optimizer": nvme}, host_memory=2 * WEIGHT_BYTES - 8 * MIB)
    spilled_bytes = engine.stats()["disk_bytes"] - 2 * WEIGHT_BYTES
    assert 2 * LAYER_BYTES < spilled_bytes < 10 * LAYER_BYTES
    train(engine, 2)
    assert_trained_like_pytorch(engine)
    for micro_batch in range(3):
        engine.synchronize()
        before = engine.stats()
        engine.backward(loss_of(engine, micro_batch))
    torch.cuda.synchronize()
    after = engine.stats()
    assert after["upload_bytes"] > before["upload_bytes"]
    for way in ("disk_read_bytes", "disk_written_bytes"):
        assert after[way] == before[way], way
