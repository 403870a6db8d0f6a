"""Cases that only make sense on several ranks. test_ranks.py runs them under torchrun."""

import copy
import os
import time
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import offramp
import test_lion_adagrad
import test_moments
from offramp._ranks.group import Ranks
from offramp._ranks.reduction import Reduction
from parity import RANK, RANKS, Twins, assert_same_bits, config, loss_of, mlp, train
from test_stage3 import stage3

MACHINES = int(os.environ["GROUP_WORLD_SIZE"])


def gathered(value):
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, value)
    return everyone


def test_state_is_sharded_and_each_machine_holds_the_weights_once():
    engine, *_ = offramp.initialize(model=nn.Linear(1000, 1000), config=config())
    stats = gathered(engine.stats())
    assert sum(s["host_bytes"] for s in stats) == pytest.approx(1e6 * (12 + 4 * MACHINES), rel=0.01)
    mates = int(os.environ["LOCAL_WORLD_SIZE"])
    assert stats[RANK]["threads"] <= max(1, len(os.sched_getaffinity(0)) // mates)
    assert (engine.global_rank, engine.world_size) == (RANK, RANKS)


@pytest.mark.parametrize("name", ["Lion", "Adagrad"])
def test_sharded_lion_and_adagrad_match_pytorch(name, tmp_path):
    test_lion_adagrad.test_a_configs_optimizer_matches_pytorch(name, torch.float32, False, tmp_path)


def test_sharded_int8_moments_resume_with_the_same_bits():
    test_moments.test_a_state_dict_resumes_with_the_same_bits("AdamW", "int8")


@pytest.mark.parametrize(("blocks", "sent"), [(None, [0, 0, 1, 2]), ([0, 0, 1, 1], [0, 1, 1, 2])])
def test_a_block_s_gradients_are_reduced_as_soon_as_all_of_them_are_in(blocks, sent):
    ranks = Ranks(torch.device("cpu"))
    ranks.start_reduce_scatter = Mock(wraps=ranks.start_reduce_scatter)
    gradients = [Mock(host=Mock(elements=7, dtype=torch.float32), is_present=False) for _ in sent]
    # A bucket has room for three.
    reduction = Reduction(ranks, torch.device("cpu"), gradients, 4 * 3 * 28, blocks)
    reduction.begin()
    for at, gradient in enumerate(reversed(gradients)):
        reduction.take(gradient, torch.arange(7.0) + at, RANKS)
        assert ranks.start_reduce_scatter.call_count == sent[at]
    reduction.finish()
    for at, gradient in enumerate(reversed(gradients)):
        (shard,) = gradient.host.add.call_args.args
        assert_same_bits(shard, RANKS * (torch.arange(7.0) + at)[ranks.shard(7)])
    ranks.close(waits_for_readers=False)


def test_a_write_on_rank_0_alone_reaches_all_at_the_next_step(tmp_path):
    engine, optimizer, _, _ = offramp.initialize(model=mlp(), config=config(**stage3(tmp_path)))
    optimizer.param_groups[0]["lr"] = 0
    if RANK == 0:
        engine.module[0].bias.data.fill_(3)
    train(engine, 1)
    assert engine.module[0].bias.tolist() == [3] * 13


def test_the_users_own_collectives_read_and_write_weights():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    bias = engine.module[2].bias
    bias.data.fill_(RANK + 1)
    dist.all_reduce(bias.data)
    engine.optimizer.param_groups[0]["lr"] = 0
    train(engine, 1)
    assert bias.tolist() == [RANKS * (RANKS + 1) / 2] * 3


def test_ranks_run_different_numbers_of_backwards():
    twins = Twins(mlp())
    for seed in range(2):
        for extra in range(RANK):
            loss_of(twins.model, seed + extra).backward()
            loss_of(twins.plain, seed + extra).backward()
        twins.step()


def test_the_loader_deals_the_data_out():
    _, _, loader, _ = offramp.initialize(model=mlp(), training_data=range(24), config=config())
    epochs = [gathered(torch.cat(list(loader)).tolist()) for _ in range(2)]
    assert all(
        sorted(item for share in epoch for item in share) == list(range(24)) for epoch in epochs
    )
    assert epochs[0] != epochs[1]


def test_a_gradient_edited_on_one_rank_is_refused():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    engine.backward(loss_of(engine, 0))
    if RANK == 0:
        engine.module[2].bias.grad.mul_(2)
    with pytest.raises(RuntimeError, match=r"'2\.bias' was edited or cleared on some ranks only"):
        engine.step()


def test_ranks_that_are_out_of_step_are_told():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    bias = engine.module[2].bias
    call = (
        engine.step if RANK else lambda: offramp.utils.safe_set_full_fp32_param(bias, torch.ones(3))
    )
    with pytest.raises(RuntimeError, match="rank 0 at a write, rank 1 at a step"):
        call()


def test_a_refusal_on_one_rank_is_raised_on_all(tmp_path):
    with pytest.raises(ValueError, match="rank 1 has other parameters"):
        offramp.initialize(model=mlp(13 + RANK), config=config())
    if RANK == 1:
        (tmp_path := tmp_path / "file").touch()
    with pytest.raises((OSError, RuntimeError), match="it is a file"):
        offramp.initialize(model=mlp(), config=config(swap=tmp_path))


def test_one_rank_reads_while_the_others_wait_in_a_collective(tmp_path):
    twins = Twins(mlp(), swap=tmp_path)
    ours, theirs = twins.model[0].weight, twins.plain[0].weight
    for seed in range(2):
        twins.backward(loss_of, seed)
        kept = ours.grad, theirs.grad
        if RANK == 0:
            torch.testing.assert_close(ours.grad.norm(), theirs.grad.norm())
        dist.barrier()
        twins.step()
        if RANK == 0:
            torch.testing.assert_close(kept[0].clone(), kept[1])
            states = (
                each.state_dict()["state"] for each in (twins.optimizer, twins.reference.optimizer)
            )
            torch.testing.assert_close(*states)
        dist.all_reduce(torch.ones(1))


def test_a_rank_that_is_ahead_changes_nothing_under_one_that_is_behind():
    twins = Twins(mlp())
    twins.train(1)
    twins.backward(loss_of, 1)
    ours, master = twins.model[0].weight, twins.reference.masters["0.weight"]
    pairs = [
        (ours.grad, twins.plain[0].weight.grad),
        (twins.model[0].bias.grad, twins.plain[0].bias.grad),
    ]
    pairs.append(
        (twins.optimizer.state[ours]["exp_avg"], twins.reference.optimizer.state[master]["exp_avg"])
    )
    for turn in range(RANKS):
        for pair, edit in zip(pairs, ("mul_", "add_", "sub_"), strict=True) if turn == RANK else ():
            torch.testing.assert_close(*(getattr(tensor, edit)(0.5).clone() for tensor in pair))
        dist.barrier()
    twins.step()


def test_state_edited_on_one_rank_is_refused():
    engine, optimizer, _, _ = offramp.initialize(model=mlp(), config=config())
    train(engine, 1)
    if RANK == 0:
        optimizer.state[engine.module[2].bias]["exp_avg"].zero_()
    with pytest.raises(RuntimeError, match=r"state of '2\.bias' was edited or cleared on some"):
        train(engine, 1)


def test_a_rank_that_has_destroyed_its_engine_is_still_read():
    twins = Twins(mlp())
    twins.train(1)
    if RANK > 0:
        twins.engine.destroy()
    dist.barrier()
    if RANK == 0:
        twins.reference.check(twins.engine)
        twins.engine.destroy()


def teacher_and_copy(seed):
    torch.manual_seed(seed)
    teacher = mlp()
    teacher.register_buffer("noise", torch.randn(3))
    teacher[2].bias.data.normal_()
    return teacher, copy.deepcopy(teacher)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", ["ram", "disk"])
def test_zero_init_gives_every_rank_the_first_one_s_model(place, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(offramp._gate.shelf, "_AT_HAND_BYTES", 0)
    settings = config(dtype, **stage3(tmp_path) if place == "disk" else {})
    with offramp.zero.Init(config_dict_or_path=settings):
        built = teacher_and_copy(RANK)
        first = {key: value.clone() for key, value in built[0].state_dict().items()}
    offramp.zero.Init(given := teacher_and_copy(RANK)[0], config_dict_or_path=settings)
    for model, expected in (
        *((one, gathered(first)[0]) for one in built),
        (given, teacher_and_copy(0)[0].state_dict()),
    ):
        for key, value in model.state_dict().items():
            assert_same_bits(value.clone(), expected[key].to(value.dtype))
        assert offramp._gate.shelf.is_shelved(model[0].weight) == (place == "disk")


@pytest.mark.parametrize("source", ["config", "pretrained"])
def test_zero_init_does_so_for_transformers_models(source, folder):
    import transformers

    torch.manual_seed(RANK)
    shape = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(shape).save_pretrained(folder)
    dist.barrier()
    kind = transformers.AutoModelForSequenceClassification  # Its head is not in the files.
    with offramp.zero.Init(config_dict_or_path=config(**stage3(folder))):
        model = kind.from_config(shape) if source == "config" else kind.from_pretrained(folder)
    states = gathered({key: value.clone() for key, value in model.state_dict().items()})
    assert_same_bits(states[RANK], states[0])
    assert states[0]["score.weight"].std() > 0.005


def test_zero_init_refuses_models_that_differ():
    with pytest.raises(ValueError, match="rank 1 has other parameters"), offramp.zero.Init():
        model = mlp(13 + RANK)
    assert model[0].out_features == 13 + RANK


def test_a_slow_rank_is_named_and_waited_for(monkeypatch):
    monkeypatch.setattr(offramp._ranks.waits, "PATIENCE_SECONDS", 0.5)
    twins, aside = Twins(mlp()), dist.group.WORLD.get_group_store().clone()
    twins.backward(loss_of, 0)
    # The last rank comes only once it alone has been missed. Another may be late at first.
    monkeypatch.setattr(
        offramp._ranks.waits.logger, "warning", lambda text, *parts: aside.set("said", text % parts)
    )
    told, deadline = f"at a step for rank {RANKS - 1}.", time.monotonic() + 60
    while RANK == RANKS - 1 and told not in aside.get("said").decode():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    twins.step()
    assert told in aside.get("said").decode()
