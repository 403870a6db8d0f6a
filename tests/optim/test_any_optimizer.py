"""Optimizers that the engine has no kernel for, beside plain PyTorch on fp32 masters."""

import collections
import copy
import io
from functools import partial

import numpy
import pytest
import torch
from torch import nn

import offramp
from marks import ON_CUDA
from offramp.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
)
from parity import (
    RANKS,
    Reference,
    assert_near,
    assert_same_bits,
    average_gradients,
    config,
    loss_of,
    run_script,
    train,
)
from tiers import Tower, settings_for

optim = torch.optim


class Counting(optim.Optimizer):
    """It counts in each place where optimizers do, and has state of other types and shapes."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr, "count": 0})
        self.steps, self.undecayed = 0, {id(self.param_groups[0]["params"][0])}

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        self.state["clock"] = self.state.get("clock", torch.zeros(1, device="cpu")).add_(1)
        for group in self.param_groups:
            group["count"] += 1
            rate = group["lr"] / (self.steps + group["count"] + float(self.state["clock"]))
            for p in (p for p in group["params"] if p.grad is not None):
                state, rows = self.state[p], p.grad.reshape(len(p), -1)
                if not state:
                    state.update(seen=torch.zeros_like(p, dtype=torch.int32), grams=[0.0])
                state["seen"] += 1
                state["grams"] = [state["grams"][0] + rows @ rows.T]
                p.data = p.data * (1 if id(p) in self.undecayed else 0.99)
                p -= rate * (state["grams"][0] @ rows + rows).view_as(p) / state["seen"]


class OwnStep(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.grad.clamp_(-1e-3, 1e-3)
        return super().step(closure)


KINDS = {
    "Muon": partial(optim.Muon, lr=1e-2),
    "Adafactor": partial(optim.Adafactor, weight_decay=0.1),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "NAdam": partial(optim.NAdam, eps=1e-6),
    "RMSprop": partial(optim.RMSprop, lr=1e-3, eps=1e-4, centered=True, momentum=0.5),
    "amsgrad": partial(optim.AdamW, eps=1e-6, amsgrad=True),
    "stateless": partial(optim.SGD, lr=0.1),
    "Counting": Counting,
    "OwnStep": partial(OwnStep, eps=1e-6),
}
NAMED = ["Muon", "Adafactor", "SGD", "NAdam"]
PLACES = [
    ("cpu", "ram"),
    ("cpu", "nvme"),
    ("mirrored", "ram"),
    ("streamed", "disk"),
    pytest.param("cuda", "ram", marks=ON_CUDA),
    pytest.param("cuda-streamed", "nvme", marks=ON_CUDA),
]


def tower():
    """Its middle weight has state that is large enough to leave `optimizer.state`."""
    torch.manual_seed(0)
    return Tower(width=37)


def start(kind, dtype=torch.float32, tier="ram", folder=None, model=None, **extra):
    model = tower() if model is None else model
    for p in model.parameters():
        p.requires_grad_(p.requires_grad and (kind != "Muon" or p.dim() == 2))
    # Muon rounds gradients to bf16, where the last bit of the clipping's norm could show.
    extra["gradient_clipping"] = clip = 0 if kind == "Muon" else 0.5
    settings = config(dtype, **(settings_for(tier, model, folder) if folder else {}) | extra)
    plain = copy.deepcopy(model).to(dtype)
    reference = Reference(plain, clip, lambda named: KINDS[kind](list(named.values())))
    client = KINDS[kind]([p for p in model.parameters() if p.requires_grad])
    return offramp.initialize(model=model, optimizer=client, config=settings)[0], reference


def check_and_adopt_gradients(engine, reference):
    """A sum over three ranks has a last bit that depends on its order, and Muon magnifies it."""
    average_gradients(reference.model)
    for name in reference.masters:
        ours = safe_get_full_grad(engine.module.get_parameter(name))
        theirs = reference.model.get_parameter(name).grad
        assert_near(ours, theirs, f"{name} gradient")
        theirs.copy_(ours)


def step_both(engine, reference, seed):
    window, scale = engine.gradient_accumulation_steps(), engine.optimizer.loss_scale
    for turn in range(window):
        engine.backward(loss_of(engine, seed * window + turn))
        (loss_of(reference.model, seed * window + turn) / window * scale).backward()
        if turn == window - 1 and RANKS > 2 and isinstance(reference.optimizer, optim.Muon):
            check_and_adopt_gradients(engine, reference)
        engine.step()
    reference.step(scale)
    check(engine, reference)


def check(engine, reference):
    assert engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=2e-5)
    for name, master in reference.masters.items():
        p = engine.module.get_parameter(name)
        assert_near(safe_get_full_fp32_param(p), master, name)
        ours, theirs = (
            dict(optimizer.state.get(key, {}))
            for optimizer, key in ((engine.optimizer, p), (reference.optimizer, master))
        )
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            pair = (ours[key][0], value[0]) if key == "grams" else (ours[key], value)
            assert pair[0].dtype == pair[1].dtype
            assert_near(*pair, f"{name} {key}")
        reference.model.get_parameter(name).data.copy_(p.detach())


def everything(engine):
    masters = [safe_get_full_fp32_param(p) for p in engine.module.parameters() if p.requires_grad]
    return masters, engine.optimizer.state_dict()["state"]


@pytest.mark.parametrize(("device", "tier"), PLACES, indirect=["device"])
@pytest.mark.parametrize("kind", NAMED)
def test_it_matches_pytorch_on_every_tier(kind, device, tier, folder):
    engine, reference = start(kind, tier=tier, folder=folder)
    for seed in range(4):
        step_both(engine, reference, seed)
    assert reference.norm > 0.5  # So it was clipped.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_pytorch_in_every_type(kind, dtype):
    if RANKS > 1 and dtype != torch.float32:
        pytest.skip("the ranks round their sums of 16-bit gradients in another order")
    engine, reference = start(kind, dtype, gradient_accumulation_steps=2)
    for seed in range(4):
        step_both(engine, reference, seed)
    groups = [
        each.param_groups[0] | {"params": 0} for each in (engine.optimizer, reference.optimizer)
    ]
    assert groups[0] == groups[1]


@pytest.mark.parametrize("kind", [*NAMED, "Counting"])
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("ram", "nvme"), ("nvme", "ram")])
def test_a_resumed_run_is_the_unbroken_one(kind, saved_on, loaded_on, folder):
    unbroken, _ = start(kind, torch.bfloat16, saved_on, folder, gradient_accumulation_steps=2)
    train(unbroken, 5)
    unbroken.save_checkpoint(folder / "saved")
    resumed, _ = start(kind, torch.bfloat16, loaded_on, folder, gradient_accumulation_steps=2)
    train(resumed, 2, start=50)
    resumed.load_checkpoint(folder / "saved")
    for engine in (unbroken, resumed):
        train(engine, 5, start=5)
    assert_same_bits(everything(resumed), everything(unbroken))


@pytest.mark.parametrize("kind", NAMED)
def test_state_dicts_go_to_pytorch_and_back(kind, folder):
    engine, reference = start(kind, tier="nvme", folder=folder)
    for seed in range(2):
        step_both(engine, reference, seed)
    torch.save(engine.optimizer.state_dict(), file := io.BytesIO())
    theirs = copy.deepcopy(reference.optimizer.state_dict())
    reference.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    engine.optimizer.state.clear()
    engine.optimizer.load_state_dict(theirs)
    step_both(engine, reference, 2)


def test_another_optimizer_s_checkpoint_gives_only_its_weights(folder):
    engine, _ = start("SGD")
    train(engine, 2)
    engine.save_checkpoint(folder)
    adam = offramp.initialize(model=tower(), config=config())[0]
    for other in (start("NAdam")[0], adam):
        with pytest.raises(ValueError, match=r"state of SGD.*load_optimizer_states=False"):
            other.load_checkpoint(folder)
        other.load_checkpoint(folder, load_optimizer_states=False)
        assert_same_bits(everything(other)[0], everything(engine)[0])
    adam.save_checkpoint(folder / "adam")
    with pytest.raises(ValueError, match="state of Adam"):
        engine.load_checkpoint(folder / "adam")


def test_a_skipped_step_and_a_parameter_without_a_gradient_change_nothing():
    engine, reference = start("SGD")
    step_both(engine, reference, 0)
    before = everything(engine)
    engine.backward(loss_of(engine, 1, size=torch.inf))
    engine.step()
    assert engine.skipped_steps == 1
    assert_same_bits(everything(engine), before)
    for model in (engine.module, reference.model):
        model.layers[1].requires_grad_(False)
    step_both(engine, reference, 2)


def test_the_script_edits_the_state_and_the_rate_and_unfreezes(folder):
    model = tower()
    model.layers[0].requires_grad_(False)
    engine, reference = start("SGD", tier="nvme", folder=folder, model=model)
    step_both(engine, reference, 0)
    p, master = model.layers[1].weight, reference.masters["layers.1.weight"]
    engine.optimizer.state[p]["momentum_buffer"].mul_(3)
    reference.optimizer.state[master]["momentum_buffer"].mul_(3)
    engine.optimizer.param_groups[0]["lr"] = reference.optimizer.param_groups[0]["lr"] = 0.3
    step_both(engine, reference, 1)
    safe_set_full_optimizer_state(p, torch.ones(37, 37), "momentum_buffer")
    reference.optimizer.state[master]["momentum_buffer"].fill_(1)
    step_both(engine, reference, 2)
    kept, values = engine.optimizer.state.pop(p), reference.optimizer.state.pop(master)
    late = reference.masters["layers.0.weight"] = reference.model.layers[0].weight.detach().clone()
    reference.model.layers[0].weight.requires_grad_()
    reference.optimizer.add_param_group({"params": [late]})
    engine.optimizer.add_param_group({"params": [model.layers[0].weight.requires_grad_()]})
    for seed in (3, 4):
        step_both(engine, reference, seed)
    assert_near(kept["momentum_buffer"], values["momentum_buffer"], "the entry that was taken out")
    with pytest.raises(ValueError, match="SGD has momentum_buffer"):
        safe_get_full_optimizer_state(p, "exp_avg")


def test_whole_pages_of_muon_s_weights_beside_adam_s_give_the_same_bits_on_disk(folder):
    results = []
    for swap in (None, folder):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 40_000), nn.Linear(40_000, 30), nn.Linear(30, 3))
        settings = config(swap=swap, optimizer={"type": "Muon"})
        train(engine := offramp.initialize(model=model, config=settings)[0], 2)
        results.append(everything(engine))
    assert_same_bits(*results)


def test_step_hooks_run_once_a_step():
    engine, calls = start("NAdam")[0], []
    engine.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(engine, 2)
    assert len(calls) == 2


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.filters = nn.Linear(7, 48), nn.Conv2d(3, 4, 2)
        self.experts, self.lm_head = nn.Parameter(torch.randn(2, 18, 5) / 4), nn.Linear(10, 3)
        self.filters.to(memory_format=torch.channels_last)

    def forward(self, batch):
        hidden = self.filters(self.embed(batch).view(-1, 3, 4, 4)).reshape(-1, 2, 18)
        return self.lm_head(torch.einsum("bei,eio->beo", hidden, self.experts).flatten(1))


@pytest.mark.parametrize(
    "device", ["cpu", "streamed", pytest.param("cuda", marks=ON_CUDA)], indirect=True
)
def test_muon_in_a_config_leaves_the_rest_to_adamw(device, folder):
    params = {"lr": 0.05, "adam_lr": "3e-3", "momentum": 0.9, "weight_decay": 0.1, "eps": 1e-6}
    settings = config(
        swap=folder, optimizer={"type": "muon", "params": params}, gradient_clipping=0
    )
    plain = copy.deepcopy(model := Convolving())
    engine = offramp.initialize(model=model, config=settings)[0]
    hidden = [plain.filters.weight, plain.experts]
    rest = [p for p in plain.parameters() if all(p is not other for other in hidden)]
    adamw = optim.AdamW(rest, 3e-3, (0.9, 0.95), 1e-6, 0.1)
    matrices = [one.detach().clone() for one in (hidden[0].flatten(1), *hidden[1])]
    muon = optim.Muon(matrices, 0.05, 0.1, 0.9)
    for seed in range(4):
        engine.backward(loss_of(engine, seed))
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        engine.step()
        for matrix, gradient in zip(
            matrices, (hidden[0].grad.flatten(1), *hidden[1].grad), strict=True
        ):
            matrix.grad = gradient
        muon.step()
        adamw.step()
        hidden[0].data.copy_(matrices[0].view(4, 3, 2, 2))
        hidden[1].data.copy_(torch.stack(matrices[1:]))
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert_near(ours, theirs, name)
        if seed == 1:
            engine.save_checkpoint(folder / "saved")
            engine = offramp.initialize(model=(model := Convolving()), config=settings)[0]
            engine.load_checkpoint(folder / "saved")
    assert set(engine.optimizer.state[model.lm_head.weight]) == {"step", "exp_avg", "exp_avg_sq"}
    assert set(engine.optimizer.state[model.experts]) == {"momentum_buffer"}


@pytest.mark.parametrize(
    ("name", "params", "kind"),
    [
        ("SGD", {"lr": 0.1, "momentum": "0.9", "nesterov": "true", "weight_decay": 0.01}, "SGD"),
        ("AdamW", {"eps": 1e-6, "amsgrad": True, "weight_decay": 0.01}, "amsgrad"),
        ("adafactor", {"weight_decay": 0.1, "eps": [None, 1e-3], "lr": "auto"}, "Adafactor"),
    ],
)
def test_a_config_names_pytorch_s_optimizers(name, params, kind):
    settings = config(optimizer={"type": name, "params": params})
    engine, reference = offramp.initialize(model=tower(), config=settings)[0], start(kind)[1]
    for seed in range(2):
        step_both(engine, reference, seed)


@pytest.mark.parametrize("device", ["served"], indirect=True)
def test_the_service_refuses_it(device):
    with pytest.raises(ValueError, match=r"optimizer SGD.*service"):
        start("SGD")


class Peculiar(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.steps, self.is_training, self.rate = numpy.int64(0), False, self._rate

    def train(self):
        self.is_training = True

    def _rate(self):
        return 0.1 * self.steps

    def step(self, closure=None):
        assert self.is_training
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            self.state[p]["recent"] = collections.deque(maxlen=2)
            p.data -= self.rate() * p.grad


def test_methods_and_numpy_s_counts_follow(monkeypatch):
    monkeypatch.setitem(KINDS, "Peculiar", Peculiar)
    engine, reference = start("Peculiar")
    for optimizer in (engine.optimizer, reference.optimizer):
        optimizer.train()
    train(engine, 3)
    for seed in range(3):
        loss_of(reference.model, seed).backward()
        reference.step()
    for name, master in reference.masters.items():
        assert_near(engine.module.get_parameter(name), master, name)


class Failing(optim.SGD):
    def step(self, closure=None):
        if any(p.shape == self.defaults.get("fails_at") for p in self.param_groups[0]["params"]):
            raise ArithmeticError("on purpose")
        return super().step(closure)


@pytest.mark.skipif(RANKS > 1, reason="ranks take the parameters in another order")
def test_a_failure_leaves_the_step_untaken_or_else_latches(monkeypatch):
    monkeypatch.setitem(KINDS, "Failing", partial(Failing, lr=0.1, momentum=0.9))
    engine, reference = start("Failing")
    engine.optimizer.defaults["fails_at"] = (37, 7)
    engine.backward(loss_of(engine, 0))
    with pytest.raises(ArithmeticError):
        engine.step()
    engine.optimizer.defaults["fails_at"] = None
    engine.step()
    loss_of(reference.model, 0).backward()
    reference.step()
    check(engine, reference)

    engine.optimizer.defaults["fails_at"] = (37, 37)
    for call in (lambda: train(engine, 1), lambda: loss_of(engine, 0)):
        with pytest.raises(RuntimeError, match=r"half taken.*on purpose"):
            call()


@pytest.mark.skipif(RANKS > 1, reason="it starts a process of its own")
def test_a_step_and_a_checkpoint_hold_a_few_tensors_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1048576")
    script = """
        import torch, offramp
        from large_model import ram_growth
        from parity import config

        def peak_growth(work):
            with ram_growth() as growth:
                work()
            return growth[0]

        def step():
            engine.backward(engine(torch.ones(1, 1024)).sum())
            print(peak_growth(engine.step))

        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(32)))
        optimizer = torch.optim.NAdam(model.parameters())
        settings = config(swap=sys.argv[1])
        engine = offramp.initialize(model=model, optimizer=optimizer, config=settings)[0]
        step(), step()
        print(peak_growth(lambda: engine.save_checkpoint(sys.argv[1])))
        print(peak_growth(lambda: engine.load_checkpoint(sys.argv[1])))
        print(engine.stats()["disk_bytes"])
    """
    *growths, disk_bytes = map(int, run_script(script, tmp_path).stdout.split())
    tensor_bytes = 4 << 20
    assert disk_bytes >= 64 * tensor_bytes
    assert max(growths) < 14 * tensor_bytes, growths
