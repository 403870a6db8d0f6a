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

ALWAYS = ["bert", "deepseek_v4", "gemma3", "llava", "qwen3_moe", "wav2vec2"]
#: Each size that a config may have, by a part of its name. The first that fits counts.
SIZES = {
    "vocab_size": 64,
    "num_key_value_heads": 2,
    "attention_heads": 2,
    "num_heads": 2,
    "n_head": 2,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "d_ff": 32,
    "hidden_size": 32,
    "d_model": 32,
    "n_embd": 32,
    "embed_dim": 32,
    "lora_rank": 16,
    "num_experts_per_tok": 2,
    "experts": 8,
    "max_position_embeddings": 64,
}
MOST_PARAMETERS = 8_000_000


def shrunk(settings):
    small = {}
    for key, value in settings.items():
        if not isinstance(key, str):
            return settings
        size = next((size for part, size in SIZES.items() if part in key), None)
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int and key.endswith(("_token_id", "_token_index")):
            value %= SIZES["vocab_size"]
        elif type(value) is int and key.endswith(("_layers", "n_layer", "depth")):
            value = value if key == "num_feat_extract_layers" else min(value, 4)
        elif key.endswith(("layer_types", "compress_ratios")) and isinstance(value, list):
            value = value[:4]
        elif key == "conv_dim":
            value = [8] * len(value)
        elif type(value) is int and size:
            value = min(value, size)
        small[key] = value
    return small


def class_of(name):
    for mapping in ("IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", ""):
        names = getattr(modeling_auto, f"MODEL{mapping and '_FOR_'}{mapping}_MAPPING_NAMES")
        if name in names:
            found = names[name]
            return getattr(transformers, found if isinstance(found, str) else found[0])
    return None


def built(kind, shape):
    torch.manual_seed(0)
    return kind._from_config(type(shape).from_dict(shape.to_dict()))


def plain_run(name, folder):
    """Its class and config, and what they give. The saved model lacks a weight and has a stray."""
    kind, default = class_of(name), transformers.AutoConfig.for_model(name)
    shape = type(default).from_dict(shrunk(default.to_dict()))
    with torch.device("meta"):
        if sum(p.numel() for p in built(kind, shape).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is not tiny")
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
