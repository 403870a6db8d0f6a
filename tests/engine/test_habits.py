"""What scripts do that no tier has a part in."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from offramp._base.tensors import span
from offramp._cli._options import size
from parity import assert_same_bits, config, loss_of, mlp, state_of, train
from test_stage3 import stage3
from test_swap import swap_files


@pytest.mark.parametrize("is_engines", [False, True])
def test_the_optimizers_state_dict_hooks_run(is_engines):
    model, calls = mlp(), []
    optimizer = client = offramp.optim.AdamW(model.parameters())
    client.register_state_dict_pre_hook(lambda _: calls.append("before saving"))
    client.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    client.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    client.register_load_state_dict_post_hook(lambda _: calls.append("after loading"))
    loss_of(model, 0).backward()
    client.step()
    if is_engines:
        optimizer = offramp.initialize(model=model, optimizer=client, config=config())[1]
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert len(saved["wrapped"]["state"]) == 4
    assert calls == ["before saving", "after loading"]


def test_a_reset_of_offramp_optims_moments_leaves_the_masters():
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer, weight.grad = offramp.optim.Adam([weight], lr=1e-4), torch.ones_like(weight)
    for _ in range(3):
        optimizer.state.clear()
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["master"].tolist() == pytest.approx([0.9997] * 4)
    optimizer.state[weight]["exp_avg"] = torch.zeros(4)
    assert not optimizer.state_dict()["state"][0]["exp_avg"].any()


def test_the_old_bits_of_a_large_swap_wait_in_a_file(tmp_path):
    states = []
    for swaps in (False, True):
        torch.manual_seed(0)
        model = nn.ParameterDict({"large": torch.randn(12 << 20)})
        engine, *_ = offramp.initialize(model=model, config=config(torch.bfloat16, tmp_path))
        files = len(swap_files(tmp_path))
        for _ in range(2):
            engine.backward(model.large.float().square().sum())
            engine.step()
            for _ in range(2 * swaps):
                model.large.data.neg_()
                engine.module.state_dict()  # It hands the write to the engine.
        assert len(swap_files(tmp_path)) == files + swaps
        states.append(state_of(engine))
        engine.destroy()
    assert_same_bits(*states)


def test_offramp_optim_takes_a_gradient_without_memory_as_zeros():
    weight = nn.Parameter(torch.ones(4))
    weight.sgn().sum().backward()
    offramp.optim.AdamW([weight], lr=0.5, weight_decay=1).step()
    assert weight.tolist() == [0.5] * 4


def test_no_address_without_memory_reaches_the_engine():
    freed = torch.ones(8)
    part = freed[4:]
    freed.untyped_storage().resize_(0)
    zeros = torch.autograd.grad(torch.sgn(x := torch.ones(2, requires_grad=True)).sum(), x)[0]
    for tensor in (freed, part, zeros, torch.ones(1).expand(4), torch.ones(4, device="meta")):
        with pytest.raises(ValueError, match="has no memory"):
            span(tensor)


@pytest.mark.parametrize("spelling", ["~/swap", "$SCRATCH/swap", "${SCRATCH}/swap"])
def test_a_path_may_name_the_home_folder_or_a_variable(spelling, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "SCRATCH"):
        monkeypatch.setenv(name, str(home))
    engine, *_ = offramp.initialize(model=mlp(), config=config(swap=spelling))
    engine.save_checkpoint("~/saved")
    assert engine.load_checkpoint("~/saved")[0].startswith(str(home))
    assert (os.listdir(tmp_path), sorted(os.listdir(home))) == (["home"], ["saved", "swap"])


def test_a_variable_that_is_not_set_is_refused():
    with pytest.raises(ValueError, match=r"nvme_path.*NO_SUCH_PLACE is not set"):
        offramp.initialize(model=mlp(), config=config(swap="$NO_SUCH_PLACE/swap"))


def test_a_small_bare_size_on_the_command_line_is_in_gibibytes():
    assert [*map(size, ["12", "0.5", "12GB", "8589934592"])] == [12 << 30, 1 << 29, 12e9, 8 << 30]


def calls_in(work):
    """Python's and C's, as a measure of work that no other process disturbs."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_work_grows_in_step_with_the_tensors():
    def calls(layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        settings = config(torch.bfloat16, gradient_accumulation_steps=2)
        engine, optimizer, _, _ = offramp.initialize(model=model, config=settings)

        def window():
            for _ in range(2):
                hidden = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
                for layer in model:
                    hidden = checkpoint(layer, hidden, use_reentrant=True)
                engine.backward(hidden.sum())
                engine.step()

        window()
        saved = optimizer.state_dict()
        return calls_in(window), calls_in(lambda: optimizer.load_state_dict(saved))

    for few, many in zip(calls(10), calls(100), strict=True):
        assert many < 11 * few


@pytest.mark.parametrize("streams", [False, True])
def test_a_dropped_engine_goes_without_the_collector(streams, tmp_path):
    def run():
        model = mlp()
        client = torch.optim.AdamW(model.parameters())
        settings = config(
            swap=tmp_path, gradient_accumulation_steps=2, **stage3(tmp_path) if streams else {}
        )
        schedule = torch.optim.lr_scheduler.StepLR(client, 1)
        engine, *_ = offramp.initialize(
            model=model, optimizer=client, lr_scheduler=schedule, config=settings
        )
        train(engine, 3)
        model[0].bias.data.zero_()
        assert swap_files(tmp_path)
        return weakref.ref(engine._managed.connection)

    run()  # PyTorch's first optimizer imports modules, which keep their importer's frames.
    gc.collect()
    threads = len(os.listdir("/proc/self/task"))
    gc.disable()
    try:
        assert run()() is None
        assert not swap_files(tmp_path)
        for _ in range(100):  # A pool's threads end by themselves, just after it.
            if len(os.listdir("/proc/self/task")) > threads:
                threading.Event().wait(0.05)
        assert len(os.listdir("/proc/self/task")) <= threads
    finally:
        gc.enable()


def test_the_scripts_own_optimizer_trains_after_the_engine_is_dropped():
    torch.manual_seed(0)
    kept, *_ = offramp.initialize(
        model=(model := mlp()), optimizer=torch.optim.AdamW(model.parameters()), config=config()
    )
    train(kept, 2)
    torch.manual_seed(0)
    client = torch.optim.AdamW((model := mlp()).parameters())
    offramp.initialize(model=model, optimizer=client, config=config())
    gc.collect()
    for seed in range(2):
        loss_of(model, seed).backward()
        client.step()
    assert_same_bits(state_of(nn.ModuleDict({"module": model})), state_of(kept))


def test_growth_that_does_not_fit_is_refused_and_changes_nothing():
    model = mlp()
    model.large = nn.Parameter(torch.ones(1 << 20), requires_grad=False)
    engine, *_ = offramp.initialize(model=model, config=config(offramp={"host_memory": "2MiB"}))
    train(engine, 1)
    before, model.large.requires_grad = state_of(engine), True
    with pytest.raises(ValueError, match="host_memory"):
        train(engine, 1)
    assert_same_bits(state_of(engine), before)
    model.large.requires_grad = False
    engine.step()
    assert engine.global_steps == 2


def test_a_view_from_before_growth_follows_the_training():
    (model := mlp())[0].requires_grad_(False)
    engine, *_ = offramp.initialize(model=model, config=config())
    view, frozen = model[0].bias.data, model[0].bias.clone()
    model.requires_grad_(True)
    train(engine, 1)
    assert torch.equal(view, model[0].bias)
    assert not torch.equal(view, frozen)


def test_a_step_leaves_a_signal_handler_of_c_code_in_place(tmp_path):
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    earlier = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, chain=True)
        train(engine, 1)
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)
    assert "test_habits.py" in (tmp_path / "stacks").read_text()


@pytest.mark.parametrize("is_engines", [False, True])
def test_state_of_a_frozen_parameter_and_of_none_is_kept(is_engines, tmp_path):
    (model := mlp())[0].requires_grad_(False)
    optimizer = offramp.optim.AdamW(model.parameters())
    restores = [lambda: optimizer.load_state_dict(saved)]
    if is_engines:
        engine, *_ = offramp.initialize(model=model, optimizer=optimizer, config=config())
        restores.append(lambda: engine.load_checkpoint(tmp_path))
    optimizer.state["calls"], optimizer.state[model[0].bias]["note"] = 3, 4
    saved = optimizer.state_dict()
    if is_engines:
        engine.save_checkpoint(tmp_path)
    for restore in restores:
        optimizer.state.clear()
        restore()
        assert (optimizer.state["calls"], optimizer.state[model[0].bias]) == (3, {"note": 4})
