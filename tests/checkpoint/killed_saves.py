"""killed_saves.py FOLDER RANKS KILLS: kills jobs as they save, and checks what each leaves."""

import os
import random
import sys
import time
from functools import partial
from pathlib import Path

import torch

from forked_jobs import fork_job, kill
from parity import assert_same_bits
from resume_anywhere import result, start, step

STARTED, SAVED = b"<", b">"


def save_for_ever(folder, tell):
    engine = start(seed=1)
    engine.load_checkpoint(folder)
    while True:
        step(engine)
        tell(STARTED)
        # Two saves in three go onto the tag that is the latest.
        engine.save_checkpoint(folder, f"tag{engine.global_steps // 3 % 2}")
        tell(SAVED)


def files_saved_by_a_fork(folder):
    pids, pipe = fork_job(lambda _: start().save_checkpoint(folder, "tag0"), 1, folder)
    with pipe:
        assert os.waitpid(pids[0], 0)[1] == 0
    return set(folder.glob("tag0/*.safetensors"))


def main(folder, ranks, kills):
    torch.set_num_threads(1)
    draw, unbroken, loaded = random.Random(0), start(), start(seed=2)
    unbroken.save_checkpoint(folder, "tag0")
    first, second = files_saved_by_a_fork(folder), files_saved_by_a_fork(folder)
    assert len(first | second) == 10, "a save must not write over the last one's files"
    outcomes = {"old": 0, "new": 0}
    while sum(outcomes.values()) < kills:
        pids, pipe = fork_job(partial(save_for_ever, folder), ranks, folder)
        with pipe:
            # One whole save, to learn how long the next will take.
            assert pipe.read(1) == STARTED
            began = time.monotonic()
            assert pipe.read(1) == SAVED
            seconds = time.monotonic() - began
            assert pipe.read(1) == STARTED
            time.sleep(draw.random() * seconds)
            kill(draw.sample(pids, ranks))
            marks = STARTED + SAVED + STARTED + pipe.read()
        old, new = (unbroken.global_steps + marks.count(mark) for mark in (SAVED, STARTED))
        loaded.load_checkpoint(folder)
        assert loaded.global_steps in (old, new)
        while unbroken.global_steps < loaded.global_steps:
            step(unbroken)
        assert_same_bits(result(loaded), result(unbroken))
        if old != new:
            outcomes["old" if loaded.global_steps == old else "new"] += 1

    for tag in ("tag0", "tag1"):
        loaded.save_checkpoint(folder, tag)
        assert len(list((folder / tag).iterdir())) == 6, "what the killed saves left is cleared"
    print(outcomes)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
