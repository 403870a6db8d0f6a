"""A service that is stopped saves its jobs, and the next one resumes them."""

import copy
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch

from parity import assert_same_bits, loss_of, train
from serving import Service
from test_checkpoints import everything, start


def test_sigterm_saves_the_jobs_as_of_their_last_step(tmp_path):
    with Service("--checkpoint-dir", tmp_path) as service:
        engine, unbroken = start(0, offramp=service.section("live")), start(0)
        train(engine, 2)
        engine.backward(loss_of(engine, 2))
        assert "torch" not in Path(f"/proc/{service.process.pid}/maps").read_text()
        service.process.terminate()
        assert service.process.wait(timeout=60) == 0
        assert not os.path.exists(service.socket)
        with pytest.raises(RuntimeError, match="has stopped or died"):
            engine.step()
    resumed = start(1)
    resumed.load_checkpoint(tmp_path / "live")
    train(unbroken, 2)
    assert_same_bits(everything(resumed), everything(unbroken))


def test_a_restarted_service_resumes_its_jobs(tmp_path, caplog):
    unbroken = start(0, torch.bfloat16)
    for seed in range(3):
        with Service("--checkpoint-dir", tmp_path) as service:
            engine = start(seed, torch.bfloat16, offramp=service.section("again"))
            for each in (engine, unbroken):
                train(each, 2, 2 * seed)
            assert_same_bits(everything(engine), everything(unbroken))
            service.stop()
    assert "resumed the job 'again' at step 4" in caplog.text
    with (
        Service("--checkpoint-dir", tmp_path) as service,
        pytest.raises(ValueError, match=f"Choose another name, or move {tmp_path}/again away"),
    ):
        start(0, torch.bfloat16, 14, offramp=service.section("again"))


@pytest.fixture
def default_service(tmp_path):
    """Starts a service without a --checkpoint-dir, by default always on the same socket."""
    with tempfile.TemporaryDirectory() as short:
        yield lambda name="socket": Service(socket=f"{short}/{name}", state=tmp_path)


def test_ctrl_c_saves_to_a_default_folder_until_the_job_is_dropped(
    default_service, tmp_path, caplog, command
):
    unbroken = start(0, torch.bfloat16)
    for seed in range(3):
        with default_service() as service:
            engine = start(seed, torch.bfloat16, offramp=service.section("job"))
            for each in (engine, unbroken):
                train(each, 2, 2 * seed)
            assert_same_bits(everything(engine), everything(unbroken))
            service.process.send_signal(signal.SIGINT)
            assert service.process.wait(timeout=60) == 0
    assert "resumed the job 'job' at step 4" in caplog.text
    assert len(list(tmp_path.glob("offramp/*/job/*/manifest.json"))) == 1, "saves do not pile up"
    with default_service("another") as other:
        assert start(0, offramp=other.section("job")).global_steps == 0
    with default_service() as service:
        listed = command("serve", "--socket", service.socket, "list")[1].splitlines()[1].split()
        assert (listed[0], listed[1], listed[-1]) == ("job", "6", "saved")
        assert command("serve", "--socket", service.socket, "drop", "../job")[0] == 2
        service.ask({"drop": "job"})
        assert not list(tmp_path.glob("offramp/*/job"))
        train(engine := start(0, offramp=service.section("job")), 1)
        assert engine.global_steps == 1
        service.stop()
    with default_service() as service:  # A drop of a job in memory takes its save too.
        start(0, offramp=service.section("job")).destroy()
        service.ask({"drop": "job"})
        assert start(0, offramp=service.section("job")).global_steps == 0


def test_a_killed_service_goes_on_from_the_newest_save_whoever_made_it(default_service, tmp_path):
    own = tmp_path / "own"

    def run(steps, saves=False, is_killed=False):
        """The states with which it began and ended."""
        with default_service() as service:
            engine = start(0, offramp=service.section("job"))
            began = copy.deepcopy(everything(engine))
            train(engine, steps, engine.global_steps)
            if saves:
                engine.save_checkpoint(own)
            ended = everything(engine)
            if not is_killed:
                service.stop()
        return began, ended

    run(1)
    _, saved = run(2, saves=True, is_killed=True)
    began, stopped = run(1)
    assert_same_bits(began, saved)
    assert_same_bits(run(1, saves=True, is_killed=True)[0], stopped)
    shutil.rmtree(own)
    assert_same_bits(run(0)[0], stopped)


def test_another_run_is_not_resumed_from_the_default_folder(default_service, tmp_path, monkeypatch):
    with default_service() as service:
        train(start(0, offramp=service.section("job")), 1)
        service.stop()
    with default_service() as service:
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir(tmp_path)
            with pytest.raises(ValueError, match=f"drop job`.* and this is .* in {tmp_path}"):
                start(1, offramp=service.section("job"))
        assert start(1, offramp=service.section("job")).global_steps == 1


def test_a_service_that_could_not_run_or_save_does_not_start(tmp_path):
    with Service("--threads", "1000000") as service:
        assert service.process.wait(timeout=60) == 2
        assert "1000000 threads are over the limit of 4096" in service.log.read_text()
    (tmp_path / "file").touch()
    with Service(state=tmp_path / "file") as service:
        assert service.process.wait(timeout=60) == 2
        assert "Choose another folder with --checkpoint-dir" in service.log.read_text()
        assert not os.path.exists(service.socket)


def test_a_service_never_overwrites_later_work(tmp_path):
    with Service("--checkpoint-dir", tmp_path) as service:
        train(start(0, offramp=service.section("behind")), 1)
        ahead = start(1)
        for _ in range(2):
            train(ahead, 1)
            ahead.save_checkpoint(tmp_path / "behind")
        service.stop()
        assert "holds step 2, which stays the latest" in service.log.read_text()
    assert (tmp_path / "behind/latest").read_text().strip() == "global_step2"
    assert {"global_step1", "global_step1-2"} < set(os.listdir(tmp_path / "behind"))


def test_a_service_that_cannot_save_keeps_its_job(tmp_path):
    with Service("--checkpoint-dir", tmp_path) as service:
        train(engine := start(0, offramp=service.section("kept")), 2)
        before = everything(engine)
        (obstacle := tmp_path / "kept").touch()
        service.process.terminate()
        while "keeps its jobs" not in service.log.read_text():
            assert service.process.poll() is None
        obstacle.unlink()
        assert_same_bits(everything(start(1, offramp=service.section("kept"))), before)
        service.stop()
    assert (obstacle / "latest").exists()
