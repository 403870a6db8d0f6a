"""DeepSpeed's optimizers, accessors and start-up functions, under Offramp's own name."""

import copy

import pytest
import torch
import torch.distributed as dist

import offramp
from offramp._base.devices import choose_device, on_device
from offramp.ops.adam import DeepSpeedCPUAdam, FusedAdam
from parity import ADAMW, Twins, assert_near, assert_same_bits, config, loss_of, mlp, train


@pytest.mark.parametrize("in_engine", [False, True])
@pytest.mark.parametrize(
    ("ours", "options", "theirs"),
    [
        (DeepSpeedCPUAdam, {}, torch.optim.AdamW),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam),
        (FusedAdam, {}, torch.optim.AdamW),
        (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam),
    ],
)
def test_deepspeed_s_optimizers_match_pytorch_s(ours, options, theirs, in_engine):
    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [
        ours(models[0].parameters(), **ADAMW, **options),
        theirs(models[1].parameters(), **ADAMW),
    ]
    if in_engine:
        offramp.initialize(
            model=models[0], optimizer=optimizers[0], config=config(gradient_clipping=0)
        )
    for model, optimizer in zip(models, optimizers, strict=True):
        for seed in range(3):
            optimizer.zero_grad()
            loss_of(model, seed).backward()
            optimizer.step()
    for p, expected in zip(*(model.parameters() for model in models), strict=True):
        assert_near(p, expected, "weights")
        assert_near(optimizers[0].state[p]["exp_avg"], optimizers[1].state[expected]["exp_avg"], "")


@pytest.mark.parametrize("adam", [DeepSpeedCPUAdam, FusedAdam])
def test_their_third_argument_is_bias_correction_and_they_do_not_decay(adam):
    p = torch.nn.Parameter(torch.ones(1))
    p.grad = torch.ones(1)
    adam([p], 0.1, False).step()
    assert p.item() == pytest.approx(1 - 0.1 * 0.1 / 0.001**0.5, rel=1e-5)
    with pytest.raises(ValueError, match="amsgrad"):
        adam([p], amsgrad=True)


def test_their_other_options(caplog):
    p = torch.nn.Parameter(torch.ones(1))
    p.grad = torch.ones(1)
    FusedAdam([p], set_grad_none=False).zero_grad()
    assert p.grad.item() == 0
    DeepSpeedCPUAdam([p], fp32_optimizer_states=False)
    assert "offramp.moments" in caplog.text


def test_backwards_inside_no_sync_add_up():
    twins = Twins(mlp())
    with twins.engine.no_sync():
        twins.backward(loss_of, 0)
    twins.train(1, start=1)


def test_accessors():
    settings = config(train_micro_batch_size_per_gpu=3, gradient_accumulation_steps=2)
    model = mlp()
    model.config = "the model's"
    engine, *_ = offramp.initialize(model=model, config=settings)
    train(engine, 5)
    assert (engine.global_samples, engine.get_batch_info()) == (12, (6, 3, 2))
    assert engine.get_mom() == [ADAMW["betas"]]
    assert engine.config is settings
    assert engine.zero_optimization_partition_gradients()
    assert not engine.zero_optimization_partition_weights()


def test_the_consolidated_state_is_a_copy_with_its_ties():
    model = torch.nn.Sequential(mlp(), mlp())
    model[1][0].weight = model[0][0].weight
    model[1][2].requires_grad_(False)
    engine, *_ = offramp.initialize(model=model, config=config())
    state = engine._zero3_consolidated_16bit_state_dict()
    assert_same_bits(state, model.state_dict())
    assert state["0.0.weight"] is state["1.0.weight"]
    model[0][0].weight.data.zero_()
    assert state["0.0.weight"].any()
    trained = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    assert state.keys() - trained.keys() == {"1.2.weight", "1.2.bias"}


def test_init_distributed_needs_no_launcher_but_does_not_guess_at_mpi(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OMPI_COMM_WORLD_SIZE", "2")
        with pytest.raises(RuntimeError, match="OMPI_COMM_WORLD_SIZE"):
            offramp.init_distributed()
    offramp.init_distributed()
    try:
        offramp.init_distributed()
        dist.all_reduce(total := torch.ones(1))
        assert (total.item(), dist.get_world_size()) == (1, 1)
    finally:
        dist.destroy_process_group()


def test_a_trainer_on_the_cpu_keeps_the_engine_off_the_gpu(monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with on_device(torch.device("cpu")):
        assert choose_device([]).type == "cpu"


def test_the_batch_size_changes_between_windows(tmp_path):
    twins = Twins(mlp(), gradient_accumulation_steps=2)
    twins.train(2)
    twins.engine.set_train_batch_size(3)
    twins.window = 3
    assert twins.engine.get_batch_info() == (3, 1, 3)
    twins.train(2)
    with pytest.raises(RuntimeError, match="inside an accumulation window"):
        twins.engine.set_train_batch_size(1)
    loss_of(twins.model, 9).backward()
    twins.plain_backward(loss_of(twins.plain, 9))
    twins.step()
    assert (twins.engine.global_steps, twins.engine.global_samples) == (2, 2 + 3)
    twins.engine.save_checkpoint(tmp_path)
    resumed = Twins(mlp(), gradient_accumulation_steps=2).engine
    resumed.load_checkpoint(tmp_path)
    assert resumed.global_samples == 2 + 3
    with pytest.raises(ValueError, match="no positive multiple of 1"):
        twins.engine.set_train_batch_size(0)
