"""TRL's trainers on a tiny Llama, with offload and without."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

import offramp
from parity import RANK, RANKS
from under_run_trainer import ds_config, forget_the_last_run, logged, wait_for_rank_0

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def tiny_llama(folder, width=64, depth=2):
    """Wide enough for blocks of 64 quantized weights."""
    if RANK == 0:
        torch.manual_seed(0)
        shape = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
        special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
        config = transformers.LlamaConfig(
            vocab_size=len(WORDS), num_hidden_layers=depth, **shape, **special
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ).save_pretrained(folder / "tiny")
    wait_for_rank_0()
    return str(folder / "tiny")


def texts(seed, length):
    rows = torch.randint(
        2, len(WORDS), (12 * RANKS, length), generator=torch.Generator().manual_seed(seed)
    )
    return [
        "".join(f"{WORDS[at]} " for at in row[: 2 + number % length])
        for number, row in enumerate(rows)
    ]


def share_of_vowels(completions, **_):
    return [sum(map(text.count, "aei")) / (1 + len(text)) for text in completions]


PROMPTS = {"prompt": texts(0, 3)}
GENERATING = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
#: Each trainer's data, and its own options.
TRL = {
    "SFT": (PROMPTS | {"completion": texts(1, 6)}, {}),
    "DPO": (PROMPTS | {"chosen": texts(1, 6), "rejected": texts(2, 5)}, {}),
    "KTO": (PROMPTS | {"completion": texts(1, 6), "label": [True, False] * 6 * RANKS}, {}),
    "GRPO": (PROMPTS, GENERATING),
    "RLOO": (PROMPTS, GENERATING),
}


def make_trl(kind, source, output, load_model=None, **options):
    forget_the_last_run()
    data, own_options = TRL[kind]
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = getattr(trl, f"{kind}Config")(str(output), **defaults | own_options | options)
    load, extra = transformers.AutoModelForCausalLM.from_pretrained, {}
    if kind == "DPO":
        extra["ref_model"] = load(source)
    if own_options is GENERATING:
        extra["reward_funcs"] = share_of_vowels
    transformers.set_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model=(load_model or load)(source),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
        **extra,
    )


def assert_streams(engine):
    assert isinstance(engine, offramp.Engine)
    assert engine.stats()["upload_bytes"] > 2 * sum(p.nbytes for p in engine.parameters())


def assert_trl_matches(kind, source, folder, **options):
    # The CPU would draw other random numbers.
    plain = make_trl(kind, source, folder, **options if TRL[kind][1] is GENERATING else {})
    plain.train()
    ours = make_trl(kind, source, folder, deepspeed=ds_config(folder, 3, "nvme"), **options)
    ours.train()
    assert_streams(ours.model_wrapped)
    if kind != "SFT":
        assert_streams(ours.ref_model)
    assert min(logged(plain)["grad_norm"]) > 0
    for key in ("loss", "grad_norm"):
        assert logged(ours)[key] == pytest.approx(logged(plain)[key], rel=2e-5, abs=1e-6), key
