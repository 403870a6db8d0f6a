"""TRL, QLoRA and compact optimizers, with offload and without. test_run.py launches this file."""

import json
import logging

import accelerate
import bitsandbytes
import datasets
import peft
import pytest
import torch
import transformers
import trl

import offramp
from moving_over import FIXTURES, trainer_settings
from moving_over import make_trainer as moved_trainer
from offramp._cli import main
from parity import RANKS, assert_near, assert_same_bits
from test_commands import CONFIGS
from trl_jobs import TRL, assert_streams, assert_trl_matches, make_trl, tiny_llama
from under_run_trainer import (
    _as_in_a_new_process,  # noqa: F401
    assert_same_logs,
    ds_config,
    forget_the_last_run,
    logged,
    make_trainer,
    pretrained,
)

on_one_rank = pytest.mark.skipif(RANKS > 1, reason="nothing in it depends on the ranks")


def with_4_bit_base(source, storage=torch.uint8):
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=storage,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=bits, dtype=torch.bfloat16
    )
    halves = (p.detach().flatten().view(torch.bfloat16) for p in model.parameters())
    assert any(one.isnan().any() for one in halves), "some codes must look like NaN"
    lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


@pytest.mark.parametrize("kind", TRL)
def test_trl_on_streamed_weights_logs_what_it_does_without_offload(kind, folder):
    assert_trl_matches(kind, tiny_llama(folder), folder)


def test_qlora_streams_its_codes_and_resumes(folder):
    source, saves = tiny_llama(folder), {"save_strategy": "steps", "save_steps": 2}

    def run(stage, resume=None, **options):
        config = ds_config(folder, stage)
        trainer = make_trl(
            "SFT", source, folder, with_4_bit_base, deepspeed=config, bf16=True, **options
        )
        codes = trainer.model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").weight
        before = codes.detach().clone()
        trainer.train(resume_from_checkpoint=resume)
        assert torch.equal(codes, before)
        return trainer

    plain = make_trl("SFT", source, folder, with_4_bit_base)
    plain.train()
    resident, streamed = run(2), run(3, **saves)
    assert_streams(streamed.model_wrapped)
    assert logged(streamed) == logged(resident)
    # Plain Trainer has no masters, so only its first step can be the same.
    for key in ("loss", "grad_norm"):
        assert logged(streamed)[key][0] == pytest.approx(logged(plain)[key][0], rel=2**-7), key
    assert logged(run(3, str(folder / "checkpoint-2"))) == logged(streamed)


@on_one_rank
def test_codes_survive_another_precision_and_a_whole_checkpoint(folder):
    def start():
        config = {"fp16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
        model = with_4_bit_base(tiny_llama(folder), torch.bfloat16)
        return offramp.initialize(model=model, config=config | {"offramp": {"device_memory": 1}})[0]

    def codes(model):
        packed = (p for p in model.parameters() if isinstance(p, bitsandbytes.nn.Params4bit))
        return [p.detach().view(torch.int16) for p in packed]

    expected = codes(with_4_bit_base(tiny_llama(folder), torch.bfloat16))
    start().save_checkpoint(folder / "saved")
    for weights in codes(engine := start()):
        weights.zero_()
    engine.load_checkpoint(folder / "saved")
    assert expected
    assert_same_bits([weights.clone() for weights in codes(engine)], expected)


@on_one_rank
@pytest.mark.parametrize("name", ["paged_adamw_8bit", "adamw_bnb_8bit", "adamw_torch_4bit"])
def test_trainer_s_compact_optimizers_train_as_adamw_and_say_so(name, folder, caplog):
    source = pretrained(folder)
    plain = make_trainer(source, folder)
    plain.train()
    trainer = make_trainer(source, folder, deepspeed=ds_config(folder, 3), optim=name)
    trainer.train()
    assert_same_logs(trainer, plain)
    assert caplog.text.count("offramp.moments") == 1


@on_one_rank
def test_trainer_s_log_level_hides_only_the_remarks_on_the_config(folder, caplog):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}
    config = ds_config(folder, 2, "nvme", wall_clock_breakdown=True, scheduler=scheduler)
    make_trainer(pretrained(folder), folder, deepspeed=config).train()
    started, *_ = (line for line in caplog.messages if offramp.__version__ in line)
    assert "in RAM" in started
    assert f"on disk in {folder / 'swap'}" in started
    assert caplog.text.count("limited by") == 6
    assert "reduce_bucket_size" not in caplog.text
    logging.getLogger("offramp.notices").setLevel(logging.NOTSET)


@on_one_rank
def test_peft_loads_the_export_of_a_lora_run(folder):
    source, saves = pretrained(folder), {"save_strategy": "steps", "save_steps": 6}
    trainer = make_trainer(source, folder, adapters=True, deepspeed=ds_config(folder, 3), **saves)
    trainer.train()
    forget_the_last_run()
    assert main(["export", str(folder / "checkpoint-6"), str(folder / "out")]) == 0
    loaded, tokens = (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "out"),
        torch.arange(9)[None],
    )
    assert_near(loaded(tokens).logits, trainer.model.eval()(tokens).logits, "logits")
    with loaded.disable_adapter():
        assert not torch.allclose(loaded(tokens).logits, trainer.model(tokens).logits, atol=1e-3)
    assert main(["export", str(folder), str(folder / "merged"), "--merge"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    assert_near(merged(tokens).logits, loaded(tokens).logits, "merged logits")


@pytest.mark.parametrize("case", ["trainer", "trainer_lora"])
def test_trainer_resumes_from_deepspeed_s_checkpoint(case, folder):
    """With LoRA it has an empty parameter group, and leaves out a frozen weight that is tied."""
    adapters = "lora" in case
    plain = moved_trainer(folder, RANKS, adapters)
    plain.train()
    forget_the_last_run()
    moved = moved_trainer(folder, RANKS, adapters, deepspeed=trainer_settings(adapters))
    moved.train(resume_from_checkpoint=str(FIXTURES / case / "checkpoint-3"))
    assert_same_logs(moved, plain, ("loss", "grad_norm", "learning_rate"))
    for name, weight in plain.model.state_dict().items():
        assert_near(moved.model.state_dict()[name], weight, name)


@on_one_rank
def test_transformers_loads_the_export_of_deepspeed_s_checkpoint(folder):
    saved = FIXTURES / "trainer" / "checkpoint-3"
    assert main(["export", str(saved), str(folder)]) == 0
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_bits(load(folder).state_dict(), load(saved).state_dict())


@on_one_rank
@pytest.mark.parametrize("source", ["planned", "nvme_7b.json"])
def test_one_config_serves_trainer_trl_and_a_plain_loop(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, path = tiny_llama(tmp_path), str(CONFIGS / source)
    if source == "planned":
        job = [model, "--seq-len=16", "--tokens-per-step=96", "--gpu-memory=1GiB"]
        path = "job.json"
        assert main(["plan", *job, "--write", path]) == 0
        words = (tmp_path / "job.args").read_text().split()
    else:
        words = [
            "--bf16=true",
            "--per_device_train_batch_size=1",
            "--gradient_accumulation_steps=16",
        ]
    words += ["--deepspeed", path, "--use_cpu", "--max_steps=2", "--learning_rate=0.125"]
    batch = torch.ones(1, 4, dtype=torch.int64)
    data = {kind: datasets.Dataset.from_dict(columns) for kind, (columns, _) in TRL.items()}

    def check(engine, rate):
        assert engine.train_batch_size() == (6 if source == "planned" else 16)
        assert (engine.global_steps, engine.bfloat16_enabled()) == (2, True)
        group = engine.optimizer.param_groups[0]
        assert rate / 100 < group.get("initial_lr", group["lr"]) <= rate
        assert engine.get_global_grad_norm() > 0

    rows = [{"input_ids": batch[0], "labels": batch[0]}] * 32
    for kind, options, dataset in [
        (transformers.Trainer, transformers.TrainingArguments, rows),
        (trl.SFTTrainer, trl.SFTConfig, data["SFT"]),
        (trl.DPOTrainer, trl.DPOConfig, data["DPO"]),  # Its reference's config has no optimizer.
    ]:
        forget_the_last_run()
        (arguments,) = transformers.HfArgumentParser(options).parse_args_into_dataclasses(words)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
        (trainer := kind(loaded, args=arguments, train_dataset=dataset)).train()
        check(trainer.model_wrapped, 0.125)

    forget_the_last_run()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    engine, *_ = offramp.initialize(model=loaded, config=path)
    for _ in range(2 * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
    check(engine, 1e-5)


@on_one_rank
def test_a_planned_config_serves_an_accelerate_script_with_its_own_optimizer(tmp_path):
    job = ["--params=1e6", "--seq-len=16", "--samples-per-step=1", "--dtype=fp32"]
    path = tmp_path / "job.json"
    assert main(["plan", *job, "--gpu-memory=1GiB", "--write", str(path)]) == 0
    loader = torch.utils.data.DataLoader(torch.linspace(-1, 1, 48).view(6, 8), batch_size=2)

    def train(kind, config=None, **options):
        forget_the_last_run()
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 4)
        optimizer, batches, backward = (
            kind(model.parameters(), **options),
            loader,
            torch.Tensor.backward,
        )
        if config:
            plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
            accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
            model, optimizer, batches = accelerator.prepare(model, optimizer, loader)
            backward = accelerator.backward
        for batch in batches:
            backward(model(batch).square().sum())
            optimizer.step()
            optimizer.zero_grad()
        return [p.detach().clone() for p in model.parameters()]

    own = {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.25}
    for kind, options in (torch.optim.AdamW, own), (torch.optim.Adam, {"lr": 0.05}):
        torch.testing.assert_close(train(kind, str(path), **options), train(kind, **options))
    with pytest.raises(
        ValueError, match="the config's optimizer is AdamW, but the script's is SGD"
    ):
        train(torch.optim.SGD, str(path))
    fixed = json.loads(path.read_text())
    fixed["optimizer"]["params"]["lr"] = 0.5
    with pytest.raises(ValueError, match=r"optimizer\.params\.lr is 0\.5"):
        train(torch.optim.AdamW, fixed, **own)
