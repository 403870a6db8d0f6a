"""`offramp.optim`: PyTorch's optimizers, with their state in RAM."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

import offramp
from marks import ON_CUDA
from parity import ADAMW, DTYPES, MOMENTS, Reference, assert_near, assert_same_bits, loss_of, mlp

# Without an engine, nothing is mirrored, streamed or served.
pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_CUDA)], indirect=True),
]


def step(model, optimizer, seed):
    optimizer.zero_grad()
    loss_of(model, seed).backward()
    optimizer.step()


def masters_of(optimizer):
    state, parameters = optimizer.state_dict()["state"], optimizer.param_groups[0]["params"]
    return [state[key].get("master", p.detach()) for key, p in enumerate(parameters)]


def step_both(model, optimizer, reference):
    """Steps both on the gradients in `model`, and compares."""
    for p, twin in zip(model.parameters(), reference.model.parameters(), strict=True):
        twin.grad = p.grad.clone()
    gradients = [p.grad.clone() for p in model.parameters()]
    optimizer.step()
    reference.step()
    assert_same_bits([p.grad for p in model.parameters()], gradients)
    for p, ours, master in zip(
        model.parameters(), masters_of(optimizer), reference.masters.values(), strict=True
    ):
        assert_near(ours, master, "master", 2e-6)
        assert_near(p, master, "weight", max(torch.finfo(p.dtype).eps, 2e-6))
        for key in (*MOMENTS, "step"):
            assert optimizer.state[p][key].is_cpu
            assert_near(optimizer.state[p][key], reference.optimizer.state[master][key], key, 2e-6)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_arguments_and_defaults_are_pytorchs(name):
    ours, theirs = getattr(offramp.optim, name), getattr(torch.optim, name)
    described = [
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (ours, theirs)
    ]
    assert described[0] == described[1]
    assert ours(mlp().parameters()).defaults == theirs(mlp().parameters()).defaults


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_it_matches_pytorch_on_fp32_masters(name, dtype):
    model = nn.ParameterList(
        [torch.randn(shape) for shape in [(700, 1001), (0,), (), (3, 4, 2, 2), (5, 12)]]
    ).to(dtype)
    model[3].data = model[3].data.to(memory_format=torch.channels_last)
    model[4].data = model[4].data[:, ::2]
    settings = ADAMW | {"maximize": name == "Adam"}
    reference = Reference(
        copy.deepcopy(model),
        0,
        lambda named: getattr(torch.optim, name)(named.values(), **settings),
    )
    optimizer = getattr(offramp.optim, name)(model.parameters(), **settings)
    for _ in range(4):
        for p in model:
            p.grad = torch.randn(p.shape, dtype=dtype)
        step_both(model, optimizer, reference)


def test_groups_schedulers_closures_and_missing_gradients():
    results = []
    for kind in (offramp.optim.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        model, idle = mlp(), nn.Parameter(torch.ones(2))
        optimizer = kind([*model[0].parameters(), idle], **ADAMW)
        optimizer.add_param_group({"params": model[2].parameters(), "betas": (0.5, 0.7)})
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        for _ in range(3):
            loss = optimizer.step(closure)
            scheduler.step()
        assert idle not in optimizer.state
        results.append([loss, idle, *model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resumed_run_has_the_same_bits(dtype, model_first):
    models = [mlp().to(dtype) for _ in range(2)]
    optimizers = [offramp.optim.AdamW(model.parameters(), **ADAMW) for model in models]
    for seed in range(3):
        step(models[0], optimizers[0], seed)
    torch.save([models[0].state_dict(), optimizers[0].state_dict()], file := io.BytesIO())
    saved = list(
        zip((models[1], optimizers[1]), torch.load(io.BytesIO(file.getvalue())), strict=True)
    )
    for target, state in saved if model_first else saved[::-1]:
        target.load_state_dict(state)
    copied_model, copied_optimizer = copy.deepcopy((models[0], optimizers[0]))
    for model, optimizer in [
        *zip(models, optimizers, strict=True),
        (copied_model, copied_optimizer),
    ]:
        for seed in range(3, 6):
            step(model, optimizer, seed)
    for resumed in (optimizers[1], copied_optimizer):
        assert_same_bits(resumed.state_dict()["state"], optimizers[0].state_dict()["state"])


@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_go_to_and_from_pytorch(order):
    first_kind, second_kind = (offramp.optim.AdamW, torch.optim.AdamW)[::order]
    model = mlp()
    first = first_kind(model.parameters(), **ADAMW)
    step(model, first, 0)
    twin = copy.deepcopy(model)
    second = second_kind(twin.parameters())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    step(model, first, 1)
    step(twin, second, 1)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", DTYPES)
def test_loaded_weights_become_the_masters(dtype):
    model, other = mlp().to(dtype), mlp().to(dtype)
    optimizer = offramp.optim.AdamW(model.parameters(), **ADAMW)
    step(model, optimizer, 0)
    model.load_state_dict(other.state_dict())
    optimizer.param_groups[0]["lr"] = 0
    step(model, optimizer, 1)
    assert_same_bits(
        [m.cpu() for m in masters_of(optimizer)],
        [p.detach().float().cpu() for p in other.parameters()],
    )


WRITES = {
    "data": lambda p, values: p.data.copy_(values),
    "assigned": lambda p, values: setattr(p, "data", values.clone()),
    "detached": lambda p, values: p.detach().copy_(values),
}
KINDS = [getattr(offramp.optim, name) for name in offramp.optim.__all__]
KINDS += [offramp.ops.adam.DeepSpeedCPUAdam, offramp.ops.adam.FusedAdam]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_written_weights_are_their_own_masters_and_the_others_keep_theirs(dtype, write):
    for kind in KINDS:
        p = nn.Parameter(torch.randn(64).to(dtype))
        optimizer = kind([p], lr=1e-2)
        p.grad = torch.randn_like(p)
        optimizer.step()
        expected, values = masters_of(optimizer)[0].cpu().clone(), p.detach().clone()
        values[:32] += 1
        expected[:32] = values[:32]
        WRITES[write](p, values)
        assert_same_bits(masters_of(optimizer)[0].cpu(), expected)
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
        assert_same_bits(masters_of(optimizer)[0].cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_training_goes_on_from_a_write_through_data_as_in_pytorch(dtype):
    model = mlp().to(dtype)
    reference = Reference(copy.deepcopy(model), 0)
    optimizer = offramp.optim.AdamW(model.parameters(), **ADAMW)
    for seed in range(3):
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        step_both(model, optimizer, reference)
        model[0].weight.data.copy_(values := model[0].weight.data + 0.5)
        reference.masters["0.weight"].copy_(values)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_clamp_after_each_step_does_not_stop_small_updates(through_data):
    p = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer = offramp.optim.Adam([p], lr=1e-3)  # A quarter of bf16's step at 1.
    for _ in range(100):
        p.grad = torch.ones_like(p)
        optimizer.step()
        with torch.no_grad():
            (p.data if through_data else p).clamp_(-2, 2)
    assert p.tolist() == pytest.approx([0.9] * 4, abs=0.004)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"lr": -1}, "learning rate"),
        ({"betas": (1, 0.9)}, "betas"),
        ({"eps": -1}, "eps"),
        ({"amsgrad": True}, "amsgrad"),
    ],
)
def test_bad_arguments_are_named(bad, named):
    with pytest.raises(ValueError, match=named):
        offramp.optim.AdamW(mlp().parameters(), **bad)


def test_a_state_dict_for_other_shapes_is_refused_whole():
    model, other = mlp(), mlp(width=5)
    optimizers = [
        offramp.optim.AdamW(m.parameters(), lr=lr) for m, lr in ((model, 0.1), (other, 0.2))
    ]
    step(other, optimizers[1], 0)
    with pytest.raises(ValueError, match="shape"):
        optimizers[0].load_state_dict(optimizers[1].state_dict())
    assert optimizers[0].param_groups[0]["lr"] == 0.1


def test_steps_are_counted_past_256_when_the_default_dtype_is_bf16():
    torch.set_default_dtype(torch.bfloat16)
    try:
        p = nn.Parameter(torch.ones(1))
        p.grad, optimizer = torch.ones(1), offramp.optim.Adam([p])
        for _ in range(301):
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[p]["step"].item() == 301
