"""Runs the parity tests under torchrun, over loopback."""

import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import resume_anywhere
from marks import IS_LONG, only_when_long
from parity import assert_same_bits
from paths import TESTS, with_test_modules

# By id, since one that names no test is an error of pytest's, where a word would match nothing.
ALWAYS = [
    "ranks/on_ranks.py",
    "ranks/on_ranks_writes.py::test_each_rank_s_rows_of_an_embedding_stay_normalized[cpu-dtype0]",
    "ranks/on_ranks_writes.py::test_each_rank_s_rows_of_an_embedding_stay_normalized[cpu-dtype1]",
    "ranks/on_ranks_writes.py::test_a_backward_that_one_rank_has_discarded_is_not_trained_on",
    "ranks/on_ranks_writes.py::test_different_writes_to_one_element_raise_until_one_rank_is_chosen",
    "params/test_loading.py::test_frozen_weights_take_edits_before_and_after_initialize_and_unfreeze",
    "params/test_loading.py::test_ranks_that_load_different_files_get_the_first_ones_weights",
    "params/test_four_bits.py::test_checkpoints_keep_the_bytes_and_resume[nested]",
    "params/test_four_bits.py::test_odd_numbers_of_bytes_train_too[cpu-(16, 1032)]",
    "runtime/test_tiers.py::test_no_move_changes_a_bit_even_in_an_open_window[streamed-dtype1-3]",
    "runtime/test_clipping.py::test_what_comes_after_it_sees_clipped_gradients[cpu-backward]",
    "runtime/test_clipping.py::test_pytorch_s_clipping_is_that_of_the_masters"
    "[two groups-cpu-None-dtype0]",
    "engine/test_plain_loop.py::test_it_matches_pytorch_and_its_clipping_moves_no_gradient",
    "engine/test_plain_loop.py::test_gradients_last_until_the_script_clears_them",
    "params/test_stage3.py::test_sizes_that_do_not_divide_by_the_ranks[streamed-False]",
    "params/test_stage3.py::test_sizes_that_do_not_divide_by_the_ranks[streamed-True]",
    "params/test_stage3.py::test_tied_weights_train_alike_at_every_stage[streamed-1]",
    "params/test_stage3.py::test_a_weight_used_outside_its_module[streamed]",
    "params/test_stage3.py::test_the_founding_gan_loop_runs_unchanged[streamed]",
    "params/test_stage3.py::test_adapters_on_a_frozen_base_under_checkpointing[streamed-True]",
    "params/test_stage3.py::test_ranks_route_to_different_experts[streamed-engine-True]",
    "params/test_stage3.py::test_only_rank_0_looks_at_weights_gradients_and_state[streamed]",
    "params/test_stage3.py::test_an_infinity_on_the_last_rank_skips_the_step_on_all[streamed]",
    "params/test_stage3.py::test_ranks_start_from_the_weights_and_buffers_of_rank_0[streamed]",
    *(
        f"params/test_stage3.py::test_gathered_parameters_take_the_modifiers_values[streamed-{when}]"
        for when in ("before initialize", "after initialize")
    ),
    "checkpoint/test_checkpoints.py::test_a_resumed_run_is_the_unbroken_one[cpu-disk-ram-dtype1]",
    "checkpoint/test_moving_over.py::test_three_steps_there_and_three_here_are_six_unbroken_ones"
    "[stage3_three_ranks]",
    "optim/test_any_optimizer.py::test_it_matches_pytorch_on_every_tier[Muon-cpu-nvme]",
    "gate/test_habits_weights.py::test_an_entry_keeps_the_old_weights_when_others_are_assigned"
    "[write-cpu-ram]",
    *(
        f"turns/test_turns_ranks.py::{case}"
        for case in (
            "test_ranks_reduce_once_a_round_and_match_pytorch[streamed-False]",
            "test_ranks_reduce_once_a_round_and_match_pytorch[streamed-True]",
            "test_state_on_one_rank_keeps_all_in_the_usual_order[streamed-0]",
            "test_state_on_one_rank_keeps_all_in_the_usual_order[streamed-2]",
        )
    ),
    "engine/test_tools.py::test_local_state_is_an_equal_padded_share",
    "checkpoint/test_checkpoints.py::test_a_full_disk_keeps_the_earlier_checkpoint_and_training_goes_on",
]
# The part of those that `make test` also runs on three ranks, which count as two machines.
ACROSS_MACHINES = [
    "ranks/on_ranks.py::test_state_is_sharded_and_each_machine_holds_the_weights_once",
    "ranks/on_ranks.py::test_a_write_on_rank_0_alone_reaches_all_at_the_next_step",
    "ranks/on_ranks.py::test_one_rank_reads_while_the_others_wait_in_a_collective",
    "ranks/on_ranks_writes.py::test_each_rank_s_rows_of_an_embedding_stay_normalized[cpu-dtype1]",
    "params/test_stage3.py::test_sizes_that_do_not_divide_by_the_ranks[streamed-True]",
    "params/test_stage3.py::test_only_rank_0_looks_at_weights_gradients_and_state[streamed]",
    "params/test_stage3.py::test_an_infinity_on_the_last_rank_skips_the_step_on_all[streamed]",
    "checkpoint/test_checkpoints.py::test_a_resumed_run_is_the_unbroken_one[cpu-disk-ram-dtype1]",
]
OWN_OPTIMIZERS = [
    *(
        f"optim/test_any_optimizer.py::test_it_matches_pytorch_on_every_tier[{case}]"
        for case in ("Adafactor-cpu-ram", "SGD-streamed-disk", "NAdam-cpu-ram")
    ),
    "optim/test_any_optimizer.py::test_a_resumed_run_is_the_unbroken_one[nvme-ram-Counting]",
    "optim/test_own_optimizers.py::test_a_schedule_free_one_switches_as_in_pytorch[dtype0-cpu-ram]",
    "optim/test_own_optimizers.py::test_a_schedule_free_one_switches_as_in_pytorch[dtype1-cpu-ram]",
    "optim/test_own_optimizers.py::test_a_run_that_was_saved_in_eval_mode_goes_on",
    "optim/test_own_optimizers.py::test_galore_resumes_as_if_never_stopped[std-dtype1-cpu-ram]",
]
HABITS = [
    "params/test_habits_gradients.py::test_clipping_by_hand_and_looking_again[True-cpu-nvme]",
    "optim/test_habits_optimizer.py::test_edits_to_the_state_are_trained_on[dtype0-cpu-ram]",
    "optim/test_habits_optimizer.py::test_the_first_gradients_of_an_unfrozen_layer_are_like_all_others"
    "[dtype0-cpu-ram]",
    "optim/test_habits_optimizer.py::test_a_head_that_is_unfrozen_under_a_tiled_loss[cpu-ram]",
    "optim/test_habits_optimizer.py::test_gradual_unfreezing[engine-dtype0-streamed-disk]",
    "engine/test_sequences.py::test_no_sequence_differs_from_pytorch",
]
# The other tests whose reference holds for any number of ranks.
LONG = [
    "params/test_random_models.py",
    "checkpoint/test_checkpoints.py",
    "params/test_gradients.py::test_any_backward_call_trains",
    "params/test_gradients.py::test_zero_grad_before_each_micro_batch_keeps_the_window",
    "params/test_gradients.py::test_a_kept_gradient_keeps_its_values_after_the_step",
    "params/test_gradients.py::test_boundaries_by_hand_with_a_short_last_window",
    "params/test_gradients.py::test_without_scale_wrt_gas_micro_batches_are_summed",
    "gate/test_gate.py::test_every_reader_sees_the_finished_update",
    "gate/test_gate.py::test_a_kept_view_or_state_dict_follows_the_weights",
    "gate/test_gate.py::test_weights_loaded_after_initialize_stay_at_rate_zero",
    "gate/test_gate.py::test_a_set_master_reaches_the_model",
    "gate/test_gate.py::test_weights_swapped_out_through_data_come_back",
]
# In bf16 a mean over three ranks is rounded at each term, as under DDP, and the reference's once.
CLEARED = (
    "params/test_gradients.py::test_zero_grad_after_a_backward_in_mid_window_clears_the_window"
)
LONG_IN_FP32 = [
    CLEARED,
    "params/test_gradients.py::test_edits_reach_the_norm_and_the_update",
    "params/test_gradients.py::test_four_micro_batches_with_a_large_third",
    "gate/test_gate.py::test_written_weights_are_trained_on_and_others_keep_their_masters",
]
# The words choose among values of the `device` fixture and of `dtype`, never among tests.
ON_THE_CPU = "not (cuda or served or mirrored or streamed)"
SELECTIONS = {"always": ALWAYS, "across": ACROSS_MACHINES}
RUNS = [("always", [2]), ("across", [2, 1])]
if IS_LONG:
    SELECTIONS |= {
        "streamed": ["params/test_stage3.py", "-k", "streamed and not cuda"],
        "long": [*LONG, "-k", ON_THE_CPU],
        "optimizers": [
            "optim/test_any_optimizer.py",
            "optim/test_refused_optimizers.py",
            "-k",
            "not (cuda or served)",
        ],
        "habits": [*HABITS[:-1], *OWN_OPTIMIZERS],
        "fp32": [*LONG_IN_FP32, "-k", f"dtype0 and {ON_THE_CPU}"],
    }
    RUNS = [(one, ranks) for ranks in ([2], [2, 1], [3]) for one in SELECTIONS if one != "across"]
    SELECTIONS["bf16"] = [CLEARED, "-k", f"dtype1 and {ON_THE_CPU}"]
    RUNS.append(("bf16", [2]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(commands, folder, environments=None):
    """The running processes, and a function that returns what one has printed."""
    logs = [folder / f"{at}.log" for at in range(len(commands))]
    processes = []
    try:
        for at, command in enumerate(commands):
            extra = {"GLOO_SOCKET_IFNAME": "lo"} | (environments[at] if environments else {})
            with logs[at].open("w") as log:
                processes.append(
                    subprocess.Popen(
                        command, cwd=TESTS, env=with_test_modules() | extra, stdout=log, stderr=log
                    )
                )
        yield processes, lambda at: logs[at].read_text()
    finally:
        for process in processes:
            process.terminate()
            process.wait()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("selection", "ranks_on_machines"), RUNS, ids=str)
def test_parity_on_several_ranks(selection, ranks_on_machines, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(ranks_on_machines)}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    suite = ["-m", "pytest", *SELECTIONS[selection], "-xq", "--tb=short", "-p", "no:cacheprovider"]
    commands = [
        [*launcher, f"--node-rank={machine}", f"--nproc-per-node={ranks}", *suite]
        for machine, ranks in enumerate(ranks_on_machines)
    ]
    with started(commands, tmp_path) as (launchers, output):
        codes = [process.wait() for process in launchers]
        for machine in range(len(launchers)):
            assert not any(codes), "\n".join(map(output, range(len(launchers))))
            assert output(machine).count(" passed") == ranks_on_machines[machine]


def assert_pass_on_two_ranks(selection, folder):
    script = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    arguments = [*selection, "-x", "-p", "no:cacheprovider"]
    with on_ranks(2, script, *arguments, folder=folder) as (ranks, output):
        assert [rank.wait() for rank in ranks] == [0, 0], output(0) + output(1)


@pytest.mark.timeout(7200)
def test_habits_and_random_sequences_on_two_ranks(tmp_path):
    assert_pass_on_two_ranks([*HABITS, *OWN_OPTIMIZERS], tmp_path)


@only_when_long
@pytest.mark.timeout(7200)
def test_unwatched_sequences_on_two_ranks(tmp_path):
    case = "engine/test_sequences.py::test_no_sequence_differs_when_nothing_looks_between_steps"
    assert_pass_on_two_ranks([case], tmp_path)


RELAY = """
import sys, offramp, parity, resume_anywhere, test_stage3

settings = test_stage3.stage3(sys.argv[1]) if parity.RANKS == 2 else {}
engine = resume_anywhere.start(seed=parity.RANKS % 2, **settings)
engine.load_checkpoint(sys.argv[1])
for _ in range(2):
    resume_anywhere.step(engine)
engine.save_checkpoint(sys.argv[1])
"""


def on_ranks(count, script, *arguments, folder):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    commands = [[sys.executable, "-c", script, *map(str, arguments)]] * count
    return started(commands, folder, [job | {"RANK": str(rank)} for rank in range(count)])


def test_two_ranks_hand_a_job_to_three_and_to_one(tmp_path):
    for count in (2, 3):
        with on_ranks(count, RELAY, tmp_path, folder=tmp_path) as (ranks, output):
            assert [rank.wait(timeout=200) for rank in ranks] == [0] * count, output(0)
    unbroken, resumed = resume_anywhere.start(), resume_anywhere.start(seed=1)
    for _ in range(5):
        resume_anywhere.step(unbroken)
    for saved_at in (2, 4):
        resumed.load_checkpoint(tmp_path, f"global_step{saved_at}")
        for _ in range(5 - saved_at):
            resume_anywhere.step(resumed)
        assert_same_bits(resume_anywhere.result(resumed), resume_anywhere.result(unbroken))


LAST_WORD = """
import time, offramp, parity

engine, optimizer, _, _ = offramp.initialize(model=parity.mlp(), config=parity.config())
parity.train(engine, 1)
if parity.RANK == 0:
    time.sleep(2)
    assert len(optimizer.state_dict()["state"]) == 4
"""


def test_rank_0_reads_the_state_after_the_others_script_has_ended(tmp_path):
    with on_ranks(2, LAST_WORD, folder=tmp_path) as (ranks, output):
        assert [rank.wait(timeout=90) for rank in ranks] == [0, 0], output(0) + output(1)


DOOMED = """
import os, signal, sys, torch, offramp, parity, test_stage3

model = parity.mlp()
model.large = torch.nn.Parameter(torch.ones(8 << 20))
settings = parity.config(**test_stage3.stage3(sys.argv[1]))
engine, *_ = offramp.initialize(model=model, config=settings)
try:
    for step in range(3):
        engine.backward(parity.loss_of(engine, step) + model.large.sum())
        if parity.RANK == 1 and sys.argv[2] == "before a step":
            os.kill(os.getpid(), signal.SIGKILL)
        engine.step()
        if parity.RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
except RuntimeError:
    engine.zero_grad()  # Raises the same again.
    sys.exit(0)
"""


@pytest.mark.parametrize("moment", ["before a step", "during its update"])
def test_a_dead_rank_ends_the_others_and_leaves_nothing_behind(moment, tmp_path):
    shared_memory, swap = set(Path("/dev/shm").iterdir()), tmp_path / "swap"
    with on_ranks(3, DOOMED, swap, moment, folder=tmp_path) as (ranks, output):
        assert [rank.wait(timeout=90) for rank in ranks] == [1, -9, 1]
        for survivor in (0, 2):
            assert re.search(r"lost another rank|rank 1 died|rank \d failed", output(survivor))
    # Python's semaphores belong to tests that run beside this one.
    assert all(one.match("sem.mp-*") for one in set(Path("/dev/shm").iterdir()) - shared_memory)
    assert not list(swap.iterdir())


TEACHER = """
import sys, torch, torch.distributed as dist, offramp, parity

offramp._ranks.waits.PATIENCE_SECONDS = 0.75
torch.manual_seed(parity.RANK)
with offramp.zero.Init():
    teacher = parity.mlp()
dist.init_process_group("gloo")
torch.manual_seed(0)
parity.assert_same_bits(teacher.state_dict(), parity.mlp().state_dict())

engine, *_ = offramp.initialize(model=parity.mlp(), config=parity.config())
if parity.RANK == 0:
    engine.save_checkpoint(sys.argv[1])
dist.barrier()
"""


def test_a_rank_that_saves_alone_says_whom_it_waits_for(tmp_path):
    """On the way: `zero.Init` needs no process group, and leaves it to the script to start one."""
    notice = r"rank 0 has waited \d+ s at a save for rank 1\. Every rank must make this call"
    with on_ranks(2, TEACHER, tmp_path, folder=tmp_path) as (ranks, output):
        while len(re.findall(notice, output(0))) < 2:
            assert [rank.poll() for rank in ranks] == [None, None], output(0) + output(1)
            time.sleep(0.1)
