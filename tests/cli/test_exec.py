"""`offramp exec`, around Accelerate's launcher and a shell script."""

import json
import os
import subprocess
import sys
import textwrap
import venv

import pytest

from offramp._cli import main
from paths import with_test_modules
from test_ranks import free_port

#: As `accelerate config` writes it.
LAUNCHER_FILE = """
compute_environment: LOCAL_MACHINE
debug: false
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: 2
  gradient_clipping: 0.1
  offload_optimizer_device: cpu
  offload_param_device: cpu
  zero3_init_flag: true
  zero3_save_16bit_model: true
  zero_stage: 3
distributed_type: DEEPSPEED
downcast_bf16: 'no'
machine_rank: 0
main_training_function: main
mixed_precision: 'no'
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
use_cpu: false
"""


def under_exec(folder, *command):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = with_test_modules() | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "offramp", "exec", *command]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_accelerate_launch_with_an_unchanged_yaml(tmp_path):
    script = """
        import os, pathlib, offramp, pytest, torch
        from under_run_trainer import logged, make_trainer, pretrained
        import regression, under_run_trainer

        launcher = {key: os.environ.pop(key) for key in list(os.environ) if "ACCELERATE" in key}
        torch.distributed.init_process_group("gloo")
        plain = make_trainer(source := pretrained(pathlib.Path()), "plain")
        plain.train()
        regression.forget_the_last_run()
        regression.forget_the_last_run = lambda: None
        os.environ.update(launcher)
        ours = make_trainer(source, "ours")
        ours.train()
        under_run_trainer.assert_same_logs(ours, plain)
        assert ours.model_wrapped.world_size == 2 and ours.model_wrapped.stats()["cache_misses"]
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    (tmp_path / "zero3.yaml").write_text(LAUNCHER_FILE)
    launch = ["accelerate", "launch", "--config_file", "zero3.yaml"]
    result = under_exec(tmp_path, *launch, f"--main_process_port={free_port()}", "train.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stderr.count("on the first of 2 ranks") == 1


def test_a_shell_script_s_launcher_is_ours_and_binds_cores(tmp_path):
    script = """
        import importlib.util, json, os
        seen = [importlib.util.find_spec("deepspeed").origin, sorted(os.sched_getaffinity(0))]
        json.dump(seen, open(os.environ["RANK"], "w"))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    (tmp_path / "train.sh").write_text(
        "deepspeed --num_gpus 2 --bind_cores_to_rank train.py && exit 9"
    )
    result = under_exec(tmp_path, "bash", "train.sh")
    assert result.returncode == 9, result.stderr
    (origin, first), (_, second) = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    cores = sorted(os.sched_getaffinity(0))
    assert (origin, first + second) == ("offramp", cores * (2 if len(cores) == 1 else 1))


def test_a_python_without_offramp_runs_but_gets_no_other_deepspeed(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It might lead to Offramp.
    venv.create(tmp_path / "bare")
    (tmp_path / "deepspeed.py").touch()
    result = under_exec(tmp_path, "bare/bin/python", "-c", "print('ran'); import deepspeed")
    assert result.stdout == "ran\n"
    assert result.stderr.startswith("Traceback")
    assert "runs on Offramp, which" in result.stderr


@pytest.mark.parametrize(("words", "status"), [([], 2), (["no-such-command"], 127), (["/"], 126)])
def test_a_command_that_cannot_run(words, status, tmp_path):
    result = under_exec(tmp_path, *words)
    assert (result.returncode, result.stderr[:14]) == (status, "offramp exec: ")


def test_check_reads_a_launcher_file(tmp_path, capsys):
    (tmp_path / "zero3.yaml").write_text(LAUNCHER_FILE)
    assert main(["check", "--json", str(tmp_path / "zero3.yaml")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["stage"], found["gradient_clipping"]) == (3, 0.1)
    assert found["parameter_offload"]["device"] == "cpu"
