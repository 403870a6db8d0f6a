"""The commands of the README and of the walk-through, and the samples of the training page."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from parity import assert_same_bits
from paths import ROOT

MODEL = "distilbert/distilgpt2"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def tiny(tmp_path):
    vocabulary = {word: at for at, word in enumerate(["?", "the", "a", "is", "of", "to", "in"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    shape = transformers.GPT2Config(vocab_size=7, n_embd=8, n_head=1, n_layer=2, eos_token_id=0)
    transformers.GPT2LMHeadModel(shape).save_pretrained(tmp_path / "tiny")
    return str(tmp_path / "tiny")


def paste(commands, tiny, folder):
    assert commands.count(MODEL) == 1
    (folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-ec", commands.replace(MODEL, tiny)],
        cwd=folder,
        env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def weights_in(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.state_dict()


def test_the_readme_s_commands_plan_and_train(tiny, tmp_path):
    commands = "".join(block for block in blocks("README.md", "sh") if "offramp run" in block)
    assert "tokens a second" in (output := paste(commands, tiny, tmp_path))
    assert output.count("offramp: the job took") == 2, "both runs must have had an engine"
    assert json.loads((tmp_path / "tuned/trainer_state.json").read_text())["global_step"] == 5
    before, after = weights_in(tiny), weights_in(tmp_path / "tuned")
    assert not torch.equal(before["lm_head.weight"], after["lm_head.weight"])


@pytest.mark.skipif(not os.environ.get("OFFRAMP_LONG"), reason="only in make test-long")
def test_the_walk_through_resumes_to_the_same_model_and_exports_it(tiny, tmp_path):
    session = "".join(blocks("docs/walkthrough.md", "console")).replace("\\\n", "")
    commands = "\n".join(re.findall(r"^\$ (.*)", session, re.M))
    assert "stalled" in paste(commands, tiny, tmp_path)
    tuned = weights_in(tmp_path / "tuned")
    assert_same_bits(weights_in(tmp_path / "resumed"), tuned)
    assert weights_in(tmp_path / "exported").keys() == tuned.keys()
    for name, master in load_file(tmp_path / "exported/model.safetensors").items():
        assert master.dtype == torch.float32
        torch.testing.assert_close(master, tuned[name].float(), rtol=2**-8, atol=0)


def test_the_samples_of_the_training_page_run_in_order(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = torch.arange(7).unsqueeze(0)
    batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
    plain, *with_engine, without = blocks("docs/training.md", "python")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    names = {"model": model, "batches": [batch] * 8}
    exec(plain, names)
    assert names["optimizer"].state[model.lm_head.weight]["step"] == 8
    exec("".join(with_engine), names)
    assert names["engine"].global_steps == 2
    assert weights_in("tuned").keys() == model.state_dict().keys()
    exec(*blocks("docs/turns.md", "python"), names | {"window": [batch] * 3})
    assert names["engine"].global_steps == 3
    names["engine"].destroy()
    exec(without, names)
    assert names["optimizer"].state[model.lm_head.weight]["step"] == 1
