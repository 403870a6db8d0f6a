"""Checkpoints that DeepSpeed 0.20.3 saved. `moving_over.py` made them."""

import os
import shutil
import zipfile
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import offramp
from large_model import MIB, ram_growth
from moving_over import (
    ADAMW,
    CASES,
    CLIENT_STATE,
    CLIP,
    FIXTURES,
    SAVED_STEPS,
    SCHEDULE,
    Model,
    batch,
    groups,
    settings,
)
from offramp._checkpoint.foreign import with_empty_groups
from offramp._cli import main
from offramp._deepspeed import zero_to_fp32
from parity import (
    OFFRAMP_SECTION,
    RANK,
    RANKS,
    assert_near,
    assert_same_bits,
    assert_same_state,
    state_of,
)

IN_FP32 = [case for case in CASES if "16" not in case]
MODEL_0, MODEL_1 = (f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in (0, 1))
STATE_0, STATE_1 = (f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))


def start(case, **changes):
    """With other weights, buffers and hyperparameters than the checkpoint's."""
    model, config = Model(phase=5), settings(case) | {"offramp": OFFRAMP_SECTION}
    config["optimizer"]["params"]["betas"] = (0.5, 0.5)
    config["zero_optimization"] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    engine, *_ = offramp.initialize(
        model=model, model_parameters=groups(model), config=config | changes
    )
    return engine


def train(engine, steps):
    for step in steps:
        engine.backward(engine(batch(step, RANK, RANKS)))
        engine.step()


def six_unbroken_steps():
    model = Model().to(torch.get_default_device())
    optimizer = torch.optim.AdamW(groups(model), **ADAMW)
    scheduler = offramp.schedulers.WarmupDecayLR(optimizer, **SCHEDULE)
    for step in range(6):
        optimizer.zero_grad()
        model(batch(step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
    assert norm > CLIP
    return model, optimizer, float(norm)


def assert_goes_on_unbroken(case):
    engine = start(case)
    engine.load_checkpoint(FIXTURES / case)
    train(engine, range(SAVED_STEPS, 6))
    (plain, optimizer, norm), ours = six_unbroken_steps(), state_of(engine)
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=2e-5)
    assert (engine.global_steps, engine.get_lr()[0]) == (6, optimizer.param_groups[0]["lr"])
    for name, p in plain.named_parameters():
        assert_near(ours[name], p, name)
        for key in ("exp_avg", "exp_avg_sq") * p.requires_grad:
            assert_near(ours[f"{name}.{key}"], optimizer.state[p][key], f"{name} {key}")


@pytest.mark.parametrize("case", IN_FP32)
def test_three_steps_there_and_three_here_are_six_unbroken_ones(case):
    assert_goes_on_unbroken(case)


def test_it_loads_wherever_the_engine_runs(device):
    assert_goes_on_unbroken("stage3")


@pytest.mark.parametrize("case", CASES)
def test_the_state_is_what_deepspeed_had_bit_for_bit(case):
    engine, expected = start(case), torch.load(FIXTURES / case / "state.pt")
    path, client_state = engine.load_checkpoint(FIXTURES / case)
    assert path == str(FIXTURES / case / "global_step3")
    assert engine.optimizer.loss_scale == expected.pop("loss_scale")
    assert_same_bits({name: state_of(engine)[name] for name in expected}, expected)
    assert {int(entry["step"]) for entry in engine.optimizer.state.values()} == {SAVED_STEPS}
    frozen = engine.module.frozen.weight
    assert_same_bits(frozen, Model().frozen.weight.to(frozen.dtype))
    assert vars(client_state.pop("args")) == vars(CLIENT_STATE["args"])
    assert_same_bits(client_state, {k: v for k, v in CLIENT_STATE.items() if k != "args"})


def test_the_dynamic_loss_scale_goes_on_counting():
    engine, scales = start("stage2_fp16"), []
    engine.load_checkpoint(FIXTURES / "stage2_fp16")
    for step in range(SAVED_STEPS, 7):
        train(engine, [step])
        scales.append(engine.optimizer.loss_scaler.cur_scale)
    assert scales == [32, 64, 64, 128], "DeepSpeed doubles it at steps 3, 5 and 7"


@pytest.mark.parametrize("case", ["stage1", "stage3_nvme", "stage3_bf16"])
def test_export_and_zero_to_fp32_give_the_masters(case, tmp_path):
    masters, expected = torch.load(FIXTURES / case / "state.pt"), Model().state_dict()
    for name in expected:
        master = masters.get(f"{name.replace('last', 'first')}.master")
        is_rounded = "bf16" in case and name != "shift"
        kept = expected[name].bfloat16().float() if is_rounded else expected[name]
        expected[name] = kept if master is None else master
    assert main(["export", str(FIXTURES / case), str(tmp_path), "--dtype", "fp32"]) == 0
    assert_same_bits(load_file(tmp_path / "model.safetensors"), expected)
    assert_same_bits(
        zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(FIXTURES / case), expected
    )
    loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(Model(phase=5), FIXTURES / case)
    assert_same_bits(loaded.state_dict(), expected)


@pytest.mark.parametrize(("is_safe", "largest"), [(False, None), (False, 900), (True, 900)])
def test_zero_to_fp32_writes_shards_of_our_own_checkpoints_too(is_safe, largest, tmp_path):
    train(engine := start("stage2_bf16"), range(2))
    engine.save_checkpoint(tmp_path / "saved")
    out = tmp_path / "out"
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
        tmp_path / "saved", out, largest, is_safe
    )
    shards = [
        (load_file if is_safe else torch.load)(path)
        for path in out.glob("*.[bs]*[ns]")
        if path.suffix != ".json"
    ]
    assert (len(shards) > 1) == bool(largest) == bool(list(out.glob("*.index.json")))
    weights = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert weights.keys() == engine.module.state_dict().keys()
    assert_same_bits(weights["last.weight"], state_of(engine)["first.weight.master"])


def rewrite(path, change):
    contents = torch.load(path, weights_only=True)
    change(contents)
    torch.save(contents, path)


def flip_a_bit(path, member):
    with zipfile.ZipFile(path) as archive:
        found = max(
            (i for i in archive.infolist() if member in i.filename), key=lambda i: i.file_size
        )
        stored = archive.read(found)
    contents = bytearray(path.read_bytes())
    contents[contents.index(stored) + len(stored) // 2] ^= 1
    path.write_bytes(contents)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def swap_file(tag):
    return min((tag / "offloaded_tensors" / "rank01").glob("exp_avg-*"))


DAMAGE = {
    f"{STATE_1} is missing": lambda tag: (tag / STATE_1).unlink(),
    f"{MODEL_0} is missing": lambda tag: (tag / MODEL_0).unlink(),
    f"{STATE_0} is truncated": lambda tag: os.truncate(tag / STATE_0, 2000),
    f"{MODEL_1} is truncated": lambda tag: (tag / MODEL_1).write_bytes(b""),
    f"{MODEL_1} .*Bad CRC": lambda tag: flip_a_bit(tag / MODEL_1, "/data/"),
    f"{STATE_1} .*Bad CRC": lambda tag: flip_a_bit(tag / STATE_1, "data.pkl"),
    "exp_avg-.*swp is missing": lambda tag: swap_file(tag).unlink(),
    "do not hold the ExpAvg of": lambda tag: os.truncate(swap_file(tag), 100),
    "posix.mkdir.*runs no code": lambda tag: rewrite(
        tag / MODEL_0, lambda c: c.update(x=RunsCode())
    ),
    "not laid out as ZeRO": lambda tag: torch.save({"other": 1}, tag / STATE_0),
    "model parallelism": lambda tag: (tag / STATE_0.replace("_00_", "_01_")).touch(),
    "a pipeline": lambda tag: (tag / "layer_01-model_states.pt").touch(),
    "expert parallelism": lambda tag: (tag / "layer_0_expert_1_mp_rank_00_model_states.pt").touch(),
    "universal checkpoint": lambda tag: (tag / "zero").mkdir(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_changes_nothing(message, tmp_path, monkeypatch):
    from offramp._checkpoint.foreign.pickles import _allowed

    shutil.copytree(FIXTURES / "stage3_nvme", tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    with torch.serialization.safe_globals(_allowed()):
        DAMAGE[message](tmp_path / "saved" / "global_step3")
    train(engine := start("stage3"), range(2))
    before = state_of(engine), engine.get_lr()
    with pytest.raises(ValueError, match=message):
        engine.load_checkpoint("saved")
    assert_same_bits((state_of(engine), engine.get_lr()), before)
    assert not (tmp_path / "ran").exists()
    train(engine, [2])
    assert engine.global_steps == 3


@pytest.mark.parametrize(
    ("changes", "message", "flag"),
    [
        ({"optimizer": {"type": "Lion"}}, "state of adam, not lion", "load_optimizer_states"),
        (
            {"scheduler": {"type": "StepLR", "params": {"step_size": 1}}},
            "last_batch_iteration, not StepLR",
            "load_lr_scheduler_states",
        ),
    ],
)
def test_another_optimizer_or_scheduler_is_refused_with_the_way_out(changes, message, flag):
    engine = start("stage2", **changes)
    with pytest.raises(ValueError, match=f"{message}. Pass {flag}=False"):
        engine.load_checkpoint(FIXTURES / "stage2")
    engine.load_checkpoint(FIXTURES / "stage2", **{flag: False})
    master = torch.load(FIXTURES / "stage2" / "state.pt")["first.bias.master"]
    assert_same_bits(engine.module.first.bias, master)


def test_a_scheduler_keeps_its_own_rates_for_the_groups_that_deepspeed_dropped():
    saved = {"parts": [{"base_lrs": [1, 2], "milestones": Counter({3: 1})}], "last_epoch": 3}
    own = {"parts": [{"base_lrs": [7, 8, 9], "milestones": Counter({3: 1})}], "last_epoch": 0}
    found = with_empty_groups(saved, own, [{"params": [0]}, {"params": []}, {"params": [1]}])
    assert found == {"parts": [{"base_lrs": [1, 8, 2], "milestones": {3: 1}}], "last_epoch": 3}


def test_without_its_optimizer_files_it_gives_only_weights(tmp_path):
    shutil.copytree(
        FIXTURES / "stage2", tmp_path / "saved", ignore=shutil.ignore_patterns("*optim*")
    )
    engine = start("stage2")
    with pytest.raises(ValueError, match="no ZeRO optimizer"):
        engine.load_checkpoint(tmp_path / "saved")
    engine.load_checkpoint(tmp_path / "saved", load_module_only=True)
    whole = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(FIXTURES / "stage2")
    assert_same_state(engine.module.state_dict(), whole)


def test_a_large_one_streams(tmp_path):
    elements, tag = 8 << 20, tmp_path / "saved"
    tag.mkdir()
    model = torch.nn.ParameterList(torch.zeros(elements) for _ in range(4))
    shapes = {name: p.shape for name, p in model.named_parameters()}
    counters = {"global_steps": 1, "skipped_steps": 0, "dp_world_size": 1, "lr_scheduler": None}
    module = dict.fromkeys(shapes, torch.empty(0))
    torch.save({"module": module, "param_shapes": [shapes], **counters}, tag / MODEL_0)
    flat = torch.full((4 * elements,), 0.25)
    state = {0: {"step": 1, "exp_avg": flat, "exp_avg_sq": flat}}
    base = {"state": state, "param_groups": [{"params": [0], **ADAMW}]}
    zero = {"fp32_flat_groups": [flat], "optimizer_state_dict": base}
    torch.save({"optimizer_state_dict": zero}, tag / STATE_0)
    engine, *_ = offramp.initialize(model=model, config={"optimizer": {"type": "AdamW"}})
    engine.backward(sum(p.sum() for p in model))
    engine.step()
    engine.synchronize()
    with ram_growth() as growth:
        engine.load_checkpoint(tag)
    assert growth[0] < 24 * MIB
    assert all((p == 0.25).all() for p in model)
