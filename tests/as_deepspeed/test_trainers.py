"""What a script asks of Trainer or Accelerate holds. Starting is slow, so each run does a lot."""

import pytest

from test_run import assert_pass_under_run

SAMPLE = (
    "(habit and not bf16) or (bf16 and (limit or subclass_s_groups or callback)) or dummies "
    "or float_labels or (notebook and 3) or (newest_whole and json) or (resizing and bert) "
    "or (layer_drop and wav2vec2) or generates"
)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("ranks", "selected"), [(1, ""), (2, SAMPLE)], ids=["1 rank", "2 ranks"])
def test_settings_habits_and_resumes(ranks, selected, tmp_path):
    files = ["as_deepspeed/under_run_accelerate.py", "as_deepspeed/under_run_settings.py"]
    files += ["as_deepspeed/under_run_architectures.py"] * (ranks == 1)
    assert_pass_under_run(files, ranks, selected, tmp_path)


@pytest.mark.parametrize(("ranks", "selected"), [(1, ""), (2, "llama or resumes or sft")])
def test_micro_batches_take_turns(ranks, selected, tmp_path):
    assert_pass_under_run(["as_deepspeed/under_run_turns.py"], ranks, selected, tmp_path)
