"""Pages that change tier, under a model that is larger than the card."""

import logging

import pytest
import torch

import offramp
from large_model import LAYER_BYTES, MIB, assert_trained_like_pytorch, streaming, tower, train
from offramp._runtime.tiers import replan
from on_card_activations import Deep, batch
from on_card_transfers import upload_sizes
from parity import config

pytestmark = pytest.mark.usefixtures("small_card")


def test_weights_that_stay_or_come_back_are_uploaded_in_place(tmp_path, monkeypatch):
    settings = streaming(tmp_path, host_memory="1GiB")
    engine = offramp.initialize(model=tower(), config=settings)[0]
    managed, heard = engine._managed, []
    note_tier = managed.weights.cache.note_tier
    monkeypatch.setattr(managed.weights.cache, "note_tier", lambda b: heard.append(note_tier(b)))

    def on_disk():
        return sum(slot.weights.stored.is_on_disk() for slot in managed.slots)

    assert upload_sizes(engine, 0) == {LAYER_BYTES}
    replan(managed, 700 * MIB, 16)
    assert 0 < on_disk() < len(managed.slots) == len(heard)
    sizes = upload_sizes(engine, 1)
    assert min(sizes) < max(sizes) == LAYER_BYTES
    replan(managed, 700 * MIB, 1)
    assert on_disk() == 0
    assert upload_sizes(engine, 2) == {LAYER_BYTES}
    train(engine, 1, 3)
    assert_trained_like_pytorch(engine)


def test_after_the_first_step_activations_have_ram_and_give_it_back(tmp_path, caplog):
    caplog.set_level(logging.INFO, "offramp")
    model, section = Deep("plain", 12), {"cpu_checkpointing": True}
    model.ballast = torch.nn.Parameter(torch.zeros(2 * MIB))  # Its pages take 32 MiB.
    settings = config(
        swap=tmp_path, activation_checkpointing=section, offramp={"host_memory": "40MiB"}
    )
    engine, written = offramp.initialize(model=model, config=settings)[0], []
    blobs = engine._managed.weights.memory.blobs
    for seed in range(3):
        engine.backward(engine(batch(seed)))
        engine.step()
        written.append(blobs.usage()[2])
    assert written[0] == written[-1] > 0
    (line,) = (line for line in caplog.messages if "went to" in line)
    assert "16.0 MiB of optimizer state went to disk" in line
    replan(engine._managed, 0, 1)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] < 2 * MIB
