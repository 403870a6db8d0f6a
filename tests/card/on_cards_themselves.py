"""Two simulated cards: copies between them, and NCCL between their processes."""

import pytest
import torch
import torch.distributed as dist

from parity import RANK

simulated_card = pytest.importorskip("simulated_card")


def on_card(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def test_a_tensor_is_copied_to_the_other_card_but_does_not_mix_with_its_tensors():
    here = on_card([1, 2], [3, 4])
    there = here.T.to(1 - RANK, torch.bfloat16)
    assert (there.device.index, (there + 1).tolist()) == (1 - RANK, [[2, 4], [3, 5]])
    with pytest.raises(RuntimeError, match="same device"):
        here + there


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_each_collective_gives_its_result(dtype):
    def own():
        return on_card(1 + RANK, 8 - 4 * RANK, dtype=dtype)

    assert own().device.index == RANK
    for op, expected in [("SUM", [3, 12]), ("MAX", [2, 8]), ("MIN", [1, 4]), ("PRODUCT", [2, 32])]:
        dist.all_reduce(values := own(), getattr(dist.ReduceOp, op))
        assert values.tolist() == expected
    dist.broadcast(values := own(), src=1)
    assert values.tolist() == [2, 4]
    dist.reduce(values := own(), dst=1)
    assert values.tolist() == [[1, 8], [3, 12]][RANK]
    dist.all_gather_into_tensor(gathered := own().new_empty(4), own())
    assert gathered.tolist() == [1, 8, 2, 4]
    dist.reduce_scatter_tensor(shard := own().new_empty(1), 2 * own(), dist.ReduceOp.AVG)
    assert shard.tolist() == [[3], [12]][RANK]


def test_collectives_go_on_while_a_rank_waits_elsewhere():
    values = on_card(1)
    dist.all_reduce(values)  # The first one connects the ranks, and so waits for both.
    meeting = torch.zeros(1)
    if RANK == 1:
        dist.all_reduce(meeting)
    for _ in range(3):
        dist.all_reduce(values)
    if RANK == 0:
        dist.all_reduce(meeting)
    else:
        assert values.item() == 16
    dist.all_reduce(meeting)
    assert values.item() == 16


def test_using_a_collectives_result_without_waiting_is_a_race():
    values = on_card(1)
    dist.all_reduce(values)
    if RANK == 1:  # Until this rank comes, the other's collective cannot be complete.
        dist.all_reduce(torch.zeros(1))
    work = dist.all_reduce(values, async_op=True)
    if RANK == 0:
        values.neg()
        dist.all_reduce(torch.zeros(1))
    work.wait()
    torch.cuda.synchronize()
    races = [fault for fault in simulated_card.faults() if "after a write by nccl" in fault]
    assert len(races) == (RANK == 0)


@pytest.mark.parametrize(("parts", "sums"), [([[0, 1]], [3, 3]), ([[0], [1]], [1, 2])])
def test_a_group_can_be_split(parts, sums, monkeypatch):
    monkeypatch.setattr(dist.group.WORLD, "bound_device_id", torch.device("cuda", RANK))
    dist.all_reduce(on_card(1))
    dist.all_reduce(values := on_card(1 + RANK), group=dist.split_group(split_ranks=parts))
    assert values.item() == sums[RANK]
