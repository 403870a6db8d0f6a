"""The GPU bundle's runner, on small tests of its own. `make test-bundle` runs the real ones."""

import json
import math
import os
import shutil
import subprocess
import sys
import textwrap
import time
import types
import zipfile
from pathlib import Path

import psutil
import pytest

from paths import ROOT

SOURCE = ROOT / "benches/gpu"
sys.path.append(str(SOURCE))

from bundle import machine, parts, processes, race, summary, untimed  # noqa: E402
from bundle.machine import Machine, Mode  # noqa: E402
from bundle.results import Case, Outcome, Result, is_green  # noqa: E402

PASSES = "def test_passes(): pass\n"
FAILS_AND_HANGS = """
    import os, pathlib, signal, subprocess, time
    def test_fails(): assert 6 * 7 == 41, "the sum is wrong"
    def test_hangs():
        rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path("rank").write_text(str(rank.pid))
        {}
        time.sleep(600)
    def test_later(): pass
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The real archive, unpacked, with an empty wheel and without its tests."""
    zipfile.ZipFile(wheel := tmp_path / "offramp-0.whl", "w").close()
    subprocess.run([SOURCE / "pack.sh", wheel, tmp_path / "bundle.tar.gz"], check=True)
    subprocess.run(["tar", "xzf", "bundle.tar.gz"], cwd=tmp_path, check=True)
    root = tmp_path / "offramp-gpu-bundle"
    shutil.rmtree(root / "tests")
    (root / "tests/part").mkdir(parents=True)
    for module in (machine, parts, processes):
        monkeypatch.setattr(module, "ROOT", root)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return root


def write(root, **files):
    for name, text in files.items():
        (root / f"tests/part/{name}.py").write_text(textwrap.dedent(text))


def smoke(root, *words):
    """The status, what was printed, and the JSON's parts."""
    command = [root / "run.sh", "--smoke", "--out", "out", *words]
    environment = os.environ | {"PYTHON": sys.executable}
    ran = subprocess.run(command, cwd=root.parent, env=environment, capture_output=True, text=True)
    report = root.parent / "out/summary.json"
    found = json.loads(report.read_text())["parts"] if report.exists() else []
    return ran.returncode, ran.stdout + ran.stderr, {part["name"]: part for part in found}


def outcomes(part):
    return {case["name"].rpartition("::")[2]: case["outcome"] for case in part["cases"]}


def test_a_green_run_finds_new_files_and_says_what_could_not_run(root):
    write(
        root,
        on_gpu_new=PASSES,
        on_gpu_needy="import a_package_that_is_absent",
        on_card_one=PASSES,
        on_card_two="import pytest\ndef test_skips(): pytest.skip('the card is too small')",
        test_many="""
            import pytest
            @pytest.mark.parametrize("at", range(20))
            def test_mirrored(at):
                with open("ran", "a") as file: print(at, file=file)
        """,
    )
    status, text, found = smoke(root, "new", "needy", "card", "suite")
    assert status == 0, text
    verdicts = {name: part["verdict"] for name, part in found.items()}
    assert verdicts == {"new": "ok", "needy": "could not run", "card": "ok", "suite": "ok"}
    assert outcomes(found["card"]) == {"test_passes": "passed", "test_skips": "skipped"}
    assert sorted(map(int, (root / "ran").read_text().split())) == list(range(20))
    assert "needy, 1: No module named 'a_package_that_is_absent'" in text
    assert "card, 1: the card is too small" in text
    assert (root.parent / "out/summary.txt").read_text() == text


def test_every_way_to_fail_is_red_and_named(root):
    write(
        root,
        on_gpu_broken="import offramp.absent",
        on_gpu_crash=f"import os\ndef test_dies(): os._exit(9)\n{PASSES}",
        on_gpu_exit=f"import atexit, os\natexit.register(os._exit, 70)\n{PASSES}",
        on_gpu_teardown="""
            import pytest
            @pytest.fixture
            def faulty(): yield; raise OSError("a fault on the card")
            def test_leaves_a_fault(faulty): pass
        """,
    )
    status, text, found = smoke(root, "broken", "crash", "exit", "teardown")
    assert (status, [part["verdict"] for part in found.values()]) == (1, ["FAILED"] * 4)
    assert outcomes(found["crash"]) == {"test_dies": "failed", "test_passes": "not reached"}
    assert outcomes(found["exit"]) == {"exit": "failed", "test_passes": "passed"}
    for cause in ("ended with status 9", "ended with status 70", "OSError: a fault on the card"):
        assert cause in text


def test_a_part_that_runs_out_of_time_keeps_its_evidence(root, tmp_path, monkeypatch):
    write(root, on_gpu_slow=FAILS_AND_HANGS.format("pathlib.Path('late').touch()"))
    clock = types.SimpleNamespace(monotonic=lambda: (root / "late").exists(), sleep=time.sleep)
    monkeypatch.setattr(processes, "time", clock)
    two = [parts.Part(name, ["tests/part/on_gpu_slow.py"]) for name in ("slow", "next")]
    slow, never_started = untimed.run(two, 1, tmp_path, deadline=1)
    assert [(case.name.rpartition("::")[2], case.outcome, case.reason) for case in slow.cases] == [
        ("test_fails", Outcome.FAILED, "AssertionError: the sum is wrong"),
        ("test_hangs", Outcome.NOT_REACHED, "was running when the time ran out"),
        ("test_later", Outcome.NOT_REACHED, ""),
    ]
    assert never_started.verdict == "OUT OF TIME"
    log = (tmp_path / "slow.log").read_text()
    assert "assert (6 * 7) == 41" in log
    assert "in test_hangs" in log
    rank = int((root / "rank").read_text())
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


def test_a_run_that_is_terminated_still_writes_its_summary(root):
    write(root, on_gpu_slow=FAILS_AND_HANGS.format("os.kill(os.getppid(), signal.SIGTERM)"))
    status, text, found = smoke(root, "slow")
    assert status == 1
    assert found["slow"]["counts"] == {"failed": 1, "not reached": 2, "passed": 0, "skipped": 0}
    assert "on_gpu_slow.py::test_fails" in text


def test_parts_run_side_by_side(root, tmp_path):
    meets = """
        import os
        def test_meets(): os.close(os.open("pipe", os.O_{}))
    """
    os.mkfifo(root / "pipe")  # Neither end opens without the other.
    write(root, reads=meets.format("RDONLY"), writes=meets.format("WRONLY"))
    both = [parts.Part(name, [f"tests/part/{name}.py"]) for name in ("reads", "writes")]
    assert is_green(untimed.run(both, 2, tmp_path, time.monotonic() + 120))


def test_bad_arguments_and_no_time(root):
    status, text, _ = smoke(root, "suit")
    assert status == 2
    assert "there is no part suit; the parts are triton" in text
    status, _, found = smoke(root, "--seconds", "0")
    assert (status, {part["verdict"] for part in found.values()}) == (1, {"OUT OF TIME"})


def test_each_file_for_a_gpu_is_in_one_part(monkeypatch):
    monkeypatch.setattr(parts, "ROOT", ROOT)
    found = parts.parts_for(Machine(Mode.REAL, ["a card"], 16))
    files = [word for part in found for word in part.arguments if word.endswith(".py")]
    expected = [*ROOT.glob("tests/**/on_gpu_*.py"), *ROOT.glob("tests/**/on_card_*.py")]
    assert sorted(ROOT / file for file in files) == sorted(expected)


def test_the_summary_is_short_however_much_goes_wrong():
    cases = [
        Case(f"{outcome.name}_{at}" + "x" * 150, outcome, f"cause {at} " * 100)
        for outcome in Outcome
        for at in range(500)
    ]
    results = [Result(f"part{at}", 1.0, cases) for at in range(10)]
    text = summary.as_text("a machine", results, is_miniature=False)
    assert len(text + "\n") < 8000
    assert all(f"{name}_0x" in text for name in ("FAILED", "NOT_REACHED", "SKIPPED"))
    assert text.count("more reasons, which summary.json has") == 3
    assert not is_green([Result("part", 1.0, [Case("only", Outcome.SKIPPED)])])


@pytest.fixture
def run_race(tmp_path, monkeypatch):
    """Runs the race on scripted contenders. It gives the result, and each one's config."""

    def run(installed=("deepspeed", "peft"), **endings):
        configs = {}

        def pretend(command, _variables, log, _deadline):
            options = dict(word.split("=") for word in command if "=" in word)
            zero, package, seconds = {}, "transformers", 1
            if "--deepspeed" in options:
                zero = json.loads(Path(options["--deepspeed"]).read_text())["zero_optimization"]
                package, seconds = "deepspeed", 6 if "reflow" in zero else 8
            if "offramp" in command:
                package, seconds = "offramp", 12 if "--brief" in command else 4
            configs[log.stem] = zero
            ending = {"status": 0, "loss": 1.0, "package": package, "log": ""}
            ending |= endings.get(package, {})
            log.write_text(ending["log"])
            if "--result" not in options:
                return processes.Ending(0, 0.0, log)
            figures = dict.fromkeys(["step_seconds", "start_seconds", "ram_gib", "vram_gib"], 1)
            figures |= {"tokens_a_second": 8192 / seconds, "loss": ending["loss"]}
            report = {"trained_by": ending["package"], "figures": figures}
            Path(options["--result"]).write_text(json.dumps(report))
            return processes.Ending(ending["status"], 0.0, log)

        monkeypatch.setattr(processes, "run", pretend)
        monkeypatch.setattr(race, "version_of", lambda name: name in installed)
        return race.run(Mode.REAL, tmp_path, math.inf), configs

    return run


def test_the_race_compares_with_plain_and_with_deepspeeds_best(run_race):
    result, configs = run_race()
    assert len(result.having(Outcome.PASSED)) == 12
    assert configs["race-3b-full-offramp"] == configs["race-3b-full-deepspeed"] != {}
    text = summary.as_text("a machine", [result], is_miniature=False)
    assert "3b-full: Offramp is 1.50 times as fast as deepspeed-reflow." in text
    assert "8b-lora: Offramp is 2.00 times as fast as deepspeed." in text
    assert "8b-full: turns are 3.00 times as fast as the usual order." in text
    assert "3b-full: Offramp has 25% of plain's rate." in text
    assert "MINIATURE" in summary.as_text("a machine", [result], is_miniature=True)


@pytest.mark.parametrize(
    ("trouble", "verdict", "reason"),
    [
        ({"installed": ["peft"]}, "ok", "DeepSpeed is not installed"),
        ({"installed": ["deepspeed"]}, "ok", "peft is not installed"),
        ({"deepspeed": {"status": 1, "log": "OSError: no nvcc"}}, "ok", "no nvcc"),
        ({"transformers": {"status": 1, "log": "torch.OutOfMemoryError: full"}}, "ok", "full"),
        ({"transformers": {"status": 1, "log": "TypeError: typo"}}, "FAILED", "typo"),
        ({"offramp": {"status": 1, "log": "torch.OutOfMemoryError: full"}}, "FAILED", "full"),
        ({"offramp": {"status": None}}, "OUT OF TIME", "the time ran out"),
        ({"offramp": {"loss": math.nan}}, "FAILED", "the loss is nan"),
        ({"deepspeed": {"package": "offramp"}}, "FAILED", "offramp trained instead"),
    ],
)
def test_the_race_tells_a_failure_from_a_rival_that_cannot_run(trouble, verdict, reason, run_race):
    result, _ = run_race(**trouble)
    assert result.verdict == verdict
    assert reason in summary.as_text("a machine", [result], is_miniature=False)
