"""Small Hugging Face models, streamed through the smallest cache."""

import pytest
import torch
import transformers

import offramp
from parity import Twins, assert_same_bits, config, run_script, state_of
from test_stage3 import stage3

SPECIAL = {"vocab_size": 61, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **SPECIAL}
DECODER = {"intermediate_size": 24, "num_key_value_heads": 1, **SMALL}
NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}
MODELS = {
    "gpt2": ("AutoModelForCausalLM", SMALL | NO_DROPOUT["gpt2"] | {"n_positions": 32}),
    "llama": ("AutoModelForCausalLM", DECODER),
    "mixtral": ("AutoModelForCausalLM", DECODER | {"num_local_experts": 4}),
    "bert": ("AutoModelForMaskedLM", SMALL | NO_DROPOUT["bert"] | {"intermediate_size": 24}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        SMALL
        | {
            "d_kv": 8,
            "d_ff": 24,
            "num_decoder_layers": 2,
            "dropout_rate": 0,
            "decoder_start_token_id": 0,
        },
    ),
}


def build(name):
    torch.manual_seed(0)
    kind, shape = MODELS[name]
    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **shape))


def tokens(seed):
    return (torch.arange(20).view(2, 10) * (seed + 2)) % 58 + 3


def language_loss(model, seed):
    return model(input_ids=tokens(seed), labels=tokens(seed)).loss


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_and_generates_between_steps(name, checkpointing, device):
    twins = Twins(build(name), **stage3())
    for model in twins.both if checkpointing else ():
        model.gradient_checkpointing_enable()
    for seed in range(3):
        twins.train(1, language_loss, seed)
        if name != "bert":
            assert_same_bits(
                *(model.eval().generate(tokens(seed), max_new_tokens=4) for model in twins.both)
            )
        for model in twins.both:
            model.train()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_built_loaded_and_saved_through_the_shelf_is_the_plain_one(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr(offramp._gate.shelf, "_AT_HAND_BYTES", 0)
    settings, plain = config(**stage3(tmp_path)), build(name)
    plain.save_pretrained(tmp_path / "plain")
    with offramp.zero.Init(config_dict_or_path=settings):
        models = [build(name), type(plain).from_pretrained(tmp_path / "plain")]
    assert all(offramp._gate.shelf.is_shelved(p) for model in models for p in model.parameters())

    results = []
    for model in (plain, *models):
        engine, *_ = offramp.initialize(model=model, config=settings)
        engine.backward(language_loss(engine, 0))
        engine.step()
        results.append(state_of(engine))
        assert_same_bits(results[-1], results[0])
    model.save_pretrained(tmp_path / "tuned")
    assert_same_bits(
        type(plain).from_pretrained(tmp_path / "tuned").state_dict(), plain.state_dict()
    )


def test_a_model_is_never_whole_in_ram(tmp_path):
    script = """
        import copy, resource, torch, offramp, parity, test_stage3
        from torch import nn

        def peak_bytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        def train(layers):
            section = {"host_memory": "32MiB", "device_memory": "16MiB"}
            settings = parity.config(**test_stage3.stage3(sys.argv[1], **section))
            with offramp.zero.Init(config_dict_or_path=settings):
                first = nn.Linear(1024, 1024)
                model = nn.Sequential(*(copy.deepcopy(first) for _ in range(layers)))
            engine, *_ = offramp.initialize(model=model, config=settings)
            engine.backward(engine(torch.ones(1, 1024)).sum())
            engine.step()
            engine.synchronize()

        train(1)
        before = peak_bytes()
        train(128)
        assert peak_bytes() - before < 384 << 20, peak_bytes() - before  # Of 512 MiB of weights.
    """
    run_script(script, tmp_path)
