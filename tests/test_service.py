"""Jobs that outlive their trainers. The `served` device runs the parity tests through a service."""

import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import offramp
from offramp._cli import main
from parity import assert_same_bits, config, loss_of, mlp, state_of, train
from serving import Service
from test_checkpoints import everything, start
from test_stage3 import stage3
from test_swap import swap_files

KILLS = 100 if os.environ.get("OFFRAMP_LONG") else 4


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("tier", "ranks"), [("ram", 1), ("mirrored", 1), ("nvme", 1), ("nvme", 2)])
def test_a_killed_trainer_ends_as_an_unbroken_one(tier, ranks, service, tmp_path):
    script = Path(__file__).with_name("killed_trainers.py")
    command = [sys.executable, script, tmp_path, service.socket, tier, str(ranks), str(KILLS)]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def test_attaching_drops_an_unfinished_window_and_says_so(service, caplog):
    job = {"gradient_accumulation_steps": 2, "offramp": service.section("window")}
    first, unbroken = start(0, **job), start(0, gradient_accumulation_steps=2)
    train(first, 5)
    first.destroy()
    second = start(1, **job, gradient_clipping=0.25)
    assert "attached to the job 'window' at step 2" in caplog.text
    train(unbroken, 4)
    assert_same_bits(everything(second), everything(unbroken))
    for engine in (second, unbroken):
        train(engine, 2)
    assert second.get_global_grad_norm() == unbroken.get_global_grad_norm()
    moments = (state_of(engine)["transposed.exp_avg"] for engine in (second, unbroken))
    assert not torch.equal(*moments), "the new clipping is in force"


def test_a_loaded_checkpoint_becomes_the_jobs_state(service, tmp_path):
    saved, job = start(0), {"offramp": service.section("loaded")}
    train(saved, 3)
    saved.save_checkpoint(tmp_path)
    first = start(1, **job)
    first.load_checkpoint(tmp_path)
    first.destroy()
    assert_same_bits(everything(start(2, **job)), everything(saved))


def test_a_load_inside_a_window_is_kept_up_to_that_window_and_a_step_back_warns(service, tmp_path):
    job = {"gradient_accumulation_steps": 2, "offramp": service.section("back")}
    first = start(0, **job)
    train(first, 3)
    first.save_checkpoint(tmp_path)
    train(first, 3)
    first.destroy()
    second = start(1, **job)
    with pytest.warns(UserWarning, match="back from step 3 to step 1"):
        second.load_checkpoint(tmp_path)
    second.destroy()
    third = start(2, **job)
    assert (third.global_steps, third.micro_steps) == (1, 2)


def test_a_scheduler_that_the_script_steps_and_a_buffer_that_grows_come_back(service, tmp_path):
    job = {"offramp": service.section("by-hand")}
    first = start(0, **job)
    for step in range(1, 3):
        first.module.register_buffer("seen", torch.arange(step))
        first.backward(loss_of(first, step))
        first.optimizer.step()
        first.lr_scheduler.step()
    before = everything(first)
    first.destroy()
    service.ask({"checkpoint": {"job": "by-hand", "folder": str(tmp_path)}})
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    assert_same_bits(everything(start(1, **job)), before)


def test_writes_after_the_last_step_are_told_of(service):
    job = {"offramp": service.section("written")}
    first = start(0, **job)
    train(first, 1)
    for p in first.parameters():
        p.data.zero_()
    first.destroy()
    with pytest.warns(UserWarning, match="wrote to weights or optimizer state after step 1"):
        start(1, **job)


def test_a_trainer_that_counts_for_itself_must_resume_from_a_checkpoint(service, monkeypatch):
    monkeypatch.setitem(offramp._checkpoint.trainers._TRAINERS, __name__, "This test")
    job = {"offramp": service.section("counted")}
    first = start(0, **job)
    train(first, 1)
    first.destroy()
    with pytest.raises(RuntimeError, match="at step 1, but This test would start its data"):
        train(start(1, **job), 1)


def test_another_model_and_a_second_client_are_refused(service):
    job = {"offramp": service.section("taken")}
    engine = start(0, **job)
    with pytest.raises(ValueError, match="job 'taken' has a live client"):
        start(0, **job)
    train(engine, 1)
    before = everything(engine)
    engine.destroy()
    with pytest.raises(ValueError, match=r"'body.0.weight' of shape \(13, 7\).*shape \(14, 7\)"):
        start(0, width=14, **job)
    with pytest.raises(ValueError, match="it has fp32 moments where this one has int8"):
        start(0, offramp=job["offramp"] | {"moments": "int8"})
    with pytest.raises(ValueError, match="it has 2 parameter groups, not 1"):
        offramp.initialize(model=type(engine.module)(), config=config(**job))
    assert_same_bits(everything(start(1, **job)), before)


def test_jobs_share_a_budget_and_are_listed_saved_and_dropped(tmp_path, capsys):
    with Service("--host-memory", "40MiB") as service:

        def command(*words):
            code = main(["serve", "--socket", service.socket, *map(str, words)])
            return code, "".join(capsys.readouterr())

        def begin(name):
            return start(0, torch.bfloat16, 60_000, offramp=service.section(name))

        engines = [begin("one"), begin("two")]
        with pytest.raises(ValueError, match=r"needs \d+ bytes.*may use 41943040 bytes.*holds \d+"):
            begin("three")
        train(engines[0], 3)
        before = everything(engines[0])
        engines[0].destroy()
        capsys.readouterr()
        assert command("checkpoint", "one", "--checkpoint-dir", tmp_path)[0] == 0
        one, two = json.loads(command("list", "--json")[1])
        assert (one["job"], one["step"], one["attached"], two["attached"]) == (
            "one",
            3,
            False,
            True,
        )
        assert two["host_bytes"] == engines[1].stats()["host_bytes"]
        assert command("list")[1].splitlines()[1].split()[:3] == ["one", "3", "1"]
        assert command("drop", "two") == (2, "offramp serve: job 'two' has a live client already\n")
        assert command("drop", "one")[0] == 0
        assert "there is no job 'one'" in command("drop", "one")[1]
        assert begin("three").global_steps == 0

    resumed = start(1, torch.bfloat16, 60_000)
    resumed.load_checkpoint(tmp_path / "one")
    assert_same_bits(everything(resumed), before)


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


def test_a_missing_or_dead_service_is_an_error_and_its_socket_is_reclaimed():
    with Service() as service:
        settings = config(offramp=service.section("job"))
        assert stat.S_IMODE(os.stat(service.socket).st_mode) == 0o600
        with Service(socket=service.socket) as second:
            assert second.process.wait() == 2
            assert "a running service is listening there" in second.log.read_text()
        engine, *_ = offramp.initialize(model=mlp(), config=settings)
        train(engine, 1)
        service.process.kill()
        service.process.wait()
        for call in (lambda: train(engine, 1), engine.synchronize, lambda: state_of(engine)):
            with pytest.raises(RuntimeError, match=f"{service.socket} has stopped or died"):
                call()
        with pytest.raises(RuntimeError, match="Start it with `offramp serve --socket"):
            offramp.initialize(model=mlp(), config=settings)
        with Service(socket=service.socket):
            assert offramp.initialize(model=mlp(), config=settings)[0].global_steps == 0


def test_a_file_in_the_sockets_place_is_left_alone(tmp_path, capsys):
    (tmp_path / "f").write_text("mine")
    with Service(socket=str(tmp_path / "f")) as service:
        assert service.process.wait() == 2
    assert (tmp_path / "f").read_text() == "mine"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_another_user_is_refused_even_if_the_socket_lets_them_in():
    with Service() as service:
        os.chmod(service.socket, 0o666)
        os.chmod(os.path.dirname(service.socket), 0o755)
        if (pid := os.fork()) == 0:
            with contextlib.suppress(BaseException), socket.socket(socket.AF_UNIX) as client:
                os.setuid(65534)
                client.connect(service.socket)
                os._exit(b"belongs to user 65534" not in client.recv(1000))
            os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0


def test_a_dead_trainers_forked_worker_does_not_keep_its_job(service):
    script = f"""
import os, signal, time, parity, test_checkpoints
engine = test_checkpoints.start(0, offramp={service.section("orphaned")})
parity.train(engine, 1)
if (worker := os.fork()) == 0:
    time.sleep(200)
print(worker, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as trainer:
        worker = int(trainer.stdout.readline())
    try:
        assert start(1, offramp=service.section("orphaned")).global_steps == 1
    finally:
        os.kill(worker, signal.SIGKILL)


def test_one_jobs_disk_error_harms_no_other(service, tmp_path):
    def on_disk(name):
        section = {"host_memory": "2MiB"} | service.section(name)
        return start(0, width=60_000, **stage3(tmp_path / name, **section))

    doomed, healthy, unbroken = on_disk("doomed"), on_disk("healthy"), start(0, width=60_000)
    for engine in (doomed, healthy, unbroken):
        train(engine, 1)
        engine.synchronize()
    for path in swap_files(tmp_path / "doomed", service.process.pid):
        os.truncate(path, 0)
    with pytest.raises(OSError, match=f"the swap file in {tmp_path}/doomed failed"):
        train(doomed, 2)
    for engine in (healthy, unbroken):
        train(engine, 2)
    assert_same_bits(everything(healthy), everything(unbroken))
    doomed.destroy()
    assert on_disk("doomed").global_steps == 0, "a failed job must not be attached to"


def stop(service):
    service.process.terminate()
    assert service.process.wait(timeout=60) == 0


def test_a_restarted_service_resumes_its_jobs(tmp_path, caplog):
    unbroken = start(0, torch.bfloat16)
    for seed in range(3):
        with Service("--checkpoint-dir", tmp_path) as service:
            engine = start(seed, torch.bfloat16, offramp=service.section("again"))
            for each in (engine, unbroken):
                train(each, 2, 2 * seed)
            assert_same_bits(everything(engine), everything(unbroken))
            stop(service)
    assert "resumed the job 'again' at step 4" in caplog.text
    with (
        Service("--checkpoint-dir", tmp_path) as service,
        pytest.raises(ValueError, match=f"Choose another name, or move {tmp_path}/again away"),
    ):
        start(0, torch.bfloat16, 14, offramp=service.section("again"))


def test_a_service_never_overwrites_later_work(tmp_path):
    with Service("--checkpoint-dir", tmp_path) as service:
        train(start(0, offramp=service.section("behind")), 1)
        ahead = start(1)
        for _ in range(2):
            train(ahead, 1)
            ahead.save_checkpoint(tmp_path / "behind")
        stop(service)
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
        stop(service)
    assert (obstacle / "latest").exists()


def test_a_job_cannot_grow(service):
    engine = start(0, offramp=service.section("fixed"))
    engine.module.first.bias.requires_grad_(True)
    with pytest.raises(RuntimeError, match="set requires_grad to False after it"):
        train(engine, 1)
