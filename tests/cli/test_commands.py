"""`offramp check`, `doctor` and `bench`."""

import pytest

from offramp._cli import main
from parity import run_script
from paths import ROOT

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize(
    "name",
    ["run", "check", "plan", "doctor", "bench", "stress", "export", "serve"],
)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: offramp {name}" in capsys.readouterr().out


def test_check_plan_and_doctor_import_no_pytorch():
    script = """
        from offramp._cli import main
        for words in (["check", sys.argv[1]], ["plan", "--params", "1e6"], ["doctor"]):
            assert main(words) == 0 and "torch" not in sys.modules
    """
    output = run_script(script, CONFIGS / "nvme_7b.json").stdout
    assert "host_memory 26.0 GiB" in " ".join(output.split())


def test_check_prints_the_resolved_settings_or_the_cause(command, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("train_batch_size: 8\ntrain_micro_batch_size_per_gpu: 2\nsteps_per_prnt: 3")
    code, resolved = command("check", path, "--ranks", 2, "--json")
    assert (code, resolved["batch"]["accumulation_steps"]) == (0, 2)
    assert "steps_per_print" in command("check", path)[1].partition("warning:")[2]
    code, output = command("check", path, "--ranks", 3)
    assert code == 2
    assert f"{path}: train_batch_size" in output
    assert command("check", tmp_path / "missing.json")[0] == 2


def test_doctor_gives_a_remedy_for_each_lack(command, tmp_path, monkeypatch):
    code, report = command("doctor", "--path", tmp_path, "--json")
    assert code == 0
    assert {"instruction_set", "cores", "cuda", "pinning", "io_uring", "o_direct"} <= report.keys()
    assert all(finding["ok"] != bool(finding["remedy"]) for finding in report.values())
    assert report["drive"]["found"].startswith(f"{tmp_path} is on ")
    assert report["free_space"]["found"].split()[1].endswith("iB")
    assert "GB/s" in report["drive_speed"]["found"]
    assert float(report["update_speed"]["found"].split()[0]) > 0
    read_only = command("doctor", "--path", "/sys/kernel", "--json")[1]
    assert (read_only["o_direct"]["ok"], read_only["drive"]["ok"]) == (False, True)
    assert not read_only["drive_speed"]["ok"]
    assert "nvme_path" in command("doctor", "--path", "/dev/shm", "--json")[1]["drive"]["remedy"]
    monkeypatch.setenv("OFFRAMP_SIMD", "mmx")
    code, output = command("doctor")
    assert code == 1
    assert "remedy: unset OFFRAMP_SIMD" in output


def test_bench_runs_a_contender_beside_its_limit_and_cleans_up(command, tmp_path):
    code, report = command(
        "bench", "disk", "--layers", 1, "--rounds", 1, "--path", tmp_path, "--json"
    )
    ours, limit = report["sections"]["disk"]["rows"]
    assert (code, limit["name"]) == (0, "the drive")
    assert 0 < ours["seconds"][1] != limit["seconds"][1] > 0
    assert limit["ratio"][1] == pytest.approx(limit["seconds"][1] / ours["seconds"][1])
    assert not list(tmp_path.iterdir())
    assert command("bench", "gpu")[0] == 2
