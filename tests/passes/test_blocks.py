"""Inside a block, parameters are real tensors, and whatever is done to them there still counts."""

import copy
import ctypes
import gc
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.dlpack import from_dlpack, to_dlpack

import offramp
from offramp._gate.lazy import LazyTensor
from parity import Twins, assert_same_bits, config, loss_of, train
from test_compile import llama, start, step

pytestmark = pytest.mark.usefixtures("device")
TYPES = [torch.float32, torch.bfloat16]


class Layer(nn.Module):
    """It does its `habit`, and then computes with what that returns, or with its weight."""

    def __init__(self, habit, checkpoints=None):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), nn.LayerNorm(7)
        self.habit, self.checkpoints = habit, checkpoints

    def forward(self, hidden):
        if self.checkpoints is None:
            return self.compute(hidden)
        return checkpoint(self.compute, hidden.requires_grad_(), use_reentrant=self.checkpoints)

    def compute(self, hidden):
        weight = self.habit(self)
        weight = self.linear.weight if weight is None else weight
        return self.norm(nn.functional.linear(hidden, weight, self.linear.bias).tanh())


def stack(habit, checkpoints=None):
    return nn.Sequential(*(Layer(habit, checkpoints) for _ in range(4)))


@pytest.fixture
def gated_operators(monkeypatch):
    seen, dispatch = [], LazyTensor.__torch_dispatch__

    def counting(cls, operator, *args, **kwargs):
        seen.append(operator)
        return dispatch(operator, *args, **kwargs)

    monkeypatch.setattr(LazyTensor, "__torch_dispatch__", classmethod(counting))
    return seen


@pytest.mark.parametrize("checkpointing", [None, "plain", "reentrant"])
def test_no_operator_of_a_llama_goes_through_python(checkpointing, gated_operators):
    engine = start(llama(checkpointing))
    gated_operators.clear()
    for seed in range(2):
        step(engine, engine, seed)
    assert gated_operators == []
    engine.module.lm_head.weight.sum()
    assert gated_operators


def by_dlpack(layer):
    weight = layer.linear.weight
    assert torch.equal(from_dlpack(to_dlpack(weight.detach())), weight)
    assert torch.Tensor.data_ptr(weight) == weight.untyped_storage().data_ptr()
    assert getattr(weight, "const_data_ptr", weight.data_ptr)() == weight.data_ptr()
    assert isinstance(weight, nn.Parameter)
    assert weight.is_leaf


@pytest.mark.parametrize("checkpoints", [None, False, True])
def test_code_that_needs_real_memory_runs_also_when_it_is_recomputed(checkpoints):
    Twins(stack(by_dlpack, checkpoints)).train(2)


def test_a_model_without_layers_has_real_parameters_too():
    class Alone(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList([torch.randn(3, 7)])

        def forward(self, batch):
            to_dlpack(self.weights[0].detach())
            return batch @ self.weights[0].t()

    Twins(Alone()).train(2)


def in_place(layer):
    with torch.no_grad():
        layer.linear.weight.clamp_(-0.3, 0.3)


def through_data(layer):
    layer.linear.weight.data.clamp_(-0.3, 0.3)
    layer.norm.weight.data.clamp_(max=1)


def by_assigning(layer):
    layer.linear.weight.data = layer.linear.weight.data.clamp(-0.3, 0.3)


def swapping_two(layer):
    row = layer.linear.weight.data[0]
    row[:2] = row[:2].sort(descending=True).values


def train_with_writes(twins, steps=3):
    for seed in range(steps):
        twins.reference.shown = {
            master: p.detach().clone() for p, master in twins.reference.pairs()
        }
        twins.backward(loss_of, seed)
        twins.reference.adopt_writes()
        twins.step()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("write", [in_place, through_data, by_assigning, swapping_two])
def test_what_a_block_writes_is_trained_on(write, dtype):
    train_with_writes(Twins(stack(write), dtype))


@pytest.mark.parametrize("write", [in_place, through_data, by_assigning])
@pytest.mark.parametrize("device", ["cpu", "streamed"], indirect=True)
def test_what_a_compiled_block_writes_is_trained_on(write):
    torch.compiler.reset()
    twins = Twins(stack(write))
    twins.engine.compile("eager")
    train_with_writes(twins)


def test_values_that_a_block_swaps_out_come_back():
    class Rounding(nn.Linear):
        def forward(self, batch):
            kept = self.weight.data
            self.weight.data = kept.round(decimals=1)
            result = super().forward(batch)
            self.weight.data = kept
            return result

    Twins(nn.Sequential(Rounding(7, 7), Rounding(7, 3))).train(3)


def caching_a_view(layer):
    if "alias" not in vars(layer):
        layer.alias = layer.linear.weight.detach().t()
    return layer.linear.weight + layer.alias


def test_a_view_that_a_block_keeps_follows_the_weights():
    twins = Twins(stack(caching_a_view))
    twins.train(3)
    for ours, plain in zip(*twins.both, strict=True):
        assert_same_bits(ours.alias.clone(), plain.alias)


class KeepsItsWeight(torch.autograd.Function):
    """As bitsandbytes does, which no hook on saved tensors sees."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.weight = weight
        return hidden @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


class Adapted(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        return KeepsItsWeight.apply(hidden * self.gain, self.base.weight).tanh()


def test_a_weight_that_is_kept_on_the_context_gives_the_right_gradients():
    Twins(nn.Sequential(*(Adapted() for _ in range(5)))).train(3)


def test_hooks_inside_a_block_reach_the_parameter_itself():
    twins, seen = Twins(stack(lambda _: None)), []
    weight = twins.model[1].norm.weight
    names = {weight: "found"}

    def look(norm, _):
        seen.append((names[norm.weight], norm.weight.grad is weight.grad))
        norm.weight.calls = len(seen)
        assert_same_bits(norm.state_dict()["weight"].cpu(), copy.deepcopy(norm.weight).cpu())

    twins.model[1].norm.register_forward_pre_hook(look)
    for seed in range(2):
        twins.backward(loss_of, seed)
    twins.step()
    assert (seen, weight.calls) == ([("found", True)] * 2, 2)
    assert twins.model[1].norm.weight is weight


def test_a_block_may_freeze_its_own_weight():
    def freeze(layer):
        layer.linear.weight.requires_grad_(False)
        layer.norm.bias.requires_grad = False

    twins = Twins(stack(freeze))
    twins.train(2)
    assert not any(
        one.linear.weight.requires_grad or one.norm.bias.requires_grad for one in twins.model
    )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("way", ["forward", "backward"])
def test_an_error_leaves_the_parameters_in_their_places(way, error):
    def fail(*_):
        raise error

    twins = Twins(stack(lambda _: None))
    before, norm = list(map(id, twins.model.parameters())), twins.model[2].norm
    hook = norm.register_forward_hook(fail) if way == "forward" else norm.weight.register_hook(fail)
    with hook, pytest.raises(error):
        loss_of(twins.model, 0).backward()
    assert list(map(id, twins.model.parameters())) == before
    twins.engine.zero_grad()
    twins.train(2)


def test_another_thread_may_run_the_model_while_a_block_is_open():
    twins, losses = Twins(stack(lambda _: None)), []
    evaluate = torch.no_grad()(lambda: losses.append(loss_of(twins.model, 5)))

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=evaluate)).start()
            thread.join()

    twins.model[1].norm.register_forward_hook(meanwhile)
    for seed in range(2):
        expected = loss_of(twins.plain, 5).detach()
        twins.train(1, start=seed)
        assert_same_bits(losses[-1], expected)


def test_a_shallow_copy_of_a_block_is_called_as_itself():
    twins = Twins(stack(lambda _: None))
    for model in twins.both:
        model.append(copy.copy(model[0]))
        model[-1].habit = lambda layer: -layer.linear.weight
    twins.train(2)


def test_gradients_of_gradients_and_transforms_inside_a_block():
    def with_a_transform(layer):
        weight = layer.linear.weight
        return weight + torch.func.grad(lambda x: (x @ weight).sin().sum())(torch.ones(7))

    def penalized(model, seed):
        loss = loss_of(model, seed)
        (gradient,) = torch.autograd.grad(loss, model[0].linear.weight, create_graph=True)
        return loss + gradient.square().sum()

    Twins(stack(with_a_transform)).train(2, penalized)


@pytest.mark.parametrize("device", ["cpu", "streamed"], indirect=True)
def test_a_function_that_the_script_has_compiled_takes_a_block_s_weights():
    torch.compiler.reset()
    doubled = torch.compile(lambda weight: weight.sin() * 2, backend="aot_eager")
    Twins(stack(lambda one: doubled(one.linear.weight) + doubled(one.linear.weight.t()))).train(3)


def floats_at(address, count=1):
    return (ctypes.c_float * count).from_address(address)


ON_THE_CPU = pytest.mark.parametrize("device", ["cpu", "mirrored", "streamed"], indirect=True)


@ON_THE_CPU
def test_a_table_of_forty_addresses_holds_until_the_next_forward():
    twins = Twins(nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(40))))
    twins.train(1)
    for model in twins.both:
        table = [p.data_ptr() for p in model.parameters()]
        assert len(set(table)) == 40
        for at, address in enumerate(table):
            floats_at(address)[0] += at / 64
    twins.reference.adopt_writes()
    twins.train(2, start=1)


@ON_THE_CPU
def test_a_write_by_address_costs_only_the_bf16_masters_that_it_hits():
    twins = Twins(stack(lambda _: None), torch.bfloat16)
    twins.train(1)
    for model in twins.both:
        ctypes.c_uint16.from_address(model[1].linear.weight.data_ptr()).value = 0x3F00
    twins.reference.adopt_writes()
    twins.train(2, start=1)


@ON_THE_CPU
def test_an_array_over_a_weight_follows_it_and_writes_it():
    twins = Twins(stack(lambda _: None))
    arrays = [model[1].linear.weight.detach().numpy() for model in twins.both]
    for seed in range(3):
        twins.train(1, start=seed)
        assert (arrays[0] == arrays[1]).all()
        for array in arrays:
            array[seed] = 0.25
        twins.reference.adopt_writes()


@ON_THE_CPU
def test_a_norm_keeps_its_address():
    seen = set()
    model = stack(lambda layer: seen.add((id(layer), layer.norm.weight.data_ptr())))
    engine = offramp.initialize(model=model, config=config())[0]
    train(engine, 2)
    address = model[2].norm.weight.data_ptr()
    train(engine, 2)
    engine.synchronize()
    assert len(seen) == 4
    assert (id(model[2]), address) in seen
    assert list(floats_at(address, 7)) == model[2].norm.weight.tolist() != [1] * 7


def keeping_one_alias(layer):
    vars(layer).setdefault("alias", layer.linear.weight.detach())
    return layer.linear.weight + layer.alias


def by_set(layer):
    with torch.no_grad():
        layer.linear.weight.set_(layer.linear.weight.clamp(-0.3, 0.3))


def with_an_inner_backward(layer):
    layer.linear.weight.square().sum().backward(inputs=[layer.linear.weight])


@pytest.mark.parametrize("habit", [keeping_one_alias, by_set, with_an_inner_backward])
def test_further_habits_of_blocks(habit):
    train_with_writes(Twins(stack(habit)))


def test_a_custom_function_gets_the_parameter_that_it_has_saved():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.save_for_backward(weight)
            return weight.clone()

        @staticmethod
        def backward(ctx, gradient):
            (weight,) = ctx.saved_tensors
            weight.grad = gradient * weight.factor

    twins = Twins(stack(lambda layer: Fused.apply(layer.linear.weight)))
    for layer in (*twins.model, *twins.plain):
        layer.linear.weight.factor = 3
    twins.train(2)


def test_what_is_kept_in_a_backward_hook_or_a_state_dict_follows():
    twins, kept = Twins(stack(through_data)), []
    state, norm = twins.model.state_dict(), twins.model[1].norm
    linear = twins.model[1].linear
    with norm.weight.register_hook(lambda _: kept.append(linear.weight.data)):
        train_with_writes(twins, 1)
    train_with_writes(twins, 2)
    assert_same_bits(kept[0].clone(), twins.plain[1].linear.weight.data)
    for model in twins.both:
        model[1].norm.weight.data.fill_(2)
        loss_of(model, 0)
    assert state["1.norm.weight"].tolist() == [1] * 7


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.layers = nn.Parameter(torch.randn(7)), stack(lambda _: None)

    def forward(self, hidden):
        return self.layers(hidden * self.positions)


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoint_around_blocks_and_a_parameter_of_their_parent(is_selective):
    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"use_reentrant": False} | ({"context_fn": keeping} if is_selective else {})

    class Model(nn.Sequential):
        def forward(self, hidden):
            return self[1](checkpoint(self[0], hidden, **options))

    Twins(Model(Encoder(), nn.Linear(7, 3))).train(2)


def test_the_state_of_a_weight_is_found_inside_its_block():
    twins, found = Twins(stack(lambda _: None)), []
    twins.train(1)

    def look(norm, _):
        found.append(twins.optimizer.state[norm.weight]["exp_avg"].clone())
        found.append(offramp.utils.safe_get_full_optimizer_state(norm.weight, "exp_avg").cpu())

    twins.model[1].norm.register_forward_pre_hook(look)
    loss_of(twins.model, 0)
    assert found[0].any()
    assert_same_bits(*found)


def test_the_collector_may_free_a_block_while_the_schedule_answers():
    schedule, thresholds = offramp._native.Schedule(), gc.get_threshold()
    schedule.set_share(0, 1 << 20, 1 << 20, 0)
    dropped, *blocks = (schedule.add(0, 1, 0) for _ in range(5000))
    removals = []

    def remove(*_):
        removals.append(False)
        schedule.remove(dropped)
        removals[-1] = True

    gc.callbacks.append(remove)
    gc.set_threshold(1)
    try:
        moves = schedule.enter(blocks, False, False, 0, None)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(remove)
    assert len(moves) == len(blocks)
    assert set(removals) == {True}
