"""QLoRA on a GPU that is smaller than the 4-bit model. It runs under `offramp exec`.

The run that does not offload comes first, and has a larger card.
"""

import pytest
import torch
import transformers

pytest.importorskip("bitsandbytes")
pytest.importorskip("peft")

import peft

import four_bit_kernels
from conftest import resize_card, simulated_card
from offramp._base.heap import collect_dropped_engines
from under_run_trainer import (
    AUTO,
    _as_in_a_new_process,  # noqa: F401
    ds_config,
    forget_the_last_run,
    logged,
    sentences,
)

pytestmark = pytest.mark.usefixtures("small_card")

#: A real card needs room for its libraries, and is fast enough for larger layers.
WIDTH, DEPTH, CARD_MIB = (256, 40, 12) if simulated_card else (1024, 48, 192)
STEPS = {
    "bf16": True,
    "per_device_train_batch_size": 1,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
four_bit_kernels.install()


def four_bits(is_nested):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=is_nested,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": DEPTH}
    shape = transformers.LlamaConfig(vocab_size=64, num_attention_heads=WIDTH // 64, **shape)
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def train(source, folder, config, checkpointing, **options):
    """A user's script. It gives its logs, and the engine's `stats()`."""
    forget_the_last_run()
    arguments = transformers.TrainingArguments(str(folder), deepspeed=config, **STEPS)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(source, attn_implementation="eager", **options)  # It repeats bit for bit.
    model = peft.prepare_model_for_kbit_training(model, checkpointing)
    transformers.set_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    trainer = transformers.Trainer(model, arguments, train_dataset=sentences(2, 0))
    trainer.train()
    return logged(trainer), trainer.model_wrapped.stats()


def train_on_a_card_of(mebibytes, source, folder, tier, checkpointing, **options):
    forget_the_last_run()
    collect_dropped_engines()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resize_card(mebibytes)
    offload = {"device": tier, "nvme_path": str(folder / "swap")}
    config = AUTO | {"zero_optimization": {"stage": 3, "offload_param": offload}}
    return train(source, folder, config, checkpointing, **options)


@pytest.mark.parametrize(
    ("is_stored_quantized", "is_nested", "checkpointing", "tier", "device_map"),
    [
        (True, True, True, "nvme", "auto"),
        (True, False, False, "cpu", {"": 0}),
        (False, True, False, "nvme", None),
        (False, False, True, "cpu", "cuda"),
    ],
    ids=str,
)
def test_qlora_trains_a_model_larger_than_the_card_as_a_large_card_does(
    is_stored_quantized, is_nested, checkpointing, tier, device_map, base, folder
):
    options = {"quantization_config": four_bits(is_nested)}
    codes_bytes = 5 * DEPTH * WIDTH**2
    resize_card(4096)
    if is_stored_quantized:
        load = transformers.AutoModelForCausalLM.from_pretrained
        load(base, **options).save_pretrained(base := folder / "codes")
        options = {}
    expected, _ = train(base, folder, ds_config(folder, 2), checkpointing, **options)
    assert torch.cuda.max_memory_allocated() > codes_bytes > CARD_MIB << 20

    options["device_map"] = device_map
    logs, stats = train_on_a_card_of(CARD_MIB, base, folder, tier, checkpointing, **options)
    assert 0 < torch.cuda.max_memory_allocated() < CARD_MIB << 20
    assert stats["upload_bytes"] > 2 * codes_bytes
    assert stats["cache_prefetches"] > 0
    if is_stored_quantized:
        assert stats["disk_bytes"] < codes_bytes // 2
    assert min(expected["grad_norm"]) > 0
    assert logs == expected


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
def test_peft_prepares_an_embedding_whose_cast_would_not_fit_the_card(tier, folder):
    card_mib = 8 * CARD_MIB
    words = (card_mib << 20) // (5 * WIDTH)
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    shape = transformers.LlamaConfig(vocab_size=words, num_attention_heads=4, **shape)
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    model.save_pretrained(base := folder / "base")
    options = {"quantization_config": four_bits(True)}
    resize_card(4096)
    expected, _ = train(base, folder, ds_config(folder, 2), True, **options)
    logs, stats = train_on_a_card_of(card_mib, base, folder, tier, True, **options)
    assert logs == expected
    assert tier == "cpu" or stats["in_place_bytes"] >= 4 * words * WIDTH


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_loads_and_adapts_a_4_bit_model_by_itself(kind, folder):
    trl = pytest.importorskip("trl")
    import datasets

    from trl_jobs import TRL, assert_streams, tiny_llama

    def run(stage):
        forget_the_last_run()
        options = {"quantization_config": four_bits(True), "attn_implementation": "eager"}
        arguments = getattr(trl, f"{kind}Config")(
            str(folder), deepspeed=ds_config(folder, stage), model_init_kwargs=options, **STEPS
        )
        transformers.set_seed(0)
        trainer = getattr(trl, f"{kind}Trainer")(
            model=source,
            args=arguments,
            train_dataset=datasets.Dataset.from_dict(TRL[kind][0]),
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
        return trainer

    source = tiny_llama(folder)
    resize_card(4096)
    resident, streamed = run(2), run(3)
    assert_streams(streamed.model_wrapped)
    assert min(logged(resident)["grad_norm"]) > 0
    assert logged(streamed) == logged(resident)


def test_a_device_map_is_still_refused_for_any_other_model(base, folder):
    arguments = transformers.TrainingArguments(str(folder), deepspeed=ds_config(folder, 3))
    with pytest.raises(ValueError, match="not compatible with passing a `device_map`"):
        transformers.AutoModelForCausalLM.from_pretrained(base, device_map="auto")
    assert arguments.deepspeed
