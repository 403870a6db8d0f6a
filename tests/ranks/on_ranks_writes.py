"""Writes to weights that differ between the ranks. test_ranks.py runs this file."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import offramp
from parity import RANK, RANKS, Twins, config, loss_of, mlp, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_rank_s_rows_of_an_embedding_stay_normalized(dtype, device):
    twins = Twins(nn.Embedding(2 * RANKS + 2, 9, max_norm=0.1), dtype)
    twins.reference.shown = {master: p.detach().clone() for p, master in twins.reference.pairs()}

    def rows_of(rank, seed):
        return torch.tensor([0, 1 + 2 * rank + seed % 2])

    for seed in range(3):
        twins.backward(lambda model, at: model(rows_of(RANK, at)).float().sin().sum(), seed)
        for rank in set(range(RANKS)) - {RANK}:
            twins.plain(rows_of(rank, seed)[1:])
        twins.reference.adopt_writes()
        twins.step()


def test_a_backward_that_one_rank_has_discarded_is_not_trained_on():
    engine, *_ = offramp.initialize(model=mlp(), config=config(gradient_accumulation_steps=2))
    engine.backward(loss_of(engine, 0, size=1000))
    if RANK == 0:
        engine.zero_grad()
    engine.step()
    with pytest.raises(RuntimeError, match="cleared on some ranks only"):
        train(engine, 1)
    assert engine.global_steps == 0


def test_different_writes_to_one_element_raise_until_one_rank_is_chosen():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    engine.optimizer.param_groups[0]["lr"] = 0
    bias = engine.module[2].bias
    bias.data[1] = RANK
    with pytest.raises(RuntimeError, match=r"different values to an element of '2\.bias'"):
        train(engine, 1)
    with offramp.zero.GatheredParameters(bias, modifier_rank=1):
        pass
    engine.step()
    dist.all_gather_object(everyone := [None] * RANKS, bias[1].item())
    assert (everyone, engine.global_steps) == ([1] * RANKS, 1)
