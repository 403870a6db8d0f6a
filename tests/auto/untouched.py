"""Scripts that know nothing of Offramp. `untouched.py FOLDER NAME...` runs some, on the model in
FOLDER/../base, and writes what each has logged to FOLDER/logs.json."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import accelerate
import torch
import transformers
from accelerate.state import AcceleratorState

RANKS = int(os.environ.get("WORLD_SIZE", 1))
HAS_CARD = torch.cuda.is_available()
WORDS = 64
ROWS = torch.randint(WORDS, (48, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def save_base(folder, width, depth):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    shape = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)


def load(folder, **options):
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder.parents[1] / "base", **options)


def arguments(folder, kind=transformers.TrainingArguments, **own):
    common = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True}
    common |= {"per_device_train_batch_size": 2 // RANKS, "gradient_accumulation_steps": 2}
    common |= {"learning_rate": 1e-4, "weight_decay": 0.1, "warmup_steps": 1, "max_grad_norm": 0.5}
    return kind(str(folder), **common | {"use_cpu": not HAS_CARD, "report_to": []} | own)


def trainer_of(model, folder, callbacks=(), **own):
    return transformers.Trainer(
        model,
        arguments(folder, **own),
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        callbacks=list(callbacks),
    )


def logged(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "learning_rate")
    return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]


@script
def trainer(folder):
    first = trainer_of(load(folder).to("cuda" if HAS_CARD else "cpu"), folder / "first")
    before = first.evaluate()["eval_loss"]
    first.train()
    first.save_model(folder / "final")
    first.accelerator.wait_for_everyone()
    second = trainer_of(load(folder, device_map="auto" if RANKS == 1 else None), folder / "second")
    second.train(resume_from_checkpoint=str(folder / "first/checkpoint-2"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    after = trainer_of(saved, folder / "third").evaluate()["eval_loss"]
    return {"unbroken": logged(first), "resumed": logged(second), "evaluated": [before, after]}


@script
def sft_with_lora(folder):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0}, "<eos>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    logs = {}
    for name, resumed in {"unbroken": None, "resumed": folder / "unbroken/checkpoint-2"}.items():
        sft = trl.SFTTrainer(
            load(folder),
            arguments(folder / name, trl.SFTConfig, bf16=False, learning_rate=1e-2),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
        )
        sft.train(resume_from_checkpoint=resumed and str(resumed))
        logs[name] = logged(sft)
    return logs


@script
def accelerate_loop(folder):
    def run(steps, is_resumed):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=not HAS_CARD)
        model = accelerator.prepare(load(folder))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8 ** (1 / RANKS))
        loader = torch.utils.data.DataLoader(ROWS[4 * steps[0] : 4 * steps[-1] + 4], 2 // RANKS)
        optimizer, scheduler, loader = accelerator.prepare(optimizer, scheduler, loader)
        if is_resumed:
            accelerator.load_state(folder)
        figures = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch, labels=batch).loss)
                figures.append(accelerator.reduce(loss.detach(), "mean").item())
                if accelerator.sync_gradients:
                    figures.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if len(figures) == 6 and not is_resumed:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        assert accelerator.unwrap_model(model).config.vocab_size == WORDS
        return figures

    unbroken = run(range(4), False)
    return {"unbroken": unbroken, "resumed": unbroken[:6] + run(range(2, 4), True)}


@script
def habits(folder):
    """Things that Trainer refuses, or does in another way, under a DeepSpeed config."""
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    best |= {"eval_strategy": "steps", "eval_steps": 2, "auto_find_batch_size": True}
    logs, built = {}, load(folder)
    built = transformers.LlamaForCausalLM(built.config)
    for name, model in {"whole": load(folder), "only_weights": built}.items():
        one = trainer_of(model, folder / name, save_only_model=name != "whole", **best)
        one.train()
        logs[name] = [*logged(one), one.evaluate()["eval_loss"]]
    one.train()
    other = trainer_of(built, folder / "other", max_steps=2, optim="sgd", save_strategy="no")
    other.train()
    logs |= {"again": logged(one), "other": logged(other)}
    built.resize_token_embeddings(WORDS - 1, 8)  # It stays as it is, and so does the state.
    other.train()
    built.resize_token_embeddings(WORDS + 1, mean_resizing=False)
    resized = trainer_of(built, folder / "resized", [child := Child()], max_steps=2)
    resized.train()
    return logs | {"same": logged(other), "resized": logged(resized), "child": [child.status]}


class Child(transformers.TrainerCallback):
    """Ends a process, as a pool does that computes rewards or metrics."""

    def on_train_end(self, *_, **__):
        context = multiprocessing.get_context("fork")
        is_running = context.Event()
        (child := context.Process(target=lambda: (is_running.set(), time.sleep(5)))).start()
        is_running.wait()
        child.terminate()
        child.join()
        self.status = child.exitcode


@script
def mixed_precision(folder):
    logs = {}
    for name in ("bf16", "fp16"):
        AcceleratorState._reset_state(reset_partial_state=True)
        one = trainer_of(load(folder), folder / name, **{name: True})
        one.train()
        logs[name] = logged(one)
        logs[f"{name}_bytes"] = [one.model.lm_head.weight.itemsize]
    return logs


@script
def resumed_from_plain(folder):
    """Its checkpoint is one that a run without Offramp has left."""
    one = trainer_of(load(folder), folder)
    one.train(resume_from_checkpoint=str(folder.parents[1] / "plain/trainer/first/checkpoint-2"))
    return {"resumed": logged(one)}


class Signal(transformers.TrainerCallback):
    """In the second step. It goes to the launcher, where there is one."""

    def __init__(self, number, times):
        self._number, self._times = number, times

    def on_step_begin(self, args, state, control, **_):
        for _ in range(self._times * (state.global_step == 1) * state.is_world_process_zero):
            os.kill(os.getppid() if RANKS > 1 else os.getpid(), self._number)
            time.sleep(0.5)


@script
def signalled(folder):
    logs = {}
    for name, number, times in [("twice", signal.SIGINT, 2), ("once", signal.SIGINT, 1)][
        RANKS - 1 :
    ]:
        try:
            trainer_of(load(folder), folder / name, [Signal(number, times)], save_steps=9).train()
        except KeyboardInterrupt:
            logs[name] = [one.name for one in (folder / name).glob("checkpoint-*")]
    one = trainer_of(load(folder), folder / "once")
    one.train(resume_from_checkpoint=True)
    return logs | {"resumed": logged(one)}


@script
def terminated(folder):
    trainer_of(load(folder), folder, [Signal(signal.SIGTERM, 1)], save_strategy="no").train()


def main(folder, *names):
    (folder := Path(folder)).mkdir(exist_ok=True)
    logs = {}
    for name in names:
        if RANKS == 1:
            AcceleratorState._reset_state(reset_partial_state=True)
        logs[name] = SCRIPTS[name](folder / name)
        if os.environ.get("RANK", "0") == "0":
            (folder / "logs.json").write_text(json.dumps(logs))


if __name__ == "__main__":
    main(*sys.argv[1:])
