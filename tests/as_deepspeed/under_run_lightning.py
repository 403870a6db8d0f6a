"""Lightning on Offramp and on its own strategies. test_run.py launches this file."""

import argparse

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader

import offramp
from offramp._gate.shelf import is_shelved
from offramp.lightning import OfframpStrategy
from offramp.utils import safe_get_full_optimizer_state
from parity import ADAMW, MOMENTS, RANKS, assert_near, assert_same_bits, mlp
from test_stage3 import stage3

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class Module(L.LightningModule):
    """Its sizes do not divide by the number of ranks."""

    def __init__(self, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.history = None, []

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            self.net = mlp()
            self.odd = nn.ParameterList(torch.randn(size) for size in (0, 1, 2, 3, 5, 31))
            self.was_shelved = is_shelved(self.net[0].weight)

    def loss(self, batch):
        shift = sum(p.sin().sum() for p in self.odd) / 10
        return (self.net(batch) + shift - 1).float().square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.history.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.history.append(float(nn.utils.get_total_norm([p.grad for p in self.parameters()])))

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAMW)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(optimizer, 0.25, "norm")
        optimizer.step()
        self.lr_schedulers().step()


def batches():
    """With two to a window, the last window is short."""
    return DataLoader(torch.randn(10 * RANKS, 7, generator=torch.Generator().manual_seed(1)), 2)


def make_trainer(strategy, **options):
    defaults = {
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(accelerator="cpu", devices=RANKS, strategy=strategy, **defaults | options)


def fit(strategy, module=None, checkpoint=None, **options):
    trainer = make_trainer(strategy, **options)
    trainer.fit(module or Module(), batches(), batches(), ckpt_path=checkpoint, weights_only=False)
    return trainer


def assert_matches(trainer, plain, since=0):
    ours, theirs = trainer.lightning_module, plain.lightning_module
    assert ours.history == pytest.approx(theirs.history[since:], rel=2e-5)
    assert_near(trainer.callback_metrics["loss"], plain.callback_metrics["loss"], "validation")
    for name, expected in theirs.named_parameters():
        assert_near(ours.get_parameter(name), expected, name)
        for key in MOMENTS:
            moment = safe_get_full_optimizer_state(ours.get_parameter(name), key)
            assert_near(moment, plain.optimizers[0].state[expected][key], f"{name} {key}")


@pytest.mark.parametrize("on_disk", [False, True])
def test_stage_3_with_sizes_that_do_not_divide_by_the_ranks(on_disk, folder):
    plain, trainer = fit("ddp"), fit(OfframpStrategy(stage3(folder if on_disk else None)))
    assert_matches(trainer, plain)
    assert trainer.lightning_module.was_shelved == on_disk
    norm = trainer.strategy.engine.get_global_grad_norm()
    assert norm == pytest.approx(plain.lightning_module.history[-1], rel=2e-5)
    assert norm > trainer.gradient_clip_val


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Module, {"gradient_clip_val": None}),
        (Module, {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
        (Manual, {"gradient_clip_val": None, "accumulate_grad_batches": 1}),
    ],
    ids=["unclipped", "clipped by value", "manual"],
)
def test_other_ways_to_clip_and_step(module, options):
    assert_matches(fit(OfframpStrategy(), module(), **options), fit("ddp", module(), **options))


def test_lightning_s_own_deepspeed_strategy_leads_to_offramp(folder):
    plain = fit("ddp")
    assert_matches(fit("deepspeed_stage_3_offload"), plain)
    nvme = {"offload_optimizer": True, "offload_optimizer_device": "nvme", "nvme_path": folder}
    trainer = fit(DeepSpeedStrategy(**nvme))
    assert_matches(trainer, plain)
    assert trainer.strategy.engine.stats()["disk_bytes"] > 0

    with pytest.raises(TypeError, match="cannot run Mine"):
        type("Mine", (DeepSpeedStrategy,), {})()
    with pytest.raises(TypeError, match=r"cannot run lightning\.fabric"):
        L.Fabric(strategy="deepspeed")


def test_the_optimizer_and_scheduler_of_the_config():
    class Plain(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), **ADAMW | {"lr": 0.05})
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    config = {
        "optimizer": {"type": "AdamW", "params": ADAMW | {"lr": 0.05}},
        "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.5}},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
    }

    class Silent(Module):
        def configure_optimizers(self):
            return None

    plain = fit("ddp", Plain())
    for module in (Silent(), Plain()):
        assert_matches(fit(OfframpStrategy(config), module, gradient_clip_val=None), plain)


def test_the_module_s_optimizer_fills_a_silent_section():
    section = {"type": "AdamW", "params": {"lr": "auto"}}
    assert_matches(fit(OfframpStrategy({"optimizer": section})), fit("ddp"))


def test_mixed_precision_leaves_a_batch_s_floats_whole():
    class Labelled(Module):
        def on_before_optimizer_step(self, optimizer):
            pass

        def loss(self, batch):
            return (self.net(batch).float() - batch[:, :3] - 1).square().mean() + 0 * super().loss(
                batch
            )

    ours, plain = (
        fit(strategy, Labelled(), precision="bf16-mixed", accumulate_grad_batches=5, max_steps=1)
        for strategy in (OfframpStrategy(), "ddp")
    )
    assert ours.lightning_module.history[:5] == plain.lightning_module.history[:5]


@pytest.mark.parametrize(
    ("config", "precision", "dtype"),
    [
        ({}, "bf16-mixed", torch.bfloat16),
        ({"fp16": {"loss_scale": 256}}, "16-true", torch.float16),
        ({"bf16": {"enabled": True}}, "32-true", torch.bfloat16),
    ],
    ids=str,
)
def test_16_bits_train_as_an_engine_does(config, precision, dtype):
    module = fit(OfframpStrategy(config), precision=precision, max_steps=1).lightning_module
    assert module.dtype == dtype

    twin = Module()
    twin.configure_model()
    section = {"fp16": {"enabled": True, "loss_scale": 256}}
    if dtype == torch.bfloat16:
        section = {"bf16": {"enabled": True}}
    engine, *_ = offramp.initialize(
        model=twin,
        optimizer=torch.optim.AdamW(twin.parameters(), **ADAMW),
        config=section | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5},
    )
    for batch, _ in zip(module.trainer.train_dataloader, range(2), strict=False):
        engine.backward(twin.loss(batch.to(dtype)))
        engine.step()
    assert module.trainer.strategy.engine.get_global_grad_norm() == engine.get_global_grad_norm()
    assert_same_bits(module.state_dict(), twin.state_dict())


def test_checkpoints_resume_and_evaluate(folder):
    def module():
        return Module(note=argparse.Namespace(needs="pickle"))

    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_last=True)
    whole = fit(
        OfframpStrategy(stage3(folder)), module(), enable_checkpointing=True, callbacks=saver
    )
    resumed = fit(OfframpStrategy(), module(), folder / "epoch=0.ckpt")
    assert resumed.lightning_module.history == whole.lightning_module.history[8:]
    assert_same_bits(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())

    def validate(trainer, name, model=None):
        path = name and folder / name
        return trainer.validate(model, batches(), path, verbose=False, weights_only=False)

    last = validate(whole, None, whole.lightning_module)
    assert validate(make_trainer(OfframpStrategy(stage3(folder))), "last.ckpt", module()) == last
    assert validate(whole, "epoch=0.ckpt") != last


def test_checkpoint_files_go_to_and_come_from_plain_lightning(folder):
    fit("ddp", max_epochs=1).save_checkpoint(folder / "plain.ckpt")
    trainer = fit(OfframpStrategy(stage3(folder)), checkpoint=folder / "plain.ckpt")
    assert_matches(trainer, fit("ddp"), since=8)

    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    loaded = Module.load_from_checkpoint(folder / "weights.ckpt")
    assert_same_bits(loaded.state_dict(), trainer.lightning_module.state_dict())


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"gradient_accumulation_steps": 3}, {}, "accumulate_grad_batches is 2"),
        ({"gradient_clipping": 1}, {}, "gradient_clip_val is 0.5"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-true"}, "precision is 'bf16-true'"),
        ({"gradient_accumulation_steps": 1}, {}, "accumulate_grad_batches is 2"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "bf16.enabled is false"),
        ({"optimizer": {"type": "SGD"}}, {}, "the script's is AdamW"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, {}, "params.lr is 0.5"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "its own StepLR"),
        ({}, {"precision": "64-true"}, "precision='64-true'"),
    ],
)
def test_a_config_that_contradicts_the_trainer_is_refused(config, options, message):
    with pytest.raises(ValueError, match=message):
        fit(OfframpStrategy(config), **options)
