"""Runs the tests that need CUDA on the simulated card. OFFRAMP_LONG=1 runs every `cuda` case."""

import os
import re
import subprocess
import sys

import pytest

import untouched
from marks import IS_LONG
from paths import ROOT, TESTS
from test_auto import OFFRAMP, assert_alike, logs_of
from test_ranks import free_port, started

ON_CARD = ROOT / "gpu/double/on-card"
DOES_NOT_FIT = 77
PYTEST = ["-m", "pytest", "-q", "-rsfE", "--tb=short", "-p", "no:cacheprovider"]

ON_ONE_CARD = [
    "optim/test_any_optimizer.py::test_it_matches_pytorch_on_every_tier[NAdam-cuda-streamed-nvme]",
    "optim/test_any_optimizer.py::test_muon_in_a_config_leaves_the_rest_to_adamw[cuda]",
    "as_deepspeed/test_checkpointing.py::test_a_checkpoint_replays_both_kinds_of_random_numbers[cuda-streamed]",
    "checkpoint/test_checkpoints.py::test_a_resumed_run_is_the_unbroken_one[cuda-disk-ram-dtype1]",
    "checkpoint/test_checkpoints.py::test_a_resumed_run_is_the_unbroken_one[cuda-streamed-ram-disk-dtype2]",
    "gate/test_gate.py::test_every_reader_sees_the_finished_update[cuda]",
    "gate/test_gate.py::test_every_reader_sees_the_finished_update[cuda-streamed]",
    "gate/test_gate.py::test_overlapped_and_synchronous_runs_have_the_same_bits[cuda-1]",
    "gate/test_gate.py::test_stock_layers_train_and_evaluate[cuda-streamed]",
    "params/test_gradients.py::test_a_gradient_leaves_its_parameter_during_backward[cuda]",
    "params/test_gradients.py::test_any_backward_call_trains[cuda-plain-True-2]",
    "params/test_gradients.py::test_any_backward_call_trains[cuda-streamed-engine-False-2]",
    "optim/test_optim.py::test_it_matches_pytorch_on_fp32_masters[AdamW-dtype1-cuda]",
    "runtime/test_overflow.py::test_the_dynamic_loss_scale_follows_deepspeed[cuda-2-False]",
    "params/test_stage3.py::test_adapters_on_a_frozen_base_under_checkpointing[cuda-streamed-True]",
    "params/test_stage3.py::test_the_cache_is_bounded_and_filled_ahead[cuda]",
    "params/test_loading.py::test_lora_writes_nothing_of_its_base[cuda-experts]",
    "params/test_four_bits.py::test_a_new_head_is_drawn_as_in_a_plain_run[cuda]",
    "params/test_four_bits.py::test_it_saves_copies_and_ends_as_an_ordinary_model[cuda-True]",
    "params/test_four_bits.py::test_odd_numbers_of_bytes_train_too[cuda-(3, 6)]",
    "runtime/test_timing.py::test_the_script_s_own_time_and_saves_are_no_compute[cuda]",
    "params/test_stage3.py::test_the_founding_gan_loop_runs_unchanged[cuda-served]",
    "engine/test_training.py::test_memory_formats_and_sparse_gradients[cuda]",
    "turns/test_turns.py::test_every_size_of_round_gives_them[cuda-streamed-fp32-3]",
    "turns/test_turns.py::test_dropout_repeats_whatever_the_round_s_size[cuda-streamed-False]",
    "turns/test_turns.py::test_micro_batches_inherit_the_caller_s_settings[cuda]",
    "params/test_transformers.py::test_it_matches_and_generates_between_steps[cuda-gpt2-False]",
    "params/test_transformers.py::test_it_matches_and_generates_between_steps[cuda-streamed-llama-True]",
]
ON_TWO_CARDS = [
    "optim/test_any_optimizer.py::test_it_matches_pytorch_on_every_tier[Muon-cuda-streamed-nvme]",
    "checkpoint/test_checkpoints.py::test_a_resumed_run_is_the_unbroken_one[cuda-disk-ram-dtype1]",
    "params/test_habits_gradients.py::test_clipping_by_hand_and_looking_again[True-cuda-ram]",
    "optim/test_habits_optimizer.py::test_gradual_unfreezing[engine-dtype0-cuda-streamed-ram]",
    "gate/test_habits_weights.py::test_an_entry_keeps_the_old_weights_when_others_are_assigned"
    "[address-cuda-ram]",
    "params/test_stage3.py::test_an_infinity_on_the_last_rank_skips_the_step_on_all[cuda]",
    "params/test_stage3.py::test_gathered_parameters_take_the_modifiers_values"
    "[cuda-after initialize]",
    "params/test_stage3.py::test_only_rank_0_looks_at_weights_gradients_and_state[cuda]",
    "params/test_stage3.py::test_ranks_route_to_different_experts[cuda-streamed-engine-True]",
    "params/test_stage3.py::test_ranks_start_from_the_weights_and_buffers_of_rank_0[cuda]",
    "params/test_stage3.py::test_sizes_that_do_not_divide_by_the_ranks[cuda-True]",
    "passes/on_card_fit.py::test_each_rank_takes_the_measures_of_its_own_batch[True-qwen3]",
    "turns/test_turns_ranks.py::test_ranks_reduce_once_a_round_and_match_pytorch[cuda-streamed-False]",
    "params/test_stage3.py::test_tied_weights_train_alike_at_every_stage[cuda-2]",
    "params/test_stage3.py::test_tied_weights_train_alike_at_every_stage[cuda-streamed-3]",
]
PLANNED_JOBS = ["llama:128", "gpt2:512", "llama:512", "gpt2:128", "qwen3:128", "qwen3:512"]
PLANNED_JOBS += ["qlora:512", "experts:512", "flux"]


def files(pattern):
    found = sorted(str(path.relative_to(TESTS)) for path in TESTS.glob(f"*/{pattern}"))
    assert found, pattern
    return found


def launch(*arguments, **environment):
    environment = os.environ | {"PYTHON": sys.executable} | environment
    return subprocess.run([ON_CARD, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def _card_is_built():
    if not ON_CARD.exists():
        pytest.skip("the simulated card comes only with a checkout")
    result = launch("true")
    if result.returncode == DOES_NOT_FIT:
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stderr


pytestmark = [pytest.mark.usefixtures("_card_is_built"), pytest.mark.timeout(1800)]


def pytest_on_cards(cards, selection, folder, launcher=()):
    """Its status and output. An id that names no test is an error of pytest's."""
    command = [ON_CARD, "--cards", str(cards), *launcher, sys.executable]
    if cards > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={cards}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [*PYTEST, *selection, *["-x"] * (cards > 1)]
    with started([command], folder, [{"PYTHON": sys.executable}]) as ([process], output):
        return process.wait(), output(0)


def assert_all_pass(cards, selection, folder, launcher=()):
    status, output = pytest_on_cards(cards, selection, folder, launcher)
    assert status == 0, output
    assert len(re.findall(r"\d+ passed", output)) == cards, output
    # A card that PyTorch did not find would skip them all.
    assert "no CUDA device" not in output, output


@pytest.mark.parametrize("name", files("on_card_*.py"), ids=os.path.basename)
def test_on_one_card(name, tmp_path):
    assert_all_pass(1, [name], tmp_path)


def test_parity_on_one_card(tmp_path):
    assert_all_pass(1, ON_ONE_CARD, tmp_path)


def test_habits_on_one_card(tmp_path):
    assert_all_pass(
        1,
        [*files("test_habits_*.py"), "-k", "cuda-streamed-ram and not (dtype0 or dtype2)"],
        tmp_path,
    )


@pytest.mark.parametrize("name", ["trl", "qlora"])
def test_trainers_on_one_card(name, tmp_path):
    assert_all_pass(
        1, [f"as_deepspeed/on_gpu_{name}.py"], tmp_path, [sys.executable, "-m", "offramp", "exec"]
    )


def test_untouched_scripts_train_on_a_card_that_is_smaller_than_their_model(tmp_path):
    untouched.save_base(tmp_path / "base", 192, 14)
    assert (tmp_path / "base/model.safetensors").stat().st_size > 28 << 20
    scripts = ["trainer", "sft_with_lora", "accelerate_loop"]
    all_scripts = [*scripts, *["mixed_precision"] * IS_LONG]
    variables = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    plain, _ = logs_of([ON_CARD, sys.executable], tmp_path / "plain", all_scripts, 0, variables)
    launcher = [ON_CARD, "--mib", "28", *OFFRAMP, "run", "--auto"]
    logs, output = logs_of(launcher, tmp_path / "auto", all_scripts, 0, variables)
    assert_alike(logs, plain, scripts)
    assert output.count("take turns") == 4 + 2 * IS_LONG
    for name, rounding in {"bf16": 2**-7, "fp16": 2**-10}.items() if IS_LONG else ():
        assert logs["mixed_precision"][f"{name}_bytes"] == [2]
        assert logs["mixed_precision"][name] == pytest.approx(
            plain["mixed_precision"][name], rounding
        )


def test_untouched_scripts_keep_their_results_when_everything_runs_in_chunks(tmp_path):
    untouched.save_base(tmp_path / "base", 192, 4)
    scripts = ["trainer", "sft_with_lora", "accelerate_loop"]
    variables = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    plain, _ = logs_of([ON_CARD, sys.executable], tmp_path / "plain", scripts, 0, variables)
    launcher = [ON_CARD, "--mib", "28", *OFFRAMP, "run", "--auto", TESTS / "support/fitting.py"]
    logs, output = logs_of(launcher, tmp_path / "auto", scripts, 0, variables)
    assert_alike(logs, plain, scripts)
    assert output.count("take turns") == 4
    assert output.count("recomputes the blocks") == 4  # SFTTrainer checkpoints by itself.
    assert output.count("MLPs and the norms in chunks") >= 6
    assert "in chunks: Linear LlamaMLP LlamaRMSNorm" in output


def test_untouched_diffusion_scripts_train_on_such_a_card_too(tmp_path):
    import untouched_flux

    untouched_flux.save_base(base := tmp_path / "base", 192, 4)
    assert sum(one.stat().st_size for one in base.glob("transformer/*")) > 28 << 20
    roundings = {"lora_no": 1e-5, "whole_no": 1e-5}
    # In bf16 the plain run has no masters for its adapter, and rounds the norm too.
    roundings |= {"lora_bf16": 2**-6, "whole_bf16": 2**-7, "lora_fp16": 2**-10} if IS_LONG else {}
    variables = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    job = roundings, 0, variables, untouched_flux.__file__
    plain, _ = logs_of([ON_CARD, sys.executable], tmp_path / "plain", *job)
    logs, _ = logs_of([ON_CARD, "--mib", "28", *OFFRAMP, "run", "--auto"], tmp_path / "auto", *job)
    for name, rounding in roundings.items():
        assert logs[name]["unbroken"] == pytest.approx(plain[name]["unbroken"], rounding), name
        assert logs[name]["resumed"] == logs[name]["unbroken"], name


def test_the_script_s_own_collectives_over_nccl(tmp_path):
    assert_all_pass(
        2, ["--noconftest", "ranks/on_gpu_nccl.py", "-k", "cuda and collectives"], tmp_path
    )


@pytest.mark.parametrize("job", PLANNED_JOBS[: None if os.environ.get("OFFRAMP_LONG") else 1])
def test_a_planned_job_runs_in_the_memory_that_was_predicted(job, tmp_path, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")
    bench = [sys.executable, ROOT / "benches/planner.py", "--untimed", "--path", tmp_path]
    result = launch("--mib", "192", *bench, job, MALLOC_MMAP_THRESHOLD_="1048576")
    assert result.returncode == 0, result.stderr
    ratios = [float(one) for one in re.findall(r"ratio (\S+)", result.stdout)]
    assert ratios == pytest.approx([1, 1], abs=0.1), result.stdout


def test_on_two_cards(tmp_path):
    assert_all_pass(2, [*files("on_cards_*.py"), *ON_TWO_CARDS], tmp_path)


@pytest.mark.skipif(not os.environ.get("OFFRAMP_LONG"), reason="only in make test-long")
@pytest.mark.timeout(7200)
def test_every_case_on_one_card(tmp_path):
    assert_all_pass(1, ["-m", "cuda"], tmp_path)


def test_a_race_fails_the_test_in_which_it_happens(tmp_path):
    (racing := tmp_path / "racing.py").write_text(
        "import torch\n"
        "def test_races():\n"
        "    values = torch.ones(4, device='cuda')\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):\n"
        "        values.neg_()\n"
        "def test_does_not(): pass\n"
    )
    status, output = pytest_on_cards(1, ["-p", "conftest", racing], tmp_path)
    assert status == 1, output
    assert "ERROR at teardown of test_races" in output
    assert "2 passed, 1 error" in output


@pytest.mark.parametrize(
    ("cuda", "reason"), [(None, "is not a CUDA build"), ("12.8", "is built for CUDA 12.8, not 13")]
)
def test_another_build_of_pytorch_is_declined_with_the_reason(cuda, reason, tmp_path):
    (package := tmp_path / "torch").mkdir()
    (package / "__init__.py").touch()
    (package / "version.py").write_text(f"__version__, cuda = '2.11.0', {cuda!r}")
    result = launch("true", PYTHONPATH=str(tmp_path))
    assert result.returncode == DOES_NOT_FIT
    assert f"PyTorch 2.11.0 {reason}" in result.stderr


def test_the_cards_can_start_with_wsl_s_driver():
    script = (
        "import simulated_card, torch\n"
        "torch.empty(20 << 20, dtype=torch.uint8, device='cuda')\n"
        "print(simulated_card.spilled_bytes() >> 20)"
    )
    result = launch("--wsl", "--mib", "8", sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, "12\n"), result.stderr


@pytest.mark.parametrize("arguments", ["", "--wsl", "--mib 0 true", "--mib true", "--size 1 true"])
def test_bad_arguments_get_the_usage(arguments):
    result = launch(*arguments.split())
    assert (result.returncode, result.stderr.split()[0]) == (2, "usage:")
