"""Saving and resuming. test_ranks.py runs these on several ranks too."""

import argparse
import json
import resource
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import offramp
from parity import DTYPES, RANK, RANKS, assert_same_bits, config, loss_of, mlp, state_of, train
from test_stage3 import stage3


@contextmanager
def between_barriers():
    """Gives whether this is the rank that should touch the files."""
    barrier = dist.barrier if RANKS > 1 else lambda: None
    barrier()
    yield RANK == 0
    barrier()


class Awkward(nn.Module):
    """Tied, frozen, empty, seldom used and transposed parameters, buffers and extra state."""

    def __init__(self, width=13):
        super().__init__()
        self.body, self.norm = mlp(width), nn.BatchNorm1d(3)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.transposed = nn.Parameter(torch.randn(4, 3).t())
        self.empty, self.seldom = nn.Parameter(torch.empty(0, 2)), nn.Parameter(torch.ones(1))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("frequencies", torch.rand(5))
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        hidden = self.second(self.first(self.norm(self.body(batch))).tanh()) @ self.transposed
        return hidden * (self.seldom if self.calls % 5 == 1 else 1) + self.empty.sum()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def start(seed, dtype=torch.float32, width=13, **settings):
    torch.manual_seed(seed)
    model = Awkward(width)
    vectors, matrices = (
        [p for p in model.parameters() if (p.dim() == 1) == flag] for flag in (1, 0)
    )
    groups = [{"params": vectors, "weight_decay": 0, "betas": (0.8, 0.9)}, {"params": matrices}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
    scaling = {"enabled": dtype == torch.float16, "initial_scale_power": 17, "loss_scale_window": 3}
    return offramp.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 5], gamma=0.7),
        config=config(dtype, fp16=scaling, **settings),
    )[0]


def everything(engine):
    counters = [engine.global_steps, engine.micro_steps, engine.skipped_steps, engine.module.calls]
    steps = [engine.optimizer.state[p].get("step", -1) for p in engine.parameters()]
    buffers = {name: buffer.clone() for name, buffer in engine.named_buffers()}
    return state_of(engine), buffers, steps, counters, engine.get_lr(), engine.optimizer.loss_scale


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("saved_on", "resumed_on"), [("disk", "ram"), ("ram", "disk")])
def test_a_resumed_run_is_the_unbroken_one(saved_on, resumed_on, dtype, device, folder, tmp_path):
    tiers = {"ram": {}, "disk": stage3(tmp_path, host_memory=RANKS << 20)}
    job = {"dtype": dtype, "width": 20_011, "gradient_accumulation_steps": 2}
    unbroken = start(0, **job, **tiers[saved_on])
    for stop in (7, 10):  # Inside an accumulation window, and at the end of one.
        train(unbroken, stop - unbroken.micro_steps, unbroken.micro_steps)
        unbroken.save_checkpoint(folder, tag=stop)
    train(unbroken, 8, 10)
    assert unbroken.skipped_steps < unbroken.global_steps - 2

    resumed = start(1, **job, **tiers[resumed_on])
    for stop in (7, 10):  # The second time over state, and a gradient, of its own.
        assert resumed.load_checkpoint(folder, tag=stop) == (str(folder / str(stop)), {})
        train(resumed, 18 - stop, stop)
        assert_same_bits(everything(resumed), everything(unbroken))
        train(resumed, 1)


def test_at_step_0_after_a_load_and_twice_under_one_tag(folder):
    first, second, third = start(0), start(1), start(2)
    assert second.load_checkpoint(folder) == (None, None)
    first.save_checkpoint(folder)
    assert (folder / "latest").read_text() == "global_step0"
    second.load_checkpoint(folder)
    second.save_checkpoint(folder)
    files = len(list(folder.rglob("*")))
    train(second, 2)
    second.save_checkpoint(folder, "global_step0")
    assert len(list(folder.rglob("*"))) == files
    third.load_checkpoint(folder / "global_step0")
    train(first, 2)
    assert_same_bits(everything(third), everything(first))
    first.save_checkpoint(folder, "best", save_latest=False)
    assert (folder / "latest").read_text() == "global_step0"


def test_written_weights_are_saved_and_kept_aliases_see_a_load(folder, device):
    first, second = start(0, torch.bfloat16), start(1, torch.bfloat16)
    train(first, 2)
    first.module.body[0].bias.data.clamp_(0, 0.1)
    first.save_checkpoint(folder)
    kept = second.module.state_dict()["body.0.bias"]
    second.module.body[2].bias.data.fill_(9)
    second.load_checkpoint(folder)
    assert_same_bits(kept.cpu(), first.module.body[0].bias.detach().cpu())
    for engine in (first, second):
        train(engine, 2)
    assert_same_bits(everything(second), everything(first))


def test_it_loads_into_another_type_layout_and_set_of_frozen_parameters(folder):
    saved = start(0, torch.bfloat16)
    train(saved, 3)
    saved.save_checkpoint(folder)
    for settings in ({}, stage3()):
        model = Awkward()
        model.transposed.data = model.transposed.data.contiguous()
        model.body[0].weight.data = model.body[0].weight.data.t().contiguous().t()
        model.first.bias.requires_grad_(True)
        model.body[2].requires_grad_(False)
        engine, *_ = offramp.initialize(model=model, config=config(**settings))
        engine.load_checkpoint(folder, load_optimizer_states=False)
        for name, p in saved.module.named_parameters():
            master = offramp.utils.safe_get_full_fp32_param(p)
            expected = p.detach().float() if master is None else master
            assert_same_bits(model.get_parameter(name).detach(), expected)


def test_the_flags_choose_what_is_loaded(folder):
    saved = start(0)
    train(saved, 3)
    saved.save_checkpoint(folder)

    def loaded(**flags):
        engine = start(1)
        train(engine, 1)
        own = state_of(engine)["transposed.exp_avg"]
        engine.load_checkpoint(folder, **flags)
        state = state_of(engine)
        assert_same_bits(state["transposed.master"], state_of(saved)["transposed.master"])
        moment = state["transposed.exp_avg"]
        whose = "own" if moment.equal(own) else "saved" if moment.any() else "fresh"
        return whose, engine.global_steps, engine.lr_scheduler.last_epoch, engine.get_lr()[0]

    assert loaded() == ("saved", 3, 3, pytest.approx(0.007))
    assert loaded(load_module_only=True) == ("own", 1, 1, 0.01)
    assert loaded(load_optimizer_states=False) == ("fresh", 3, 3, pytest.approx(0.007))
    assert loaded(load_lr_scheduler_states=False) == ("saved", 3, 1, 0.01)


def test_a_kept_scheduler_keeps_its_own_bounds_and_one_that_does_not_fit_is_refused(folder):
    schedulers = torch.optim.lr_scheduler

    def begin(make):
        return offramp.initialize(model=Awkward(), lr_scheduler=make, config=config())[0]

    def chained(count):
        return lambda o: schedulers.ChainedScheduler(
            [schedulers.StepLR(o, 2) for _ in range(count)]
        )

    begin(lambda o: schedulers.OneCycleLR(o, 1.0, total_steps=9)).save_checkpoint(folder)
    engine = begin(lambda o: schedulers.OneCycleLR(o, 1e-3, total_steps=9))
    engine.load_checkpoint(folder, load_lr_scheduler_states=False)
    train(engine, 2)
    assert engine.get_lr()[0] <= 1e-3
    begin(chained(3)).save_checkpoint(folder)
    assert_refused(begin(chained(2)), folder, "its ChainedScheduler does not fit")


def test_another_accumulation_length_starts_with_a_whole_window(folder):
    saved, engine = (start(0, gradient_accumulation_steps=length) for length in (3, 4))
    train(saved, 3)
    saved.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    train(engine, 3)
    assert engine.global_steps == 1
    train(engine, 1)
    assert (engine.global_steps, engine.micro_steps) == (2, 7)


def test_frozen_parameters_can_be_left_out(folder):
    saved, other = start(0), start(1)
    saved.save_checkpoint(folder, exclude_frozen_parameters=True)
    own = other.module.first.bias.clone()
    other.load_checkpoint(folder)
    assert_same_bits(other.module.first.bias.detach(), own)
    assert_same_bits(other.module.first.weight.detach(), saved.module.first.weight.detach())


def test_client_state_comes_back_as_it_was(folder):
    plain = {
        "numbers": [RANK, 2**80, 0.1, float("inf"), True, None, "\udc80é"],
        7: {(1, 2): {b"\xff"}, "tensor": "not one", "counts": Counter(a=2)},
        "others": (argparse.Namespace(lr=1), Path("a/b"), torch.bfloat16, torch.Size([2])),
    }
    tensors = [torch.get_rng_state(), torch.arange(6.0).view(2, 3).t(), torch.tensor(1j)]
    arrays = [numpy.random.get_state()[1], numpy.float32(0.1), numpy.zeros((0, 2), bool)]
    engine = start(0)
    engine.save_checkpoint(folder, client_state=plain | {"tensors": tensors, "arrays": arrays})
    _, state = engine.load_checkpoint(folder)
    assert_same_bits(state.pop("tensors"), tensors)
    assert repr(state.pop("arrays")) == repr(arrays)
    assert repr(state) == repr(plain)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"client_state": {"hooks": [print]}}, r"client_state\['hooks'\]\[0\] is a builtin"),
        ({"tag": "../out"}, "not the name of a folder"),
        ({"tag": "latest"}, "names the latest tag"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_leaves_no_file(arguments, cause, folder):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        start(0).save_checkpoint(folder, **arguments)
    with between_barriers():
        assert not list(folder.rglob("*"))


def test_a_full_disk_keeps_the_earlier_checkpoint_and_training_goes_on(folder):
    engine, twin = start(0, width=20_011), start(0, width=20_011)
    engine.save_checkpoint(folder, "only")
    files, before = set(folder.rglob("*")), everything(engine)
    train(engine, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if RANK == RANKS - 1:  # Writes past this fail half-way, as on a drive that fills up.
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError), match=rf"cannot write {folder}.*too large"):
            engine.save_checkpoint(folder, "only")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with between_barriers():
        assert set(folder.rglob("*")) == files
    train(engine, 1, 1)
    train(twin, 2)
    assert_same_bits(everything(engine), everything(twin))
    twin.load_checkpoint(folder)
    assert_same_bits(everything(twin), before)


def assert_refused(engine, folder, cause, **arguments):
    before = everything(engine)
    with pytest.raises((OSError, RuntimeError, ValueError), match=cause):
        engine.load_checkpoint(folder, **arguments)
    assert_same_bits(everything(engine), before)


def test_a_damaged_checkpoint_is_refused_by_name_and_changes_nothing(folder):
    saved, engine = start(0, gradient_accumulation_steps=2), start(1)
    train(saved, 3)
    saved.save_checkpoint(folder, "tag")
    train(engine, 1)
    paths = sorted((folder / "tag").iterdir())
    assert len(paths) == 2 + 5 * RANKS
    for path in paths:
        with between_barriers():
            whole = path.read_bytes()
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (9, -7)]
        for damaged in (*flipped, whole[:-9], None):
            with between_barriers() as is_first:
                if is_first:
                    path.unlink() if damaged is None else path.write_bytes(damaged)
            assert_refused(engine, folder, path.name)
        with between_barriers() as is_first:
            if is_first:
                path.write_bytes(whole)
    assert_refused(engine, folder, "missing/manifest.json: No such file", tag="missing")
    with between_barriers() as is_first:
        manifest = folder / "tag" / "manifest.json"
        if is_first:
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    assert_refused(engine, folder, "version 3, which is newer")


def test_a_checkpoint_of_another_job_is_refused_with_the_difference(folder):
    start(0).save_checkpoint(folder)
    assert_refused(start(0, width=14), folder, r"its 'body.0.weight' is F32 of shape \[13, 7\]")
    engine = start(1)
    engine.module.register_buffer("more", torch.ones(1))
    assert_refused(engine, folder, "it lacks 'more'")
    del engine.module.more, engine.module.mask
    assert_refused(engine, folder, "this one has no 'mask'")
    engine.load_checkpoint(folder, load_module_strict=False)
    assert_same_bits(state_of(engine), state_of(start(0)))

    engine, *_ = offramp.initialize(model=Awkward(), config=config(scheduler={"type": "WarmupLR"}))
    assert_refused(engine, folder, "its scheduler is MultiStepLR, not WarmupLR")
    assert_refused(engine, folder, "2 parameter groups, not 1", load_lr_scheduler_states=False)


def test_an_engine_without_an_optimizer_saves_and_loads(folder):
    saved = start(0)
    train(saved, 2)
    saved.save_checkpoint(folder)
    for _ in range(2):
        engine, *_ = offramp.initialize(model=Awkward(), config=config(optimizer=None, **stage3()))
        engine.load_checkpoint(folder)
        engine.save_checkpoint(folder, "again")
    assert loss_of(engine, 0) == loss_of(saved, 0)


def test_a_module_that_was_wrapped_after_initialize_is_saved_whole(folder):
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    engine.module = nn.Sequential(engine.module, nn.BatchNorm1d(3, affine=False))
    train(engine, 2)
    saved = engine.module[1].running_mean.clone()
    engine.save_checkpoint(folder)
    train(engine, 2)
    engine.load_checkpoint(folder)
    assert_same_bits(engine.module[1].running_mean, saved)
