"""Any architecture of Transformers, with a config that is shrunk by the names of its keys."""

import torch
import transformers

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


def built(kind, shape):
    torch.manual_seed(0)
    return kind._from_config(type(shape).from_dict(shape.to_dict()))


def tiny_shape(name, kind, settings=()):
    default = transformers.AutoConfig.for_model(name)
    shape = type(default).from_dict(shrunk(default.to_dict()) | dict(settings))
    with torch.device("meta"):
        if sum(p.numel() for p in built(kind, shape).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is not tiny")
    return shape
