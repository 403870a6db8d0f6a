"""What scripts do to the optimizer, with PyTorch's result on every tier."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn

import offramp
from parity import (
    ADAMW,
    MOMENTS,
    assert_near,
    assert_same_bits,
    assert_same_state,
    config,
    loss_of,
    state_of,
    train,
)
from test_habits_gradients import Tiled, signal_at
from tiers import Tower, on_every_tier, settings_for, twins_on

pytestmark = [on_every_tier, pytest.mark.usefixtures("device")]


def adamw(named):
    return torch.optim.AdamW(named.values(), **ADAMW)


def both_optimizers(twins):
    """Each with the weights of the first two layers of a tower, as it knows them."""
    names = ("layers.1.weight", "layers.2.weight")
    yield twins.client, *map(twins.model.get_parameter, names)
    yield twins.reference.optimizer, *map(twins.reference.masters.get, names)


def exchange(optimizer, p, q):
    first, second = optimizer.state[p], optimizer.state[q]
    first["exp_avg"], second["exp_avg"] = second["exp_avg"], first["exp_avg"]


def zero_all(optimizer, p, _):
    for value in optimizer.state[p].values():
        value.zero_()


def move_all(optimizer, *_):
    for state in optimizer.state.values():
        for value in state.values():
            value.data = value.data.clone()


def write_rows(optimizer, p, _):
    optimizer.state[p]["exp_avg"][::2] = 0.5
    optimizer.state[p]["exp_avg_sq"].data *= 2


def write_to_numpy(optimizer, p, _):
    if (moment := optimizer.state[p]["exp_avg"]).is_cpu:
        moment.numpy()[0] = 0.25
    else:
        moment[0] = 0.25


def load_its_own(optimizer, p, _):
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state[p]["exp_avg"].add_(1)
    optimizer.load_state_dict(saved)


EDITS = {
    "zero": lambda optimizer, p, _: optimizer.state[p]["exp_avg"].zero_(),
    "assign": lambda optimizer, p, _: optimizer.state[p].update(exp_avg=torch.ones(p.shape)),
    "step": lambda optimizer, p, _: optimizer.state[p].update(step=torch.tensor(7.0).cpu()),
    "delete": lambda optimizer, p, _: optimizer.state.pop(p),
    "empty": lambda optimizer, p, _: optimizer.state[p].clear(),
    "replace": lambda optimizer, *_: setattr(optimizer, "state", defaultdict(dict)),
    "copy": lambda optimizer, p, q: optimizer.state.update({p: copy.deepcopy(optimizer.state[q])}),
    **{edit.__name__: edit for edit in (exchange, zero_all, move_all, write_rows, write_to_numpy)},
    "load": load_its_own,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_to_the_state_are_trained_on(dtype, tier, tmp_path):
    twins = twins_on(tier, tmp_path, Tower(4), dtype, make_optimizer=adamw)
    twins.train(1)
    for seed, (name, edit) in enumerate(EDITS.items()):
        for arguments in both_optimizers(twins):
            edit(*arguments)
        twins.train(1, start=seed)
        steps = [optimizer.state[p]["step"] for optimizer, p, _ in both_optimizers(twins)]
        assert steps[0] == steps[1], name


def test_kept_moments_follow_until_they_are_replaced(tier, tmp_path):
    twins = twins_on(tier, tmp_path, make_optimizer=adamw)
    twins.train(1)
    kept = [(o.state[p]["exp_avg"], o.state[q]["exp_avg"]) for o, p, q in both_optimizers(twins)]
    for optimizer, _, q in both_optimizers(twins):
        del optimizer.state[q]
    twins.train(2)
    twins.engine.destroy()
    for ours, theirs in zip(*kept, strict=True):
        assert_near(ours, theirs, "exp_avg")


def test_the_scripts_own_keys_stay_and_are_saved(tier, folder):
    twins = twins_on(tier, folder, dtype=torch.bfloat16, make_optimizer=adamw)
    weight, optimizer = twins.model.layers[0].weight, twins.optimizer
    optimizer.state[weight]["old_p"] = old = weight.detach().clone()
    optimizer.load_state_dict(optimizer.state_dict())
    twins.train(2)
    assert optimizer.state[weight].keys() == {"step", "old_p", *MOMENTS}
    assert_near(optimizer.state[weight]["master"], twins.reference.masters["layers.0.weight"], "")
    saved = optimizer.state_dict()
    twins.engine.save_checkpoint(folder / "saved")
    for restore in (
        lambda: optimizer.load_state_dict(saved),
        lambda: twins.engine.load_checkpoint(folder / "saved"),
    ):
        optimizer.state.clear()
        restore()
        assert_same_bits(twins.client.state[weight]["old_p"], old)
    twins.train(1)


@pytest.mark.parametrize("entry", [{"exp_avg": torch.ones(2)}, {"exp_avg": 0}, {"step": -1}])
def test_state_that_makes_no_sense_is_refused_before_the_step(entry, tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.train(1)
    twins.backward(loss_of, 1)
    state = twins.optimizer.state[twins.model.layers[0].weight]
    sound = dict(state)
    state.update(entry)
    with pytest.raises(ValueError, match=r"optimizer\.state has .* of 'layers\.0\.weight'"):
        twins.engine.step()
    state.update(sound)
    twins.step()


def freeze(model, layers, frozen=True):
    for index in layers:
        model.layers[index].requires_grad_(not frozen)


def with_frozen_layers(tier, folder, dtype, **settings):
    """Twins whose first two layers are frozen, and in the optimizer."""
    freeze(model := Tower(), [0, 1])
    twins = twins_on(tier, folder, model, dtype, **settings)
    freeze(twins.plain, [0, 1], False)
    reference = twins.reference = type(twins.reference)(twins.plain)
    freeze(twins.plain, [0, 1])
    return twins, reference


def check_only_the_unfrozen(twins, monkeypatch):
    reference = twins.reference

    def check(engine, check=reference.check):
        everything = reference.masters
        reference.masters = {
            name: master
            for name, master in everything.items()
            if twins.plain.get_parameter(name).requires_grad
        }
        check(engine)
        reference.masters = everything

    monkeypatch.setattr(reference, "check", check)


@pytest.fixture
def _embedded(request):
    if "served" in request.node.callspec.params["device"]:
        pytest.skip("a job in the service cannot grow")


@pytest.mark.usefixtures("_embedded")
@pytest.mark.filterwarnings("error:the engine takes over")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("through", ["engine", "module"])
def test_gradual_unfreezing(through, dtype, tier, tmp_path, monkeypatch):
    twins, _ = with_frozen_layers(tier, tmp_path, dtype, gradient_accumulation_steps=2)
    check_only_the_unfrozen(twins, monkeypatch)
    held, called = (
        twins.model.layers[2].state_dict(),
        twins.engine if through == "engine" else twins.model,
    )
    for seed in range(10):
        for model in twins.both if seed in (3, 6) else ():  # Inside a window, and between two.
            freeze(model, [2 - seed // 3], False)
        twins.engine.backward(loss_of(called, seed))
        twins.plain_backward(loss_of(twins.plain, seed))
        twins.step()
    assert_same_state(held, twins.plain.layers[2].state_dict())


@pytest.mark.usefixtures("_embedded")
@pytest.mark.filterwarnings("ignore:a plain loss.backward")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_first_gradients_of_an_unfrozen_layer_are_like_all_others(dtype, tier, tmp_path):
    twins, _ = with_frozen_layers(tier, tmp_path, dtype, gradient_accumulation_steps=4)
    for model in twins.both:
        freeze(model, [0, 1], False)
    losses = [loss_of(twins.model, seed) for seed in range(2)]  # Both from before it grows.
    twins.engine.scale(losses[0]).backward()
    twins.engine.backward(losses[1])
    for seed in range(2):
        twins.plain_backward(loss_of(twins.plain, seed))
    for name, p in twins.model.layers.named_parameters():
        expected = twins.plain.layers.get_parameter(name).grad / twins.optimizer.loss_scale
        assert_near(p.grad, expected, name, max(2e-5, torch.finfo(dtype).eps))


@pytest.mark.usefixtures("_embedded")
def test_a_head_that_is_unfrozen_under_a_tiled_loss(tier, tmp_path):
    freeze(model := Tiled(), [1])
    twins = twins_on(tier, tmp_path, model, gradient_accumulation_steps=2)
    for each in twins.both:
        freeze(each, [1], False)
    twins.reference = type(twins.reference)(twins.plain)
    for seed in range(2):
        twins.engine.backward(twins.model(seed), scale_wrt_gas=False)
        twins.plain(seed).backward()
        twins.step()


@pytest.mark.usefixtures("_embedded")
def test_a_handler_that_saves_while_the_engine_grows(tier, folder):
    def run(call):
        torch.manual_seed(0)
        freeze(model := Tower(), [0])
        settings = config(**settings_for(tier, model, folder))
        engine, *_ = offramp.initialize(model=model, config=settings)
        freeze(model, [0], False)
        with signal_at(call, lambda: engine.save_checkpoint(folder / "saved")):
            loss = loss_of(engine, 0)
        engine.backward(loss)
        engine.step()
        return state_of(engine)

    expected = run(10**9)
    for call in range(0, signal_at.calls, signal_at.calls // 6):
        assert_same_bits(run(call), expected)


@pytest.mark.usefixtures("_embedded")
def test_a_group_that_is_added_trains_after_a_plain_backward(tier, tmp_path):
    twins = twins_on(tier, tmp_path, gradient_accumulation_steps=2)
    twins.train(2)
    adapter = nn.Linear(3, 3)
    for model in twins.both:
        model.layers.append(copy.deepcopy(adapter))
    masters = {f"layers.3.{name}": p.detach().clone() for name, p in adapter.named_parameters()}
    twins.reference.masters |= masters
    twins.reference.optimizer.add_param_group({"params": list(masters.values()), "lr": 0.1})
    twins.optimizer.add_param_group({"params": twins.model.layers[3].parameters(), "lr": 0.1})
    for seed in range(4):
        loss_of(twins.model, seed).backward()
        twins.plain_backward(loss_of(twins.plain, seed))
        twins.step()


@pytest.mark.usefixtures("_embedded")
@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_run_resumes_before_it_unfreezes_again(through, tier, folder):
    def start():
        torch.manual_seed(0)
        freeze(model := Tower(), [0])
        settings = config(torch.bfloat16, **settings_for(tier, model, folder))
        return offramp.initialize(model=model, config=settings)[0]

    unbroken, resumed = start(), start()
    freeze(unbroken, [0], False)
    train(unbroken, 2)
    if through == "checkpoint":
        unbroken.save_checkpoint(folder / "saved")
        resumed.load_checkpoint(folder / "saved")
    else:
        resumed.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    freeze(resumed, [0], False)
    for engine in (unbroken, resumed):
        train(engine, 2)
    assert_same_bits(state_of(resumed), state_of(unbroken))
