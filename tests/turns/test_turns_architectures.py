"""Transformers' models in both orders. OFFRAMP_LONG=1 takes every causal language model that can
be built tiny, and every such vision-language model, on text."""

import copy

import peft
import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from both_orders import WINDOW, assert_usual_bits, batches
from marks import IS_LONG
from offramp._patches.transformers.trainer_turns import _tested_names
from tiny_architectures import MOST_PARAMETERS, built, shrunk, tiny_shape

CLASSES = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | {
    f"{name} with sight": kind
    for name, kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
    if kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
}
#: With a router's loss, with layers that share keys and values, and with a recurrent state.
ALWAYS = ["llama", "gpt2", "qwen3_moe", "gemma3n_text", "mamba"]
#: They change their modules in each forward, and so keep the usual order.
KEEP_STATE = {"recurrent_gemma"}
RANDOM = ("drop", "jitter", "noise")
STREAMED = {"device_memory": 1}
DEPTH = 4
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
OWN_SETTINGS = {
    "gemma3n_text": ALTERNATING
    | {
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.0] * DEPTH,
        "intermediate_size": [32] * DEPTH,
    },
    "big_bird": {"attention_type": "original_full"},
    "codegen": {"n_head": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1}},
    "dory": dict.fromkeys(["n_input_layers", "n_output_layers"], 1) | {"n_recurrent_layers": 2},
    "kolibri1_1": {"index_layers": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
} | {
    f"{name}_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    }
    for name in ("glm4v", "glm_ocr", "qwen2_5_omni", "qwen2_5_vl", "qwen2_vl")
}
#: For a second try, those of these keys that a config has.
FITTING = (
    dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups", "n_shared_experts"], 1)
    | dict.fromkeys(["num_groups", "first_k_dense_replace", "index_kv_heads"], 1)
    | dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "index_n_heads"], 2)
    | dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], 4)
    | dict.fromkeys(["rotary_dim", "n_routed_experts", "chunk_size", "mamba_chunk_size"], 8)
    | dict.fromkeys(["head_dim", "mamba_d_head", "mamba_head_dim", "qk_rope_head_dim"], 16)
    | dict.fromkeys(["lru_width", "mamba_d_state", "state_size", "index_head_dim"], 32)
    | {"mamba_d_ssm": 64, "is_decoder": True, "per_layer_config": None}
)


def without_randomness(model):
    """Turns draw other numbers."""
    for owner in (
        part for module in model.modules() for part in (module, vars(module).get("config"))
    ):
        for name, value in vars(owner).items() if owner is not None else ():
            is_rate = isinstance(owner, torch.nn.Dropout) and name == "p"
            if type(value) is float and (is_rate or any(word in name for word in RANDOM)):
                setattr(owner, name, 0.0)
    return model.train()


def with_adapters(model):
    layers = (torch.nn.Linear, transformers.Conv1D)
    names = [name for name, one in model.named_modules() if isinstance(one, layers) and "." in name]
    names = [name for name in names if not name.endswith(("out_proj", "router", "gate"))]
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=names))


def language_loss(model, batch):
    torch.default_generator.manual_seed(int(batch.sum()))  # Some routers always draw.
    return model(input_ids=batch + 3, labels=batch + 3, use_cache=False).loss


def fitted_shape(name, kind, settings):
    """For a config whose sizes depend on each other, or that has the text's inside it."""
    whole = transformers.AutoConfig.for_model(name)
    default = whole.get_text_config()
    small, depth = shrunk(default.to_dict()), getattr(default, "num_hidden_layers", None)
    for key, value in small.items():
        is_by_layer = isinstance(value, list) and len(value) == depth
        small[key] = FITTING.get(key, value[:DEPTH] if is_by_layer else value)
    shape = type(default).from_dict(small | OWN_SETTINGS.get(default.model_type, settings))
    if default is not whole and kind.config_class is type(whole):
        shape = type(whole).from_dict(shrunk(whole.to_dict()) | {"text_config": shape.to_dict()})
    with torch.device("meta"):
        if sum(p.numel() for p in built(kind, shape).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is not tiny")
    return shape


def causal_model(name, has_adapters):
    try:
        return trainable_model(name, has_adapters, tiny_shape)
    except Exception:
        return trainable_model(name, has_adapters, fitted_shape)


def trainable_model(name, has_adapters, shape_of):
    kind, name = getattr(transformers, CLASSES[name]), name.removesuffix(" with sight")
    shape = shape_of(name, kind, OWN_SETTINGS.get(name, {}))
    if hasattr(shape, "output_router_logits"):
        shape.output_router_logits = True
    model = without_randomness(built(kind, shape))
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    model = with_adapters(model) if has_adapters else model
    trial = copy.deepcopy(model)
    for batch in batches(0):
        (loss := language_loss(trial, batch)).backward()
    gradients = [p.grad for p in trial.parameters() if p.grad is not None]
    if not all(one.isfinite().all() for one in (loss, *gradients)):
        raise ValueError("it is not finite")
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("name", sorted(CLASSES) if IS_LONG else ALWAYS)
def test_a_causal_model_has_the_usual_order_s_bits(name, has_adapters, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        model = causal_model(name, has_adapters)
    except Exception as cause:
        is_usual = name.split()[0] == getattr(transformers, CLASSES[name]).config_class.model_type
        if name in ALWAYS or (CLASSES[name] in _tested_names() and is_usual and not has_adapters):
            raise
        pytest.skip(f"Transformers alone cannot train it tiny: {type(cause).__name__}")
    engine = assert_usual_bits(model, language_loss, section=STREAMED)
    assert engine.stats()["round_size"] == (1 if name in KEEP_STATE else WINDOW)


TEXT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 64}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIGHT |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
PICTURE = 60


def llava():
    shape = transformers.LlavaConfig(
        text_config=TEXT, vision_config=SIGHT, image_token_index=PICTURE, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(shape), lambda _: {
        "pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
    }


def gemma3():
    shape = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 8},
        vision_config=SIGHT,
        image_token_index=PICTURE,
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(shape), lambda tokens: {
        "pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8),
        "token_type_ids": (tokens == PICTURE).long(),
    }


def qwen2_vl():
    """It keeps the offset of its positions on a module."""
    rotary = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    shape = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rotary},
        vision_config={
            "depth": 2,
            "embed_dim": 16,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=PICTURE,
    )
    return transformers.Qwen2VLForConditionalGeneration(shape), lambda tokens: {
        "pixel_values": torch.linspace(-1, 1, 16 * 24).view(16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (tokens == PICTURE).int(),
    }


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize(("build", "size"), [(llava, WINDOW), (gemma3, WINDOW), (qwen2_vl, 1)])
def test_a_vision_language_model_with_a_picture_in_some_batches(build, size, has_adapters):
    model, picture = build()
    without_randomness(model).gradient_checkpointing_enable()

    def loss_of(engine, batch):
        tokens, more = batch[:1] + 3, {}
        if len(batch) == 1:
            tokens[0, 1:5] = PICTURE
            more = picture(tokens)
        elif build is gemma3:
            more = {"token_type_ids": torch.zeros_like(tokens)}
        return engine(input_ids=tokens, labels=tokens, use_cache=False, **more).loss

    model = with_adapters(model) if has_adapters else model
    engine = assert_usual_bits(model, loss_of, steps=3, section=STREAMED)
    assert engine.stats()["round_size"] == size
