"""Pages that change tier between steps, to make room for activations."""

import logging
import resource

import pytest
import torch

import large_model
import offramp
from large_model import MIB, ram_growth, tower
from offramp._runtime.tiers import activation_room, replan
from parity import RANKS, assert_same_bits, config, loss_of, mlp, state_of
from test_loading import load, losses_of, saved, start, with_lora
from test_stage3 import stage3

CAP = 24 * MIB


@pytest.fixture(autouse=True)
def _hears_of_moves(caplog):
    caplog.set_level(logging.INFO, "offramp")


def moves_in(caplog):
    return [line for line in caplog.messages if "of saved activations" in line]


def small(swap, dtype=torch.bfloat16, stage=3, cap_bytes=CAP):
    """Its pages take about 14 MiB, in bf16."""
    torch.manual_seed(0)
    offload = {"device": "nvme", "nvme_path": str(swap)} if swap else {"device": "cpu"}
    zero = {"stage": stage, "offload_optimizer": offload}
    zero |= {"offload_param": offload} if stage == 3 else {}
    section = {"host_memory": cap_bytes * RANKS} | ({"device_memory": 1} if stage == 3 else {})
    settings = config(dtype, zero_optimization=zero, offramp=section, gradient_accumulation_steps=2)
    return offramp.initialize(model=mlp(90_000), config=settings)[0]


def trained(engine, after_batch=lambda _: None, batches=12):
    for seed in range(batches):
        engine.backward(loss_of(engine, seed, 1e-3))
        engine.step()
        after_batch(seed)
    state = state_of(engine) | {"norm": engine.get_global_grad_norm()}
    engine.destroy()
    return state


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_move_changes_a_bit_even_in_an_open_window(dtype, stage, folder, device, caplog):
    expected, engine = trained(small(folder, dtype, stage)), small(folder, dtype, stage)
    managed = engine._managed

    def move(seed):
        room_bytes = activation_room(managed)
        wanted_bytes = room_bytes * [10, 0, 7, 10, 3, 6][seed % 6] // 10
        given_bytes = replan(managed, wanted_bytes, [1, 16][seed % 4 // 2])
        assert given_bytes >= wanted_bytes
        assert activation_room(managed) == room_bytes
        assert managed.config.job or given_bytes + engine.stats()["host_bytes"] <= CAP

    assert_same_bits(trained(engine, move), expected)
    assert managed.config.job or "of optimizer state went to RAM" in "".join(moves_in(caplog))


def test_ram_goes_back_and_a_like_demand_is_silent(tmp_path, caplog):
    engine = large_model.start(tower(8), swap=tmp_path, host_memory="160MiB", device_memory="8MiB")
    large_model.train(engine, 1)
    engine.synchronize()
    with ram_growth() as growth:
        assert replan(engine._managed, 120 * MIB, 4) >= 120 * MIB
    assert growth[0] < 8 * MIB
    assert growth[1] < -100 * MIB
    for mebibytes in (110, 130, 70, 120):
        assert replan(engine._managed, mebibytes * MIB, 4) >= mebibytes * MIB
    (line,) = moves_in(caplog)
    assert "32.0 MiB of gradients went to disk" in line
    assert str(tmp_path) in line
    assert line.endswith("That state has no journal, so each step rewrites it")


def test_state_that_goes_to_disk_gets_a_journal(tmp_path):
    engine = small(tmp_path)
    assert engine.stats()["journal_bytes"] == 0
    replan(engine._managed, CAP, 2)
    assert engine.stats()["journal_bytes"] > 0


def test_a_frozen_base_leaves_ram_without_a_write(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("offramp._gate.shelf._AT_HAND_BYTES", 0)
    base = saved(tmp_path)
    settings = config(**stage3(tmp_path / "swap", host_memory="4MiB", device_memory=1))
    expected = losses_of(start(with_lora(load(base)), config()))
    engine = start(with_lora(load(base, settings)), settings)
    assert engine.stats()["in_place_bytes"] == 0
    replan(engine._managed, 4 * MIB, 1)
    stats = engine.stats()
    assert (
        stats["in_place_bytes"] > MIB > 16 * max(stats["disk_written_bytes"], stats["disk_bytes"])
    )
    assert "in the model's files, and not written" in moves_in(caplog)[0]
    assert losses_of(engine) == expected


def test_weights_stay_under_a_state_dict_and_a_write_to_it_leaves_with_them(tmp_path):
    engine = small(tmp_path)
    room_bytes, state = activation_room(engine._managed), engine.module.state_dict()
    assert replan(engine._managed, CAP, 2) == activation_room(engine._managed) < room_bytes
    state["2.weight"].data[-1] = 3
    expected = {name: tensor.clone() for name, tensor in state.items()}
    del state
    assert replan(engine._managed, CAP, 2) == room_bytes
    assert_same_bits(engine.module.state_dict(), expected)


def test_without_a_folder_nothing_moves(caplog):
    engine = small(None)
    free_bytes = CAP - engine.stats()["host_bytes"]
    assert replan(engine._managed, CAP, 1) == activation_room(engine._managed) == free_bytes
    assert not moves_in(caplog)


def test_a_drive_without_room_gets_one_warning_and_nothing_is_lost(tmp_path, caplog):
    expected, engine = trained(small(tmp_path)), small(tmp_path)
    free_bytes, limits = (
        CAP - engine.stats()["host_bytes"],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )

    def try_to_move(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, limits[1]))
        try:
            assert replan(engine._managed, CAP, 2) == free_bytes
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert_same_bits(trained(engine, try_to_move), expected)
    (line,) = moves_in(caplog)
    assert line.startswith("nothing has moved")
    assert "nvme_path: cannot keep" in line
