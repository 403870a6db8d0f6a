"""The script's own tensors over the memory of a weight, a gradient or a moment."""

import copy
import weakref

import pytest
import torch
from torch import nn

import offramp
from parity import Reference, assert_near, assert_same_bits, config, loss_of, train
from tiers import Tower, on_every_tier, settings_for, twins_on

pytestmark = [on_every_tier, pytest.mark.usefixtures("device")]

VIEWS = {
    "state_dict": lambda model: model.state_dict()["layers.1.weight"],
    "data": lambda model: model.layers[1].weight.data,
    "part": lambda model: model.layers[1].weight.detach().t()[2:],
    "parameter": lambda model: nn.Parameter(model.layers[1].weight.data, False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_from_before_initialize_follow_and_take_writes(dtype, tier, tmp_path):
    model = Tower().to(dtype)
    ours = [take(model) for take in VIEWS.values()]
    twins = twins_on(tier, tmp_path, model, dtype)
    theirs = [take(twins.plain) for take in VIEWS.values()]
    for view, twin in zip(ours, theirs, strict=True):
        twins.train(1)
        assert_same_bits([one.clone() for one in ours], [one.clone() for one in theirs])
        view.mul_(0.5), twin.mul_(0.5)
        twins.reference.adopt_writes()
    twins.train(1)


def test_a_view_with_a_graph_still_leads_to_its_parameter(tier, tmp_path):
    views = {(model := Tower()): model.layers[1].weight.t()}
    twins = twins_on(tier, tmp_path, model)
    views[twins.plain] = twins.plain.layers[1].weight.t()
    twins.train(2, lambda each, seed: views[each][seed].square().sum())


def test_entries_of_a_model_that_waited_for_initialize_follow(tier, device, tmp_path):
    settings = config(**settings_for(tier, nn.Module(), tmp_path))
    with torch.device("cpu"), offramp.zero.Init(config_dict_or_path=settings):
        model = Tower()
    entry, data = model.state_dict()["layers.1.bias"], model.layers[1].bias.data
    train(offramp.initialize(model=model, config=settings)[0], 1)
    for view in (entry, data):
        if device == "cpu":
            assert_same_bits(view.clone(), model.layers[1].bias.clone())
        else:
            with pytest.raises(RuntimeError, match="cannot follow"):
                view.clone()


def test_a_view_of_another_type_raises_once_it_would_be_stale(tier, tmp_path):
    state = (model := Tower()).state_dict()
    first, twins = copy.deepcopy(state), twins_on(tier, tmp_path, model, torch.bfloat16)
    assert_same_bits(state["layers.0.bias"].clone(), first["layers.0.bias"])
    refusal = r"memory of 'layers\.0\.bias' before Offramp made that torch\.bfloat16"
    with pytest.raises(RuntimeError, match=refusal):
        state["layers.0.bias"].zero_()
    twins.train(1)
    with pytest.raises(RuntimeError, match=refusal):
        state["layers.0.bias"].mean()


def test_an_entry_goes_on_following_after_destroy(tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    entry = twins.model.state_dict()["layers.1.bias"]
    twins.train(1)
    twins.engine.destroy()
    twins.model.layers[1].bias.data.fill_(3)
    assert entry.tolist() == [3] * 8


def as_weights(model, _, values):
    model.layers[1].bias.data = values


def as_gradient(model, _, values):
    model.layers[1].bias.grad = values


def as_moment(_, state, values):
    state["exp_avg"] = values


WRITES = {
    "in place": lambda values: values.add_(1),
    "through data": lambda values: values.data.add_(1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("assign", [as_weights, as_gradient, as_moment])
def test_a_write_to_an_assigned_tensor_takes_effect(assign, write, tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.train(1)
    master = twins.reference.masters["layers.1.bias"]
    states = (
        twins.optimizer.state[twins.model.layers[1].bias],
        twins.reference.optimizer.state[master],
    )
    home = "cpu" if assign is as_moment else master.device
    given = [torch.full((8,), 0.25, device=where) for where in (home, master.device)]
    for model, state, values in zip(twins.both, states, given, strict=True):
        assign(model, state, values)
    twins.reference.adopt_writes()
    twins.backward(loss_of, 1)
    if assign is not as_gradient:
        twins.step()
        twins.backward(loss_of, 2)
    assert_near(*given, "the assigned tensor")
    for values in given:
        WRITES[write](values)
    twins.reference.adopt_writes()
    twins.step()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_the_engine_has_changed_its_copy_raises(write, tier, tmp_path):
    twins = twins_on(tier, tmp_path)
    twins.model.layers[1].bias.data = (values := torch.zeros(16))[:8]
    WRITES[write](values)
    with pytest.raises(RuntimeError, match=r"assigned as the weights of 'layers\.1\.bias'"):
        train(twins.engine, 1)
    assert twins.engine.global_steps == 0
    twins.engine.zero_grad()
    twins.model.layers[1].bias.data = values[:8]
    twins.plain.layers[1].bias.data.fill_(1)
    twins.reference = Reference(twins.plain)
    twins.train(1)
    with pytest.raises(RuntimeError, match="cannot follow"):
        values.sum()


def test_what_else_shares_an_assigned_tensor_s_memory_follows_or_raises(tier, tmp_path):
    twins, source = twins_on(tier, tmp_path), Tower()
    vector = nn.utils.parameters_to_vector(source.layers[0].parameters()).detach()
    nn.utils.vector_to_parameters(vector, twins.model.layers[0].parameters())
    twins.model.layers[1].bias.data = source.layers[1].bias.data
    twins.model.layers[2].bias.data = (written := torch.zeros(3))
    twins.model.layers[2].bias.data.add_(1)
    assert written.tolist() == [1] * 3
    train(twins.engine, 1)
    assert_same_bits(source.layers[1].bias.clone(), twins.model.layers[1].bias.clone())
    with pytest.raises(RuntimeError, match="cannot follow"):
        vector.sum()


def test_an_array_from_before_initialize_keeps_its_memory(tier, tmp_path):
    with torch.device("cpu"):
        model = Tower()
    array = model.layers[1].weight.detach().numpy()
    memory, expected = weakref.ref(model.layers[1].weight.untyped_storage()), array.tolist()
    twins_on(tier, tmp_path, model)
    assert memory() is not None
    assert array.tolist() == expected
