"""Trainer and TRL take turns with no edit, or say why not. test_trainers.py launches this file."""

import itertools
import json
import logging
from pathlib import Path

import pytest
import torch
import transformers

from parity import RANK, RANKS, assert_same_bits
from trl_jobs import make_trl, tiny_llama
from under_run_trainer import (
    CHECKPOINTING,
    REENTRANT,
    _as_in_a_new_process,  # noqa: F401
    assert_same_logs,
    ds_config,
    forget_the_last_run,
    logged,
    make_trainer,
    pretrained,
)

#: Each epoch has a whole window and a short one.
WINDOW = {"gradient_accumulation_steps": 3, "num_train_epochs": 3}


@pytest.fixture(autouse=True)
def _as_if_on_a_gpu(monkeypatch, caplog):
    monkeypatch.setattr("offramp._runtime.turns.turns_save_time", lambda _: True)
    caplog.set_level(logging.INFO, "offramp")


def config_with(folder, turns):
    settings = json.loads((path := Path(ds_config(folder, 3))).read_text())
    settings["offramp"]["turns"] = turns
    path.write_text(json.dumps(settings))
    return str(path)


def trained(trainer):
    trainer.train()
    forget_the_last_run()
    return trainer


def round_size(trainer):
    return trainer.model_wrapped.stats()["round_size"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", CHECKPOINTING), ("gpt2", REENTRANT), ("mixtral", {}), ("llama", {"adapters": True})],
)
def test_trainer_logs_what_plain_trainer_does(name, options, folder):
    source, options = pretrained(folder, name), options | WINDOW
    options = options | {"include_num_input_tokens_seen": "all"}
    plain = trained(make_trainer(source, folder / "plain", **options))
    ours = trained(make_trainer(source, folder, deepspeed=config_with(folder, "auto"), **options))
    assert_same_logs(ours, plain)
    assert ours.state.num_input_tokens_seen == plain.state.num_input_tokens_seen > 0
    assert round_size(ours) == 2


def test_a_run_with_dropout_resumes_bit_for_bit(folder):
    def make(output):
        options = {
            "save_strategy": "steps",
            "save_steps": 3,
            "deepspeed": config_with(folder, True),
        }
        trainer = make_trainer(source, folder / output, **options | WINDOW | CHECKPOINTING)
        for layer in trainer.model.model.layers:
            layer.self_attn.attention_dropout = 0.3
        return trainer

    source = pretrained(folder)
    whole, resumed = trained(make("whole")), make("resumed")
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-3"))
    assert round_size(resumed) == 2
    assert logged(resumed) == logged(whole)
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())


def test_sft_has_the_usual_order_s_metrics(folder):
    source = tiny_llama(folder)
    usual, ours = (
        trained(make_trl("SFT", source, folder, deepspeed=config_with(folder, turns)))
        for turns in (False, "auto")
    )
    assert (round_size(usual), round_size(ours)) == (1, 2)
    assert {"num_tokens", "entropy"} <= usual.state.log_history[0].keys()
    for found, expected in zip(ours.state.log_history[:3], usual.state.log_history, strict=False):
        assert found == (expected if RANKS == 1 else pytest.approx(expected, rel=2e-5))


@pytest.mark.parametrize("kind", [ZeroDivisionError, torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_reaches_the_script_which_may_train_again(kind, folder):
    def make():
        return make_trainer(source, folder, deepspeed=config_with(folder, True), **WINDOW)

    def fail(*_):
        if next(calls) == 1:
            raise kind

    source, calls = pretrained(folder), itertools.count()
    expected, trainer = logged(trained(make())), make()
    with trainer.model.model.layers[1].register_forward_hook(fail), pytest.raises(kind):
        trainer.train()
    assert logged(trained(trainer)) == expected
    assert round_size(trainer) == 2


class Counting(transformers.TrainerCallback):
    def on_substep_end(self, *_, **__):
        pass


def with_own_loss(trainer):
    class Own(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    trainer.__class__ = Own


def with_own_model(trainer):
    class Gate(type(trainer.model.model.norm)):
        pass

    trainer.model.model.norm.__class__ = Gate


@pytest.mark.parametrize(
    ("change", "reason", "may_be_asked"),
    [
        (lambda trainer: trainer.add_callback(Counting), "Counting acts between", False),
        (with_own_loss, "has a step or a loss of its own", True),
        (with_own_model, "not tested with Gate", True),
    ],
)
@pytest.mark.parametrize("turns", ["auto", True])
def test_what_is_not_tested_keeps_the_usual_order(
    turns, change, reason, may_be_asked, folder, caplog
):
    config = config_with(folder, turns)
    change(trainer := make_trainer(pretrained(folder), folder, deepspeed=config, max_steps=1))
    trainer.train()
    takes_turns = may_be_asked and turns is True
    assert round_size(trainer) == 1 + takes_turns
    assert (reason in caplog.text) == (not takes_turns and RANK == 0)


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_trl_s_other_trainers_keep_the_usual_order(kind, folder, caplog):
    config = config_with(folder, True)
    trainer = trained(make_trl(kind, tiny_llama(folder), folder, deepspeed=config, max_steps=1))
    assert round_size(trainer) == 1
    assert (f"{kind}Trainer keeps state" in caplog.text) == (RANK == 0)
