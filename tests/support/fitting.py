"""Small language models, and a plan that takes every measure for them. `fitting.py SCRIPT ...` runs
a script under that plan."""

import copy
import runpy
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers

import offramp
from offramp._passes import fit, needs
from offramp._passes.chunks import Chunks
from parity import RANK, config

WORDS, LENGTH = 97, 43
SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": WORDS, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
SHAPES = {
    "llama": {"mlp_bias": True},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 0.3},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.4},
    "phi": {},  # Its head has a bias.
    "phi3": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
STREAMED = {"stage": 3, "offload_param": {"device": "cpu"}}


def language_model(kind="llama", **settings):
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    shape = transformers.AutoConfig.for_model(kind, **SIZES | tokens | SHAPES[kind] | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(shape).train()


def with_adapters(model, **settings):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "up_proj", "down_proj", "lm_head"]
    own = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, own)


def batch(seed=0, length=LENGTH, sequences=2, words=WORDS):
    draw = torch.Generator().manual_seed(seed + 1000 * RANK)
    ids = torch.randint(1, words, (sequences, length), generator=draw).cuda()
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def start(model, dtype=torch.float32, is_streamed=True, section=None, **settings):
    section = {"fit_activations": True} | (section or {})
    if is_streamed:
        section["device_memory"], settings["zero_optimization"] = 1 << 16, STREAMED
    settings = config(dtype, offramp=section, **settings)
    return offramp.initialize(model=copy.deepcopy(model), config=settings)[0]


def every_measure(least_length=0, **changes):
    """For batches of that length or more. A chunk has eight tokens. All get the `changes`."""

    def choose(model, batch):
        choice = needs.choose(model, batch)
        if batch.length < least_length:
            return choice._replace(**changes)
        recomputes = batch.may_recompute and not batch.is_checkpointed
        forced = needs.Choice(True, recomputes, batch.trains, True, 1024, *choice[-2:])
        return forced._replace(**changes)

    return mock.patch.object(fit, "choose", choose)


@contextmanager
def chunked_classes():
    """Gives the names of those whose modules have run in chunks."""
    kinds, begin = set(), Chunks.__init__

    def noting(self, module, *args):
        kinds.add(type(module).__name__)
        begin(self, module, *args)

    with mock.patch.object(Chunks, "__init__", noting):
        yield kinds


if __name__ == "__main__":
    del sys.argv[0]
    with every_measure(), chunked_classes() as names:
        runpy.run_path(sys.argv[0], run_name="__main__")
    print("in chunks:", *sorted(names))
