"""Every backward adds up, and `.grad` stands for the gradient on the host."""

import copy
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from offramp.utils import safe_get_full_grad, safe_set_full_grad
from parity import DTYPES, Twins, assert_near, assert_same_bits, config, loss_of, mlp, state_of

pytestmark = pytest.mark.usefixtures("device")

BACKWARDS = {
    "engine": lambda twins, loss: twins.engine.backward(loss),
    "optimizer": lambda twins, loss: twins.optimizer.backward(loss),
    "scaled": lambda twins, loss: twins.engine.scale(loss).backward(),
    "plain": lambda twins, loss: loss.backward(),
}


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("through_engine", [True, False])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_any_backward_call_trains(backward, through_engine, window):
    twins = Twins(mlp(), gradient_accumulation_steps=window)
    for seed in range(4):
        BACKWARDS[backward](twins, loss_of(twins.engine if through_engine else twins.model, seed))
        twins.plain_backward(loss_of(twins.plain, seed))
        twins.step()


def test_backward_calls_of_every_kind_add_up_under_a_loss_scale():
    model = nn.Linear(2, 1, bias=False)
    twins = Twins(model, torch.float16)
    failing = model.weight.sum()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twins.engine.scale(failing).backward()
    (model.weight * torch.tensor([3.0, 4.0])).sum().backward()
    for backward in [*BACKWARDS.values(), BACKWARDS["scaled"]]:
        backward(twins, (model.weight * torch.tensor([3.0, 4.0])).sum())
    twins.engine.step()
    assert twins.engine.get_global_grad_norm() == 6 * 5


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_plain_backward_has_the_loss_scale(is_checkpointed, window):
    fp16 = {"enabled": True, "loss_scale": 1 << 14}
    twins = Twins(mlp(), torch.float16, fp16=fp16, gradient_accumulation_steps=window)

    def loss(model, seed):
        def run(anchor):
            return loss_of(model, seed, size=2**-26) * anchor

        anchor = torch.ones((), requires_grad=True)
        return checkpoint(run, anchor, use_reentrant=True) if is_checkpointed else run(anchor)

    for seed in range(window):
        loss(twins.model, seed).backward()
        twins.plain_backward(loss(twins.plain, seed))
        twins.step()
    assert twins.engine.get_global_grad_norm() > 2**-28


def test_it_has_that_scale_where_checkpoints_hide_all_that_trains():
    class Hidden(nn.Linear):
        def forward(self, batch):
            return checkpoint(super().forward, batch.requires_grad_(), use_reentrant=True)

    twins = Twins(Hidden(7, 3), torch.float16, fp16={"enabled": True, "loss_scale": 1 << 14})
    loss_of(twins.model, 0, size=2**-26).backward()
    twins.plain_backward(loss_of(twins.plain, 0, size=2**-26))
    twins.step()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_that_scale_stays_out_of_gradients_that_are_the_script_s(is_checkpointed):
    twins, gradients = Twins(mlp(), torch.float16, gradient_accumulation_steps=2), []
    batch = torch.randn(5, 7)
    for model, scale in zip(twins.both, (1, 32), strict=True):
        inputs, gain = batch.clone().requires_grad_(), nn.Parameter(torch.ones(3))

        def run(inputs, model=model, gain=gain):
            return (model(inputs.half()) * gain).sum()

        loss = checkpoint(run, inputs, use_reentrant=True) if is_checkpointed else run(inputs)
        (loss * scale).backward()
        gradients.append([inputs.grad / scale, gain.grad / scale])
    assert_same_bits(*gradients)
    (gain * 3).sum().backward()  # It reaches no engine.
    assert_same_bits(gain.grad, gradients[1][1] * 32 + 3)


def test_an_overflow_of_that_scale_spares_a_parameter_of_the_script_s():
    twins = Twins(mlp(), torch.float16, fp16={"enabled": True, "initial_scale_power": 30})
    prompt = nn.Parameter(torch.ones(7))
    twins.model(prompt.half()).float().sum().backward()
    twins.engine.step()
    assert twins.optimizer.overflow
    assert not prompt.grad.any()
    for _ in range(10):  # With no step that would lower the engine's own scale.
        prompt.grad = None
        twins.model(prompt.half()).float().sum().backward()
    (expected,) = torch.autograd.grad(twins.plain(prompt.half()).float().sum(), prompt)
    assert_near(prompt.grad, expected, "its gradient")


@pytest.mark.parametrize("purpose", ["a frozen engine", "evaluation", "inputs"])
def test_a_backward_that_is_not_for_the_engine_has_no_scale(purpose):
    settings = config(torch.float16, fp16={"enabled": True, "initial_scale_power": 30})
    if purpose == "a frozen engine":
        del settings["optimizer"]
    plain, gradients = copy.deepcopy(model := mlp()).half(), []
    engine, *_ = offramp.initialize(model=model, config=settings)
    engine.train(purpose != "evaluation")
    for each in (model, plain):
        batch = torch.ones(7, dtype=torch.float16, requires_grad=True)
        if purpose == "inputs":
            each(batch).sum().backward(inputs=[batch])
        else:
            checkpoint(each, batch, use_reentrant=True).sum().backward()
        gradients.append(batch.grad)
    assert_same_bits(*gradients)


def test_a_scaled_loss_stays_scaled_through_reentrant_checkpoints():
    twins = Twins(mlp(), torch.float16)
    batch = torch.randn(5, 7).half()

    def loss(model):
        return checkpoint(model[1:], model[0](batch), use_reentrant=True).float().square().mean()

    twins.engine.scale(loss(twins.model)).backward()
    twins.plain_backward(loss(twins.plain))
    twins.step()


def test_one_engines_backward_reaches_another_with_its_own_loss_scale():
    first = Twins(nn.Linear(7, 7), torch.float16)
    second = Twins(mlp(), torch.float16, fp16={"enabled": True, "loss_scale": 256})
    first.engine.backward(loss_of(nn.Sequential(first.model, second.model), 0))
    first.plain_backward(loss_of(nn.Sequential(first.plain, second.plain), 0))
    for p in second.plain.parameters():
        p.grad *= 256 / 64
    first.step()
    second.step()


def test_the_founding_loop_gets_pytorchs_error_and_then_a_warning():
    twins = Twins(mlp())
    before = state_of(twins.engine)
    loss = loss_of(twins.model, 0)
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        twins.optimizer.backward(loss)
    twins.model.zero_grad()
    with pytest.warns(UserWarning, match=r"zero_grad\(\) between backward and step") as caught:
        twins.optimizer.step()
    assert caught[0].filename == __file__
    assert_same_bits(state_of(twins.engine), before)
    assert twins.engine.global_steps == 0

    twins.model.zero_grad()
    twins.backward(loss_of, 1)
    twins.optimizer.step()
    twins.reference.step()
    twins.reference.check(twins.engine)


@pytest.mark.parametrize("dtype", DTYPES)
def test_four_micro_batches_with_a_large_third(dtype):
    twins = Twins(mlp(), dtype, gradient_accumulation_steps=4)
    for seed in range(12):
        twins.backward(loss_of, seed, size=100 if seed % 4 == 2 else 1)
        twins.step()
    assert twins.engine.global_steps == 3


def test_boundaries_by_hand_with_a_short_last_window():
    twins = Twins(mlp(), gradient_accumulation_steps=4)
    for seed in range(9):
        twins.engine.set_gradient_accumulation_boundary(seed in (2, 6, 8))
        twins.backward(loss_of, seed, size=100 if seed == 2 else 1)
        twins.step()
    assert twins.engine.global_steps == 3


def test_without_scale_wrt_gas_micro_batches_are_summed():
    twins = Twins(mlp(), gradient_accumulation_steps=4)
    for seed in range(8):
        twins.engine.backward(loss_of(twins.model, seed), scale_wrt_gas=False)
        loss_of(twins.plain, seed).backward()
        twins.step()


ZERO_GRADS = {
    "engine": lambda twins: twins.engine.zero_grad(),
    "optimizer": lambda twins: twins.optimizer.zero_grad(),
    "module": lambda twins: twins.model.zero_grad(),
    "module, in place": lambda twins: twins.model.zero_grad(set_to_none=False),
    "optimizer, in place": lambda twins: twins.optimizer.zero_grad(set_to_none=False),
}


@pytest.mark.parametrize("zero_grad", ZERO_GRADS)
def test_zero_grad_before_each_micro_batch_keeps_the_window(zero_grad):
    twins = Twins(mlp(), gradient_accumulation_steps=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for seed in range(6):
            if seed % 3 == 0:  # Nothing is counted yet, so this backward does go.
                twins.engine.backward(loss_of(twins.model, 99))
            ZERO_GRADS[zero_grad](twins)
            twins.backward(loss_of, seed)
            twins.step()


@pytest.mark.parametrize("zero_grad", ZERO_GRADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoils", ["a spike", "a NaN", "one layer"])
def test_zero_grad_after_a_backward_in_mid_window_clears_the_window(spoils, dtype, zero_grad):
    twins = Twins(mlp(), dtype, gradient_accumulation_steps=3)
    spoilt = {
        "a spike": lambda model: loss_of(model, 9, size=1000),
        "a NaN": lambda model: loss_of(model, 9, size=torch.nan),
        "one layer": lambda model: model[0].bias.sum(),
    }
    for seed in range(6):
        if seed % 3 == 1:
            twins.backward(spoilt[spoils])
            ZERO_GRADS[zero_grad](twins)
            twins.plain.zero_grad()
        else:
            twins.backward(loss_of, seed)
        twins.step()
    assert (twins.engine.global_steps, twins.engine.skipped_steps) == (2, 0)


def replace(model):
    model[0].weight.grad = torch.full_like(model[0].weight, 0.25)


def clear_one(model):
    model[2].weight.grad = None


def assign_data(model):
    model[0].bias.grad.data = model[0].bias.grad.data * 2


def set_aside_and_add_back(model):
    kept = model[0].weight.grad
    model[0].weight.grad = None
    model[0].weight.grad = kept + kept


EDITS = {
    "scale": lambda model: model[0].weight.grad.mul_(4),
    "scale a view": lambda model: model[0].weight.grad.data.view(-1)[3:20].div_(2),
    "clamp": lambda model: nn.utils.clip_grad_value_(model.parameters(), 2**-5),
    "mask": lambda model: model[2].weight.grad.__setitem__(1, 0),
    "zero one": lambda model: model[2].bias.grad.zero_(),
    "foreach": lambda model: torch._foreach_mul_([p.grad for p in model.parameters()], 0.5),
    "add": lambda model: model[0].bias.grad.add_(model[0].weight.grad[:, 0]),
    # To a quarter, since PyTorch rounds a clipped bf16 gradient and the engine does not.
    "clip": lambda model: nn.utils.clip_grads_with_norm_(
        model.parameters(), 2**20, torch.tensor(2.0**22), foreach=False
    ),
    "raw memory": lambda model: torch.from_dlpack(model[2].bias.grad).mul_(3),
    "replace": replace,
    "clear one": clear_one,
    "assign data": assign_data,
    "set aside": set_aside_and_add_back,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_reach_the_norm_and_the_update(edit, dtype):
    twins = Twins(mlp(), dtype)
    for seed in range(4):
        twins.backward(loss_of, seed)
        for model in twins.both:
            EDITS[edit](model)
        if seed % 2:
            twins.backward(loss_of, seed + 10)
        twins.step()


def test_under_a_loss_scale_grad_is_unscaled_and_edits_lose_nothing():
    model = nn.Linear(3, 1, bias=False)
    engine, *_ = offramp.initialize(
        model=model, config=config(torch.float16, fp16={"enabled": True, "loss_scale": 1024})
    )
    fine = 2**-16 + 2**-26  # More than fp16 can show without the scale.
    engine.backward((model.weight.float() * torch.tensor([3.0, 4.0, fine])).sum())
    assert model.weight.grad.tolist() == [[3.0, 4.0, 2**-16]]
    model.weight.grad.mul_(0.5)
    model.weight.grad.clamp_(max=1.75)
    assert safe_get_full_grad(model.weight).tolist() == [[1.5, 1.75, fine / 2]]
    safe_set_full_grad(model.weight, torch.tensor([[0.0, 5.0, 12.0]]))
    engine.step()
    assert engine.get_global_grad_norm() == 13


def test_a_kept_gradient_keeps_its_values_after_the_step():
    twins = Twins(mlp())
    twins.backward(loss_of, 0)
    kept, expected = (model[0].weight.grad.detach()[2:] for model in twins.both)
    twins.step()
    assert all(p.grad is None for p in twins.model.parameters())
    twins.train(2, start=1)
    assert_near(kept, expected, "kept gradient")


def test_a_gradient_leaves_its_parameter_during_backward():
    model, arrived, seen = mlp(), [], []
    model[2].weight.register_hook(lambda g: arrived.append(weakref.ref(g.untyped_storage())))
    engine, *_ = offramp.initialize(model=model, config=config())
    model[0].weight.register_hook(lambda _: seen.append(type(model[2].weight.grad)))
    engine.backward(loss_of(model, 0))
    assert seen[0] not in (torch.Tensor, type(None))
    engine.synchronize()
    assert arrived[0]() is None


def test_hooks_from_before_initialize_still_run():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * 0)
    twins = Twins(model)
    twins.plain[0].weight.register_hook(lambda gradient: gradient * 0)
    twins.train(2)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_autograd_grad_and_double_backward_leave_the_sum_alone():
    def penalized(model, seed):
        loss = loss_of(model, seed)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    twins = Twins(mlp())
    for seed in range(3):
        twins.backward(loss_of, seed)
        twins.backward(penalized, seed)
        for model in twins.both:
            loss_of(model, seed).backward(create_graph=True)
        twins.step()


def test_a_backward_that_raises_leaves_what_pytorch_would():
    def failing(model):
        hidden = model[0](torch.ones(7))
        hidden.register_hook(lambda _: 1 / 0)
        return model[1:](hidden).sum()

    twins = Twins(mlp())
    for seed in range(4):
        twins.backward(loss_of, seed)
        for backward, model in (
            (twins.engine.backward, twins.model),
            (torch.Tensor.backward, twins.plain),
        ):
            with pytest.raises(ZeroDivisionError):
                backward(failing(model))
            if seed % 2:
                model.zero_grad()
                loss_of(model, 7).backward()
        twins.step()


def test_a_users_clip_sees_counted_gradients_that_the_last_micro_batch_missed():
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    engine, *_ = offramp.initialize(model=model, config=config(gradient_accumulation_steps=2))
    for parameter, size in zip(model, (6, 8), strict=True):
        model.zero_grad()
        engine.backward(parameter.sum() * size)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 100)
        engine.step()
    assert norm == engine.get_global_grad_norm() == 5


def test_a_post_accumulate_hook_from_before_initialize_sees_the_sum():
    model, seen = nn.Linear(1, 1), []
    model.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    engine, *_ = offramp.initialize(model=model, config=config())
    for _ in range(3):
        engine.backward(model.bias.sum())
    assert seen == [1, 2, 3]


def test_a_parameter_outside_the_module_is_trained_and_zeroed():
    model, temperature = mlp(), nn.Parameter(torch.ones(()))
    engine, *_ = offramp.initialize(model=model, model_parameters=[temperature], config=config())
    for size in (100, 3):
        engine.zero_grad()
        engine.backward(temperature * size)
    engine.step()
    assert engine.get_global_grad_norm() == 3
    assert temperature.item() == pytest.approx(0.999 - 0.01)


def test_a_backward_inside_another_thread_s_adds_up_or_is_refused(device):
    engine, *_ = offramp.initialize(model=nn.Linear(2, 1), config=config())
    first, second = (engine(torch.ones(2, device=device)).sum() for _ in range(2))
    with ThreadPoolExecutor(1) as thread:
        started = []
        first.register_hook(lambda _: started.append(thread.submit(second.backward)))
        first.register_hook(lambda _: wait(started, 5 if first.is_cpu else 0) and None)
        first.backward()
    if first.is_cpu:
        assert "two threads" in str(started[0].exception())
    assert engine.module.bias.grad.item() == (1 if first.is_cpu else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_add_up_under_compiled_autograd(dtype):
    twins = Twins(mlp(), dtype, gradient_accumulation_steps=2)
    for seed in range(4):
        loss = loss_of(twins.engine, seed)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        twins.plain_backward(loss_of(twins.plain, seed))
        twins.step()


def test_the_old_name_of_grad_is_the_same_gradient(device):
    engine, *_ = offramp.initialize(model=nn.Linear(2, 1), config=config())
    engine(torch.ones(2, device=device)).sum().backward()
    assert engine.module.bias._grad.item() == 1
    engine.module.bias._grad = None
    assert engine.module.bias.grad is None


def test_a_hook_on_the_accumulating_node_sees_the_sum_so_far(device):
    engine, *_ = offramp.initialize(model=nn.Linear(2, 1, bias=False), config=config())
    weight, seen = engine.module.weight, []
    engine(torch.ones(2, device=device)).sum().backward()
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda _: seen.append(weight.grad.tolist()))
    node.register_hook(lambda *_: seen.append(weight.grad.tolist()))
    engine(torch.ones(2, device=device)).sum().backward()
    assert seen == [[[1, 1]], [[2, 2]]]


def test_an_assigned_gradient_is_checked_as_in_pytorch(device):
    engine, *_ = offramp.initialize(model=nn.Linear(2, 1), config=config())
    with pytest.raises(RuntimeError, match="size"):
        engine.module.weight.grad = torch.ones(3, device=device)
    engine.module.weight.grad = torch.ones(1, 2, device=device)
    del engine.module.weight.grad
    assert engine.module.weight.grad is None


def test_a_gradient_that_ddp_has_set_is_refused(device):
    engine, *_ = offramp.initialize(model=nn.Linear(2, 1), config=config())
    engine.backward(engine(torch.ones(2, device=device)).sum())
    torch.Tensor.grad.__set__(engine.module.weight, torch.zeros(1, 2, device=device))
    with pytest.raises(RuntimeError, match=r"'weight'.*DistributedDataParallel"):
        engine.step()
