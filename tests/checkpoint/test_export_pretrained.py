"""Exports of Hugging Face models, beside what Transformers and PEFT make of the same weights."""

import copy
import json
import shutil

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import offramp
from large_model import MIB, ram_growth
from moving_over import FIXTURES
from moving_over import make_trainer as moved_trainer
from parity import assert_near, assert_same_bits, config
from paths import TESTS
from test_stage3 import stage3
from test_transformers import DECODER, MODELS, SMALL, tokens

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "head_dim": 8}
SHAPES = MODELS | {
    "tied": ("AutoModelForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "qwen3_moe": ("AutoModelForCausalLM", DECODER | EXPERTS),
    "nomic_bert": ("AutoModelForMaskedLM", SMALL | {"intermediate_size": 24}),  # Joins q, k and v.
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": DECODER,
            "vision_config": VISION | {"num_attention_heads": 2, "patch_size": 2},
        },
    ),
    "qwen3_vl_moe": (
        "AutoModelForImageTextToText",
        {
            "text_config": DECODER | EXPERTS | {"rope_parameters": {"mrope_section": [2, 1, 1]}},
            "vision_config": VISION | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []},
        },
    ),
}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def save_base(name, folder, dtype=torch.float32, **options):
    kind, shape = SHAPES[name]
    shape = transformers.AutoConfig.for_model(name.replace("tied", "llama"), **copy.deepcopy(shape))
    getattr(transformers, kind).from_config(shape).to(dtype).save_pretrained(folder, **options)
    if name == "qwen3_vl_moe":  # Its published files have the experts transposed.
        rewrite(folder, lambda key, t: (key, t.mT.contiguous() if ".experts." in key else t))
    return lambda path=folder, **more: getattr(transformers, kind).from_pretrained(path, **more)


def rewrite(folder, change):
    tensors = dict(change(key, tensor.clone()) for key, tensor in files_of(folder).items())
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def files_of(folder):
    files = map(safetensors.torch.load_file, folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def lora(model, **options):
    """Its weights are far from those of a start, where most adapters change nothing."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | options))
    for weight in (p for p in model.parameters() if p.requires_grad):
        weight.data += torch.randn_like(weight) / 8
    return model


def save(model, folder, dtype=torch.float32, without_frozen=False, **settings):
    """Returns a plain model with the weights that were saved."""
    plain = copy.deepcopy(model.to(dtype))
    engine, *_ = offramp.initialize(model=model, config=config(dtype, **settings))
    engine.backward(sum(p.float().square().sum() for p in model.parameters() if p.requires_grad))
    engine.step()
    with torch.inference_mode():  # As from a callback of an evaluation.
        engine.save_checkpoint(folder, exclude_frozen_parameters=without_frozen)
    plain.load_state_dict(model.state_dict())
    return plain


def assert_merged(found, expected):
    """PEFT rounds a bf16 update before it adds it, so each side may be off by a rounding."""
    assert found.keys() == expected.keys()
    for key, weight in expected.items():
        assert found[key].dtype == weight.dtype
        assert_near(found[key], weight, key, max(torch.finfo(weight.dtype).eps, 2**-22))


@pytest.fixture
def export(command, tmp_path):
    def run(*options, saved=tmp_path / "saved", out=tmp_path / "out", fails=False):
        code, said = command("export", saved, out, *options)
        assert code == (2 if fails else 0), said
        return said

    return run


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixtral", torch.bfloat16),
        *((name, torch.float32) for name in ("qwen3_moe", "llava", "qwen3_vl_moe")),
    ],
)
def test_a_model_has_the_names_and_layout_that_it_came_with(name, dtype, export, tmp_path):
    load = save_base(name, tmp_path / "base", dtype)
    plain = save(load(), tmp_path / "saved", dtype, **stage3())
    shapes = {key: tensor.shape for key, tensor in files_of(tmp_path / "base").items()}
    assert shapes != {key: tensor.shape for key, tensor in plain.state_dict().items()}
    shutil.rmtree(tmp_path / "base")
    export()
    assert {key: tensor.shape for key, tensor in files_of(tmp_path / "out").items()} == shapes
    assert_same_bits(load(tmp_path / "out").state_dict(), plain.state_dict())
    export(out=tmp_path / "state.safetensors")
    assert_same_bits(
        safetensors.torch.load_file(tmp_path / "state.safetensors"), plain.state_dict()
    )


def test_the_scales_of_a_quantized_weight_are_renamed_with_it(export, tmp_path):
    load = save_base("llava", tmp_path / "base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load(quantization_config=four_bits, device_map="cpu")
    model.save_pretrained(tmp_path / "codes")
    offramp.initialize(model=model, config=config())[0].save_checkpoint(tmp_path / "saved")
    export()
    assert_same_bits(files_of(tmp_path / "out"), files_of(tmp_path / "codes"))


def test_a_conversion_that_cannot_be_followed_costs_only_the_names(export, tmp_path, monkeypatch):
    def doubled(model, state):
        return {key: tensor * 2 for key, tensor in state.items()}

    load = save_base("mixtral", tmp_path / "base")
    monkeypatch.setattr(transformers.core_model_loading, "revert_weight_conversion", doubled)
    plain = save(load(), tmp_path / "saved")
    assert "keep the names that the model has in memory" in export()
    assert_same_bits(files_of(tmp_path / "out"), plain.state_dict())


def test_the_tokenizer_the_processor_and_the_generation_config_come_along(export, tmp_path):
    def save_tokenizer(folder, words, template):
        vocabulary = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "a")
        tokenizer = tokenizers.Tokenizer(vocabulary)
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
        wrapped.chat_template = template
        wrapped.save_pretrained(folder)

    def tokenizer_in(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return len(tokenizer), tokenizer.chat_template

    model = save_base("llama", base := tmp_path / "base")()
    model.generation_config.max_new_tokens = 7
    run = tmp_path / "run"
    for step in (9, 10):
        plain = save(copy.deepcopy(model), run / f"checkpoint-{step}")
        model.lm_head.weight.data += 1
    (run / "checkpoint-11" / "global_step11").mkdir(parents=True)  # Its save was killed.
    said = export(saved=run)
    assert "checkpoint-10" in said
    assert "found no tokenizer" in said
    assert_same_bits(files_of(tmp_path / "out"), plain.state_dict())
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == 7

    save_tokenizer(base, "abc", "the base's")
    (base / "preprocessor_config.json").write_text('{"size": 4}')
    export(saved=run)
    assert tokenizer_in(tmp_path / "out") == (3, "the base's")
    save_tokenizer(run / "checkpoint-10", "abcd", {"default": "the run's", "tools": "more"})
    export(saved=run)
    assert tokenizer_in(tmp_path / "out") == (4, {"default": "the run's", "tools": "more"})
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 4}'


def test_an_adapter_is_written_once_and_named(export, tmp_path):
    load = save_base("llama", tmp_path / "base")
    plain = save(lora(load(), **ATTENTION), tmp_path / "saved")
    assert f"wrote {tmp_path}/out/adapter_model.safetensors" in export()
    assert [path.name for path in tmp_path.glob("out/*.safetensors")] == [
        "adapter_model.safetensors"
    ]
    assert_same_bits(
        peft.PeftModel.from_pretrained(load(), tmp_path / "out").state_dict(), plain.state_dict()
    )
    assert "would apply a second time" in export("--merge", fails=True)


MERGES = {
    "patterns": (
        "llama",
        ATTENTION
        | {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 9}},
    ),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embeddings": (
        "llama",
        {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]},
    ),
    "tied": ("tied", ATTENTION),
    "transposed": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_bias": True},
    ),
    "biases": ("bert", {"target_modules": ["query"], "bias": "lora_only"}),
    "experts": ("mixtral", ATTENTION | {"target_parameters": ["gate_up_proj", "down_proj"]}),
    "transposed experts": ("qwen3_vl_moe", ATTENTION | {"target_parameters": ["gate_up_proj"]}),
    "vision": ("llava", {"target_modules": ["q_proj", "patch_embedding"]}),
    "joined": ("nomic_bert", {"target_modules": ["q_proj"], "modules_to_save": ["v_proj"]}),
}


@pytest.mark.parametrize(
    ("dtype", "without_frozen"), [(torch.float32, True), (torch.bfloat16, False)]
)
@pytest.mark.parametrize("case", MERGES)
def test_a_merge_is_peft_s_and_has_the_base_s_names(case, dtype, without_frozen, export, tmp_path):
    name, options = MERGES[case]
    load = save_base(name, tmp_path / "base", dtype)
    plain = save(lora(load(), **options), tmp_path / "saved", dtype, without_frozen)
    if case == "dora":  # In bf16, PEFT rounds the update, the norm and the factor on the way.
        plain.float()
    expected = plain.merge_and_unload().to(dtype).state_dict()
    for more in ((), ("--base", tmp_path / "base")):
        export("--merge", *more)
        assert_merged(load(tmp_path / "out").state_dict(), expected)
        base, found = (files_of(tmp_path / folder) for folder in ("base", "out"))
        assert {key: t.shape for key, t in found.items()} == {
            key: t.shape for key, t in base.items()
        }


@pytest.mark.parametrize("without_frozen", [False, True])
def test_a_merge_holds_no_whole_weight(without_frozen, export, tmp_path):
    wide = {"hidden_size": 512, "intermediate_size": 32768, "num_hidden_layers": 1}
    shape = transformers.LlamaConfig(**DECODER | wide)
    transformers.LlamaForCausalLM(shape).save_pretrained(base := tmp_path / "base")
    model = lora(transformers.LlamaForCausalLM.from_pretrained(base), target_modules="all-linear")
    save(model, tmp_path / "saved", without_frozen=without_frozen)
    with ram_growth() as growth:
        export("--merge")
    assert growth[0] < 48 * MIB  # Three of its weights have 64.


def test_a_merge_keeps_the_base_s_shards_spelling_and_unused_tensors(export, tmp_path):
    load = save_base("llama", base := tmp_path / "base", max_shard_size="6KB")
    plain = save(lora(load(), **ATTENTION), tmp_path / "saved", without_frozen=True, **stage3())
    expected = plain.merge_and_unload().state_dict()
    export(out=tmp_path / "out/model.safetensors")  # An earlier export, which loaders would prefer.
    assert "model.safetensors.index.json" in export("--merge", "--dtype", "bf16")
    index, before = (
        json.loads((tmp_path / f / "model.safetensors.index.json").read_text())
        for f in ("out", "base")
    )
    assert index["weight_map"] == before["weight_map"]
    assert_merged(
        load(tmp_path / "out").state_dict(), {k: t.bfloat16() for k, t in expected.items()}
    )

    rewrite(
        base, lambda key, tensor: (key.removeprefix("model.").replace("lm_head", "unused"), tensor)
    )
    export("--merge")
    spelt = {
        key.removeprefix("model.").replace("lm_head", "unused"): t for key, t in expected.items()
    }
    assert_merged(files_of(tmp_path / "out"), spelt)


@pytest.mark.parametrize("copied", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_copies_of_tied_embeddings_are_untied(copied, export, tmp_path):
    load = save_base("tied", tmp_path / "base")
    plain = save(
        lora(load(), **ATTENTION, modules_to_save=copied), tmp_path / "saved", without_frozen=True
    )
    export("--merge")
    merged = load(tmp_path / "out")
    assert not merged.config.tie_word_embeddings
    assert_near(merged(tokens(0)).logits, plain(tokens(0)).logits, "logits")


def test_a_new_head_is_merged_with_its_config(export, tmp_path):
    save_base("llama", tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = lora(load(tmp_path / "base", num_labels=3), **ATTENTION, task_type="SEQ_CLS")
    plain = save(model, tmp_path / "saved", without_frozen=True)
    export("--merge")
    assert_merged(load(tmp_path / "out").state_dict(), plain.merge_and_unload().state_dict())


def test_a_checkpoint_s_own_frozen_weights_count_and_need_no_base(export, tmp_path):
    load = save_base("tied", base := tmp_path / "base")
    model, names = load(), files_of(base).keys()
    model.resize_token_embeddings(70, mean_resizing=False)
    plain = save(
        lora(model, **ATTENTION, init_lora_weights="pissa"), tmp_path / "saved", **stage3()
    )
    expected = plain.merge_and_unload().state_dict()
    assert 'init_lora_weights="pissa"' in export("--merge", "--base", base, fails=True)
    for _ in ("with the base", "without"):
        export("--merge")
        assert files_of(tmp_path / "out").keys() == names
        assert_merged(load(tmp_path / "out").state_dict(), expected)
        shutil.rmtree(base, ignore_errors=True)


def test_qlora_is_merged_into_the_unquantized_base(export, tmp_path):
    load = save_base("llama", tmp_path / "base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = lora(load(quantization_config=four_bits, device_map="cpu"), **ATTENTION)
    offramp.initialize(model=model, config=config())[0].save_checkpoint(tmp_path / "saved")
    export(out=tmp_path / "adapter")
    export("--merge")
    expected = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter").merge_and_unload()
    assert_merged(load(tmp_path / "out").state_dict(), expected.state_dict())
    load(quantization_config=four_bits, device_map="cpu").save_pretrained(tmp_path / "codes")
    assert "it is quantized" in export("--merge", "--base", tmp_path / "codes", fails=True)


def test_the_base_is_found_in_the_hub_s_cache(export, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--tiny"
    model = save_base("llama", repository / "snapshots" / ("a" * 40))()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    model.name_or_path = "someone/tiny"
    plain = save(lora(model, **ATTENTION), tmp_path / "saved", without_frozen=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "its base (someone/tiny) is neither" in export("--merge", fails=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    export("--merge")
    assert_merged(files_of(tmp_path / "out"), plain.merge_and_unload().state_dict())


def test_the_revision_that_was_loaded_is_the_base(export, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--tiny"
    load, _ = (save_base("llama", repository / "snapshots" / (digit * 40)) for digit in "ab")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    with offramp.zero.Init():
        model = load()
    model.name_or_path, model.config._commit_hash = "someone/tiny", None
    plain = save(lora(model, **ATTENTION), tmp_path / "saved", without_frozen=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    export("--merge")
    assert_merged(files_of(tmp_path / "out"), plain.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("name", "dtype", "edited"),
    [
        ("llama", torch.float32, "model.embed_tokens.weight"),
        ("llama", torch.float16, "model.layers.1.self_attn.q_proj.weight"),
        ("qwen3_moe", torch.bfloat16, "model.layers.1.mlp.experts.gate_up_proj"),
    ],
)
def test_a_base_with_other_values_than_were_trained_on_is_refused(
    name, dtype, edited, export, tmp_path
):
    load = save_base(name, tmp_path / "base")
    save(lora(load(), **ATTENTION), tmp_path / "saved", dtype, without_frozen=True)
    export("--merge", out=tmp_path / "unedited")
    (model := load()).get_parameter(edited).data.view(-1)[5] += 0.01
    save(lora(model, **ATTENTION), tmp_path / "saved", dtype, without_frozen=True)
    said = export("--merge", fails=True)
    assert f"{edited.removesuffix('.weight')}" in said
    assert "has other values" in said
    assert not (tmp_path / "out").exists()
    export("--merge", "--base", tmp_path / "base")


def test_an_adapter_is_exported_whole_and_never_beside_a_model(export, tmp_path):
    load = save_base("llama", tmp_path / "base")
    save(lora(load(), **ATTENTION), tmp_path / "saved", without_frozen=True)
    export("--merge")
    assert "holds a whole model" in export(fails=True)
    model = lora(load(), **ATTENTION)
    for name, p in model.named_parameters():
        p.requires_grad_("lora_B" in name)
    save(model, tmp_path / "saved", without_frozen=True)
    assert "lacks the adapter's" in export(out=tmp_path / "adapter", fails=True)


@pytest.mark.parametrize(
    ("name", "adapter", "cause"),
    [
        ("llama", peft.IA3Config(**ATTENTION, feedforward_modules=[]), "of the kind IA3"),
        (
            "llama",
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            "PROMPT_TUNING",
        ),
        (
            "llama",
            peft.LoraConfig(**ATTENTION, trainable_token_indices=[3]),
            "trainable_token_indices",
        ),
        ("llama", peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True), "use_dora on"),
        ("nomic_bert", peft.LoraConfig(**ATTENTION, use_dora=True), "use_dora on"),
        ("tied", peft.LoraConfig(target_modules=["lm_head"]), "which is tied to"),
        ("llama", None, "holds no adapter"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(name, adapter, cause, export, tmp_path):
    model = save_base(name, tmp_path / "base")()
    save(peft.get_peft_model(model, adapter) if adapter else model, tmp_path / "saved")
    assert cause in export("--merge", fails=True)
    assert not (tmp_path / "out").exists()
    export()


def test_a_wrong_or_damaged_base_is_refused_and_never_written(export, tmp_path):
    load = save_base("llama", base := tmp_path / "base")
    save(lora(load(), **ATTENTION), tmp_path / "saved", without_frozen=True)
    assert "the base's own folder" in export("--merge", out=base, fails=True)
    assert "names a file" in export("--merge", out=tmp_path / "one.safetensors", fails=True)
    assert "--base nowhere is neither" in export("--merge", "--base", "nowhere", fails=True)
    save_base("gpt2", other := tmp_path / "other")
    assert "it lacks 'model.layers.0" in export("--merge", "--base", other, fails=True)
    rewrite(base, lambda key, tensor: (key, tensor[1:] if "embed" in key else tensor))
    assert "has the shape [60, 16], and not [61, 16]" in export("--merge", fails=True)
    for length in (-1, 20, 3):
        (path := base / "model.safetensors").write_bytes(path.read_bytes()[:length])
        assert "model.safetensors: it is truncated" in export("--merge", fails=True)
    assert not (tmp_path / "out").exists()


def test_deepspeed_s_adapter_is_merged(export, tmp_path):
    saved = FIXTURES / "trainer_lora"
    moved_trainer(tmp_path, adapters=True).model.unload().save_pretrained(base := tmp_path / "base")
    assert "Name it with --base" in export("--merge", saved=saved, fails=True)
    export("--merge", "--base", base, saved=saved)
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = peft.PeftModel.from_pretrained(load(base), saved / "checkpoint-3").merge_and_unload()
    assert_merged(load(tmp_path / "out").state_dict(), expected.state_dict())


def test_the_committed_version_2_adapter_is_merged(export, tmp_path):
    """It was saved on two ranks, beside PEFT's own merge. Never save it again."""
    folder = TESTS / "checkpoint_v2"
    export("--merge", saved=folder / "lora")
    expected = safetensors.torch.load_file(folder / "lora_merged.safetensors")
    assert_merged(files_of(tmp_path / "out"), expected)


def test_a_checkpoint_without_an_origin_gets_the_original_names(export, tmp_path, monkeypatch):
    """DeepSpeed's checkpoints, and those of version 1, have only a config."""
    load = save_base("mixtral", tmp_path / "base")
    with monkeypatch.context() as patch:
        patch.setattr("offramp._checkpoint.description.describe_origin", lambda _: {})
        plain = save(load(), tmp_path / "saved")
    export()
    assert files_of(tmp_path / "out").keys() == files_of(tmp_path / "base").keys()
    assert_same_bits(load(tmp_path / "out").state_dict(), plain.state_dict())
