"""Accelerate loops on Offramp and without it. test_trainers.py launches this file."""

import json
import math

import pytest
import torch
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import offramp
from offramp._params.sharded import HostGradient
from offramp.schedulers import WarmupDecayLR
from offramp.utils import safe_get_full_fp32_param
from parity import RANKS, assert_near
from paths import TESTS
from regression import ADAMW, DECAY, Model, config, earlier_loop, make_accelerator, rows
from under_run_trainer import _as_in_a_new_process  # noqa: F401

EARLIER_RUNS = TESTS / "earlier_runs"
#: A round one makes masters that lie halfway between two bf16 values, where roundings differ.
RATE = 0.0173
#: A plain model's gradients add up in fp32.
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
both_precisions = pytest.mark.parametrize("precision", ["no", "bf16"])


def assert_same_masters(model, plain, tolerance=2e-5):
    for ours, (name, expected) in zip(model.parameters(), plain.named_parameters(), strict=True):
        assert_near(safe_get_full_fp32_param(ours), expected, name, tolerance)


class Loop:
    """SGD, since Adam would hide a gradient of the wrong size. Subclasses have other habits."""

    def __init__(self, settings, precision="no", steps=2):
        self.accelerator = make_accelerator(
            settings, mixed_precision=precision, gradient_accumulation_steps=steps
        )
        self.log, self.is_plain = [], settings is None
        self.prepare(Model(), DataLoader(rows(), 2))
        assert isinstance(self.model, offramp.Engine) != self.is_plain
        self.module = self.accelerator.unwrap_model(self.model)
        for at, batch in enumerate(batch for _ in range(2) for batch in self.loader):
            self.at = at
            with self.accelerator.accumulate(self.model):
                self.backward(batch)
                if self.accelerator.sync_gradients:
                    self.clip()
                self.step()
                self.optimizer.zero_grad()
            self.log += self.scheduler.get_last_lr()

    def prepare(self, model, loader):
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            model, optimizer, loader, ExponentialLR(optimizer, 0.9)
        )

    def loss(self, batch):
        self.log.append((loss := self.model(**batch)["loss"]).item())
        return loss

    def backward(self, batch):
        self.accelerator.backward(self.loss(batch))

    def clip(self, limit=math.inf, parameters=None, norm_type=2):
        parameters = parameters or self.model.parameters()
        self.log.append(self.accelerator.clip_grad_norm_(parameters, limit, norm_type).item())

    def step(self):
        self.optimizer.step()
        self.scheduler.step()


class Clips(Loop):
    def clip(self):
        super().clip(0.05)
        super().clip()


class NeverClips(Loop):
    def clip(self):
        pass


class ClipsASubset(Loop):
    def clip(self):
        super().clip(0.05, self.module.last.parameters())
        super().clip()


class ClipsTheLargestValue(Loop):
    def clip(self):
        super().clip(0.05, norm_type=math.inf)


class ClipsByValue(Loop):
    def clip(self):
        self.accelerator.clip_grad_value_(self.model.parameters(), 0.125)
        super().clip()


class MasksBetweenTwoBackwards(Loop):
    def backward(self, batch):
        super().backward(batch)
        self.module.first.weight.grad[:5] = 0
        super().backward(batch | {"labels": -batch["labels"]})


class SkipsAStep(Loop):
    def step(self):
        if self.at != 3:
            super().step()


class DiscardsABackward(Loop):
    def backward(self, batch):
        super().backward(batch)
        if self.at == 2:
            self.model.zero_grad()


class HasOtherBackwards(Loop):
    def backward(self, batch):
        self.loss(batch).backward()
        self.accelerator.backward(self.loss(batch), gradient=torch.tensor(0.5))


class PreparesItsSchedulerLater(Loop):
    def prepare(self, model, loader):
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)
        self.scheduler = self.accelerator.prepare(ExponentialLR(self.optimizer, 0.9))


class HasTwoModels(Loop):
    def prepare(self, model, loader):
        optimizer, other = torch.optim.SGD(model.parameters(), RATE), Model(phase=3)
        things = other, torch.optim.SGD(other.parameters(), 0.01), model, optimizer, loader
        *prepared, self.scheduler = self.accelerator.prepare(*things, ExponentialLR(optimizer, 0.9))
        self.other, self.others, self.model, self.optimizer, self.loader = prepared

    def loss(self, batch):
        return super().loss(batch) * self.other(**batch)["loss"] / 8

    def step(self):
        super().step()
        if self.at % 4 == 3:
            self.others.step()
            self.others.zero_grad()
            self.log.append(self.other(**next(iter(self.loader)))["loss"].item())


def assert_same(ours, plain, tolerance=2e-5):
    assert ours.log == pytest.approx(plain.log, rel=tolerance)
    assert_same_masters(ours.module, plain.module, tolerance)


@both_precisions
@pytest.mark.parametrize("habit", Loop.__subclasses__())
def test_a_habit_trains_as_without_offramp(habit, precision):
    # These go through `p.grad`, which has its weight's dtype.
    reads = habit in (ClipsASubset, ClipsTheLargestValue, ClipsByValue, MasksBetweenTwoBackwards)
    tolerance = 2**-7 if reads and precision == "bf16" else 2e-5
    assert_same(habit(config(**IN_FP32), precision), habit(None, precision), tolerance)


def test_clipping_all_parameters_copies_no_gradient(monkeypatch):
    monkeypatch.setattr(HostGradient, "read", None)
    assert Clips(config(3)).log[3:5] == [pytest.approx(Clips(None).log[3]), pytest.approx(0.05)]


def test_the_config_applies_where_the_script_is_silent():
    class Expected(Loop):
        def clip(self):
            self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)

    ours = NeverClips(config(gradient_clipping=0.5, gradient_accumulation_steps=2), steps=1)
    assert_same(ours, Expected(None))


def test_a_step_with_an_overflow_is_skipped_with_its_scheduler():
    class Overflows(Loop):
        def loss(self, batch):
            return super().loss(batch) * (math.inf if self.at == 3 else 1)

        def step(self):
            super().step()
            assert self.accelerator.optimizer_step_was_skipped == (self.at == 3)

    ours, plain = Overflows(config()), Loop(None)
    rates = [loop.scheduler.get_last_lr()[0] for loop in (ours, plain)]
    assert rates[0] == pytest.approx(rates[1] / 0.9**RANKS)
    assert ours.model.skipped_steps == 1


class Dummies(Loop):
    """The plain twin makes for itself what the config's sections stand for."""

    def prepare(self, model, loader):
        groups = [
            {"params": model.first.parameters(), "lr": 0},
            {"params": model.last.parameters()},
        ]
        options = {"lr": 0.02, "weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}
        optimizer = (torch.optim.AdamW if self.is_plain else DummyOptim)(groups, **options)
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            model, optimizer, loader, self.schedule(optimizer)
        )

    def schedule(self, optimizer):
        if self.is_plain:
            return WarmupDecayLR(optimizer, 5, 0, None, 3)
        return DummyScheduler(optimizer, 5 * RANKS, 3)

    def step(self):
        self.optimizer.step()
        if self.accelerator.sync_gradients:
            self.scheduler.step()


@both_precisions
def test_the_dummies_arguments_fill_a_silent_config(precision):
    settings = config(optimizer={"type": "AdamW"}, scheduler=DECAY | {"params": {}}, **IN_FP32)
    assert_same(Dummies(settings, precision), Dummies(None, precision))


@pytest.mark.parametrize("kind", [ExponentialLR, ReduceLROnPlateau])
def test_a_scheduler_from_a_callable_moves_where_the_script_steps_it(kind):
    options, metric = ({"gamma": 0.5}, ()) if kind is ExponentialLR else ({"patience": 0}, (1,))

    class Seldom(Dummies):
        def schedule(self, optimizer):
            if self.is_plain:
                self.bare = kind(optimizer, **options)
                return self.bare
            return DummyScheduler(optimizer, lr_scheduler_callable=lambda o: kind(o, **options))

        def step(self):
            self.optimizer.step()
            if self.at in (3, 8):
                (self.bare if self.is_plain else self.scheduler).step(*metric)

    ours = Seldom(config(optimizer=ADAMW))
    assert_same(ours, Seldom(None))
    assert ours.log[-1] < 0.02


@pytest.mark.parametrize(
    ("habit", "extra", "precision", "message"),
    [
        (Clips, {"gradient_clipping": 1.0}, "no", "is 1.0, but the script clips at 0.05"),
        (Clips, {"gradient_clipping": 0}, "no", "is 0.0, but the script clips at 0.05"),
        (Loop, {"gradient_accumulation_steps": 1}, "no", "the script accumulates 2 batches"),
        (Loop, {"train_micro_batch_size_per_gpu": 16}, "no", "the script has batches of 2"),
        (Loop, {"bf16": {"enabled": False}}, "bf16", "the script asks for bf16"),
        (Dummies, {"optimizer": ADAMW | {"params": {"eps": 1e-8}}}, "no", "eps is 1e-08"),
        (Dummies, {"scheduler": DECAY | {"params": {"warmup_num_steps": 9}}}, "no", "gives 3"),
        (Dummies, {"scheduler": DECAY | {"params": {"warmup_max_lr": 0.02}}}, "no", "0.0, 0.02"),
        (Dummies, {"scheduler": {"type": "LRRangeTest"}}, "no", "asks for a warm-up"),
    ],
)
def test_a_contradiction_is_refused(habit, extra, precision, message):
    sections = {"optimizer": ADAMW, "scheduler": DECAY} if habit is Dummies else {}
    with pytest.raises(ValueError, match=message):
        habit(config(**sections | extra), precision)


def test_the_plugin_s_arguments_fill_its_config_and_may_not_contradict_it():
    assert DeepSpeedPlugin(config(), gradient_clipping=0.3).get_value("gradient_clipping") == 0.3
    with pytest.raises(ValueError, match=r"gives the plugin 0\.3"):
        DeepSpeedPlugin(config(gradient_clipping=1.0), gradient_clipping=0.3)


def test_optimizers_that_would_not_be_stepped_are_refused():
    accelerator, model = make_accelerator(config()), Model()
    first, last = (torch.optim.SGD(part.parameters(), 0.1) for part in model.children())
    with pytest.raises(ValueError, match="a model has one optimizer"):
        accelerator.prepare(model, first, last, DataLoader(rows(), 2))
    accelerator.prepare(model, DataLoader(rows(), 2))
    with pytest.raises(ValueError, match="prepared apart"):
        accelerator.prepare(first)
    accelerator.prepare(torch.optim.SGD((other := Model()).parameters(), 0.1))
    with pytest.raises(ValueError, match="prepared apart"):
        accelerator.prepare(other)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_floats_are_rounded_only_where_they_meet_a_weight(precision):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList([torch.nn.BatchNorm1d(7), torch.nn.LayerNorm(7)])
            self.mixing, self.head = torch.nn.Parameter(torch.eye(7)), torch.nn.Linear(7, 1)

        def forward(self, features, year):
            return self.blocks[1](self.blocks[0](features)) @ self.mixing, year

    accelerator, module = make_accelerator(config(), mixed_precision=precision), Normed()
    batch = next(iter(loader := DataLoader(rows(), 4)))["features"], torch.tensor(2019.25)
    expected = module.head(module(*batch)[0])
    model, *_ = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.1), loader)
    hidden, year = model(*batch)
    assert (hidden.dtype, year.item()) == (torch.float32, 2019.25)
    assert_near(module.head(hidden), expected, "the head's output", 2**-6)


@pytest.mark.parametrize("maker", ["offramp", "deepspeed"])
def test_an_earlier_run_goes_on_as_it_would_have(maker):
    expected = json.loads((EARLIER_RUNS / maker / "ends.json").read_text())["accelerate"]
    found = earlier_loop(EARLIER_RUNS / maker / "accelerate", resumes=True)
    assert found == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("then", ["scheduler", "save"])
def test_a_script_that_never_steps_is_told_so(then, folder):
    class NeverSteps(Loop):
        def step(self):
            self.optimizer.zero_grad = lambda: None
            self.scheduler.step() if then == "scheduler" else self.accelerator.save_state(folder)

    with pytest.raises(RuntimeError, match=r"2 accumulation windows and no optimizer\.step"):
        NeverSteps(config())
