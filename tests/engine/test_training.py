"""The result is PyTorch's, whatever the optimizer, the precision and the tier."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

import offramp
from offramp.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from parity import (
    ADAMW,
    DTYPES,
    Reference,
    Twins,
    assert_near,
    assert_same_bits,
    config,
    loss_of,
    mlp,
    state_of,
    train,
)

pytestmark = pytest.mark.usefixtures("device")


def gpt2():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    shape = {"vocab_size": 97, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0))


def language_loss(model, seed):
    tokens = (torch.arange(64).view(4, 16) * (seed % 5 + 1) + seed) % 97
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpt2_matches_at_each_of_50_steps(dtype):
    Twins(gpt2(), dtype, gradient_accumulation_steps=2).train(100, language_loss)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-7)])
def test_gpt2_ends_where_an_independent_pytorch_run_does(dtype, tolerance):
    settings = config(dtype, gradient_accumulation_steps=2)
    settings["optimizer"]["params"]["lr"] = 1e-3
    engine, *_ = offramp.initialize(model=gpt2(), config=settings)
    reference = Reference(gpt2().to(dtype))
    reference.optimizer.param_groups[0]["lr"] = 1e-3
    losses = []
    for seed in range(100):
        loss, expected = language_loss(engine, seed), language_loss(reference.model, seed)
        losses.append(loss.item())
        assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
        engine.backward(loss)
        engine.step()
        (expected / 2).backward()
        if seed % 2:
            reference.step()
            assert engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=tolerance)
    ours = torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.parameters()])
    theirs = torch.cat([master.flatten() for master in reference.masters.values()])
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize("dtype", DTYPES)
def test_tier_page_size_and_threads_change_no_bit(dtype, tmp_path):
    model = mlp(width=90_001)  # Its first weight spans pages, and its others share them.
    variants = [
        config(dtype),
        config(dtype, tmp_path),
        config(dtype, tmp_path, offramp={"host_memory": "13MiB", "threads": 3}),
        config(dtype, offramp={"threads": 1}),
    ]
    results = []
    for settings in variants:
        settings["optimizer"]["params"]["lr"] = 1e-5
        engine, *_ = offramp.initialize(model=copy.deepcopy(model), config=settings)
        before = state_of(engine)
        train(engine, 3)
        results.append(
            state_of(engine)
            | {"norm": torch.tensor(engine.get_global_grad_norm(), dtype=torch.float64)}
        )
        assert engine.skipped_steps == 0
        assert not any(
            torch.equal(before[key], results[-1][key]) for key in before if "master" in key
        )
        swaps = settings["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
        assert (engine.stats()["disk_written_bytes"] > 0) == swaps
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_gpt2_has_the_same_bits_in_ram_and_on_nvme(tmp_path):
    results = []
    for swap in (None, tmp_path):
        engine, *_ = offramp.initialize(model=gpt2(), config=config(torch.bfloat16, swap))
        for seed in range(10):
            engine.backward(language_loss(engine, seed))
            engine.step()
        results.append(state_of(engine))
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_groups_keep_their_own_settings_under_one_clip(dtype, kind):
    def grouped(named):
        weights = [p for name, p in named.items() if "weight" in name]
        biases = [p for name, p in named.items() if "bias" in name]
        second = {
            "params": biases,
            "betas": (0.5, 0.8),
            "weight_decay": 0,
            "lr": 0.05,
            "maximize": True,
        }
        return kind([second, {"params": weights}], **ADAMW)

    Twins(mlp(), dtype, grouped).train(6)


def test_a_torch_scheduler_sets_the_rate_of_the_next_step_only(recwarn):
    model = mlp()
    reference = Reference(copy.deepcopy(model))
    client = torch.optim.AdamW(model.parameters(), **ADAMW)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=8)
        for o in (client, reference.optimizer)
    ]
    engine, _, _, scheduler = offramp.initialize(
        model=model, optimizer=client, lr_scheduler=schedulers[0], config=config()
    )
    assert scheduler is schedulers[0]
    for seed in range(7):
        train(engine, 1, seed)
        loss_of(reference.model, seed).backward()
        reference.step()
        schedulers[1].step()
        reference.check(engine)
    assert not [w for w in recwarn if "lr_scheduler" in str(w.message)]


@pytest.mark.parametrize(
    ("section", "kind", "decay"),
    [
        ({"type": "Adam", "params": {"weight_decay": 0.3}}, torch.optim.AdamW, 0.3),
        (
            {"type": "Adam", "params": {"weight_decay": 0.3, "adam_w_mode": False}},
            torch.optim.Adam,
            0.3,
        ),
        ({"type": "AdamW"}, torch.optim.AdamW, 0),
    ],
)
def test_a_config_keeps_deepspeeds_meaning_and_defaults(section, kind, decay):
    model = mlp()
    reference = Reference(
        copy.deepcopy(model), 1.0, lambda named: kind(named.values(), weight_decay=decay)
    )
    engine, *_ = offramp.initialize(
        model=model, config={"train_batch_size": 1, "optimizer": section}
    )
    for seed in range(3):
        train(engine, 1, seed)
        loss_of(reference.model, seed).backward()
        reference.step()
        assert reference.norm > 1
        reference.check(engine)


def test_a_head_used_on_odd_steps_is_skipped_wholly_on_even_ones(tmp_path):
    def loss(model, seed):
        return loss_of(model["trunk"], seed) + (loss_of(model["head"], seed) if seed % 2 else 0)

    Twins(nn.ModuleDict({"trunk": mlp(), "head": mlp()}), swap=tmp_path).train(7, loss)


def test_fp32_buffers_keep_their_bits_in_a_bf16_model():
    model = mlp()
    frequencies = 10_000 ** -torch.linspace(0, 1, 16)
    model.register_buffer("frequencies", frequencies.clone())
    engine, *_ = offramp.initialize(model=model, config=config(torch.bfloat16))
    train(engine, 1)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert_same_bits(model.frequencies, frequencies)


def test_batch_norm_runs_in_a_bf16_model():
    model = nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4))
    engine, *_ = offramp.initialize(model=model, config=config(torch.bfloat16))
    train(engine, 2)
    assert model[1].running_mean.abs().sum() > 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_frozen_tied_and_empty_parameters_under_checkpointing(reentrant):
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(4)))
    model[1].requires_grad_(False)
    model[3].weight = model[2].weight
    model.empty, model.scalar = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.tensor(2.0))

    def loss(model, seed):
        hidden = model[0](torch.full((2, 7), seed / 3 + 1))
        for layer in model[1:]:
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=reentrant)
        return hidden.square().sum() * model.scalar + model.empty.sum()

    Twins(model).train(4, loss)
    assert safe_get_full_optimizer_state(model[1].weight, "exp_avg") is None


def test_memory_formats_and_sparse_gradients():
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
            "table": nn.Embedding(9, 4, sparse=True),
        }
    )
    images = torch.randn(2, 3, 5, 5)
    Twins(model).train(
        3,
        lambda m, seed: (
            m["conv"](images).mean((2, 3)) * m["table"](torch.tensor([seed, 1]))
        ).sum(),
    )
    assert model["conv"].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_tensor_larger_than_every_buffer_in_the_config(tmp_path):
    for sub_group_size in (0, 1e14):
        offload = {"device": "nvme", "nvme_path": str(tmp_path), "buffer_count": 1}
        zero = {
            "stage": 3,
            "sub_group_size": sub_group_size,
            "reduce_bucket_size": 10,
            "offload_optimizer": offload,
        }
        Twins(mlp(2000), zero_optimization=zero, aio={"block_size": 4096}).train(2)


def test_engines_in_one_swap_folder_share_nothing(tmp_path):
    first, second = Twins(mlp(), swap=tmp_path), Twins(mlp(), torch.bfloat16, swap=tmp_path)
    for seed in range(4):
        first.backward(loss_of, seed)
        second.backward(loss_of, seed + 50)
        second.step()
        first.step()
    assert not list(tmp_path.iterdir())


def test_a_client_optimizer_brings_its_state_and_can_be_stepped_itself():
    model = mlp()
    reference = Reference(copy.deepcopy(model), clip=0)
    client = torch.optim.AdamW(model.parameters(), **ADAMW)
    for seed in range(5):
        if seed == 2:
            engine, *_ = offramp.initialize(
                model=model, optimizer=client, config=config(gradient_clipping=0)
            )
        client.zero_grad()
        for twin in (model, reference.model):
            loss_of(twin, seed).backward()
        client.step()
        reference.step()
    reference.check(engine)


def test_optimizer_state_moves_to_a_new_engine_whole():
    unbroken, _, _, _ = offramp.initialize(model=mlp(), config=config(torch.bfloat16))
    train(unbroken, 3)
    resumed, optimizer, _, _ = offramp.initialize(model=mlp(), config=config(torch.bfloat16))
    optimizer.load_state_dict(unbroken.optimizer.state_dict())
    for engine in (unbroken, resumed):
        train(engine, 3, start=3)
    assert_same_bits(state_of(resumed), state_of(unbroken))


def test_fp32_accumulation_keeps_what_bf16_would_lose():
    results = {}
    for name, extra in {"own": {}, "fp32": {"data_types": {"grad_accum_dtype": "fp32"}}}.items():
        model = nn.Linear(1, 1, bias=False)
        engine, *_ = offramp.initialize(model=model, config=config(torch.bfloat16, **extra))
        for size in (256.0, 0.5, 0.5):
            engine.backward(model.weight.float().sum() * size)
        assert_near(model.weight.grad, torch.tensor([[256.0]]), name)
        engine.step()
        results[name] = engine.get_global_grad_norm()
    assert results == {"own": 256.0, "fp32": 257.0}


def test_optimizer_state_can_be_looked_at_and_copied():
    twins = Twins(mlp(), make_optimizer=lambda named: torch.optim.AdamW(named.values(), **ADAMW))
    assert not twins.optimizer.state
    twins.train(2)
    expected = list(twins.reference.optimizer.state.values())
    for optimizer in (twins.optimizer, twins.client):
        torch.testing.assert_close(
            list(copy.deepcopy(optimizer.state).values()), expected, check_device=False
        )


def test_a_plateau_scheduler_is_left_to_the_script_unless_it_gets_a_metric():
    plateau = functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0)
    engine, *_ = offramp.initialize(model=mlp(), lr_scheduler=plateau, config=config())
    train(engine, 2)
    for metric in (1, 2):
        engine.backward(loss_of(engine, 0))
        engine.step({"metrics": metric})
    assert engine.get_lr() == [pytest.approx(1e-3)]
