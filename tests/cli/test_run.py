"""`offramp run` and `replace_deepspeed`. Starting a process is slow, so each does a lot."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import transformers

from offramp._cli import main, run
from parity import run_script
from test_ranks import free_port, started

OFFRAMP_RUN = [sys.executable, "-m", "offramp", "run"]
# Most cases run on two ranks. One rank runs these, and a sample of the others.
ON_ONE_RANK_ONLY = (
    "names or best or bf16 or refused_and_not or contradicts or 16_bits or other_ways"
)
SAMPLE = "gpt2-3 or do_not_divide or (accelerate_loop and 2) or checkpoints_resume or leads_to"


@pytest.mark.parametrize(
    ("ranks", "selected"),
    [(1, f"{ON_ONE_RANK_ONLY} or {SAMPLE}"), (2, f"not ({ON_ONE_RANK_ONLY})")],
    ids=["1 rank", "2 ranks"],
)
def test_trainer_accelerate_and_lightning(ranks, selected, tmp_path):
    files = [f"as_deepspeed/under_run_{name}.py" for name in ("lightning", "names", "trainer")]
    assert_pass_under_run(files, ranks, selected, tmp_path)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("ranks", "selected"), [(1, ""), (2, "DPO or GRPO or qlora or resumes")])
def test_trl_qlora_and_compact_optimizers(ranks, selected, tmp_path):
    assert_pass_under_run(["as_deepspeed/under_run_tools.py"], ranks, selected, tmp_path)


def assert_pass_under_run(files, ranks, selected, tmp_path):
    command = [*OFFRAMP_RUN, f"--num_gpus={ranks}", "--no_local_rank", "--module", "pytest", *files]
    command += ["-xq", "--tb=short", "-p", "no:cacheprovider", "-k", selected]
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with started([command], tmp_path, [environment]) as ((launcher,), output):
        assert launcher.wait() == 0, output(0)


def test_a_script_gets_its_arguments_its_rank_and_offramp(tmp_path):
    """On two machines, in an environment that has a DeepSpeed and a sitecustomize of its own."""
    installed = tmp_path / "installed"
    (installed / "deepspeed-0.1.dist-info").mkdir(parents=True)
    (installed / "deepspeed-0.1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    (installed / "deepspeed.py").write_text("")
    (installed / "sitecustomize.py").write_text("import sys; sys.customized = True")
    script = """
        import importlib.metadata, importlib.util, json, multiprocessing, os, sys

        def look():
            spec = importlib.util.find_spec("deepspeed")
            return [spec.origin, importlib.metadata.version("deepspeed"), sys.customized]

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seen = [sys.argv[1:], os.environ["WORLD_SIZE"], look(), pool.apply(look)]
            with open(__file__ + os.environ["RANK"], "w") as report:
                json.dump(seen, report)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    awkward = ["--", "--num_gpus", "9", "--m", "-h", "a b", "$$", "${local_rank}", "", "--n=1"]
    job = [*OFFRAMP_RUN, "--num_nodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    commands = [
        [*job, f"--node_rank={node}", "--num_gpus", str(ranks), tmp_path / "train.py", *awkward]
        for node, ranks in enumerate([1, 2])
    ]
    path = os.pathsep.join([str(installed), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}
    with started(commands, tmp_path, [environment] * 2) as (launchers, output):
        for node, launcher in enumerate(launchers):
            assert launcher.wait() == 0, output(node)
    ours = ["offramp", "0.20.3+offramp", True]
    for rank, local_rank in enumerate([0, 0, 1]):
        seen = json.loads((tmp_path / f"train.py{rank}").read_text())
        assert seen == [[f"--local_rank={local_rank}", *awkward], "3", ours, ours]


def test_the_status_of_a_failed_program_is_the_command_s():
    command = [*OFFRAMP_RUN, "--no_python", "--no_local_rank", "sh", "-c", "exit 7"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 7
    assert "exited with status 7" in result.stderr


@pytest.fixture
def launched(monkeypatch):
    """Runs the command on a machine with four GPUs, and returns what torchrun would get."""
    seen = []
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(run, "_torchrun", lambda arguments: seen.extend(arguments) or 0)

    def launch(*flags):
        try:
            return main(["run", *flags, __file__]), seen
        except SystemExit as exit:
            return exit.code, seen

    return launch


@pytest.mark.parametrize(
    ("flags", "processes", "visible"),
    [
        ("--no_ssh", 4, "4,5,6,7"),
        ("--num_gpus 2", 2, "4,5,6,7"),
        ("--include localhost:1,3", 2, "1,3"),
        ("-i localhost", 4, "4,5,6,7"),
        ("--exclude=localhost:5", 3, "4,6,7"),
    ],
)
def test_flags_choose_the_gpus(flags, processes, visible, launched):
    status, arguments = launched(*flags.split())
    assert (status, arguments[0]) == (0, f"--nproc-per-node={processes}")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hostfile hosts", "--hostfile is not supported: run this command on each machine"),
        ("--bind_cores_to_rank --bind_core_list 3-1", "a list such as 0-3,8, not 3-1"),
        ("--bind_cores_to_rank --bind_core_list 9999", "core 9999"),
        ("--num_gpus 5", "only 4"),
        ("--num_gpus 0", "at least 1"),
        ("--num_gpus 1 --include localhost:0", "not allowed with"),
        ("--include worker-1:0", "not worker-1:0"),
        ("--exclude localhost:0", "GPU 0, which is not visible"),
        ("--exclude localhost", "leaves no GPU"),
        ("--num_nodes 2", "--node_rank, --master_addr"),
        ("--node_rank 1", "--num_nodes is 1"),
        ("--master_port 70000", "not a port"),
        ("missing.py", "no script missing.py"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, message, launched, capsys):
    assert launched(*flags.split()) == (2, [])
    assert message in capsys.readouterr().err


def test_replacing_deepspeed_is_light_and_must_come_first():
    script = """
        import importlib.util, types, offramp, offramp._cli.run

        sys.modules["accelerate"] = types.ModuleType("accelerate")
        try:
            offramp.replace_deepspeed()
        except RuntimeError as refusal:
            print(refusal)
        del sys.modules["accelerate"]
        before = importlib.util.find_spec("deepspeed")
        assert before is None or before.origin != "offramp"
        offramp.replace_deepspeed()
        assert importlib.util.find_spec("deepspeed").origin == "offramp"
        sys.modules["accelerate"] = types.ModuleType("accelerate")
        offramp.replace_deepspeed()
        assert "torch" not in sys.modules
    """
    assert "before accelerate is imported" in run_script(script).stdout


def test_a_notebook_trains_a_pretrained_model_that_is_never_whole_in_ram(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    with torch.device("meta"):
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=24, **shape)
        model = transformers.LlamaForCausalLM(config)
    weights = {name: torch.full(p.shape, 0.01) for name, p in model.state_dict().items()}
    assert sum(weight.nbytes for weight in weights.values()) > 384 << 20
    model.save_pretrained(tmp_path, state_dict=weights)
    del weights
    script = """
        import os, re, threading, time
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        import offramp
        offramp.replace_deepspeed()
        import peft, torch
        from transformers import LlamaForCausalLM, Trainer, TrainingArguments

        def held_bytes():  # Not the mapped checkpoint, whose pages the kernel can drop.
            status = open("/proc/self/status").read()
            return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\\s+(\\d+)", status))) << 10

        def watch():
            while not time.sleep(0.01):
                samples.append(held_bytes())

        folder = sys.argv[1]
        nvme = {"device": "nvme", "nvme_path": folder}
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "zero_optimization": {"stage": 3, "offload_param": nvme, "offload_optimizer": nvme},
            "offramp": {"host_memory": "32MiB", "device_memory": "16MiB"},
        }
        arguments = TrainingArguments(folder, deepspeed=config, max_steps=1, save_strategy="no")
        samples = [held_bytes()]
        threading.Thread(target=watch, daemon=True).start()
        model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(folder), peft.LoraConfig())
        trainer = Trainer(model, arguments, train_dataset=[dict(input_ids=[1, 2], labels=[1, 2])])
        trainer.train()
        assert trainer.model_wrapped.global_steps == 1
        assert (model.model.model.layers[11].mlp.up_proj.weight == 0.01).all()
        assert max(samples) - samples[0] < 320 << 20, max(samples) - samples[0]
    """
    run_script(script, tmp_path)
