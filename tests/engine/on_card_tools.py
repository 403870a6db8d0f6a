"""The calls that free a card, and the loader that feeds one."""

import functools

import pytest
import torch

import offramp
from large_model import (
    LAYER_BYTES,
    WIDTH,
    assert_trained_like_pytorch,
    loss_of,
    start,
    streaming,
    tower,
    train,
)
from offramp._deepspeed.accelerator import Accelerator
from offramp._deepspeed.loader import add_workers
from offramp.utils import safe_get_full_fp32_param
from parity import Reference, Twins, assert_near, assert_same_bits, config, mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("method", ["empty_partition_cache", "offload_states"])
def test_the_cache_can_be_given_back(method, small_card):
    train(engine := start(), 2)
    held_bytes = torch.cuda.memory_reserved()
    getattr(engine, method)()
    assert held_bytes - torch.cuda.memory_reserved() > 2 * LAYER_BYTES
    assert Accelerator().memory_allocated() < LAYER_BYTES * 5
    engine.reload_states()
    train(engine, 1, 2)
    assert_trained_like_pytorch(engine)


@pytest.mark.parametrize("device", ["cuda", "cuda-served"], indirect=True)
def test_resident_and_frozen_weights_leave_and_come_back(device):
    model = tower(depth=4)
    model.layers[0].requires_grad_(False)
    engine, *_ = offramp.initialize(model=model, config=config())
    with torch.device("cpu"):
        train(engine, 1)
        with torch.no_grad():
            model.layers[1].weight.mul_(2)
            expected = loss_of(engine, 0)
        held_bytes = torch.cuda.memory_allocated()
        engine.offload_states(include=["optim_states"])
        assert torch.cuda.memory_allocated() == held_bytes
        engine.offload_states()
        assert torch.cuda.memory_allocated() <= held_bytes - 4 * LAYER_BYTES
        engine.reload_states()
        assert torch.cuda.memory_allocated() == held_bytes
        assert_same_bits(loss_of(engine, 0), expected)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_loader_pins_batches_unless_they_are_on_the_card(device):
    for place, workers in (("cpu", 2), ("cuda", 0)):
        with torch.device("cpu"):
            data = torch.utils.data.TensorDataset(torch.ones(4, 7, device=place))
            _, _, loader, _ = offramp.initialize(model=mlp(), config=config(), training_data=data)
            add_workers(loader, torch.device("cuda"))
            batches = [batch for (batch,) in loader]
        assert (len(batches), loader.num_workers) == (4, workers)
        assert batches[0].is_pinned() == (place == "cpu")


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_step_while_the_weights_are_away(device):
    twins = Twins(mlp())
    twins.backward(seed=0)
    twins.engine.offload_states()
    twins.step()
    twins.train(2, start=1)


def own_optimizer(model, kind):
    return offramp.initialize(model=model, optimizer=kind, config=streaming())[0]


def test_muon_multiplies_on_the_card_and_keeps_nothing_there(small_card):
    simulated_card = pytest.importorskip("simulated_card")
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 64, False), torch.nn.Linear(64, 8, False))
    train(engine := own_optimizer(model, torch.optim.Muon), 1)
    engine.backward(loss_of(engine, 1))
    with simulated_card.trace() as rows:
        engine.step()
    assert sum("mm" in row.what for row in rows if row.kind == "kernel") == 2 * 5 * 3
    assert all(entry["momentum_buffer"].is_cpu for entry in engine.optimizer.state.values())


def test_a_step_that_the_card_has_no_room_for_is_taken_by_the_cpu(small_card):
    def wide():
        torch.manual_seed(0)
        return torch.nn.Linear(WIDTH, 6 * WIDTH, bias=False)

    kind = functools.partial(torch.optim.NAdam, eps=1e-5)
    engine = own_optimizer(wide(), kind)
    reference = Reference(wide(), make_optimizer=lambda named: kind(named.values()))
    for seed in range(2):
        with pytest.warns(UserWarning, match="the CPU takes it"):
            train(engine, 1, seed)
        loss_of(reference.model, seed).backward()
        reference.step()
    assert_near(safe_get_full_fp32_param(engine.module.weight), reference.masters["weight"], "it")
