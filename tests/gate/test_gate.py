"""Whatever reads a weight sees the finished update, and whatever writes one is trained on."""

import copy
import io
import random
import time

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import offramp
from offramp.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from parity import (
    DTYPES,
    Twins,
    assert_same_bits,
    assert_same_state,
    config,
    loss_of,
    mlp,
    state_of,
    train,
)

pytestmark = pytest.mark.usefixtures("device")


def slow_to_update(tmp_path):
    """An engine whose last parameter is updated long after `step()` returns, by -1 a step."""
    model = nn.ParameterDict({"a": torch.zeros(6 << 20), "z": torch.zeros(2, 3)})
    adam = {"type": "Adam", "params": {"lr": 1, "betas": [0, 0], "eps": 0}}
    engine, *_ = offramp.initialize(
        model=model, config=config(swap=tmp_path, optimizer=adam, gradient_clipping=0)
    )

    def step():
        engine.backward(model["a"].sum() + model["z"].sum())
        engine.step()

    return model, step


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"offramp" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(model):
    with torch.inference_mode():
        return model["z"].t().reshape(-1).contiguous().to(torch.float32)[1:] + 0


READERS = [
    lambda model: model["z"] * 1,
    lambda model: model["z"].data.t()[1].clone(),
    lambda model: model["z"].view(torch.int32).clone().view(torch.float32),
    lambda model: torch.cat(model["z"].unbind()),
    lambda model: torch.tensor(model["z"].tolist()),
    lambda model: torch.tensor(model["z"][0, 0].item()),
    lambda model: torch.tensor(model["z"].detach().numpy(force=True).copy()),
    lambda model: torch.tensor(float(f"{model['z'][0, 0]:.1f}")),
    lambda model: torch.tensor(float(repr(model["z"]).split("[[")[1].split(",")[0])),
    lambda model: torch.from_dlpack(model["z"].detach()).clone(),
    lambda model: model["z"].data.unsqueeze_(0).clone(),
    lambda model: model.state_dict()["z"].clone(),
    lambda model: copy.deepcopy(model["z"]),
    lambda model: reloaded(model["z"]),
    lambda model: load(save({"z": model["z"].detach()}))["z"],
    lambda model: safe_get_full_fp32_param(model["z"]),
    in_inference_mode,
]


def test_every_reader_sees_the_finished_update(tmp_path):
    model, step = slow_to_update(tmp_path)
    for done, read in enumerate(READERS, 1):
        step()
        assert model["z"].shape == (2, 3)
        assert read(model).unique().tolist() == [-done]


def test_a_kept_view_or_state_dict_follows_the_weights(tmp_path):
    model, step = slow_to_update(tmp_path)
    view = model["z"].detach()[1]
    step()
    assert view.tolist() == [-1] * 3
    kept = model.state_dict()
    for done in (2, 3):
        step()
        assert kept["z"].unique().tolist() == [-done]


def test_an_average_of_the_weights_is_that_of_finished_ones(tmp_path):
    model, step = slow_to_update(tmp_path)
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    for _ in range(3):
        step()
        average.update_parameters(model)
    assert [p.unique().tolist() for p in average.parameters()] == [[-2.25], [-2.25]]


def test_a_saved_state_dict_holds_whole_ordinary_tensors():
    model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
    model[1].weight = model[0].weight
    twins = Twins(model, torch.bfloat16)
    twins.train(2)
    saved = reloaded(model.state_dict())
    assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    assert saved["0.bias"].untyped_storage().nbytes() == 14
    assert_same_state(saved, twins.plain.state_dict())


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_loaded_after_initialize_stay_at_rate_zero(dtype, tmp_path):
    engine, optimizer, _, _ = offramp.initialize(model=mlp(), config=config(dtype, tmp_path))
    for offset in (1, 2):
        other = mlp().to(dtype)
        for p in other.parameters():
            p.data += offset  # A weight that came out the same would rightly keep its master.
        engine.module.load_state_dict(other.state_dict())
        optimizer.param_groups[0]["lr"] = 0
        train(engine, 2)
        assert_same_state(engine.module.state_dict(), other.state_dict())
        assert_same_bits(
            [safe_get_full_fp32_param(p) for p in engine.parameters()],
            [p.detach().float() for p in other.parameters()],
        )
        optimizer.param_groups[0]["lr"] = 0.01
        train(engine, 2)


def assign_data(model):
    model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)


def write_rows(model):
    for row in range(0, 13, 2):
        model[0].weight.data[row] = row / 16
        model[0].bias.data[row] += 0.25


WRITES = {
    "clamp": lambda model: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()],
    "foreach": lambda model: torch._foreach_clamp_max_(list(model.parameters()), 0.1),
    "out": lambda model: torch.mul(model[0].bias, 0.5, out=model[0].bias),
    "init": lambda model: nn.init.eye_(model[2].weight),
    "reload": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
    "vector": lambda model: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()).relu(), model.parameters()
    ),
    "state dict": lambda model: model.state_dict()["2.weight"].add_(0.5),
    "state dict data": lambda model: model.state_dict()["2.bias"].data.fill_(0.5),
    "assign data": assign_data,
    "rows": write_rows,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("write", WRITES)
def test_written_weights_are_trained_on_and_others_keep_their_masters(write, dtype, tmp_path):
    twins = Twins(mlp(), dtype, swap=tmp_path)
    twins.train(1)
    for seed in range(1, 4):
        with torch.no_grad():
            for model in twins.both:
                WRITES[write](model)
        twins.reference.adopt_writes()
        twins.train(1, start=seed)


@pytest.mark.parametrize(
    "reach", [lambda model: model.weight.data, lambda model: model.state_dict()["weight"]]
)
def test_a_clamp_after_each_step_does_not_stop_small_updates(reach):
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    engine, *_ = offramp.initialize(
        model=model,
        config=config(torch.bfloat16, optimizer={"type": "Adam", "params": {"lr": 1e-3}}),
    )
    for _ in range(100):
        engine.backward(model.weight.sum())
        engine.step()
        reach(model).clamp_(-2, 2)
    assert model.weight[0].tolist() == pytest.approx([0.9] * 4, abs=0.004)


def test_weights_swapped_out_through_data_come_back():
    twins = Twins(mlp())
    twins.train(1)
    backups = [p.data for p in twins.model.parameters()]
    for p in twins.model.parameters():
        p.data = torch.zeros_like(p)
    assert loss_of(twins.model, 0).item() == 1
    for p, backup in zip(twins.model.parameters(), backups, strict=True):
        p.data = backup
    twins.train(2)


def test_a_set_master_reaches_the_model():
    engine, *_ = offramp.initialize(model=mlp(), config=config(torch.bfloat16))
    bias, master = engine.module[2].bias, torch.tensor([1.001, -2.002, 3.003])
    safe_set_full_fp32_param(bias, master)
    assert_same_bits(safe_get_full_fp32_param(bias), master)
    assert_same_bits(bias.detach().clone(), master.bfloat16())


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(3, 13))),
        lambda model: model.__setitem__(2, nn.Linear(13, 3)),
        lambda model: model[2].load_state_dict(nn.Linear(13, 3).state_dict(), assign=True),
    ],
)
def test_replacing_a_parameter_raises_at_the_next_step(replace):
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    replace(engine.module)
    with pytest.raises(RuntimeError, match=r"'2\.weight' was replaced"):
        train(engine, 1)


def test_changing_a_weights_shape_or_taking_its_memory_raises():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    weight = engine.module[0].weight
    with pytest.raises(RuntimeError, match="cannot change"):
        weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match="cannot reshape"):
        weight.data.resize_(1000)
    with pytest.raises(RuntimeError, match="no memory of its own"):
        torch.utils.dlpack.to_dlpack(weight.detach())


def test_a_graph_retained_across_a_step_gets_pytorchs_error():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    loss = loss_of(engine, 0)
    engine.backward(loss, retain_graph=True)
    engine.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)


@pytest.mark.parametrize("seed", range(3))
def test_overlapped_and_synchronous_runs_have_the_same_bits(seed, tmp_path):
    delays, results = random.Random(seed), []

    def delay(*_):
        time.sleep(delays.choice([0, 0, 0.001, 0.005]))

    for overlapped in (False, True):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(7, 800), *(nn.Linear(800, 800) for _ in range(3)))
        settings = config(
            swap=tmp_path if seed else None,
            gradient_accumulation_steps=seed + 1,
            offramp={"threads": 1 + seed},
        )
        engine, optimizer, _, _ = offramp.initialize(model=model, config=settings)
        for layer in model:
            layer.register_forward_pre_hook(delay)
            layer.weight.register_hook(delay)
        for step in range(6):
            train(engine, 1, step)
            if not overlapped:
                engine.synchronize()
            optimizer.param_groups[0]["lr"] *= 0.5  # Too late for the update under way.
        results.append(state_of(engine))
    assert_same_bits(*results)


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8, max_norm=1.0)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, tokens):
        hidden = self.head(self.encoder(self.lstm(self.table(tokens))[0]))
        return nn.functional.linear(hidden, self.table.weight).square().mean()


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_stock_layers_train_and_evaluate():
    model = Stock()
    held_loss = model(torch.tensor([[1, 2]]))  # Its graph refers to the parameters.
    twins = Twins(model)
    del held_loss
    for seed in range(3):
        tokens = torch.tensor([[seed, 5, 7], [2, 9, 4]])
        twins.backward(lambda m, tokens=tokens: m.train()(tokens))
        twins.reference.masters["table.weight"].copy_(twins.plain.table.weight.detach())
        twins.step()
        with torch.inference_mode():
            torch.testing.assert_close(*(m.eval()(tokens) for m in twins.both))


def test_destroy_leaves_an_ordinary_model_and_a_new_engine_can_take_it():
    twins = Twins(mlp(), torch.bfloat16)
    twins.model[0].weight.note = "kept"
    twins.train(2)
    twins.engine.destroy()
    assert {type(p) for p in twins.model.parameters()} == {nn.Parameter}
    assert vars(twins.model[0].weight) == {"note": "kept"}
    assert_same_state(twins.model.state_dict(), twins.plain.state_dict())

    # A streamed model is left on the CPU, where its twin would round bf16 otherwise.
    second = Twins(twins.model.to(twins.engine.device), torch.bfloat16)
    second.train(2)
    Twins(twins.model, torch.bfloat16).train(2)
    for gone in (twins.engine, second.engine):
        with pytest.raises(RuntimeError, match="destroyed"):
            gone.step()


def test_complex_views_keep_their_conjugates():
    model = nn.Sequential(nn.Linear(7, 6))
    model.filter = nn.Parameter(torch.randn(4, 2))

    def loss(model, seed):
        spectrum = torch.fft.rfft(model(torch.full((2, 7), seed + 1.0)))
        return torch.fft.irfft(spectrum * torch.view_as_complex(model.filter)).tanh().sum()

    Twins(model).train(3, loss)


def test_weights_moved_to_shared_memory_go_on_learning():
    twins = Twins(mlp())
    twins.train(1)
    for tensor in twins.model.state_dict().values():
        tensor.share_memory_()
    twins.train(3)


def test_managed_tensors_compare_with_ordinary_parameters():
    twins = Twins(mlp())
    for ours in (twins.model[0].bias, twins.model[0].bias.detach()):
        torch.testing.assert_close(ours, twins.plain[0].bias)
        torch.testing.assert_close(twins.plain[0].bias.detach(), ours)


def test_a_parametrization_added_later_trains_the_same_parameter():
    twins = Twins(mlp())
    for model in twins.both:
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    masters = twins.reference.masters
    masters["0.parametrizations.weight.original"] = masters.pop("0.weight")
    twins.train(3)


def test_tying_managed_parameters_through_data_raises():
    engine, *_ = offramp.initialize(
        model=nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)), config=config()
    )
    with pytest.raises(RuntimeError, match="cannot share memory"):
        engine.module[1].weight.data = engine.module[0].weight.data
