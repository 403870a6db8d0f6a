"""Runs the parity tests under torchrun, over loopback."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import resume_anywhere
from parity import assert_same_bits

TESTS = Path(__file__).parent
SHARED = [
    "on_ranks.py",
    "test_stage3.py",
    "test_random_models.py",
    "test_checkpoints.py",
    "test_gradients.py",
    "test_gate.py",
]
ALWAYS = [
    "on_ranks",
    "streamed and (do_not_divide or every_stage[streamed-1] or outside_its_module)",
    "streamed and (founding_gan or (adapters and True) or (experts and engine-True))",
    "streamed and (only_rank_0 or an_infinity or ranks_start or gathered_parameters)",
    "cpu and ((unbroken_one and disk-ram-dtype1) or full_disk)",
]
# OFFRAMP_LONG=1 adds the other cases whose reference holds for any number of ranks.
LONG = [
    "test_stage3 and streamed",
    "generated_job",
    "test_checkpoints and not (mirrored or streamed)",
    "cpu and (any_backward or zero_grad_ or kept_gradient or boundaries)",
    "cpu and dtype0 and (edits_reach or micro_batches or written_weights)",
    "cpu and (every_reader or kept_view or loaded_after or set_master or swapped_out)",
]
SELECTED = ALWAYS + LONG * bool(os.environ.get("OFFRAMP_LONG"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(commands, folder, environments=None):
    """The running processes, and a function that returns what one has printed."""
    logs = [folder / f"{at}.log" for at in range(len(commands))]
    processes = []
    try:
        for at, command in enumerate(commands):
            extra = {"GLOO_SOCKET_IFNAME": "lo"} | (environments[at] if environments else {})
            with logs[at].open("w") as log:
                processes.append(
                    subprocess.Popen(
                        command, cwd=TESTS, env=os.environ | extra, stdout=log, stderr=log
                    )
                )
        yield processes, lambda at: logs[at].read_text()
    finally:
        for process in processes:
            process.terminate()
            process.wait()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks_on_machines", [[2], [3], [2, 1]], ids=str)
def test_parity_on_several_ranks(ranks_on_machines, tmp_path):
    selected = " or ".join(f"({expression})" for expression in SELECTED)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(ranks_on_machines)}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    suite = [
        "-m",
        "pytest",
        *SHARED,
        "-xq",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-k",
        f"({selected}) and not cuda and not served",
    ]
    commands = [
        [*launcher, f"--node-rank={machine}", f"--nproc-per-node={ranks}", *suite]
        for machine, ranks in enumerate(ranks_on_machines)
    ]
    with started(commands, tmp_path) as (launchers, output):
        codes = [process.wait() for process in launchers]
        for machine in range(len(launchers)):
            assert not any(codes), "\n".join(map(output, range(len(launchers))))
            assert output(machine).count(" passed") == ranks_on_machines[machine]


RELAY = """
import sys, offramp, parity, resume_anywhere, test_stage3

settings = test_stage3.stage3(sys.argv[1]) if parity.RANKS == 2 else {}
engine = resume_anywhere.start(seed=parity.RANKS % 2, **settings)
engine.load_checkpoint(sys.argv[1])
for _ in range(2):
    resume_anywhere.step(engine)
engine.save_checkpoint(sys.argv[1])
"""


def on_ranks(count, script, *arguments, folder):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    commands = [[sys.executable, "-c", script, *map(str, arguments)]] * count
    return started(commands, folder, [job | {"RANK": str(rank)} for rank in range(count)])


def test_two_ranks_hand_a_job_to_three_and_to_one(tmp_path):
    for count in (2, 3):
        with on_ranks(count, RELAY, tmp_path, folder=tmp_path) as (ranks, output):
            assert [rank.wait(timeout=200) for rank in ranks] == [0] * count, output(0)
    unbroken, resumed = resume_anywhere.start(), resume_anywhere.start(seed=1)
    for _ in range(5):
        resume_anywhere.step(unbroken)
    for saved_at in (2, 4):
        resumed.load_checkpoint(tmp_path, f"global_step{saved_at}")
        for _ in range(5 - saved_at):
            resume_anywhere.step(resumed)
        assert_same_bits(resume_anywhere.result(resumed), resume_anywhere.result(unbroken))


DOOMED = """
import os, signal, sys, torch, offramp, parity, test_stage3

model = parity.mlp()
model.large = torch.nn.Parameter(torch.ones(8 << 20))
settings = parity.config(**test_stage3.stage3(sys.argv[1]))
engine, *_ = offramp.initialize(model=model, config=settings)
try:
    for step in range(3):
        engine.backward(parity.loss_of(engine, step) + model.large.sum())
        if parity.RANK == 1 and sys.argv[2] == "before a step":
            os.kill(os.getpid(), signal.SIGKILL)
        engine.step()
        if parity.RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
except RuntimeError:
    engine.zero_grad()  # Raises the same again.
    sys.exit(0)
"""


@pytest.mark.parametrize("moment", ["before a step", "during its update"])
def test_a_dead_rank_ends_the_others_and_leaves_nothing_behind(moment, tmp_path):
    shared_memory, swap = set(Path("/dev/shm").iterdir()), tmp_path / "swap"
    with on_ranks(3, DOOMED, swap, moment, folder=tmp_path) as (ranks, output):
        assert [rank.wait(timeout=90) for rank in ranks] == [1, -9, 1]
        for survivor in (0, 2):
            assert re.search(r"lost another rank|rank 1 died|rank \d failed", output(survivor))
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    assert not list(swap.iterdir())
