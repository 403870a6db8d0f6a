"""What scripts do to weights, with PyTorch's result on every tier."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn

import offramp
from offramp.utils import safe_get_full_fp32_param
from parity import (
    assert_same_bits,
    assert_same_state,
    config,
    loss_of,
    state_of,
    train,
)
from tiers import Tower, on_every_tier, settings_for, twins_on

pytestmark = [on_every_tier, pytest.mark.usefixtures("device")]


def test_the_tiers_are_what_they_say(tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.train(1)
    managed = twins.engine._managed
    on_disk = [managed.connection.native.weights_offset(s.index) is None for s in managed.trained]
    assert on_disk == [tier == "disk"] * 6
    assert (twins.engine.stats()["disk_bytes"] > 0) == (tier != "ram")


def test_a_write_is_not_undone_by_what_was_fetched_ahead(tier, tmp_path):
    model = twins_on(tier, tmp_path, Tower(40), section={"device_memory": 12 * 288}).model
    first, last = model.layers[0].weight, model.layers[-1].weight
    with torch.no_grad():
        loss_of(model, 0), loss_of(model, 0)
        last.zero_()
        loss_of(model, 0)
        first.mul_(1)
    assert not last.any()


def by_copy(model):
    backup = [p.detach().clone() for p in model.parameters()]
    for p in model.parameters():
        p.mul_(1.5)
    yield
    for p, old in zip(model.parameters(), backup, strict=True):
        p.copy_(old)


def by_data(model):
    backup = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = p.data * 1.5
    yield
    for p, old in zip(model.parameters(), backup, strict=True):
        p.data = old


def by_data_from_a_state_dict(model):
    backup = model.state_dict()
    for p in model.parameters():
        p.data = p.data * 1.5
    yield
    for name, p in model.named_parameters():
        p.data = backup[name].to(p.device)


def by_loading(model):
    backup = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: weights * 1.5 for name, weights in backup.items()})
    yield
    model.load_state_dict(backup)


def through_entries(model, reach=lambda entry: entry):
    entries = model.state_dict()
    backup = copy.deepcopy(entries)
    for entry in entries.values():
        reach(entry).mul_(1.5)
    yield
    for name, entry in entries.items():
        reach(entry).copy_(backup[name])


def through_the_data_of_entries(model):
    return through_entries(model, lambda entry: entry.data)


SWAPS = [
    by_copy,
    by_data,
    by_data_from_a_state_dict,
    by_loading,
    through_entries,
    through_the_data_of_entries,
]


@pytest.mark.parametrize("swap", SWAPS)
def test_bf16_weights_that_are_put_back_keep_their_masters(swap, tier, folder):
    twins = twins_on(tier, folder, dtype=torch.bfloat16)
    for seed in range(3):
        twins.backward(loss_of, seed)
        with torch.no_grad():
            swaps = [swap(model) for model in twins.both]
            for swapping in swaps:
                next(swapping)
            assert_same_bits(*(loss_of(model, 9) for model in twins.both))
            # Nor may a look at the masters, or a save, cost them.
            safe_get_full_fp32_param(twins.model.layers[0].weight)
            if seed == 1:
                twins.engine.save_checkpoint(folder / "saved")
            for swapping in swaps:
                next(swapping, None)
        del swaps, swapping
        twins.step()


def test_a_kept_data_follows_the_weight_as_long_as_in_pytorch(tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.train(1)
    kept = []
    for model in twins.both:
        p, q = model.layers[0].weight, model.layers[1].weight
        scaled, restored, rebound = p.data, q.data, p.data[0]
        p.data *= 0.5
        q.data = q.data + 1
        left = q.data
        q.data = restored
        rebound.data = torch.ones(2)
        kept.append([scaled, restored, left, rebound])
    twins.reference.adopt_writes()
    twins.train(2)
    assert_same_bits(*([tensor.clone() for tensor in own] for own in kept))


@pytest.mark.parametrize("before", ["write", "address"])
def test_an_entry_keeps_the_old_weights_when_others_are_assigned(before, tier, folder):
    twins = twins_on(tier, folder)
    twins.train(1)
    held = [model.state_dict() for model in twins.both]
    for model in twins.both:
        p = model.layers[0].weight
        p.data.mul_(0.5) if before == "write" else p.data_ptr()
        p.data = torch.ones_like(p)
    assert_same_state(*held)
    assert_same_bits(*(loss_of(model, 9) for model in twins.both))
    for model, state in zip(twins.both, held, strict=True):
        p = model.layers[0].weight
        p.data = state["layers.0.weight"].to(p.device)
    twins.reference.adopt_writes()
    twins.train(1)


def test_writes_through_a_held_entry_are_seen_at_once(tier, tmp_path):
    twins = twins_on(tier, tmp_path, section={"device_memory": 1 << 10} if tier == "disk" else {})
    twins.train(1)
    held = [model.state_dict() for model in twins.both]
    for seed in range(2):
        for write in (lambda t: t.data.add_(0.25), lambda t: t.mul_(0.5), lambda t: t.data.neg_()):
            for state in held:
                write(state["layers.2.weight"])
            assert_same_bits(*(loss_of(model, seed) for model in twins.both))
        twins.reference.adopt_writes()
        twins.train(1)


def test_a_parameter_can_be_made_of_a_managed_one(tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    weight = twins.model.layers[0].weight
    alias, own = nn.Parameter(weight), type(weight)(torch.ones(2), requires_grad=False)
    twins.train(1)
    assert isinstance(alias, nn.Parameter)
    assert_same_bits(alias.clone(), twins.plain.layers[0].weight)
    assert (type(own), own.requires_grad) == (nn.Parameter, False)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_is_built_under_zero_init(norm, tier, tmp_path):
    def build():
        torch.manual_seed(0)
        with torch.device("cpu"):
            model = Tower()
            norm(model.layers[1])
        return model

    plain, settings = (
        build().to(torch.get_default_device()),
        settings_for(tier, nn.Module(), tmp_path),
    )
    with offramp.zero.Init(config_dict_or_path=config(**settings)):
        model = build()
    engine, *_ = offramp.initialize(model=model, config=config(**settings))
    expected, *_ = offramp.initialize(model=plain, config=config(**settings))
    for each in (engine, expected):
        train(each, 2)
    assert_same_bits(state_of(engine), state_of(expected))


CONVERSIONS = {"float": nn.Module.float, "half": nn.Module.half, "cpu": nn.Module.cpu}


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_a_converted_model_runs_saves_and_trains_on_when_it_is_converted_back(
    convert, tier, device, folder
):
    twins = twins_on(tier, folder, dtype=torch.bfloat16, gradient_accumulation_steps=2)
    twins.train(3)
    for model in twins.both:
        CONVERSIONS[convert](model)
        model.layers[0].bias.data[0] = 0.5
    assert_same_bits(*(loss_of(model, 0) for model in twins.both))
    assert_same_bits(*(model.layers[0].bias.grad.clone() for model in twins.both))
    torch.save(twins.model.state_dict(), file := io.BytesIO())
    assert_same_state(torch.load(io.BytesIO(file.getvalue())), twins.plain.state_dict())
    twins.engine.save_checkpoint(folder / "saved")
    for model in twins.both:
        model.to(device, torch.bfloat16)
    twins.reference.adopt_writes()
    twins.train(3)
    twins.engine.load_checkpoint(folder / "saved")
    assert twins.model.layers[0].bias[0] == 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_load_converts_back_what_a_hook_has_cast(dtype, tier, folder):
    """As the LoRA trainers of diffusers do to their adapters."""
    twins = twins_on(tier, folder, dtype=dtype)
    twins.train(2)
    twins.engine.save_checkpoint(folder / "saved")
    train(twins.engine, 1)
    for p in twins.model.layers[1].parameters():
        p.data = p.to(torch.float32)
    twins.engine.load_checkpoint(folder / "saved")
    twins.train(2, start=2)


def test_a_converted_model_refuses_to_train_and_can_be_destroyed(tier, tmp_path):
    twins = twins_on(tier, tmp_path, dtype=torch.bfloat16)
    twins.train(1)
    for model in twins.both:
        model.to(torch.float32)
    with pytest.raises(RuntimeError, match=r"was converted to torch\.float32"):
        train(twins.engine, 1)
    twins.engine.destroy()
    assert {type(p) for p in twins.model.parameters()} == {nn.Parameter}
    assert_same_state(twins.model.state_dict(), twins.plain.state_dict())


def profiled(model):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profiler:
        loss_of(model, 0)
    return profiler


def test_a_profiler_leaves_initialize_and_destroy_whole(tier, tmp_path):
    model = Tower()
    settings = config(**settings_for(tier, model, tmp_path))
    before, profiler = copy.deepcopy(model.state_dict()), profiled(model)
    with pytest.raises(RuntimeError, match="Delete the profiler first"):
        offramp.initialize(model=model, config=settings)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert_same_state(model.state_dict(), before)

    del profiler
    engine, *_ = offramp.initialize(model=model, config=settings)
    train(engine, 1)
    before, profiler = copy.deepcopy(model.state_dict()), profiled(model)
    engine.destroy()
    pickled = pickle.dumps(model)
    assert b"offramp" not in pickled
    for each in (model, pickle.loads(pickled)):
        assert_same_state(each.state_dict(), before)
        loss_of(each, 0).backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
        assert each.double().layers[0].weight.dtype == torch.float64
    del profiler


def test_a_destroyed_model_pickles_without_offramp(tier, tmp_path):
    model = Tower()
    model.memory, model.norm = nn.LSTM(2, 2), nn.BatchNorm1d(2)
    engine, *_ = offramp.initialize(
        model=model, config=config(**settings_for(tier, model, tmp_path))
    )
    train(engine, 1)
    engine.destroy()
    assert b"offramp" not in pickle.dumps(model)


def test_another_thread_evaluates_during_training(tier, device, tmp_path):
    section = {"device_memory": 1 << 10} if tier == "disk" else {}
    twins, failures = twins_on(tier, tmp_path, Tower(8), section=section), []
    is_over = threading.Event()

    def evaluate():
        try:
            while not is_over.wait(0.001):
                with torch.no_grad():
                    loss_of(twins.engine, 0)
        except Exception as failure:
            failures.append(failure)

    (thread := threading.Thread(target=evaluate)).start()
    try:
        twins.train(8)
    finally:
        is_over.set()
        thread.join()
    assert not failures


def test_a_load_refuses_a_model_whose_other_tensors_were_converted_too(tier, folder):
    (model := Tower()).register_buffer("mean", torch.zeros(1, dtype=torch.bfloat16))
    twins = twins_on(tier, folder, model, torch.bfloat16)
    twins.engine.save_checkpoint(folder / "saved")
    model.float()
    with pytest.raises(RuntimeError, match="Convert the model back"):
        twins.engine.load_checkpoint(folder / "saved")
