"""How large a micro-batch a SIMULATED RTX 3060 takes with `cpu_checkpointing`, and at what cost.

Run it under `gpu/double/on-card --mib 192`. The model is that of `busy.py`, with its state in
RAM. A sequence has an eighth of the 2,048 tokens that it stands for, so activations too have 1/64
of their bytes. The step that is timed has TRL's chunked loss, and twice the sequences that fit
with neither that nor the offload.
"""

import argparse
import bisect
import gc
import time
from typing import Any

import torch
from trl.kernels import chunked_logprob

import offramp
import simulated_card
from busy import FLOPS, JOBS, SHAPE, SHRINK, build

TOKENS, FEWER_TOKENS, WORDS_A_CHUNK = 2048, 8, 250
JOB = JOBS["ram-12"]


def step(engine: offramp.Engine, sequences: int, is_chunked: bool = True) -> None:
    batch = torch.randint(SHAPE["vocab_size"], (sequences, TOKENS // FEWER_TOKENS), device="cuda")
    if is_chunked:
        model: Any = engine.module
        hidden = model.model(batch).last_hidden_state.flatten(0, 1)
        arguments = hidden, model.lm_head.weight, None, batch.flatten(), 1.0, WORDS_A_CHUNK
        loss = -chunked_logprob.ChunkedLogProbFunction.apply(*arguments)[0].mean()
        del hidden, arguments
    else:
        loss = engine(batch, labels=batch).loss
    engine.backward(loss)
    engine.step()


def most_sequences(engine: offramp.Engine, is_chunked: bool) -> int:
    def fails(sequences: int) -> bool:
        gc.collect()
        engine.zero_grad()
        engine.empty_partition_cache()
        try:
            for _ in range(2):
                step(engine, sequences, is_chunked)
        except torch.OutOfMemoryError:
            return True
        return False

    return bisect.bisect(range(1, 24), False, key=fails)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    chunked_logprob._TRITON_AVAILABLE = False  # The interpreter's time is not a GPU's.
    simulated_card.compute(skip_matmuls=True)
    print(f"simulated: the sequences of {TOKENS:,} tokens that fit, with whole and chunked logits")
    most = {}
    for offloads in (False, True):
        engine = build(JOB, [], {"activation_checkpointing": {"cpu_checkpointing": offloads}})
        most[offloads] = [most_sequences(engine, is_chunked) for is_chunked in (False, True)]
        print(f"  cpu_checkpointing {offloads}: {most[offloads]}", flush=True)
        if not offloads:
            engine.destroy()

    fitting = most[False][0]
    engine.zero_grad()
    step(engine, 2 * fitting)
    simulated_card.bus(JOB.bus_gb_per_second / SHRINK)
    simulated_card.compute(flops=FLOPS / SHRINK / FEWER_TOKENS, skip_matmuls=True)
    torch.cuda.reset_peak_memory_stats()
    start, before = time.monotonic(), engine.stats()["activation_bytes"]
    with simulated_card.trace() as rows:
        step(engine, 2 * fitting)
        torch.cuda.synchronize()
        seconds = time.monotonic() - start
    busy_seconds = sum(row.end - row.start for row in rows if row.kind == "kernel")
    moved_bytes = (engine.stats()["activation_bytes"] - before) * SHRINK
    peak_bytes = torch.cuda.max_memory_allocated() * SHRINK
    print(
        f"{2 * fitting} sequences with offload: {seconds:.0f} s a step, "
        f"{seconds / busy_seconds:.3f} times its compute; {moved_bytes / 1e9:.1f} GB left the "
        f"card, whose peak was {peak_bytes / 2**30:.1f} GiB"
    )


if __name__ == "__main__":
    main()
