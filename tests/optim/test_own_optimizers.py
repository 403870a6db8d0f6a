"""A script's own optimizer beyond its step: further methods, objects in its state, and its cost."""

import contextlib
import copy
import cProfile
import gc
import io
import pstats
import sys
import weakref
from collections import deque, namedtuple
from functools import partial

import pytest
import schedulefree
import torch
from torch import nn

import offramp
import test_any_optimizer
from marks import ON_CUDA
from offramp._optim import entries
from offramp.utils import safe_get_full_fp32_param
from parity import DTYPES, Twins, assert_near, assert_same_bits, config, loss_of, mlp, train
from test_any_optimizer import start

PLACES = [
    ("cpu", "ram"),
    ("streamed", "disk"),
    pytest.param("cuda", "ram", marks=ON_CUDA),
    pytest.param("cuda-streamed", "nvme", marks=ON_CUDA),
]
Pair = namedtuple("Pair", ["count", "noise"])


def galore(params, proj_type):
    from galore_torch import GaLoreAdamW  # It imports Transformers and bitsandbytes.

    settings = {"rank": 30, "update_proj_gap": 3, "scale": 0.5, "proj_type": proj_type}
    wide = [p for p in params if p.shape == (37, 37)]
    groups = [{"params": [p for p in params if p.shape != (37, 37)]}, {"params": wide} | settings]
    return GaLoreAdamW(groups, lr=1e-2, eps=1e-4, no_deprecation_warning=True)


class Averaging(torch.optim.SGD):
    """It has each kind of method that optimizers add."""

    def __init__(self, params):
        super().__init__(params := list(params), lr=0.1)
        self.members, self.is_swapped = params, False

    @torch.no_grad()
    def step(self, closure=None):
        assert not self.is_swapped
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("mean", p.clone()).lerp_(p, 0.3)

    def swap(self):
        for p in self.members:
            p.data, self.state[p]["mean"] = self.state[p]["mean"], p.data
        self.is_swapped = not self.is_swapped
        return self

    @contextlib.contextmanager
    def averaged(self):
        kept = [p.data.clone() for p in self.members]
        for p in self.members:
            p.data.copy_(self.state[p]["mean"])
        yield
        for p, values in zip(self.members, kept, strict=True):
            p.data.copy_(values)

    def distances(self):
        for p, entry in self.state.items():
            yield float((p.detach() - entry["mean"]).norm())

    @torch.no_grad()
    def ascend(self, p):
        p.add_(p.grad, alpha=0.01)
        self.param_groups[0]["lr"] /= 2
        self.zero_grad()

    def penalty(self):
        return sum(p.square().sum() for p in self.members)


class Odd(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                generator = torch.Generator().manual_seed(1)
                state.update(last=Pair(0, None), recent=deque(maxlen=2), generator=generator)
            noise = torch.rand((), generator=state["generator"])
            state["last"] = Pair(state["last"].count + 1, noise)
            state["recent"].append(p.grad.clone())
            p.data -= sum(state["recent"]) * noise / state["last"].count


@pytest.fixture(autouse=True)
def _kinds(monkeypatch):
    kinds = {
        "free": partial(schedulefree.AdamWScheduleFree, lr=1e-2, eps=1e-6, weight_decay=0.1),
        "free SGD": partial(schedulefree.SGDScheduleFree, lr=0.1),
        "free RAdam": partial(schedulefree.RAdamScheduleFree, eps=1e-6, silent_sgd_phase=False),
        "std": partial(galore, proj_type="std"),
        "full": partial(galore, proj_type="full"),
        "Averaging": Averaging,
        "Odd": Odd,
    }
    for name, kind in kinds.items():
        monkeypatch.setitem(test_any_optimizer.KINDS, name, kind)


def check(engine, reference):
    for name, master in reference.masters.items():
        p = engine.module.get_parameter(name)
        assert_near(ours := safe_get_full_fp32_param(p), master, name)
        assert_near(p, ours, name, torch.finfo(p.dtype).eps)
        states = engine.optimizer.state[p], reference.optimizer.state[master]
        assert states[0].keys() == states[1].keys()
        for pair in zip(*(entries.tensors_in(dict(one)) for one in states), strict=True):
            assert_near(*pair, f"the state of {name}")


def step_both(engine, reference, seed):
    """On the same gradients, since ranks round their sums of 16-bit ones in another order."""
    engine.backward(loss_of(engine, seed))
    for name, (theirs, _) in zip(reference.masters, reference.pairs(), strict=True):
        gradient = offramp.utils.safe_get_full_grad(engine.module.get_parameter(name))
        theirs.grad = (gradient * 64).to(theirs.dtype)
    engine.step()
    reference.step(64)
    assert engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=2e-5)
    check(engine, reference)


def everything(engine):
    masters, state = test_any_optimizer.everything(engine)
    return masters, entries.tensors_in(state)


def switch_as_in_pytorch(engine, reference):
    for seed, ours in enumerate([engine.optimizer, engine.optimizer.optimizer]):
        for optimizer in (ours, ours, reference.optimizer):
            optimizer.train()
        check(engine, reference)
        for turn in range(2):
            step_both(engine, reference, 2 * seed + turn)
        before = everything(engine)[0]
        for optimizer in (ours, ours, reference.optimizer):
            optimizer.eval()
        check(engine, reference)
        assert not torch.equal(everything(engine)[0][0], before[0])


@pytest.mark.parametrize(("device", "tier"), PLACES, indirect=["device"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_schedule_free_one_switches_as_in_pytorch(dtype, device, tier, folder):
    switch_as_in_pytorch(*start("free", dtype, tier, folder))


@pytest.mark.parametrize("kind", ["free SGD", "free RAdam"])
def test_the_other_schedule_free_ones_do_too(kind):
    switch_as_in_pytorch(*start(kind, torch.bfloat16))


def test_a_run_that_was_saved_in_eval_mode_goes_on(folder):
    for kind, leave, come_back in (("free", "eval", "train"), ("Averaging", "swap", "swap")):
        unbroken, resumed = (start(kind, torch.bfloat16)[0] for _ in range(2))
        if kind == "free":
            unbroken.optimizer.train()
        train(unbroken, 3)
        getattr(unbroken.optimizer, leave)()
        unbroken.save_checkpoint(folder / kind)
        resumed.load_checkpoint(folder / kind)
        for engine in (unbroken, resumed):
            getattr(engine.optimizer, come_back)()
            train(engine, 2, start=3)
        assert_same_bits(everything(resumed), everything(unbroken))


@pytest.mark.parametrize(("device", "tier"), PLACES, indirect=["device"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_any_method_works_on_the_masters(dtype, device, tier, folder):
    engine, reference = start("Averaging", dtype, tier, folder)
    both = ours, theirs = engine.optimizer.optimizer, reference.optimizer
    for seed in range(2):
        step_both(engine, reference, seed)
    assert list(ours.distances()) == pytest.approx(list(theirs.distances()), rel=1e-4)
    members, before = ours.members, everything(engine)
    for _ in range(2):
        assert [optimizer.swap() for optimizer in both] == list(both)
        check(engine, reference)
    with ours.averaged(), theirs.averaged():
        check(engine, reference)
    assert_same_bits(everything(engine), before)
    assert ours.members is members
    assert list(map(id, members)) == [id(p) for p in engine.module.parameters() if p.requires_grad]

    engine.backward(ours.penalty())
    assert_near(members[0].grad, 2 * theirs.members[0], "penalty", torch.finfo(dtype).eps * 2)
    theirs.members[0].grad = members[0].grad.float().clone()
    for optimizer in both:
        optimizer.ascend(optimizer.members[0])
    assert members[0].grad is None
    step_both(engine, reference, 2)


def test_the_methods_neither_keep_the_engine_nor_outlast_it():
    engine, _ = start("Averaging")
    train(engine, 1)
    (client := engine.optimizer.optimizer).swap()
    engine.destroy()
    assert client.penalty.__self__ is client
    engine, _ = start("Averaging")
    train(engine, 1)
    gc.disable()
    try:
        alive = weakref.ref(engine.optimizer.swap())
        del engine
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["std", "full"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_galore_matches_pytorch(kind, dtype):
    # Of full rank, and unclipped, since the last bit of a gradient turns its singular vectors.
    engine, reference = start(kind, dtype)
    for seed in range(4):
        torch.manual_seed(seed)
        for ours, (theirs, _) in zip(engine.module.parameters(), reference.pairs(), strict=True):
            theirs.grad = torch.randn_like(theirs) / 256
            ours.grad = theirs.grad.clone()
        engine.step()
        reference.step()
        assert engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=2e-5)
        check(engine, reference)


@pytest.mark.parametrize(("device", "tier"), PLACES[:3], indirect=["device"])
@pytest.mark.parametrize(("kind", "dtype"), [("full", DTYPES[0]), ("std", DTYPES[1])])
def test_galore_resumes_as_if_never_stopped(kind, dtype, device, tier, folder):
    unbroken, resumed, copied = (start(kind, dtype, tier, folder)[0] for _ in range(3))
    train(unbroken, 2)
    unbroken.save_checkpoint(folder / "saved")
    resumed.load_checkpoint(folder / "saved")
    torch.save(
        [unbroken.module.state_dict(), unbroken.optimizer.state_dict()], file := io.BytesIO()
    )
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copied.module.load_state_dict(weights)
    copied.optimizer.load_state_dict(state)
    for engine in (unbroken, resumed, copied):
        train(engine, 3, start=2)  # With the saved projection first, and then a new one.
        assert_same_bits(everything(engine), everything(unbroken))
    held = entries.tensors_in(resumed.optimizer.state[resumed.module.layers[1].weight]["projector"])
    assert {tensor.device.type for tensor in held} == {"cpu"}


def test_named_tuples_deques_and_generators_resume_too(tmp_path):
    unbroken, resumed = (start("Odd")[0] for _ in range(2))
    train(unbroken, 3)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        train(engine, 2, start=3)
    assert_same_bits(everything(resumed), everything(unbroken))


@pytest.mark.parametrize("name", ["this:Zen", "subprocess:Popen"])
def test_a_checkpoint_cannot_choose_a_class(name, tmp_path):
    engine = start("Odd")[0]
    train(engine, 1)
    entry = engine.optimizer.state[engine.module.layers[1].weight]
    entry["last"], kept = entries.Described(name, {}), entry["last"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offramp._checkpoint.external, "described", lambda entry: entry)
        engine.save_checkpoint(tmp_path)
    entry["last"] = kept
    train(engine, 1)
    before = copy.deepcopy(everything(engine))
    with pytest.raises(ValueError, match=f"has a {name}, and this optimizer makes none"):
        engine.load_checkpoint(tmp_path)
    assert "this" not in sys.modules
    assert_same_bits(everything(engine), before)


class Listing(torch.optim.SGD):
    """It knows its parameters from containers of its own."""

    def __init__(self, groups):
        super().__init__(groups, lr=0.1)
        self.members = list(self.param_groups[0]["params"])
        self.places = {p: at for at, p in enumerate(self.members)}
        self.decayed = set(map(id, self.members[::2]))

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            assert self.members[self.places[p]] is p
            p.data.mul_(0.9 if id(p) in self.decayed else 1).sub_(p.grad / (1 + self.places[p]))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.SGD(model.named_parameters(), 0.1, 0.9),
        lambda model: torch.optim.NAdam([{"params": [p]} for p in model]),
        lambda model: Listing(model.parameters()),
        lambda model: test_any_optimizer.OwnStep([{"params": [p]} for p in model]),
    ],
    ids=["one group", "a group each", "containers", "a group each of its own"],
)
def test_the_work_of_a_step_is_linear_in_the_tensors(make):
    calls = []
    for count in (20, 40, 80):
        plain = copy.deepcopy(model := nn.ParameterList([torch.randn(2) for _ in range(count)]))
        theirs, settings = make(plain), config(gradient_clipping=0)
        engine = offramp.initialize(model=model, optimizer=make(model), config=settings)[0]
        for _ in range(2):
            engine.backward(sum(p.square().sum() for p in model))
            (profile := cProfile.Profile()).runcall(engine.step)
            theirs.zero_grad()
            sum(p.square().sum() for p in plain).backward()
            theirs.step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] - calls[1] < 2.05 * (calls[1] - calls[0])


class Related(torch.optim.Optimizer):
    """Each group counts, and the highest rate of all is the limit of each one's."""

    def __init__(self, model):
        super().__init__([{"params": [p]} for p in model], {"lr": 0.1, "count": 0})

    def step(self, closure=None):
        highest = max(group["lr"] for group in self.param_groups)
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                p.data -= p.grad * group["lr"] ** 2 / highest / group["count"]


def test_many_groups_that_come_to_depend_on_each_other_match_pytorch():
    plain = copy.deepcopy(model := nn.ParameterList([torch.randn(2) for _ in range(12)]))
    ours, theirs, settings = Related(model), Related(plain), config(gradient_clipping=0)
    offramp.initialize(model=model, optimizer=ours, config=settings)
    for turn in range(4):
        for parameters, optimizer in ((model, ours), (plain, theirs)):
            optimizer.param_groups[9]["lr"] = 0.1 if turn < 2 else 0.3
            optimizer.zero_grad()
            sum(p.square().sum() for p in parameters[: 10 + turn]).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_save_between_a_backward_and_its_step_trains_on_no_batch_twice(dtype, folder):
    unbroken, resumed = (start("SGD", dtype, gradient_accumulation_steps=3)[0] for _ in range(2))
    train(unbroken, 4)
    unbroken.backward(loss_of(unbroken, 4))
    unbroken.save_checkpoint(folder)
    unbroken.step()
    resumed.load_checkpoint(folder)
    assert resumed.micro_steps == 3
    for engine in (unbroken, resumed):
        train(engine, 9 - engine.micro_steps, start=engine.micro_steps)
    assert_same_bits(everything(resumed), everything(unbroken))


class Tuning(torch.optim.SGD):
    def mask(self):
        for p in self.param_groups[0]["params"]:
            p.register_hook(lambda gradient: gradient * 0)

    def owns(self, parameters):
        parameters = parameters.parameters() if isinstance(parameters, nn.Module) else parameters
        return set(map(id, parameters)) == set(map(id, self.param_groups[0]["params"]))

    def append(self, parameter):
        self.param_groups.append(self.defaults | {"params": [parameter]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_method_s_hooks_searches_and_groups_reach_the_parameters(dtype):
    twins = Twins(mlp(), dtype, lambda named: Tuning(named.values(), lr=0.1))
    assert twins.client.owns(twins.model)
    assert twins.client.owns(twins.model.parameters())
    twins.client.mask()
    train(twins.engine, 1)
    assert twins.engine.get_global_grad_norm() == 0
    twins.client.append(added := nn.Parameter(torch.ones(1)))
    assert twins.optimizer.param_groups[1]["params"][0] is added
