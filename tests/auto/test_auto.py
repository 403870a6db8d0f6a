"""`--auto` and `offramp.auto`: the scripts of `untouched.py` log what they log without Offramp."""

import json
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import untouched
from offramp._cli import main
from test_ranks import started

SCRIPT = Path(untouched.__file__)
OFFRAMP = [sys.executable, "-m", "offramp"]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
TERMINATED = 128 + signal.SIGTERM
pytestmark = pytest.mark.timeout(900)


def logs_of(launcher, folder, scripts, status=0, environment=ON_THE_CPU, file=SCRIPT):
    folder.mkdir()
    with started([[*launcher, file, folder, *scripts]], folder, [environment]) as (runs, output):
        assert runs[0].wait() == status, output(0)
    return json.loads((folder / "logs.json").read_text()), output(0)


def assert_alike(logs, plain, scripts):
    for script in scripts:
        assert logs[script].keys() == plain[script].keys()
        for name, figures in plain[script].items():
            assert figures, (script, name)
            assert logs[script][name] == pytest.approx(figures, rel=1e-5), (script, name)
        assert logs[script].get("resumed") == logs[script].get("unbroken")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its folder, and its logs."""
    untouched.save_base((folder := tmp_path_factory.mktemp("auto")) / "base", 16, 2)
    scripts = ["trainer", "accelerate_loop", "habits"]
    return folder, logs_of([sys.executable], folder / "plain", scripts)[0]


def test_habits_signals_and_a_checkpoint_of_a_plain_run(plain):
    folder, wanted = plain
    scripts = ["habits", "resumed_from_plain", "signalled", "terminated"]
    logs, _ = logs_of([*OFFRAMP, "run", "--auto"], folder / "one", scripts, TERMINATED)
    assert_alike(logs, wanted, ["habits"])
    unbroken = pytest.approx(wanted["trainer"]["unbroken"], rel=1e-5)
    assert logs["resumed_from_plain"] == {"resumed": unbroken}
    assert logs["signalled"] == {"twice": [], "once": ["checkpoint-2"], "resumed": unbroken}
    assert (folder / "one/terminated/checkpoint-2/latest").is_file()


def test_two_ranks_match_one_plain_process_and_stop_together(plain):
    folder, wanted = plain
    launcher, scripts = [*OFFRAMP, "run", "--auto", "--num_gpus=2"], ["trainer", "accelerate_loop"]
    logs, _ = logs_of(launcher, folder / "two", [*scripts, "terminated"], TERMINATED)
    assert_alike(logs, wanted, scripts)
    assert (folder / "two/terminated/checkpoint-2/trainer_state.json").is_file()


def run_python(launcher, source, folder):
    (script := folder / "script.py").write_text(textwrap.dedent(source))
    with started([[*launcher, script, folder]], folder, [ON_THE_CPU]) as ([process], output):
        return process.wait(), output(0)


def test_a_notebook_calls_it_late_and_gets_a_drive_only_if_it_names_one(tmp_path):
    source = """
        import sys, pathlib, pytest, torch, untouched, offramp
        from offramp import _native

        folder = pathlib.Path(sys.argv[1])
        untouched.save_base(folder / "base", 128, 4)
        _native.usable_ram_bytes = lambda: 12 << 20
        offramp.auto()
        with pytest.raises(ValueError, match=r"needs \\d+ bytes.*--nvme-path"):
            untouched.accelerate_loop(folder / "run/refused")
        assert not (folder / "swap").exists()
        offramp.auto(nvme_path=folder / "swap")
        logs = untouched.accelerate_loop(folder / "run/loop")
        assert logs["resumed"] == logs["unbroken"]
        model = untouched.load(folder / "run/own")
        offramp.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    """
    status, output = run_python([sys.executable], source, tmp_path)
    assert status == 0, output
    assert output.count(f"on disk in {tmp_path / 'swap'}") == 3
    assert re.search(
        r"first step took .* write about \d+.\d MiB .* 600 TBW in [\d,]+ steps", output
    )


def test_the_state_goes_with_its_optimizer_and_a_stale_optimizer_raises(tmp_path):
    source = """
        import sys, pathlib, pytest, torch, transformers, untouched
        from offramp import _native

        folder = pathlib.Path(sys.argv[1])
        untouched.save_base(folder / "base", 128, 4)
        _native.usable_ram_bytes = lambda: 28 << 20  # Enough for one engine.
        brief = {"max_steps": 2, "save_strategy": "no"}
        kept = untouched.load(folder / "run/kept")
        untouched.trainer_of(kept, folder, **brief).train()
        logits = kept(untouched.ROWS).logits.detach()
        trainer = transformers.Trainer(
            model_init=lambda: untouched.load(folder / "run/anew"),
            args=untouched.arguments(folder, **brief),
            train_dataset=untouched.DATA,
        )
        trainer.train()
        trainer.train()
        assert torch.equal(kept(untouched.ROWS).logits, logits)
        trainer.model.resize_token_embeddings(80, mean_resizing=False)
        with pytest.raises(RuntimeError, match="lost its state"):
            trainer.optimizer.step()
    """
    status, output = run_python([*OFFRAMP, "run", "--auto"], source, tmp_path)
    assert status == 0, output


def test_a_script_keeps_its_own_config_and_gets_no_local_rank(tmp_path):
    source = """
        import sys, pathlib, untouched

        folder, = map(pathlib.Path, sys.argv[1:])
        untouched.save_base(folder / "base", 16, 2)
        model = untouched.load(folder / "run/own")
        trainer = untouched.trainer_of(model, folder, deepspeed={
            "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
            "zero_optimization": {"stage": 2},
        })
        trainer.train()
        assert trainer.model_wrapped.zero_optimization_stage() == 2
        raise MemoryError("after an engine has started")
    """
    _, output = run_python([*OFFRAMP, "run", "--auto"], source, tmp_path)
    assert "MemoryError: after an engine has started" in output, output
    assert output.count("offramp: Offramp ") == 1
    assert "no engine had started" not in output


@pytest.mark.parametrize(
    ("flags", "error", "remedy"),
    [
        ([], "MemoryError", "--auto before"),
        (["--auto"], "MemoryError", "offramp.initialize"),
        ([], "KeyError", None),
    ],
)
def test_memory_that_runs_out_without_an_engine_gets_a_hint(flags, error, remedy):
    command = [*OFFRAMP, "exec", *flags, sys.executable, "-c", f"raise {error}"]
    last = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last == error if remedy is None else "no engine had started" in last and remedy in last


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nvme-path", "swap"], "--nvme-path needs --auto"),
        (["--auto", "--nvme-path", __file__], "must be a folder"),
        (["--auto", "--nvme-path", ""], "must be a folder"),
    ],
)
@pytest.mark.parametrize("command", ["run", "exec"])
def test_a_path_that_cannot_serve_is_refused(command, flags, message, capsys):
    assert main([command, *flags, __file__]) != 0
    assert message in capsys.readouterr().err
