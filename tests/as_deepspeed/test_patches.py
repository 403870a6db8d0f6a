"""A library that is not as a patch assumes is refused, with its version."""

import importlib
import sys
import types

import pytest
import torch

from offramp._patches import pytorch
from offramp._patches.libraries import adjustment
from offramp._patches.lightning import lead_to_our_strategy
from parity import run_script

MAPPING = "map_pytorch_optim_to_deepspeed"
MODELS = "transformers.modeling_utils"
LIGHTNING = "lightning.pytorch.strategies.deepspeed"


def changed(renamed=None):
    pass


@pytest.mark.parametrize(
    ("module", "path", "replacement", "cause"),
    [
        ("accelerate.accelerator", MAPPING, None, f"{MAPPING} to exist"),
        ("accelerate.accelerator", MAPPING, changed, "to take 'optimizer'"),
        ("accelerate.accelerator", "Accelerator._prepare_deepspeed", changed, f"use '{MAPPING}'"),
        ("transformers.trainer", "Trainer._load_optimizer_and_scheduler", None, "to exist"),
        ("accelerate.accelerator", "Accelerator.clip_grad_norm_", changed, "take 'parameters'"),
        ("transformers.trainer", "Trainer._prepare_for_training", changed, "take 'max_steps'"),
        ("transformers.trainer_utils", "get_last_checkpoint", changed, "take 'folder'"),
        (MODELS, "get_hf_quantizer", changed, "take 'device_map'"),
        ("lightning.fabric.strategies.deepspeed", "DeepSpeedStrategy", None, "to exist"),
    ],
)
def test_another_library(module, path, replacement, cause, monkeypatch):
    loaded, library = importlib.import_module(module), module.partition(".")[0]
    # Accelerate has it only where it has found DeepSpeed.
    monkeypatch.setattr(f"accelerate.accelerator.{MAPPING}", lambda optimizer: None, raising=False)
    monkeypatch.setattr(f"{module}.{path}", replacement)
    # The patches before the one that fails would stay in this process.
    monkeypatch.setattr("offramp._patches.checked.setattr", lambda *_: None, raising=False)
    with pytest.raises(
        RuntimeError, match=f"{library} {sys.modules[library].__version__}.*{cause}"
    ):
        adjustment(module)(loaded)


def test_lightning_s_strategy_is_checked_only_if_it_is_used():
    strategies = types.ModuleType(LIGHTNING)
    strategies.DeepSpeedStrategy = type("Old", (), {"__init__": changed, "__module__": LIGHTNING})
    lead_to_our_strategy(strategies)
    with pytest.raises(RuntimeError, match=r"lightning \d.*to use 'config'"):
        strategies.DeepSpeedStrategy()


@pytest.mark.parametrize(
    ("path", "patch"),
    [
        ("torch.nn.Module._apply", lambda: pytorch.before_conversions(changed)),
        ("torch.cuda.set_stream", lambda: pytorch.before_stream_changes(changed)),
        (
            "torch.autograd.graph.disable_saved_tensors_hooks",
            pytorch.let_transforms_suspend.__wrapped__,
        ),
    ],
)
def test_pytorch(path, patch, monkeypatch):
    monkeypatch.setattr(path, changed)
    with pytest.raises(RuntimeError, match="cannot work with torch") as raised:
        patch()
    assert torch.__version__ in str(raised.value)


def test_a_conversion_is_seen_at_each_module_before_it_changes_anything():
    run_script("""
        import torch
        from offramp._patches.pytorch import before_conversions

        model, seen = torch.nn.Sequential(torch.nn.Linear(1, 1)), []
        before_conversions(lambda module, _: seen.append((module, model[0].weight.dtype)))
        model.double()
        assert seen == [(model, torch.float32), (model[0], torch.float32)]
        assert model[0].weight.dtype == torch.float64
    """)
