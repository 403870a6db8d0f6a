"""What a script asks of Trainer holds beside a config. test_trainers.py launches this file."""

import copy
import json
import os
import pickle
import shutil

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import offramp
from offramp.schedulers import WarmupDecayLR, WarmupLR
from parity import RANK, assert_near, assert_same_bits
from regression import ADAMW, DECAY, EARLIER, Model, arguments, config, earlier_trainer, rows
from regression import make_trainer as trainer_of
from under_run_accelerate import EARLIER_RUNS, IN_FP32, assert_same_masters
from under_run_trainer import (
    _as_in_a_new_process,  # noqa: F401
    assert_same_logs,
    logged,
    pretrained,
    wait_for_rank_0,
)

both_precisions = pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
ONLY_THE_RATE = {"type": "AdamW", "params": {"lr": "auto"}}
SAVES = {"save_strategy": "steps", "save_steps": 2}


def trained(folder, settings, make=trainer_of, **options):
    trainer = make(arguments(folder, settings, **options))
    trainer.train()
    return trainer


def assert_same(ours, plain):
    assert_same_logs(ours, plain)
    assert_same_masters(ours.model, plain.model)


def assert_as_plain(folder, extra, make=trainer_of, **options):
    plain = trained(folder, None, make, **options)
    assert_same(ours := trained(folder, config(**IN_FP32, **extra), make, **options), plain)
    return ours


@both_precisions
@pytest.mark.parametrize("limit", [0.3, 0])
def test_the_script_s_limit_applies(limit, bf16, folder):
    ours = assert_as_plain(folder, {}, optim="sgd", max_grad_norm=limit, bf16=bf16)
    assert min(logged(ours)["grad_norm"]) > 1


def test_a_config_that_turns_clipping_off_prevails_over_trainer_s_default(folder):
    ours = trained(folder, config(gradient_clipping=None), optim="sgd")
    assert_same(ours, trained(folder, None, optim="sgd", max_grad_norm=0))


@both_precisions
def test_trainer_s_settings_fill_a_silent_section(bf16, folder):
    options = {"weight_decay": 0.3, "adam_beta1": 0.7, "adam_epsilon": 1e-3, "warmup_steps": 2}
    options |= {"lr_scheduler_type": "cosine", "bf16": bf16}
    assert_as_plain(folder, {"optimizer": ONLY_THE_RATE}, **options)


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"], ids=["chosen", "default"])
def test_the_config_s_optimizer_has_trainer_s_groups(optim, folder):
    def with_momentum(args):
        model = Model()
        weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        groups = [{"params": weights, "weight_decay": 0.3}, {"params": biases}]
        return trainer_of(args, model=model, optimizers=(torch.optim.SGD(groups, 0.02, 0.5), None))

    settings = config(optimizer={"type": "SGD", "params": {"momentum": 0.5}})
    ours = trained(folder, settings, weight_decay=0.3, optim=optim)
    assert_same(ours, trained(folder, None, with_momentum))


class RateForEachLayer(transformers.Trainer):
    def create_optimizer(self):
        first, last = (list(layer.parameters()) for layer in self.model.children())
        self.optimizer = torch.optim.AdamW([{"params": first, "lr": 0}, {"params": last}], 0.03)
        return self.optimizer


@both_precisions
def test_a_subclass_s_groups_hold_under_both_sections(bf16, folder):
    class Plain(RateForEachLayer):
        def create_scheduler(self, num_training_steps):
            self.lr_scheduler = WarmupDecayLR(self.optimizer, num_training_steps, 0, None, 3)

    options = {"warmup_steps": 3, "bf16": bf16}
    plain = trained(folder, None, lambda args: trainer_of(args, Plain), **options)
    settings = config(optimizer=ADAMW, scheduler=DECAY, **IN_FP32)
    ours = trained(folder, settings, lambda args: trainer_of(args, RateForEachLayer), **options)
    assert_same(ours, plain)
    assert torch.equal(ours.model.first.weight.float(), Model().first.weight)


def with_its_own(args, kind=torch.optim.AdamW, schedules=True):
    optimizer = kind((model := Model()).parameters(), 0.01, weight_decay=0.2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) if schedules else None
    return trainer_of(args, model=model, optimizers=(optimizer, scheduler))


@pytest.mark.parametrize("extra", [{}, {"optimizer": ADAMW}], ids=["no section", "a section"])
def test_the_optimizers_that_trainer_is_given_are_used(extra, folder):
    assert_as_plain(folder, extra, with_its_own)


def test_a_plateau_lowers_the_rate_under_an_optimizer_section(folder):
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    options["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}
    ours = assert_as_plain(folder, {"optimizer": ADAMW}, **options)
    assert logged(ours)["learning_rate"][-1] < 0.001


PEAK = DECAY | {"params": DECAY["params"] | {"warmup_max_lr": 0.02}}


@pytest.mark.parametrize(
    ("extra", "make", "options", "message"),
    [
        ({"optimizer": ADAMW}, trainer_of, {"optim": "sgd"}, "is AdamW, but the script's is SGD"),
        ({"optimizer": ADAMW}, lambda a: with_its_own(a, torch.optim.Adam), {}, "script's is Adam"),
        ({"optimizer": ADAMW | {"params": {"lr": 0.02}}}, with_its_own, {}, "has 0.01"),
        ({"scheduler": DECAY}, with_its_own, {}, "asks for StepLR"),
        ({"scheduler": DECAY}, trainer_of, {"lr_scheduler_type": "cosine"}, '"cosine"'),
        ({"scheduler": {"type": "LRRangeTest"}}, trainer_of, {"warmup_steps": 2}, "a warm-up"),
        ({"scheduler": PEAK}, lambda a: trainer_of(a, RateForEachLayer), {}, r"\[0.0, 0.03\]"),
        ({"scheduler": PEAK}, lambda a: with_its_own(a, schedules=False), {}, r"\[0.01\]"),
        ({"gradient_clipping": None}, trainer_of, {"max_grad_norm": 0.3}, "max_grad_norm=0.3"),
        ({"stage": 3, "bf16": {}}, trainer_of, {"bf16_full_eval": True}, "bf16=True too"),
    ],
)
def test_a_contradiction_is_refused(extra, make, options, message, folder):
    with pytest.raises(ValueError, match=message):
        trained(folder, config(**extra), make, **options)


def test_a_precision_for_evaluating_is_not_that_of_training(folder):
    assert_as_plain(folder, {"bf16": {"enabled": "auto"}}, bf16_full_eval=True)


@both_precisions
def test_a_callback_acts_before_the_update(bf16, folder):
    class Masks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.first.weight.grad[:5] = 0

    def make(args):
        return trainer_of(args, callbacks=[Masks])

    ours = assert_as_plain(folder, {}, make, optim="sgd", bf16=bf16)
    assert torch.equal(ours.model.first.weight[:5].float(), Model().first.weight[:5])


@both_precisions
def test_a_subclass_s_own_backwards_are_not_divided_again(bf16, folder):
    class Twice(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            self.accelerator.backward(loss := model(**inputs)["loss"] / 2)
            (model(**inputs)["loss"] / 4).backward()
            return loss.detach()

    assert_as_plain(folder, {}, lambda args: trainer_of(args, Twice), optim="sgd", bf16=bf16)


def test_float_labels_and_weights_reach_the_loss_whole(folder):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            weights, outputs = inputs.pop("weights"), model(**inputs)
            assert (inputs["labels"] == 2019).all()
            return outputs["loss"] / 1e4 + (outputs["guess"].exp() * weights).mean()

    def make(args):
        data = [row | {"labels": 2019.0, "weights": 1.003} for row in rows()]
        return trainer_of(args, Weighted, train_dataset=data)

    ours = assert_as_plain(folder, {}, make, bf16=True, remove_unused_columns=False)
    batch = torch.ones(2, 7), torch.ones(2)
    for twin in (copy.deepcopy(ours.model), pickle.loads(pickle.dumps(ours.model))):
        assert_same_bits(twin(*batch), ours.model(*batch))
        twin.last.bias.data += 1
        assert twin(*batch)["loss"] != ours.model(*batch)["loss"]


@both_precisions
@pytest.mark.parametrize("stage", [2, 3])
def test_a_notebook_evaluates_and_trains_again_and_again(stage, bf16, folder):
    def notebook(settings):
        trainer = trainer_of(args := arguments(folder, settings, bf16=bf16, weight_decay=0.1))
        trainer.save_model()
        # A plain Trainer that has evaluated no longer averages its ranks' gradients.
        found = [(trainer if settings else trainer_of(args)).evaluate()["eval_loss"]]
        for args.num_train_epochs in (1, 2):
            trainer.train()
            found += [*logged(trainer)["grad_norm"], trainer.evaluate()["eval_loss"]]
        args.learning_rate, args.gradient_accumulation_steps, args.max_grad_norm = 0.05, 1, 0.5
        (second := trainer_of(args)).train()
        return [*found, *logged(second)["grad_norm"]], trainer.model, second.model

    expected, *plain = notebook(None)
    found, *models = notebook(config(stage, optimizer=ADAMW, **IN_FP32))
    assert found == pytest.approx(expected, rel=2e-5)
    for pair in zip(models, plain, strict=True):
        assert_same_masters(*pair)


def test_a_model_init_and_a_search_for_the_batch_size(folder):
    class Small(Model):
        def forward(self, features, labels):
            if len(labels) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(features, labels)

    def make(args):
        trainer = transformers.Trainer(None, args, train_dataset=rows(), model_init=lambda: Small())
        trainer.train()
        return trainer

    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 3}
    assert_as_plain(folder, {"optimizer": ADAMW}, make, **options)


def test_accelerate_s_launcher_gives_the_config_and_the_precision(folder, monkeypatch):
    plain = trained(
        folder, None, optim="sgd", bf16=True, gradient_accumulation_steps=1, max_steps=6
    )
    monkeypatch.setattr("regression.forget_the_last_run", lambda: None)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert_same(
        trained(folder, None, optim="sgd", gradient_accumulation_steps=1, max_steps=6), plain
    )


def test_a_later_train_goes_on_from_the_best_weights(folder):
    def make(args):
        (trainer := trainer_of(args)).train()
        return trainer

    options = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    assert_as_plain(folder, {}, make, **options | SAVES)


def test_a_compiled_bf16_model_takes_float_inputs(folder, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer leaves the backend there.
    plain = trained(folder, None, bf16=True)
    assert_same(trained(folder, config(**IN_FP32), bf16=True, torch_compile_backend="eager"), plain)


def test_the_config_s_schedule_begins_anew_with_each_train(folder):
    trainer = trained(folder, config(scheduler=DECAY), warmup_steps=2)
    trainer.args.num_train_epochs = 1
    trainer.train()
    assert logged(trainer)["learning_rate"] == pytest.approx([0, 0, 0.02])


def test_a_trainer_whose_state_another_has_taken_says_so(folder):
    first = trained(folder, config())
    trainer_of(first.args, model=first.model).train()
    with pytest.raises(RuntimeError, match=r"Set trainer\.optimizer = None"):
        first.train()
    first.optimizer = None
    first.train()
    assert first.model_wrapped.global_steps == 6


@pytest.mark.parametrize("before", [{"scheduler": {"type": "WarmupLR"}}, {}], ids=str)
def test_a_run_resumes_under_another_schedule(before, folder):
    first = trained(folder, config(**before), warmup_steps=3, **SAVES)
    resumed = trainer_of(arguments(folder, config(scheduler=DECAY), warmup_steps=3))
    resumed.train(str(folder / "checkpoint-4"))
    assert logged(resumed)["learning_rate"][4:] == pytest.approx([0.02, 0.02 * 2 / 3])
    assert logged(resumed)["grad_norm"][4] == logged(first)["grad_norm"][4]


def test_an_engine_resumes_under_another_of_deepspeed_s_schedulers(folder):
    def start(scheduler):
        return offramp.initialize(
            model=Model(), lr_scheduler=scheduler, config={"optimizer": {"type": "AdamW"}}
        )[0]

    first = start(lambda optimizer: WarmupLR(optimizer, 0, 0.1, 2, last_batch_iteration=5))
    first.save_checkpoint(folder)
    (resumed := start(lambda one: WarmupDecayLR(one, 6, 0, 0.1, 2))).load_checkpoint(folder)
    assert resumed.get_lr() == [pytest.approx(0.025)]


def test_another_optimizer_is_refused_with_advice_that_trainer_s_user_can_follow(folder):
    trained(folder, config(), **SAVES)
    with pytest.raises(ValueError, match="Resume with the optimizer that it was saved with"):
        trainer_of(arguments(folder, config(), optim="sgd")).train(True)


@pytest.mark.parametrize("damaged", ["trainer_state.json", "scheduler.pt"])
def test_the_newest_whole_checkpoint_is_resumed(damaged, folder, caplog):
    whole = trained(folder, config(), **SAVES)
    wait_for_rank_0()
    if RANK == 0:
        shutil.rmtree(folder / "checkpoint-6")
        (folder / "checkpoint-6").mkdir()
        cut = folder / "checkpoint-4" / damaged
        cut.write_bytes(cut.read_bytes()[:100])
    wait_for_rank_0()
    (resumed := trainer_of(arguments(folder, config()))).train(resume_from_checkpoint=True)
    assert (
        "checkpoint-6 is unfinished, so the newest whole checkpoint is checkpoint-2" in caplog.text
    )
    assert logged(resumed) == logged(whole)
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())


def test_folders_that_are_not_trainer_s_are_not_passed_over(tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-5")


@pytest.mark.parametrize("case", EARLIER)
@pytest.mark.parametrize("maker", ["offramp", "deepspeed"])
def test_an_earlier_run_with_one_group_goes_on_as_it_would_have(maker, case, folder):
    (resumed := earlier_trainer(folder, case)).train(
        str(EARLIER_RUNS / maker / case / "checkpoint-3")
    )
    for key, expected in json.loads((EARLIER_RUNS / maker / "ends.json").read_text())[case].items():
        assert logged(resumed)[key][3:] == pytest.approx(expected, rel=2e-5), key


@pytest.mark.parametrize(("name", "size"), [("llama", 67), ("llama", 0), ("bert", 67)])
def test_resizing_leaves_frozen_embeddings_frozen(name, size, folder):
    def resized(settings):
        args, kind = arguments(folder, settings), "MaskedLM" if name == "bert" else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(source)
        model.requires_grad_(False)
        torch.manual_seed(0)
        model.resize_token_embeddings(size or model.config.vocab_size)
        del args
        return model

    source = pretrained(folder, name)
    plain, ours = resized(None), resized(config(3))
    assert not any(p.requires_grad for p in ours.parameters())
    for (key, expected), found in zip(plain.named_parameters(), ours.parameters(), strict=True):
        assert_near(found, expected, key)


def speech_model(folder, kind, **options):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "conv_dim": [4]}
    shape |= {"conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
    shape |= {"num_conv_pos_embedding_groups": 2, "num_hidden_layers": 3, "mask_time_prob": 0}
    if RANK == 0:
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(kind, **shape, **options)
        transformers.AutoModelForAudioClassification.from_config(settings).save_pretrained(folder)
    wait_for_rank_0()

    def make(args):
        model = transformers.AutoModelForAudioClassification.from_pretrained(folder)
        data = [
            {"input_values": row["features"].repeat(4), "labels": at % 2}
            for at, row in enumerate(rows())
        ]
        return trainer_of(args, model=model, train_dataset=data)

    return make


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert"])
def test_layer_drop_drops_layers_in_stage_3(kind, folder):
    make = speech_model(folder, kind, layerdrop=0.5)
    plain = trained(folder, None, make, optim="sgd")
    assert_same_logs(trained(folder, config(3), make, optim="sgd"), plain)


def test_a_speech_model_in_bf16_takes_its_float_inputs(folder):
    """Its norms compute in bf16, so only the first step is comparable, and to bf16's precision."""
    make = speech_model(folder, "wav2vec2", layerdrop=0.5)
    plain, ours = (trained(folder, one, make, bf16=True) for one in (None, config(3)))
    for key in ("loss", "grad_norm"):
        assert logged(ours)[key][0] == pytest.approx(logged(plain)[key][0], rel=2**-6), key


def test_one_rank_generates_and_trainable_tokens_start_from_their_rows(folder):
    import peft

    source, args = pretrained(folder), arguments(folder, config(3))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    prompt, greedy = torch.tensor([[3, 4]]), {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(prompt, **greedy) if RANK == 0 else None
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, trainable_token_indices=[3]))
    if RANK == 0:
        assert torch.equal(model.generate(prompt, **greedy), expected)
    del args


def test_a_group_without_decay_keeps_that_under_an_optimizer_whose_default_is_none(folder):
    section = {"type": "SGD", "params": {"lr": "auto", "weight_decay": 0.5}}
    assert_as_plain(folder, {"optimizer": section}, optim="sgd", weight_decay=0.5)


@pytest.mark.parametrize(
    ("kind", "name"), [("cosine", "WarmupCosineLR"), ("constant_with_warmup", "WarmupLR")]
)
def test_a_section_that_leaves_all_to_the_script_has_its_schedule(kind, name, folder):
    section = {"type": name, "params": {"warmup_num_steps": "auto"}}
    assert_as_plain(folder, {"scheduler": section}, lr_scheduler_type=kind, warmup_steps=3)
