"""The journal of gradients: half the writes, and the same bits as with state in RAM."""

import random
import resource
import time

import pytest
import torch
from torch import nn

import offramp
from offramp import _native
from offramp.utils import safe_get_full_optimizer_state, safe_set_full_fp32_param
from parity import MOMENTS, assert_same_bits, config, state_of

ELEMENTS = 3 << 19
KEPT = {"AdamW": MOMENTS, "Adam": MOMENTS, "Lion": ["exp_avg"], "Adagrad": ["sum"]}


def start(swap, name="AdamW", dtype=torch.bfloat16, sizes=(ELEMENTS,), copies_in_ram=2):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(size) for size in sizes)
    optimizer = {"type": name, "params": {"lr": 1e-2, "weight_decay": 0.1}}
    # The cap makes the pages small and the rings short, so that nothing is served from them.
    section = (
        {"host_memory": int(copies_in_ram * sum(sizes)) * dtype.itemsize + (3 << 20)}
        if swap
        else {}
    )
    return offramp.initialize(
        model=model, config=config(dtype, swap, optimizer=optimizer, offramp=section)
    )[0]


def step(engine, used=None, size=1e-3):
    weights = engine.module if used is None else [engine.module[at] for at in used]
    engine.backward(
        sum((p.float() * (engine.global_steps + 1)).sin().sum() for p in weights) * size
    )
    engine.step()
    engine.optimizer.param_groups[0]["lr"] *= 0.9


def traffic(engine):
    """Read and written, in bytes for each parameter whose state is on disk."""
    engine.synchronize()
    stats = engine.stats()
    return [stats[f"disk_{way}_bytes"] / (stats["disk_bytes"] / 10) for way in ("read", "written")]


def test_sixteen_steps_write_half_as_much(tmp_path):
    on_disk, in_ram = start(tmp_path), start(None)
    for engine in (on_disk, in_ram):
        for _ in range(16):
            step(engine)
    read, written = traffic(on_disk)
    assert 4 < written / 16 <= 5.5
    assert_same_bits(state_of(on_disk), state_of(in_ram))
    assert read > 12 * 16, "the rings must not have hidden the drive"


def test_reading_the_moments_at_every_step_writes_no_more_than_without_it(tmp_path):
    engine = start(tmp_path)
    for _ in range(8):
        step(engine)
        safe_get_full_optimizer_state(engine.module[0], "exp_avg")
    assert traffic(engine)[1] / 8 <= 10.5


def test_idle_time_takes_the_compactions(tmp_path):
    on_disk, in_ram, unseen = start(tmp_path), start(None), []
    for _ in range(7):
        step(in_ram)
        before = traffic(on_disk)
        time.sleep(0.6)
        unseen.append(traffic(on_disk)[1] - before[1])
        step(on_disk)
    assert any(unseen), "nothing was written between the steps"
    assert_same_bits(state_of(on_disk), state_of(in_ram))


def test_a_gradient_on_disk_is_logged_before_the_next_one_overwrites_it(tmp_path):
    _native.model_drive(str(tmp_path), 1e9, 1e7)  # Slow writes leave the log behind.
    on_disk, in_ram = start(tmp_path, copies_in_ram=0.5), start(None)
    assert on_disk.stats()["disk_bytes"] >= 12 * ELEMENTS, "all gradients must be on disk"
    for _ in range(2):
        time.sleep(1.0)  # With such idle time, the next update puts the log off.
        for engine in (on_disk, on_disk, in_ram, in_ram):
            step(engine)
        on_disk.synchronize()
    assert_same_bits(state_of(on_disk), state_of(in_ram))


def swap_and_back(engine, _):
    for _ in range(2):
        engine.module[0].data.neg_()
        engine.module.state_dict()


def save_and_load(engine, folder):
    engine.save_checkpoint(folder)
    step(engine)
    engine.load_checkpoint(folder)


def edit_the_state(engine, _):
    for entry in engine.optimizer.state.values():
        entry.get("exp_avg", entry.get("sum")).mul_(0.5)


ACTIONS = [
    lambda engine, _: step(engine, used=[0, 2]),
    lambda engine, _: step(engine, used=[1]),
    lambda engine, _: step(engine, size=torch.inf),
    lambda engine, _: engine.module[1].data.clamp_(max=0.5),
    lambda engine, _: engine.module[2].data[::1000].fill_(0.25),
    lambda engine, _: safe_set_full_fp32_param(engine.module[1], torch.full((77,), 1.001)),
    lambda engine, _: (
        safe_get_full_optimizer_state(engine.module[2], "exp_avg")
        if engine.optimizer.rule.name != "Adagrad"
        else None
    ),
    swap_and_back,
    save_and_load,
    edit_the_state,
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", KEPT)
def test_whatever_comes_between_steps_changes_no_bit(name, dtype, tmp_path):
    states = []
    for swap in (tmp_path / "swap", None):
        engine, chance = start(swap, name, dtype, (400_000, 77, 300_001)), random.Random(name)
        assert (engine.stats()["journal_bytes"] > 0) == bool(swap)
        for action in chance.sample(ACTIONS * 2, 2 * len(ACTIONS)):
            for _ in range(chance.randrange(4)):
                step(engine)
            action(engine, tmp_path / "saved")
        states.append(state_of(engine, KEPT[name]))
    assert_same_bits(*states)


def test_without_room_for_it_the_state_is_written_through(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Lion's state takes 6 bytes a parameter, and the journal's gradients 8.
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * ELEMENTS, limits[1]))
    try:
        on_disk, in_ram = start(tmp_path, "Lion"), start(None, "Lion")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert on_disk.stats()["journal_bytes"] == 0
    assert "a journal of gradients would halve" in caplog.text
    for engine in (on_disk, in_ram) * 3:
        step(engine)
    assert_same_bits(*(state_of(engine, KEPT["Lion"]) for engine in (on_disk, in_ram)))
