"""In stage 3, Transformers gives the model that it gives without a config. test_trainers.py
launches this file. OFFRAMP_LONG=1 takes every architecture that can be built tiny."""

import contextlib
import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.models.auto import modeling_auto

from marks import IS_LONG
from offramp._gate.shelf import is_shelved
from parity import assert_same_bits
from tiny_architectures import built, tiny_shape

ALWAYS = ["bert", "deepseek_v4", "gemma3", "llava", "qwen3_moe", "wav2vec2"]


def class_of(name):
    for mapping in ("IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", ""):
        names = getattr(modeling_auto, f"MODEL{mapping and '_FOR_'}{mapping}_MAPPING_NAMES")
        if name in names:
            found = names[name]
            return getattr(transformers, found if isinstance(found, str) else found[0])
    return None


def plain_run(name, folder):
    """Its class and config, and what they give. The saved model lacks a weight and has a stray."""
    shape = tiny_shape(name, kind := class_of(name))
    fresh = values_of(model := built(kind, shape))
    for parameter in model.parameters():  # Or a norm that is not loaded would look right.
        if parameter.is_floating_point():
            parameter.data.normal_()
    model.save_pretrained(folder / "base")
    tensors = safetensors.torch.load_file(path := folder / "base/model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()} | {"stray": torch.ones(1)}
    del tensors[min(tensors, key=lambda key: (key == "stray", "norm" not in key.lower(), key))]
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return kind, shape, fresh, loaded_and_saved(kind, folder, "plain")[1:]


def values_of(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: tensor.detach().clone() for name, tensor in named}


def loaded_and_saved(kind, folder, output):
    torch.manual_seed(0)
    model, report = kind.from_pretrained(folder / "base", output_loading_info=True)
    outline = [(name, p.requires_grad) for name, p in model.named_parameters()]
    values = values_of(model)
    model.save_pretrained(folder / output)
    tensors = safetensors.torch.load_file(folder / output / "model.safetensors")
    settings = json.loads((folder / output / "config.json").read_text())
    return model, (outline, report, settings), values, tensors


@contextlib.contextmanager
def in_stage_3(folder):
    offload = {"device": "nvme", "nvme_path": str(folder / "swap")}
    held = HfDeepSpeedConfig({"zero_optimization": {"stage": 3, "offload_param": offload}})
    try:
        yield held
    finally:
        unset_hf_deepspeed_config()


@pytest.mark.parametrize("name", sorted(modeling_auto.MODEL_MAPPING_NAMES) if IS_LONG else ALWAYS)
def test_values_names_report_and_saved_names_are_those_of_a_plain_run(name, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp._gate.shelf._AT_HAND_BYTES", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # So that memory which nobody has initialized is NaN in both runs.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        try:
            kind, shape, fresh, (facts, *tensors) = plain_run(name, tmp_path)
        except Exception as cause:
            if name in ALWAYS:
                raise
            pytest.skip(f"Transformers alone cannot build it tiny: {type(cause).__name__}")
        with in_stage_3(tmp_path):
            assert_same_bits(values_of(built(kind, shape)), fresh)
            model, our_facts, *ours = loaded_and_saved(kind, tmp_path, "ours")
    finally:
        torch.use_deterministic_algorithms(False)
    assert any(map(is_shelved, model.parameters()))
    assert our_facts == facts
    assert "stray" in facts[1]["unexpected_keys"]
    assert_same_bits(ours, tensors)
