"""Two ranks, each with a card that is smaller than the model."""

import os

import pytest
import torch

import offramp
from large_model import (
    MIB,
    assert_trained_like_pytorch,
    loss_of,
    streaming,
    tower,
    train,
    vram_below,
)
from parity import RANK, Twins, assert_same_state, config, mlp

pytestmark = pytest.mark.usefixtures("small_card")


def stock_stage_3():
    return config(zero_optimization={"stage": 3, "stage3_max_live_parameters": 4e6})


def devices_of(tensors):
    return {tensor.device for tensor in tensors}


def test_stage_3_streams_without_offload_param():
    with vram_below(40):
        engine, *_ = offramp.initialize(model=tower(), config=stock_stage_3())
        for seed in range(2):
            engine.backward(loss_of(engine, seed))
            kept = [p.grad for p in engine.parameters()]
            engine.step()
    assert kept[0].any()
    assert engine.stats()["cache_peak_bytes"] <= 16e6
    assert_trained_like_pytorch(engine)


def test_stage_3_streams_frozen_weights_too():
    model = tower()
    model.layers[1:].requires_grad_(False)
    with vram_below(32):
        train(offramp.initialize(model=model, config=stock_stage_3())[0], 2)


def test_stage_2_is_refused_on_all_ranks_if_one_card_is_too_full():
    ballast = torch.empty(RANK * 60 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match="offload_param"):
        offramp.initialize(model=tower(10), config=config())
    del ballast


def test_a_bare_cuda_call_leaves_each_rank_its_own_card():
    torch.cuda.set_device(0)  # As in a script that never chose one.
    model = tower(1).cuda()
    engine, *_ = offramp.initialize(model=model, config=config())
    own = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    assert devices_of([*model.parameters(), *model.buffers()]) == {engine.device} == {own}
    assert RANK == 0 or torch.cuda.memory_reserved(0) == 0
    train(engine, 1)


@pytest.mark.parametrize(("settings", "place"), [(config(), "cuda"), (streaming(), "cpu")])
def test_state_dict_and_destroy_put_everything_in_one_place(settings, place):
    engine, *_ = offramp.initialize(model=tower(10), config=settings)
    train(engine, 1)
    with vram_below(64 - torch.cuda.memory_allocated() / MIB):  # Never the weights twice.
        state = engine.module.state_dict()
        with torch.no_grad():
            loss_of(engine, 0)
        assert [device.type for device in devices_of(state.values())] == [place]
        state = {key: entry.to("cpu", copy=True) for key, entry in state.items()}
        torch.distributed.barrier()
        engine.destroy()
    assert [device.type for device in devices_of(engine.module.state_dict().values())] == [place]
    assert_same_state(dict(engine.module.state_dict()), state)


def test_a_held_state_dict_follows_training_and_takes_writes():
    twins = Twins(mlp().cuda())
    state = twins.model.state_dict()
    twins.train(2)
    assert_same_state(state, twins.plain.state_dict())
    state["0.bias"].fill_(0.5)
    twins.plain[0].bias.data.fill_(0.5)
    for model in twins.both:
        model[2].bias.data.fill_(0.25)
    twins.reference.adopt_writes()
    twins.train(2, start=2)
    assert_same_state(state, twins.plain.state_dict())
