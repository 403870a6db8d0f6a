"""killed_trainers.py FOLDER SOCKET TIER RANKS KILLS: kills and restarts a trainer of the service,
and holds its end to an unbroken run without the service."""

import os
import random
import sys
import time
from functools import partial
from pathlib import Path

import torch

import offramp._params.weights
import offramp._runtime.takeover
import parity
from forked_jobs import fork_job, kill
from test_checkpoints import everything, start
from test_stage3 import stage3

BEGUN, STEPPED = b"<", b"."


def run(settings, seed, last_step, result, tell):
    tell(BEGUN)
    engine = start(seed, torch.float16, 5003, gradient_accumulation_steps=2, **settings)
    while engine.global_steps < last_step:
        parity.train(engine, 2, engine.micro_steps)
        tell(STEPPED)
    torch.save(everything(engine), f"{result}{parity.RANK}")


def main(folder, socket, tier, ranks, kills):
    torch.set_num_threads(1)
    if tier == "mirrored":
        offramp._runtime.takeover.resident_class = lambda _: offramp._params.weights.MirroredWeights
    plain = stage3(folder, host_memory=ranks * 600_000) if tier == "nvme" else {"offramp": {}}
    service = {"service": {"socket": socket, "job": f"killed-{tier}-{ranks}"}}
    served, draw, steps = plain | {"offramp": plain["offramp"] | service}, random.Random(0), 0
    start(0).destroy()  # Imports, once, whatever PyTorch imports late.

    def finish(settings, seed, last_step, name):
        pids, pipe = fork_job(partial(run, settings, seed, last_step, folder / name), ranks, folder)
        with pipe:
            assert pipe.read(1) == BEGUN
            began = time.monotonic()
            taken = pipe.read().count(STEPPED)
        assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * ranks
        return taken, time.monotonic() - began

    steps, seconds = finish(served, 0, 3, "served")
    for restart in range(1, kills + 1):
        # Another seed, so that whatever the job does not give back is wrong.
        pids, pipe = fork_job(partial(run, served, restart, 1e9, None), ranks, folder)
        with pipe:
            assert pipe.read(1) == BEGUN
            if restart % 4:  # The others are killed as they start.
                assert pipe.read(1) == STEPPED
                steps += 1
            time.sleep(draw.random() * seconds / 2)
            kill(draw.sample(pids, ranks))
            steps += pipe.read().count(STEPPED)
    last_step = steps + kills + 1  # A kill may come between a step and its report.
    taken, _ = finish(served, -1, last_step, "served")
    assert 1 <= taken <= kills + 1, "no reported step may be lost"
    finish(plain, 0, last_step, "unbroken")
    for rank in range(ranks):
        results = (torch.load(folder / f"{name}{rank}") for name in ("served", "unbroken"))
        parity.assert_same_bits(*results)
    print(f"{last_step} steps, of which {kills + 1 - taken} were finished for a dead trainer")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
