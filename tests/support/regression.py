"""A small regression under Trainer and under Accelerate, with a DeepSpeed config and without.

Run under Offramp 0.1.0, or under DeepSpeed, this saves the runs that `earlier_runs` holds:

offramp run support/regression.py earlier_runs/offramp
DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 support/regression.py earlier_runs/deepspeed
"""

import json
import os
import shutil
import sys
from pathlib import Path

import accelerate
import transformers
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler
from torch import nn
from torch.utils.data import DataLoader
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from moving_over import waves

RANKS = int(os.environ.get("WORLD_SIZE", 1))
ADAMW = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
}
#: The sections of each earlier run under Trainer.
EARLIER = {"optimizer": {"optimizer": ADAMW}, "both": {"optimizer": ADAMW, "scheduler": DECAY}}


def forget_the_last_run():
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


class Model(nn.Module):
    """Its weights start as bf16 can hold them, so a cast model begins where the plain one does."""

    def __init__(self, phase=0):
        super().__init__()
        self.first, self.last = nn.Linear(7, 13), nn.Linear(13, 1)
        for at, parameter in enumerate(self.parameters()):
            parameter.data.copy_((waves(*parameter.shape, phase=phase + at) / 2).bfloat16())

    def forward(self, features, labels):
        guess = self.last(self.first(features).tanh())[:, 0]
        return {"loss": nn.functional.mse_loss(guess, labels), "guess": guess}


def rows():
    """In pairs, with two to a window, the last of an epoch's three windows is short."""
    count = 10 * RANKS
    pairs = zip(waves(count, 7, phase=9), 3 * waves(count, phase=5) + 2, strict=True)
    return [{"features": features, "labels": label} for features, label in pairs]


def config(stage=2, **extra):
    """It leaves all that it can to the script."""
    zero = {"stage": stage}
    return {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero} | extra


def arguments(folder, deepspeed=None, **options):
    forget_the_last_run()
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), deepspeed=deepspeed, **defaults | options)


def make_trainer(args, kind=transformers.Trainer, model=None, **options):
    data = {"train_dataset": rows(), "eval_dataset": rows()}
    return kind(model or Model(), args, **data | options)


def make_accelerator(settings=None, **options):
    forget_the_last_run()
    accelerate.PartialState(cpu=True)
    plugin = None if settings is None else DeepSpeedPlugin(hf_ds_config=settings)
    return accelerate.Accelerator(deepspeed_plugin=plugin, **options)


def earlier_trainer(folder, case, **options):
    settings = config(gradient_accumulation_steps="auto", gradient_clipping="auto", **EARLIER[case])
    return make_trainer(arguments(folder, settings, weight_decay=0.1, warmup_steps=2, **options))


def earlier_loop(state, resumes):
    """The losses of the second epoch. The state is that after the first."""
    accelerator = make_accelerator(config(gradient_clipping=0.5, **EARLIER["both"]))
    optimizer = DummyOptim((model := Model()).parameters(), 0.02, 0.1)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(rows(), 2), DummyScheduler(optimizer, 10, 2)
    )

    def epoch():
        for batch in loader:
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            yield loss.item()

    if resumes:
        accelerator.load_state(str(state))
    else:
        list(epoch())
        accelerator.save_state(str(state))
    return list(epoch())


def _save_earlier_runs(folder):
    ends = {"accelerate": earlier_loop(folder / "accelerate", resumes=False)}
    for case in EARLIER:
        trainer = earlier_trainer(folder / case, case, save_strategy="steps", save_steps=3)
        trainer.train()
        history = trainer.state.log_history[3:6]
        ends[case] = {key: [entry[key] for entry in history] for key in ("loss", "grad_norm")}
        shutil.rmtree(folder / case / "checkpoint-6")
    (folder / "ends.json").write_text(json.dumps(ends, indent=1) + "\n")
    for pattern in ("*.py", "training_args.bin", "rng_state*", "random_states*"):
        for path in folder.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    _save_earlier_runs(Path(sys.argv[1]))
