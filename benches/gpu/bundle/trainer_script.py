"""The race's Trainer script. It is the same for every engine, and imports none of them."""

import argparse
import json
import resource
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

#: Steps to warm up, and steps that are timed: for a fast engine, and for a slow one.
STEPS, BRIEF_STEPS = (2, 3), (1, 1)
MICRO_BATCHES = 16
GIB = 1 << 30


class Stopwatch(TrainerCallback):
    """Holds the time at which training began, and then that at which each step ended."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, required=True, help="in a sequence")
    parser.add_argument("--result", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument(
        "--brief", dest="steps", action="store_const", const=BRIEF_STEPS, default=STEPS
    )
    parser.add_argument("--deepspeed", help="a config")
    parser.add_argument("--vram-gib", type=float, help="(default: the whole card)")
    return parser.parse_args()


def make_trainer(arguments: argparse.Namespace) -> Trainer:
    settings = TrainingArguments(
        str(arguments.result.parent),
        deepspeed=arguments.deepspeed,
        use_cpu=not torch.cuda.is_available(),
        bf16=True,
        gradient_checkpointing=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=sum(arguments.steps),
        max_grad_norm=1.0,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    set_seed(0)
    shape = (MICRO_BATCHES * sum(STEPS), arguments.tokens)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(model.vocab_size, shape)]
    if arguments.lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return Trainer(model, settings, train_dataset=rows)


def main() -> None:
    arguments, start = parse_arguments(), time.perf_counter()
    if arguments.vram_gib and torch.cuda.is_available():
        share = arguments.vram_gib * GIB / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    trainer = make_trainer(arguments)
    trainer.add_callback(stopwatch := Stopwatch())
    trainer.train()
    first, timed = arguments.steps
    seconds = (stopwatch.times[-1] - stopwatch.times[first]) / timed
    figures = {
        "step_seconds": seconds,
        "tokens_a_second": MICRO_BATCHES * arguments.tokens / seconds,
        "start_seconds": stopwatch.times[0] - start,
        "ram_gib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) / GIB,
        "vram_gib": torch.cuda.max_memory_allocated() / GIB,
        "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][1],
    }
    print("step seconds:", [round(b - a, 2) for a, b in pairwise(stopwatch.times)])
    print(getattr(trainer.model_wrapped, "stats", dict)())
    trained_by = type(trainer.model_wrapped).__module__.partition(".")[0]
    arguments.result.write_text(json.dumps({"trained_by": trained_by, "figures": figures}))


if __name__ == "__main__":
    main()
