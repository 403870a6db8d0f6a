"""The longest sequence on which all weights of an 8B train, on a SIMULATED RTX 3060.

Run it under `gpu/double/on-card --mib 192`. The job is the yardstick's in miniature, under `--auto`
and a Trainer that asks for no checkpointing. A token stands for eight. Once the blocks' inputs
leave the card, their number no longer bears on it, so the search has only a few blocks.
"""

import argparse
import bisect
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import simulated_card
from busy import SHRINK
from yardstick import JOBS, NARROWING, switch_on_auto

TARGET_TOKENS, SEARCH_LAYERS, OUT_OF_MEMORY = 45_056, 4, 3
LENGTHS = range(TARGET_TOKENS + 4096, 2 * TARGET_TOKENS, 4096)


def train(tokens: int, layers: int, micro_batches: int, folder: Path) -> None:
    shape = JOBS["8b"].shape()
    shape.num_hidden_layers = layers
    loader: Any = transformers.AutoModelForCausalLM
    loader.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder / "model")
    switch_on_auto(folder)
    model = loader.from_pretrained(folder / "model", dtype=torch.bfloat16)
    settings = transformers.TrainingArguments(
        str(folder / "output"),
        bf16=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=micro_batches,
        max_steps=2,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    )
    ids = torch.randint(shape.vocab_size, (2 * micro_batches, tokens // NARROWING))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def peak_of(tokens: int, layers: int, path: Path) -> str | None:
    """In words; None if it does not fit. Each try has the card and the RAM to itself."""
    options = ["--tokens", str(tokens), "--layers", str(layers), "--path", str(path)]
    result = subprocess.run([sys.executable, __file__, *options], capture_output=True, text=True)
    if result.returncode not in (0, OUT_OF_MEMORY):
        sys.exit(result.stderr)
    return None if result.returncode else result.stdout.splitlines()[-1]


def main() -> None:
    layers = JOBS["8b"].counts["num_hidden_layers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on a drive")
    parser.add_argument("--tokens", type=int, help="try only this length")
    parser.add_argument("--layers", type=int, default=layers, help="with --tokens")
    parser.add_argument("--micro-batches", type=int, default=1, help="with --tokens")
    arguments = parser.parse_args()
    if arguments.tokens is None:
        peak = peak_of(TARGET_TOKENS, layers, arguments.path)
        print(f"simulated, {TARGET_TOKENS:,} tokens: {peak or 'out of memory'}", flush=True)
        fitting = bisect.bisect(
            LENGTHS, False, key=lambda tokens: not peak_of(tokens, SEARCH_LAYERS, arguments.path)
        )
        longest = f"{LENGTHS[fitting - 1]:,}" if fitting else f"under {LENGTHS[0]:,}"
        print(f"simulated, the longest that fits with {SEARCH_LAYERS} layers: {longest} tokens")
        return
    torch.set_num_threads(1)
    simulated_card.compute(skip_matmuls=True)
    try:
        with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
            sizes = arguments.tokens, arguments.layers, arguments.micro_batches
            train(*sizes, Path(folder).absolute())
    except torch.OutOfMemoryError as error:
        print(error, file=sys.stderr)
        sys.exit(OUT_OF_MEMORY)
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        "{:.1f} GiB allocated at most, of {:.1f} reserved".format(
            *(one * SHRINK / 2**30 for one in peaks)
        )
    )


if __name__ == "__main__":
    main()
