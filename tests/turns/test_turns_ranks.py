"""Turns on any number of ranks, each of which has batches and paths of its own."""

import pytest

from both_orders import WINDOW, Stack, batches
from offramp._ranks.group import Ranks
from parity import RANK, RANKS, Twins
from test_turns_state import Switched, switched_off


def train(twins, loss_of, steps=2):
    for step in range(steps):
        window = list(enumerate(batch.to(twins.engine.device) for batch in batches(step)))
        twins.engine.run_window(lambda batch: loss_of(twins.model, *batch), window)
        for batch in window:
            (loss_of(twins.plain, *batch) / WINDOW).backward()
        twins.reference.step()
        twins.reference.check(twins.engine)
    return twins.engine.stats()["round_size"]


@pytest.mark.parametrize("paths_differ", [False, True])
def test_ranks_reduce_once_a_round_and_match_pytorch(paths_differ, device, monkeypatch):
    monkeypatch.setattr("offramp._params.sums._STAYING_SHARE", 0)
    monkeypatch.setattr("offramp._params.ties._CPU_ROUND_BYTES", 0)
    monkeypatch.setattr("offramp._params.ties._ROUND_SHARE", 1 << 60)
    reduce, reduced = Ranks.start_reduce_scatter, []
    monkeypatch.setattr(
        Ranks, "start_reduce_scatter", lambda own, rows: reduced.append(rows) or reduce(own, rows)
    )
    model = Stack(reentrant=False, tied=True)
    twins = Twins(model, gradient_accumulation_steps=WINDOW, offramp={"turns": True})

    def loss_of(model, at, batch):
        return model(batch, (RANK, at + RANK) if paths_differ else ())

    assert train(twins, loss_of) == WINDOW
    elements = sum(p.numel() for p in model.parameters())
    assert sum(rows.numel() for rows in reduced) == pytest.approx(2 * elements * (RANKS > 1), 0.05)


@pytest.mark.parametrize("culprit", [0, 2])
def test_state_on_one_rank_keeps_all_in_the_usual_order(culprit, device):
    def loss_of(model, at, batch):
        if RANK == RANKS - 1 and at >= culprit:
            with switched_off(model):
                return model(batch)
        return model(batch)

    twins = Twins(Stack(Switched), gradient_accumulation_steps=WINDOW, offramp={"turns": True})
    assert train(twins, loss_of, steps=3) == 1
