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
from torch import nn

import offramp
from marks import IS_LONG, only_when_long
from offramp._cli import main
from parity import assert_same_bits, config, loss_of, mlp, run_script, state_of, train
from paths import with_test_modules
from serving import Service
from test_checkpoints import everything, start
from test_stage3 import stage3
from test_swap import swap_files

KILLS = 100 if IS_LONG else 4


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("tier", "ranks"), [("ram", 1), ("mirrored", 1), ("nvme", 1), ("nvme", 2)])
def test_a_killed_trainer_ends_as_an_unbroken_one(tier, ranks, service, tmp_path):
    script = Path(__file__).with_name("killed_trainers.py")
    command = [sys.executable, script, tmp_path, service.socket, tier, str(ranks), str(KILLS)]
    subprocess.run(command, check=True, env=with_test_modules() | {"GLOO_SOCKET_IFNAME": "lo"})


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


def die(engine):
    """As the service sees a kill."""
    engine._managed.close()


def test_a_job_whose_trainer_died_after_writes_trains_only_after_a_load(tmp_path):
    told = "wrote to weights or optimizer state after step 1"
    with Service("--checkpoint-dir", tmp_path) as service:
        first = start(0, offramp=service.section("written"))
        train(first, 1)
        for p in first.parameters():
            p.data.zero_()
        die(first)
        with pytest.warns(UserWarning, match=told):
            second = start(1, offramp=service.section("written"))
        with pytest.raises(RuntimeError, match=told):
            train(second, 1)
        service.stop()
    with Service("--checkpoint-dir", tmp_path) as service:
        for _ in range(2):  # From the save, and then from the service's memory.
            with pytest.warns(UserWarning, match=told):
                third = start(2, offramp=service.section("written"))
            with pytest.raises(RuntimeError, match=told):
                train(third, 1)
            die(third)
        with pytest.warns(UserWarning, match=told):
            last = start(3, offramp=service.section("written"))
        last.save_checkpoint(tmp_path / "accepted")
        last.load_checkpoint(tmp_path / "accepted")
        train(last, 1)
        assert last.global_steps == 2


def with_own_state(seed, **settings):
    torch.manual_seed(seed)
    model = mlp()
    model[2].count = nn.Parameter(torch.tensor(0), requires_grad=False)
    return offramp.initialize(model=model, config=config(**settings))[0]


def note_in_own_state(engine):
    state, weight = engine.optimizer.state, engine.module[0].weight
    state[weight]["average"] = 0.5 * state[weight].get("average", 0) + weight.detach()
    state["notes"] = [*state.get("notes", []), engine.global_steps]
    engine.module[2].count.data += 1


def own_state_of(engine):
    state, model = engine.optimizer.state, engine.module
    own = state[model[0].weight]["average"], state["notes"], model[2].count.clone()
    return own, model[0].weight.detach().clone(), engine.global_steps


def test_a_job_keeps_the_scripts_own_state_as_a_checkpoint_does(service, tmp_path):
    job = {"offramp": service.section("own-keys")}
    first = with_own_state(0, **job)
    for step in range(3):
        note_in_own_state(first)
        train(first, 1, step)
    expected = own_state_of(first)
    die(first)
    service.ask({"checkpoint": {"job": "own-keys", "folder": str(tmp_path)}})
    (loaded := with_own_state(1)).load_checkpoint(tmp_path)
    for engine in (loaded, with_own_state(2, **job)):
        assert_same_bits(own_state_of(engine), expected)


def train_and_go_on(engine):
    train(engine, 2)
    note_in_own_state(engine)
    with torch.no_grad():  # Reading is no write.
        loss_of(engine, 0), engine.module.state_dict(), engine.optimizer.state_dict()


@pytest.mark.parametrize("end", ["exit", "destroy"])
def test_a_script_that_ends_leaves_the_job_all_that_it_did_after_its_last_step(end, service):
    section = service.section(f"ended-by-{end}")
    if end == "exit":
        engine = f"(engine := t.with_own_state(0, offramp={section}))"
        run_script(f"import test_service as t; t.train_and_go_on({engine})")
    else:
        train_and_go_on(first := with_own_state(0, offramp=section))
        first.destroy()
    train_and_go_on(unbroken := with_own_state(0))
    second = with_own_state(1, offramp=section)
    for engine in (second, unbroken):
        train(engine, 1, 2)
    assert_same_bits(own_state_of(second), own_state_of(unbroken))


ENDS_WITH_A_WRITE = """
import sys
import test_service as t

engine = t.with_own_state(0, offramp={section})
t.train(engine, 1)
weight = engine.module[0].weight
{written}.data.mul_(2)
sys.exit(0)
"""
A_MOMENT = "engine.optimizer.state[weight]['exp_avg']"


@pytest.mark.parametrize(
    ("written", "ranks"),
    [
        ("weight", 1),
        (A_MOMENT, 2),
        pytest.param("weight", 2, marks=only_when_long),
        pytest.param(A_MOMENT, 1, marks=only_when_long),
    ],
)
def test_a_job_that_was_left_with_a_write_does_not_train_on(written, ranks, service, tmp_path):
    section = service.section(f"merged-{len(written)}-{ranks}")
    script = tmp_path / "script.py"
    script.write_text(ENDS_WITH_A_WRITE.format(section=section, written=written))
    command = [sys.executable, "-m", "offramp", "run", "--num_gpus", str(ranks), script]
    environment = with_test_modules()
    first, second = (
        subprocess.run(command, capture_output=True, text=True, env=environment) for _ in range(2)
    )
    assert first.returncode == 0, first.stderr
    assert second.returncode != 0
    assert "RuntimeError: the last trainer of job" in second.stderr


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_left_out_a_step_may_go_on_from_where_it_ended(service):
    for _ in range(2):
        engine = with_own_state(0, offramp=service.section("behind"))
        scheduler = torch.optim.lr_scheduler.StepLR(engine.optimizer, 1)
        scheduler.step()
        train(engine, 2)
        steps = engine.global_steps
        engine.destroy()
    assert steps == 4


def test_a_scheduler_that_the_job_was_not_given_must_not_start_anew(service):
    def begin(**settings):
        engine, optimizer, *_ = offramp.initialize(model=mlp(), config=config(**settings))
        return engine, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    def run(engine, scheduler, steps):
        for _ in range(steps):
            train(engine, 1, engine.global_steps)
            scheduler.step()

    job = {"offramp": service.section("unscheduled")}
    run(*(first := begin(**job)), 3)
    die(first[0])
    second, scheduler = begin(**job)
    with pytest.raises(RuntimeError, match="scheduler is at 0 and not at 3"):
        train(second, 1, 3)
    second.zero_grad()
    for _ in range(3):
        scheduler.step()
    run(second, scheduler, 1)
    torch.manual_seed(0)
    run(*(unbroken := begin()), 4)
    assert_same_bits(state_of(second), state_of(unbroken[0]))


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
    with subprocess.Popen(command, env=with_test_modules(), stdout=subprocess.PIPE) as trainer:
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


def test_a_job_cannot_grow(service):
    engine = start(0, offramp=service.section("fixed"))
    engine.module.first.bias.requires_grad_(True)
    with pytest.raises(RuntimeError, match="set requires_grad to False after it"):
        train(engine, 1)
