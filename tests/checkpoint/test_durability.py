"""Kills, long runs, old checkpoints and the stress command. OFFRAMP_LONG=1 makes it 200 kills."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import offramp
import resume_anywhere
from offramp._cli import main
from parity import assert_same_bits, config, mlp, run_script, state_of, train
from paths import TESTS, with_test_modules
from test_stage3 import stage3
from test_swap import swap_files

KILLS = 200 if os.environ.get("OFFRAMP_LONG") else 12


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_save_leaves_the_old_or_the_new_checkpoint(ranks, tmp_path):
    command = [
        sys.executable,
        TESTS / "checkpoint/killed_saves.py",
        tmp_path,
        str(ranks),
        str(KILLS),
    ]
    subprocess.run(command, check=True, env=with_test_modules() | {"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.parametrize("version", [1, 2])
def test_the_committed_checkpoint_of_each_version_opens_whole(version):
    """It was saved on two ranks, three steps and half a window in. Never save it again."""
    folder = TESTS / f"checkpoint_v{version}"
    engine = resume_anywhere.start(seed=1, gradient_accumulation_steps=2)
    _, client_state = engine.load_checkpoint(folder)
    assert client_state == {"epoch": 3, "sizes": (1, 2)}
    assert (engine.global_steps, engine.micro_steps) == (3, 7)
    resume_anywhere.step(engine)
    found = state_of(engine) | dict(engine.named_buffers())
    expected = safetensors.torch.load_file(folder / "one_step_later.safetensors")
    assert_same_bits({name: t for name, t in found.items() if t is not None}, expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_2000_steps_hold_no_more_memory_descriptors_or_disk(tmp_path):
    settings = config(**stage3(tmp_path / "swap", host_memory="600KiB"))
    engine, *_ = offramp.initialize(model=mlp(5000), config=settings)
    samples = []
    for _ in range(5):
        train(engine, 400)
        engine.save_checkpoint(tmp_path / "saved", "last")
        swap_bytes = sum(path.stat().st_blocks for path in swap_files(tmp_path / "swap"))
        files = len(list(tmp_path.rglob("*")))
        samples.append((resident_bytes(), len(os.listdir("/proc/self/fd")), swap_bytes, files))
    assert engine.stats()["disk_read_bytes"] > 2000 * 300_000
    (memory, descriptors, *disk), (memory_later, descriptors_later, *disk_later) = samples[1::3]
    assert memory_later - memory < 4 << 20, samples
    assert descriptors_later <= descriptors + 2, samples  # A ring is made when one is first needed.
    assert disk_later == disk


def test_saving_and_loading_add_a_bounded_buffer(tmp_path):
    script = """
        import torch, offramp, parity
        from pathlib import Path

        def peak_bytes():
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

        model = torch.nn.Linear(6000, 4000)
        model.frozen = torch.nn.Parameter(torch.ones(24_000_000), requires_grad=False)
        engine, *_ = offramp.initialize(model=model, config=parity.config(swap=sys.argv[1]))
        engine.backward(model.weight.sum())
        engine.step()
        engine.synchronize()
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before = peak_bytes()
        engine.save_checkpoint(sys.argv[1])
        engine.load_checkpoint(sys.argv[1])
        assert peak_bytes() - before < 48 << 20, peak_bytes() - before  # Half of one tensor.
    """
    run_script(script, tmp_path)


def stress(folder, *arguments):
    command = [sys.executable, "-m", "offramp", "stress", "--path", folder, "--size", "24MiB"]
    process = subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True)
    while not (files := swap_files(folder, process.pid)) or len(files) < 3:
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.3)
    return process


def test_stress_checks_every_page_and_reports(tmp_path, capsys):
    arguments = ["stress", "--path", str(tmp_path / "new"), "--size", "24MiB", "--seconds", "0"]
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["size_bytes"] == pytest.approx(24 << 20, rel=0.02)
    assert report["reads"]["bytes"] > report["verified_bytes"] > 1.6 * report["size_bytes"]
    assert 0 < report["writes"]["p50_ms"] <= report["writes"]["max_ms"]
    assert main(arguments) == 0
    assert "no mismatch" in capsys.readouterr().out
    assert main([*arguments, "--size", "999999GiB"]) == 2
    assert "--path: cannot keep" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_stress_fails_on_a_drive_that_changes_bytes(tmp_path):
    process = stress(tmp_path, "--seconds", "60")
    while process.poll() is None:
        for path in swap_files(tmp_path, process.pid):
            with contextlib.suppress(OSError), path.open("r+b") as swap:
                swap.write(b"\xa5" * 9)
        time.sleep(0.02)
    assert process.returncode == 1
    assert f"FAILED: the swap file in {tmp_path}" in process.communicate()[0]


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_job_that_is_ended_leaves_no_swap_and_spares_its_neighbour(how, code, tmp_path):
    engines = []
    for swap in (tmp_path, None):
        torch.manual_seed(0)
        settings = config(**stage3(swap, **({"host_memory": "600KiB"} if swap else {})))
        engines.append(offramp.initialize(model=mlp(5000), config=settings)[0])
        train(engines[-1], 2)
    process = stress(tmp_path, "--seconds", "60")
    process.send_signal(how)
    process.communicate(timeout=30)
    assert process.returncode == code
    assert not list(tmp_path.iterdir())
    for engine in engines:
        train(engine, 2)
    assert_same_bits(*map(state_of, engines))
