"""What a job listens on, and what Ctrl-Z does to it."""

import ipaddress
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from offramp._cli import main
from test_ranks import free_port

OFFRAMP = [sys.executable, "-m", "offramp"]
_LISTENING = "0A"
# It says that it is up, and waits for the test.
JOB = """
import os, sys, torch, offramp
if sys.argv[1] == "script":
    torch.distributed.init_process_group("gloo", "env://")
elif sys.argv[1] != "initialize":
    offramp.init_distributed(init_method=sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
settings = {"optimizer": {"type": "Adam"}}
engine, *_ = offramp.initialize(model=torch.nn.Linear(2, 2), config=settings)
engine.backward(engine(torch.ones(2)).sum())
engine.step()
gloo, nccl = (os.getenv(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL"))
os.write(1, f"{os.getpid()} {gloo} {nccl}\\n".encode())
sys.stdin.read()
"""


@contextmanager
def running(command, **variables):
    """In a process group of its own, as under a shell. It ends when its input does."""
    inherited = {k: v for k, v in os.environ.items() if not k.endswith("_SOCKET_IFNAME")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = inherited | variables
    with subprocess.Popen(command, env=environment, preexec_fn=os.setpgrp, **pipes) as process:
        try:
            yield process
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            os.killpg(process.pid, signal.SIGCONT)
            raise


def listening_addresses(pid):
    inodes = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            inodes.add(os.readlink(link))
    found = set()
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == _LISTENING and f"socket:[{inode}]" in inodes:
                words = struct.iter_unpack(">I", bytes.fromhex(local.partition(":")[0]))
                found.add(str(ipaddress.ip_address(b"".join(struct.pack("=I", *w) for w in words))))
    return found


def assert_on_loopback(lines):
    for pid, *interfaces in map(str.split, lines):
        assert interfaces == ["lo", "lo"]
        assert listening_addresses(pid) == {"127.0.0.1"}


def test_a_job_on_one_machine_listens_only_on_loopback(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    command = [*OFFRAMP, "exec", "deepspeed", "--num_gpus=2", "--no_local_rank", script, "script"]
    with running(command) as launcher:
        assert_on_loopback([launcher.stdout.readline() for _ in range(2)])
        assert listening_addresses(launcher.pid) == {"127.0.0.1"}
    assert launcher.returncode == 0


@pytest.mark.parametrize("starter", ["initialize", "tcp://localhost:{}"])
def test_a_store_that_a_rank_starts_listens_only_on_loopback(starter):
    port = str(free_port())
    command = [sys.executable, "-c", JOB, starter.format(port)]
    job = {"MASTER_ADDR": "localhost", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with running(command, RANK="0", **job) as first, running(command, RANK="1", **job) as second:
        assert_on_loopback([rank.stdout.readline() for rank in (first, second)])
        first.stdin.close()  # Or the other would linger for it.


def test_a_port_that_is_taken_is_named(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["run", f"--master_port={taken.getsockname()[1]}", __file__]) == 2
    assert "Leave out --master_port" in capsys.readouterr().err


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


# A rank with a worker, and a launcher of someone else's that starts it as torchrun does.
RANK = ["sh", "-c", "exec 3<&0; cat <&3 & echo $$ $!; wait"]
LAUNCHER = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"


@pytest.mark.parametrize(
    "launcher",
    [["run", "--no_python", "--no_local_rank"], ["exec", sys.executable, "-c", LAUNCHER]],
    ids=["run", "exec"],
)
def test_ctrl_z_stops_the_ranks_and_fg_resumes_them(launcher):
    with running([*OFFRAMP, *launcher, *RANK]) as process:
        pids = [process.pid, *process.stdout.readline().split()]
        assert len(pids) == 3
        for number in (signal.SIGTSTP, signal.SIGCONT) * 2:
            os.killpg(process.pid, number)
            while {is_stopped(pid) for pid in pids} != {number == signal.SIGTSTP}:
                time.sleep(0.01)
    assert process.returncode == 0
