"""`offramp check`, `plan` and `doctor`."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import offramp
from offramp._cli import main
from parity import config, run_script
from test_transformers import build

CONFIGS = Path(__file__).parent.parent / "configs"
RTX_3060 = ["--gpu-memory", "12GiB", "--host-memory", "32GiB"]


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in words else output.out + output.err

    return run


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
    path.write_text("train_batch_size: 8\ntrain_micro_batch_size_per_gpu: 2\ngradient_cliping: 3")
    code, resolved = command("check", path, "--ranks", 2, "--json")
    assert (code, resolved["batch"]["accumulation_steps"]) == (0, 2)
    assert "gradient_clipping" in command("check", path)[1].partition("warning:")[2]
    code, output = command("check", path, "--ranks", 3)
    assert code == 2
    assert f"{path}: train_batch_size" in output
    assert command("check", tmp_path / "missing.json")[0] == 2


def test_doctor_gives_a_remedy_for_each_lack(command, tmp_path, monkeypatch):
    code, report = command("doctor", "--path", tmp_path, "--json")
    assert code == 0
    assert {"instruction_set", "cores", "cuda", "pinning", "io_uring", "o_direct"} <= report.keys()
    assert all(finding["ok"] != bool(finding["remedy"]) for finding in report.values())
    read_only = command("doctor", "--path", "/sys/kernel", "--json")[1]
    assert (read_only["o_direct"]["ok"], read_only["drive"]["ok"]) == (False, True)
    assert "nvme_path" in command("doctor", "--path", "/dev/shm", "--json")[1]["drive"]["remedy"]
    monkeypatch.setenv("OFFRAMP_SIMD", "mmx")
    code, output = command("doctor")
    assert code == 1
    assert "remedy: unset OFFRAMP_SIMD" in output


@pytest.mark.parametrize(
    ("parameters", "stage", "optimizer"), [("1B", 2, "cpu"), ("3e9", 2, "nvme"), ("7e9", 3, "nvme")]
)
def test_plan_chooses_and_writes_a_config_that_fits(
    parameters, stage, optimizer, command, tmp_path
):
    path = tmp_path / "chosen.json"
    code, chosen = command("plan", "--params", parameters, *RTX_3060, "--write", path, "--json")
    zero = json.loads(path.read_text())["zero_optimization"]
    assert (code, zero["stage"], zero["offload_optimizer"]["device"]) == (0, stage, optimizer)
    given = command("plan", "--params", parameters, *RTX_3060, "--config", path, "--json")[1]
    assert given == chosen | {"config": None}
    assert command("plan", "--params", parameters, "--write", path)[0] == 2


def test_plan_gives_the_wear_and_says_what_does_not_fit(command):
    def plan(name, *machine):
        return command("plan", "--params", "7e9", "--config", CONFIGS / name, *machine)

    code, output = plan("nvme.json", "--gpu-memory", "24GiB", "--host-memory", "64GiB")
    assert code == 0
    assert "writes 31.5 GB, which spends 600 TBW in 19,04" in output
    assert plan("nvme_7b.json", *RTX_3060)[0] == 0
    code, output = plan("cpu.json", *RTX_3060)
    assert code == 1
    assert "the GPU is too small" in output
    assert "too little RAM" in output


def test_plan_adds_up_the_folders_on_one_file_system(command, tmp_path):
    nvme = {"device": "nvme", "nvme_path": [str(tmp_path / "a"), str(tmp_path / "b")]}
    settings = {"zero_optimization": {"offload_optimizer": nvme}}
    (path := tmp_path / "job.json").write_text(json.dumps(settings))
    # Its state alone takes 12 bytes a parameter, so each half would fit.
    parameters = shutil.disk_usage(tmp_path).free // 11
    code, plan = command("plan", "--params", parameters, "--config", path, "--json")
    assert code == 1
    assert any(problem.startswith(f"{tmp_path / 'a'} has") for problem in plan["problems"])


def test_the_plan_of_a_model_is_what_the_engine_takes(command, tmp_path):
    shape = build("gpt2").config
    shape.update({"n_embd": 64, "vocab_size": 3001, "architectures": ["GPT2LMHeadModel"]})
    shape.save_pretrained(tmp_path)  # No weights.
    for section in ({}, {"host_memory": "1MiB"}, {"moments": "int8"}):
        settings = config(swap=tmp_path, offramp=section)
        (tmp_path / "job.json").write_text(json.dumps(settings))
        plan = command("plan", tmp_path, "--config", tmp_path / "job.json", "--json")[1]
        model = transformers.GPT2LMHeadModel(shape)
        engine, *_ = offramp.initialize(model=model, config=settings)
        assert plan["parameters"] == model.num_parameters()
        assert plan["disk_bytes"] == engine.stats()["disk_bytes"] > 0


def test_the_plans_ram_is_within_a_tenth_of_the_resident_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1048576")
    script = """
        import contextlib, io, json, torch, offramp, parity
        from offramp._cli import main
        from test_durability import resident_bytes

        def train(elements, settings):
            model = torch.nn.ParameterList(torch.ones(elements // 20) for _ in range(20))
            engine, *_ = offramp.initialize(model=model, config=settings)
            for _ in range(2):
                engine.backward(sum(p.sum() for p in model))
                engine.step()
            engine.synchronize()
            return engine

        for swap in (None, sys.argv[1]):
            settings, path = parity.config(torch.bfloat16, swap), sys.argv[1] + "/job.json"
            with open(path, "w") as file:
                json.dump(settings, file)
            with contextlib.redirect_stdout(io.StringIO()) as output:
                main(["plan", "--params", "4e7", "--config", path, "--json"])
            plan = json.loads(output.getvalue())
            train(20, settings).destroy()
            before = resident_bytes()
            engine = train(40_000_000, settings)
            ratio = (resident_bytes() - before) / plan["ram_bytes"]
            print(ratio)
            assert 0.9 < ratio < 1.1
            journal_bytes = engine.stats()["journal_bytes"]
            assert abs(journal_bytes - plan["journal_bytes"]) <= journal_bytes / 1000
            before = engine.stats()["disk_written_bytes"]
            for _ in range(4):  # Every page's turn.
                engine.backward(sum(p.sum() for p in engine.module))
                engine.step()
            engine.synchronize()
            written = engine.stats()["disk_written_bytes"] - before
            assert abs(written / 4 - plan["disk_written_bytes_per_step"]) <= written / 1000
            engine.destroy()
            del engine
    """
    print(run_script(script, tmp_path).stdout)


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
