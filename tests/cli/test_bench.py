"""DeepSpeed's Reflow in `offramp bench`. No test may need DeepSpeed, so these stand in for it."""

import os
import sys
from unittest import mock

import pytest

from offramp._cli._benchmarks import models, steps, suite

RATIOS = {"DeepSpeed stage 2": 2.0, "DeepSpeed stage 3": 3.0, "DeepSpeed with Reflow": 1.5}


@pytest.fixture
def jobs(monkeypatch):
    """What the workers were told. Each takes the time that RATIOS has for it."""
    told = []

    def worker(job, *_):
        told.append(job)
        answers = [{"seconds": RATIOS.get(job["name"], 1.0)}] * 2
        return mock.Mock(answers=answers, failure=None, parameters=1)

    monkeypatch.setattr(suite, "_Worker", worker)
    monkeypatch.setattr(suite, "find_spec", lambda _: True)
    return told


def test_on_a_gpu_reflow_is_among_deepspeeds_best(jobs, command, tmp_path, monkeypatch):
    monkeypatch.setattr(suite.Section, "gpu", lambda own: "a card" if own.has_reflow else None)
    code, text = command("bench", "ram", "--path", tmp_path)
    assert (code, {job["device"] for job in jobs}) == (0, {"cuda"})
    assert "state in RAM, on a card" in text
    assert "1.50 times as fast as DeepSpeed's best (DeepSpeed with Reflow)." in text


def test_without_one_it_says_that_reflow_did_not_run(jobs, command, tmp_path, monkeypatch):
    code, text = command("bench", "ram", "nvme", "--path", tmp_path)
    assert (code, {job["device"] for job in jobs}) == (0, {"cpu"})
    assert not any("Reflow" in job["name"] for job in jobs)
    assert text.count("did not run: Reflow needs a GPU") == 2
    assert "best (DeepSpeed stage 2); DeepSpeed with Reflow did not run." in text
    monkeypatch.setattr(suite, "find_spec", lambda _: None)
    text = command("bench", "ram", "--path", tmp_path)[1]
    assert "did not run: DeepSpeed is not installed" in text
    assert "best" not in text


@mock.patch.dict(os.environ)
def test_reflow_is_turned_on_and_its_last_update_is_timed(monkeypatch):
    deepspeed, engine = mock.Mock(__version__="0.19.0"), mock.Mock()
    deepspeed.initialize.return_value = [engine]
    monkeypatch.setitem(sys.modules, "deepspeed", deepspeed)
    monkeypatch.setattr(steps, "find_spec", lambda _: True)

    def zero_section(name):
        steps.build(name, models.Layers(1, 8), "")()
        return deepspeed.initialize.call_args.kwargs["config"]["zero_optimization"]

    usual = zero_section("DeepSpeed stage 3")
    assert usual["stage"] == 3
    assert "reflow" not in usual
    assert zero_section("DeepSpeed with Reflow") == usual | {"reflow": {}, "overlap_comm": True}
    assert engine.mock_calls[-1] == mock.call.optimizer.checkpoint_event_prologue()
    monkeypatch.setattr(steps, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"DeepSpeed 0\.19\.0 has no Reflow"):
        zero_section("DeepSpeed with Reflow")
