"""Random sequences of what scripts do. test_ranks.py runs them on two ranks too."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from marks import IS_LONG, only_when_long
from offramp._base.tensors import span
from offramp._params.streamed import StreamedWeights
from offramp._params.weights import Weights
from parity import RANKS
from sequences import RepeatedScript, Script

#: Of each number of ranks.
SEQUENCES = {1: 4500, 2: 500} if IS_LONG else {1: 40, 2: 10}
UNWATCHED = {1: 300, 2: 30} if IS_LONG else {1: 5, 2: 2}


def run(sequences, shrinks, script=Script):
    chosen = settings(
        max_examples=sequences,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * shrinks],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(script), settings=chosen)


@pytest.mark.timeout(7200)
def test_no_sequence_differs_from_pytorch():
    # Ranks that have failed differently would not shrink alike.
    run(SEQUENCES[RANKS], shrinks=RANKS == 1)


@pytest.mark.timeout(7200)
def test_no_sequence_differs_when_nothing_looks_between_steps():
    run(UNWATCHED[RANKS], shrinks=RANKS == 1, script=RepeatedScript)


@only_when_long
def test_it_finds_a_prefetch_that_undoes_a_write(monkeypatch):
    monkeypatch.setattr(StreamedWeights, "is_apart", False)
    with pytest.raises(AssertionError, match=r"not (equal|close)"):
        run(1000, shrinks=False)


@only_when_long
def test_it_finds_masters_that_are_lost_to_a_swap(monkeypatch):
    def end_write(weights, flat, end_write=Weights.end_write):
        """Makes each written weight its own master at once, and not only at the next update."""
        end_write(weights, flat)
        weights.commit()
        if weights.is_trained:
            native, masters = weights._connection.native, span(torch.empty(flat.numel()))
            native.read(weights._index, "master", masters)
            native.write(weights._index, "master", masters)

    monkeypatch.setattr(Weights, "end_write", end_write)
    with pytest.raises(AssertionError, match=r"layers\.\d\.(weight|bias): "):
        run(1000, shrinks=False)
