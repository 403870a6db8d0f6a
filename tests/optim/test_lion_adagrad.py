"""Lion and Adagrad: from a config, as clients, and on their own."""

import copy
import inspect

import pytest
import torch
from torch import nn

import offramp
from offramp.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from parity import (
    DTYPES,
    Reference,
    Twins,
    assert_near,
    assert_same_bits,
    config,
    loss_of,
    mlp,
    state_of,
    train,
)


class PlainLion(torch.optim.Optimizer):
    """The published algorithm, in PyTorch."""

    def __init__(self, params, lr, betas, weight_decay, maximize=False):
        self.sign = -1 if maximize else 1
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self):
        (group,) = self.param_groups
        beta1, beta2 = group["betas"]
        for p in group["params"]:
            average = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
            direction = torch.lerp(self.sign * p.grad, average, beta1).sign()
            p.sub_(group["lr"] * (direction + group["weight_decay"] * p))
            average.lerp_(self.sign * p.grad, 1 - beta2)


PLAIN = {"Lion": PlainLion, "Adagrad": torch.optim.Adagrad}
MOMENT = {"Lion": "exp_avg", "Adagrad": "sum"}
PARAMS = {
    "Lion": {"lr": 1e-2, "betas": (0.8, 0.95), "weight_decay": 0.1},
    "Adagrad": {
        "lr": 0.1,
        "lr_decay": 0.2,
        "eps": 1e-3,
        "weight_decay": 0.1,
        "initial_accumulator_value": 0.01,
    },
}
each_optimizer = pytest.mark.parametrize("name", ["Lion", "Adagrad"])


def section(name):
    return {"type": name, "params": PARAMS[name]}


def reference_for(name, model, clip=0.5, **extra):
    reference = Reference(
        model, clip, lambda named: PLAIN[name](named.values(), **PARAMS[name], **extra)
    )
    reference.moments = [MOMENT[name]]
    return reference


def engine_for(name, dtype=torch.float32):
    settings = config(dtype, optimizer=section(name)) if name in PARAMS else config(dtype)
    return offramp.initialize(model=mlp(), config=settings)[0]


@pytest.mark.parametrize("on_nvme", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@each_optimizer
def test_a_configs_optimizer_matches_pytorch(name, dtype, on_nvme, tmp_path):
    twins = Twins(mlp(), dtype, swap=tmp_path if on_nvme else None, optimizer=section(name))
    twins.reference = reference_for(name, twins.plain)
    twins.train(4)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("kind", [offramp.optim.Lion, offramp.optim.Adagrad, torch.optim.Adagrad])
def test_a_client_takes_the_place_of_the_configs_adam(kind):
    name = kind.__name__
    twins = Twins(
        mlp(), make_optimizer=lambda named: kind(named.values(), **PARAMS[name], maximize=True)
    )
    twins.reference = reference_for(name, twins.plain, maximize=True)
    twins.train(4)
    assert twins.client.state_dict()["state"][0].keys() == {"step", MOMENT[name]}


@pytest.mark.parametrize("dtype", DTYPES)
@each_optimizer
def test_on_its_own_it_matches_pytorch(name, dtype):
    model = nn.ParameterList([torch.randn(shape) for shape in [(300, 1001), (0,), ()]]).to(dtype)
    reference = reference_for(name, copy.deepcopy(model), clip=0)
    optimizer = getattr(offramp.optim, name)(model.parameters(), **PARAMS[name])
    for _ in range(3):
        for p, twin in zip(model, reference.model, strict=True):
            # Lion's sign would magnify the rounding of a blend that all but cancels.
            p.grad = twin.grad = torch.randint(-2, 3, p.shape).to(dtype)
        optimizer.step()
        reference.step()
        model, optimizer = copy.deepcopy((model, optimizer))
    for key, master in enumerate(reference.masters.values()):
        state = optimizer.state_dict()["state"][key]
        assert_near(state.get("master", model[key]), master, "master", 2e-6)
        expected = reference.optimizer.state[master][MOMENT[name]]
        assert_near(state[MOMENT[name]], expected, MOMENT[name], 2e-6)


def test_adagrads_arguments_and_defaults_are_pytorchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (offramp.optim.Adagrad, torch.optim.Adagrad)
    )
    assert ours == theirs


@each_optimizer
def test_a_state_dict_resumes_with_the_same_bits(name):
    first, second = engine_for(name, torch.bfloat16), engine_for(name, torch.bfloat16)
    train(first, 2)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for engine in (first, second):
        train(engine, 2, start=2)
    assert_same_bits(state_of(second, [MOMENT[name]]), state_of(first, [MOMENT[name]]))


def test_pytorchs_adagrad_continues_from_the_engines_state():
    engine = engine_for("Adagrad")
    train(engine, 2)
    reference = reference_for("Adagrad", copy.deepcopy(engine.module))
    reference.optimizer.load_state_dict(engine.optimizer.state_dict())
    train(engine, 1, start=2)
    loss_of(reference.model, 2).backward()
    reference.step()
    reference.check(engine)


@pytest.mark.parametrize(
    ("saved_by", "name"),
    [("Adam", "Lion"), ("Adam", "Adagrad"), ("Lion", "Adam"), ("Adagrad", "Lion")],
)
def test_another_optimizers_state_is_refused(saved_by, name, tmp_path):
    other, engine = engine_for(saved_by), engine_for(name)
    train(other, 1)
    other.save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=f"{name}'s"):
        engine.optimizer.load_state_dict(other.optimizer.state_dict())
    with pytest.raises(ValueError, match=f"state of {saved_by.lower()}, not {name.lower()}"):
        engine.load_checkpoint(tmp_path)


@each_optimizer
def test_it_starts_afresh_from_the_weights_of_adams_checkpoint(name, tmp_path):
    adam, twins = engine_for("Adam"), Twins(mlp(), optimizer=section(name))
    train(adam, 1)
    adam.save_checkpoint(tmp_path)
    train(twins.engine, 1)
    twins.engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    twins.plain.load_state_dict(adam.module.state_dict())
    twins.reference = reference_for(name, twins.plain)
    twins.train(2)


def test_only_the_moment_that_is_kept_has_a_name():
    lion, adagrad = (engine_for(name).module[0].bias for name in ("Lion", "Adagrad"))
    with pytest.raises(ValueError, match=r"Lion has exp_avg$"):
        safe_get_full_optimizer_state(lion, "exp_avg_sq")
    safe_set_full_optimizer_state(adagrad, torch.ones(13), "exp_avg_sq")  # DeepSpeed's name
    assert_same_bits(safe_get_full_optimizer_state(adagrad, "sum"), torch.ones(13))


@pytest.mark.parametrize("bad", ["lr_decay", "initial_accumulator_value", "eps", "differentiable"])
def test_adagrads_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=bad):
        offramp.optim.Adagrad(mlp().parameters(), **{bad: -1})


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [2, 2]), (False, [2, 2, 1])])
def test_the_loader_can_drop_a_short_batch(drop_last, sizes):
    settings = config(train_micro_batch_size_per_gpu=2, dataloader_drop_last=drop_last)
    _, _, loader, _ = offramp.initialize(model=mlp(), training_data=range(5), config=settings)
    assert [len(batch) for batch in loader] == sizes
