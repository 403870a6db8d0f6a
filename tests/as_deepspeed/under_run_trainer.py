"""Trainer and Accelerate with and without a DeepSpeed config. test_run.py launches this file."""

import gc
import json
import os

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import DeepSpeedPlugin
from torch.utils.data import DataLoader

import offramp
from offramp._gate.shelf import is_shelved
from parity import RANK, RANKS, assert_near, assert_same_bits, mlp
from regression import arguments as training_arguments
from regression import forget_the_last_run
from test_transformers import build

AUTO = dict.fromkeys(
    [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ],
    "auto",
) | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
ADAMW = {
    "type": "AdamW",
    "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
}
LOGGED = ("loss", "grad_norm", "eval_loss", "learning_rate")


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    gc.freeze()  # Trainer collects often, and would walk all that was imported each time.
    yield
    gc.unfreeze()
    forget_the_last_run()


def ds_config(folder, stage, device="cpu", **extra):
    offload = {"device": device, "nvme_path": str(folder / "swap")}
    zero = {"stage": stage, "offload_optimizer": offload, "reduce_bucket_size": "auto"}
    if stage == 3:
        zero |= {"offload_param": offload, "stage3_prefetch_bucket_size": "auto"}
        extra["offramp"] = {"device_memory": 4096}
    path = folder / f"ds_config_{RANK}.json"
    path.write_text(json.dumps(AUTO | {"zero_optimization": zero} | extra))
    return str(path)


def pretrained(folder, name="llama"):
    if RANK == 0:
        build(name).save_pretrained(folder / "pretrained")
    wait_for_rank_0()
    return folder / "pretrained"


def wait_for_rank_0():
    if RANKS > 1:
        torch.distributed.barrier()


def sentences(count, seed):
    """Their numbers of labels differ, so a wrong average over micro-batches or ranks shows."""
    rows = torch.randint(3, 61, (count, 10), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.where(torch.arange(10) > at % 7, -100)}
        for at, row in enumerate(rows)
    ]


def make_trainer(source, output, adapters=False, **options):
    """A user's script. Each epoch has two whole accumulation windows and a short one."""
    defaults = {
        "learning_rate": 1e-2,
        "warmup_steps": 1,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "eval_strategy": "epoch",
    }
    arguments = training_arguments(output, **defaults | options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if adapters:
        import peft  # A machine that runs the GPU bundle may lack it.

        transformers.set_seed(0)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["norm"])
        model = peft.get_peft_model(model, lora)
    return transformers.Trainer(
        model, arguments, train_dataset=sentences(10 * RANKS, 0), eval_dataset=sentences(4, 1)
    )


def logged(trainer):
    history = trainer.state.log_history
    return {key: [float(entry[key]) for entry in history if key in entry] for key in LOGGED}


def assert_same_logs(trainer, plain, keys=LOGGED):
    assert isinstance(trainer.model_wrapped, offramp.Engine)
    assert not isinstance(plain.model_wrapped, offramp.Engine)
    assert len(logged(plain)["grad_norm"]) == 6
    for key in keys:
        assert logged(trainer)[key] == pytest.approx(logged(plain)[key], rel=2e-5), key


def assert_near_weights(model, expected):
    for name, weight in expected.state_dict().items():
        assert_near(model.state_dict()[name], weight, name)


CHECKPOINTING = {"gradient_checkpointing": True}
REENTRANT = CHECKPOINTING | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}


@pytest.mark.parametrize(
    ("name", "stage", "device", "options"),
    [
        ("llama", 2, "cpu", {}),
        ("gpt2", 2, "nvme", REENTRANT),
        ("gpt2", 3, "nvme", CHECKPOINTING),
        ("mixtral", 3, "cpu", {}),
        ("llama", 2, "cpu", {"adapters": True}),
        ("llama", 3, "nvme", {"adapters": True} | CHECKPOINTING),
    ],
    ids=str,
)
def test_trainer_logs_and_saves_what_plain_trainer_does(name, stage, device, options, folder):
    source = pretrained(folder, name)
    plain = make_trainer(source, folder / "plain", **options)
    plain.train()
    assert max(logged(plain)["grad_norm"]) > plain.args.max_grad_norm

    config = ds_config(folder, stage, device)
    trainer = make_trainer(source, folder / "ours", deepspeed=config, **options)
    if (stage, device) == (3, "nvme"):
        assert is_shelved(trainer.model.get_input_embeddings().weight)
    trainer.train()
    assert_same_logs(trainer, plain)
    assert (trainer.model_wrapped.stats()["disk_bytes"] > 0) == (device == "nvme")

    trainer.save_model()
    plain.save_model()
    wait_for_rank_0()
    forget_the_last_run()
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_near_weights(load(folder / "ours"), load(folder / "plain"))


@pytest.mark.parametrize(
    ("stage", "adapters", "sections"),
    [(2, False, {}), (3, False, {"optimizer": ADAMW}), (3, True, {})],
    ids=["stage 2", "optimizer in the config", "adapters"],
)
def test_a_resumed_trainer_is_as_if_never_stopped(stage, adapters, sections, folder):
    source, config = pretrained(folder), ds_config(folder, stage, "nvme", **sections)
    options = {"deepspeed": config, "adapters": adapters, "save_strategy": "steps", "save_steps": 4}
    whole = make_trainer(source, folder / "whole", **options)
    whole.train()
    resumed = make_trainer(source, folder / "resumed", **options)
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-4"))
    assert logged(resumed) == logged(whole)
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())


def test_a_save_inside_a_window_does_not_count_its_micro_batches_twice(folder):
    class SaveInsideAWindow(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                whole._save_checkpoint(whole.model, None)

    source, config = pretrained(folder), ds_config(folder, 2)
    whole = make_trainer(source, folder / "whole", deepspeed=config)
    whole.add_callback(SaveInsideAWindow())
    whole.train()
    resumed = make_trainer(source, folder / "resumed", deepspeed=config)
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-1"))
    assert logged(resumed)["grad_norm"] == logged(whole)["grad_norm"]


@pytest.mark.skipif(RANKS > 1, reason="DistributedDataParallel refuses it")
def test_a_backward_inside_the_forward_counts_as_under_plain_trainer(folder):
    def add_a_penalty(head, *_):
        if head.training:
            head.weight.square().sum().backward()

    source, trainers = pretrained(folder), []
    for config in (ds_config(folder, 2), None):
        trainers.append(make_trainer(source, folder, deepspeed=config))
        trainers[-1].model.lm_head.register_forward_hook(add_a_penalty)
        trainers[-1].train()
    assert_same_logs(*trainers)


def test_the_best_model_is_loaded_at_the_end(folder):
    options = {"load_best_model_at_end": True, "save_strategy": "epoch", "greater_is_better": True}
    trainer = make_trainer(pretrained(folder), folder, deepspeed=ds_config(folder, 3), **options)
    trainer.eval_dataset = trainer.train_dataset
    trainer.train()
    first, last = logged(trainer)["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == first > last


def test_trainer_with_the_optimizer_and_scheduler_of_the_config(folder):
    source = pretrained(folder)
    plain = make_trainer(source, folder, warmup_steps=2)
    plain.create_optimizer()
    plain.lr_scheduler = offramp.schedulers.WarmupDecayLR(plain.optimizer, 6, 0, 1e-2, 2)
    plain.train()
    keys = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
    scheduler = {"type": "WarmupDecayLR", "params": dict.fromkeys(keys, "auto")}
    config = ds_config(folder, 2, optimizer=ADAMW, scheduler=scheduler)
    trainer = make_trainer(source, folder, warmup_steps=2, deepspeed=config)
    trainer.train()
    assert_same_logs(trainer, plain)


def test_trainer_in_bf16_keeps_fp32_masters(folder):
    trainer = make_trainer(pretrained(folder), folder, deepspeed=ds_config(folder, 3), bf16=True)
    trainer.train()
    weight = trainer.model.lm_head.weight
    assert weight.dtype == torch.bfloat16
    assert not torch.equal(offramp.utils.safe_get_full_fp32_param(weight), weight.float())
    assert trainer.model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_evaluating_without_training(folder):
    source = pretrained(folder)
    expected = make_trainer(source, folder).evaluate()["eval_loss"]
    trainer = make_trainer(source, folder, deepspeed=ds_config(folder, 3, "nvme"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=2e-5)


def test_new_weights_under_stage_3_are_those_of_rank_0(folder):
    source = pretrained(folder, "bert")
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, deepspeed=ds_config(folder, 3, "nvme")
    )
    torch.manual_seed(RANK)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=3)
    model.resize_token_embeddings(67, mean_resizing=False)
    assert is_shelved(model.classifier.weight)
    assert model.get_input_embeddings().weight.shape[0] == 67
    assert 0 < model.classifier.weight.std() < 0.1
    for weight in model.parameters():
        everyone = accelerate.utils.gather(weight.detach().clone()[None])
        assert_same_bits(everyone[0], everyone[-1])
    del arguments


def test_ranks_may_list_gathered_parameters_in_any_order():
    """Transformers makes its list of missing weights and buffers from a set."""
    with offramp.zero.Init():
        layer = torch.nn.BatchNorm1d(3)
    tensors = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
    with offramp.zero.GatheredParameters(tensors[:: -1 if RANK else 1], modifier_rank=0):
        for value, tensor in enumerate(tensors if RANK == 0 else ()):
            tensor.data.fill_(value)
    assert [tensor[0].item() for tensor in tensors] == [0, 1, 2, 3]


@pytest.mark.parametrize("optim", ["sgd", "adafactor"])
def test_trainer_s_other_optimizers_are_run_and_not_replaced(optim, folder):
    source, config = pretrained(folder), ds_config(folder, 3, "nvme")
    (plain := make_trainer(source, folder / "plain", optim=optim)).train()
    (trainer := make_trainer(source, folder / "ours", deepspeed=config, optim=optim)).train()
    assert_same_logs(trainer, plain)
    assert_near_weights(trainer.model, plain.model)


@pytest.mark.skipif(RANKS > 1, reason="nothing in it depends on the ranks")
def test_trainer_s_torch_compile_compiles_the_blocks(folder, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer leaves the backend there.
    source, config = pretrained(folder), ds_config(folder, 3)
    (plain := make_trainer(source, folder / "plain", **CHECKPOINTING)).train()
    options = CHECKPOINTING | {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    torch._dynamo.utils.counters.clear()
    (trainer := make_trainer(source, folder / "ours", deepspeed=config, **options)).train()
    assert_same_logs(trainer, plain)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"]
    assert not torch._dynamo.utils.counters["graph_break"]


def accelerate_loop(folder, plugin=None, resume=False):
    forget_the_last_run()
    accelerate.PartialState(cpu=True)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    torch.manual_seed(0)
    model, data = mlp(), DataLoader(torch.randn(10 * RANKS, 7), batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, data, scheduler = accelerator.prepare(model, optimizer, data, scheduler)
    assert isinstance(model, offramp.Engine) == (plugin is not None)
    if resume:
        accelerator.load_state(folder / "state")
    log = []
    for epoch in range(resume, 2):
        for batch in data:
            with accelerator.accumulate(model):
                loss = (model(batch) - 1).square().mean()
                accelerator.backward(loss)
                log.append(loss.item())
                if accelerator.sync_gradients:
                    log.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder / "state")
    return log, accelerator.get_state_dict(model)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_accelerate_loop_matches_and_resumes(stage, folder):
    def plugin():
        return DeepSpeedPlugin(
            zero_stage=stage,
            gradient_accumulation_steps=2,
            gradient_clipping=0.5,
            offload_optimizer_device="cpu",
        )

    expected_log, expected = accelerate_loop(folder / "plain")
    log, weights = accelerate_loop(folder, plugin())
    assert log == pytest.approx(expected_log, rel=2e-5)
    for name in expected if RANK == 0 else ():
        assert_near(weights[name], expected[name], name)
    resumed_log, resumed = accelerate_loop(folder, plugin(), resume=True)
    assert resumed_log == log[len(log) // 2 :]
    assert_same_bits(resumed, weights)


@pytest.mark.skipif(RANKS == 1, reason="needs several ranks")
def test_ranks_that_accelerate_cannot_see_are_refused():
    accelerator = accelerate.Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
    if accelerator.num_processes == RANKS:
        pytest.skip("Accelerate has found the ranks")
    with pytest.raises(RuntimeError, match="use_cpu=True"):
        accelerator.prepare(mlp(), DataLoader(range(4)))
