"""RAM, as one budget for all engines of a process and for the copies that scripts make."""

import copy
import logging
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import large_model
import offramp
from large_model import MIB, WEIGHT_BYTES, ram_growth, start, streaming, tower
from parity import Twins, assert_same_bits, config, loss_of, mlp, state_of, train
from paths import with_test_modules


def run_trainer_saves(folder, *cases):
    script = Path(__file__).with_name("trainer_saves.py")
    command = [sys.executable, script, folder, *cases]
    done = subprocess.run(command, env=with_test_modules(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_trainer_saves_without_a_copy_in_ram(tmp_path):
    run_trainer_saves(tmp_path, "2-cpu", "3-cpu", "3-nvme")


def scratch_bytes(folder):
    maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (fields[0].split("-") for fields in maps if str(folder) in "".join(fields[5:]))
    return sum(int(end, 16) - int(first, 16) for first, end in spans)


def test_a_state_dict_of_weights_on_disk_takes_no_ram_and_is_released(tmp_path):
    engine, plain = start(swap=tmp_path, device_memory="8MiB"), tower().state_dict()
    with torch.no_grad():
        large_model.loss_of(engine, 0)
    with ram_growth() as growth:
        torch.save(state := engine.module.state_dict(), tmp_path / "saved.pt")
    assert max(growth) <= WEIGHT_BYTES / 5
    assert scratch_bytes(tmp_path) == WEIGHT_BYTES
    state["layers.1.weight"].data.zero_()
    del state
    assert not engine.module.layers[1].weight.any()
    with torch.no_grad():
        large_model.loss_of(engine, 0)
    assert scratch_bytes(tmp_path) == 0
    assert_same_bits(torch.load(tmp_path / "saved.pt"), plain)


def test_copies_beyond_the_budget_go_to_the_swap_folder(tmp_path):
    engine = start(tower(8), swap=tmp_path, host_memory="16MiB", device_memory="8MiB")
    engine.backward(large_model.loss_of(engine, 0))
    twin, kept = copy.deepcopy(engine.module), [p.grad for p in engine.parameters()]
    engine.step()
    assert scratch_bytes(tmp_path) == 64 * MIB
    large_model.loss_of(twin, 0).backward()
    assert_same_bits([gradient.clone() for gradient in kept], [p.grad for p in twin.parameters()])
    del twin, kept
    assert scratch_bytes(tmp_path) == 0


def test_a_copy_that_no_folder_takes_goes_to_ram_with_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("TMPDIR", "/sys/kernel")
    state = start(tower(4))._zero3_consolidated_16bit_state_dict()
    assert_same_bits(state, dict(tower(4).state_dict()))
    assert caplog.text.count("goes to RAM, beyond the budget: cannot write /sys/kernel") == 1


@pytest.mark.parametrize("first", ["policy", "reference"])
def test_a_policy_and_its_reference_share_host_memory(first, tmp_path, caplog):
    settings = streaming(tmp_path, host_memory="40MiB", device_memory="8MiB")
    roles = {"policy": settings, "reference": settings | {"optimizer": None}}
    engines = {
        role: offramp.initialize(model=tower(8), config=roles[role])[0]
        for role in sorted(roles, key=lambda role: role != first)
    }
    assert 30 * MIB < sum(engine.stats()["host_bytes"] for engine in engines.values()) <= 40 * MIB
    assert_same_bits(*(large_model.loss_of(engine, 0) for engine in engines.values()))
    large_model.train(engines["policy"], 1)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_engine_that_cannot_spill_is_refused_until_the_other_goes():
    def another():
        return start(tower(1), host_memory="25MiB")

    first = another()
    with pytest.raises(ValueError, match=r"host_memory allows .* this process's other engines"):
        another()
    first.destroy()
    another()
    another()  # The last one was dropped, though not yet collected.


def test_engines_that_overdraw_the_budget_say_so(tmp_path, caplog):
    models = map(copy.deepcopy, [mlp(50_000)] * 4)
    engines = [start(model, swap=tmp_path, host_memory="1500KiB") for model in models]
    assert "share offramp.host_memory" in caplog.text
    for engine in engines:
        train(engine, 1)
    assert_same_bits(state_of(engines[-1]), state_of(engines[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_buffers_made_under_zero_init_get_its_dtype_unless_they_ask(dtype):
    class Encoder(nn.Linear):
        def __init__(self):
            super().__init__(6, 2)
            position = torch.arange(300, dtype=torch.float).unsqueeze(1)
            rates = torch.exp(torch.arange(0, 6, 2).float() * (-math.log(10000.0) / 6))
            table = torch.zeros(300, 6)
            table[:, 0::2], table[:, 1::2] = (position * rates).sin(), (position * rates).cos()
            self.register_buffer("pe", table.unsqueeze(0))
            self.register_buffer("mask", torch.ones(2, 2).tril() * 0.1)
            self.register_buffer("rates", rates)
            self.register_buffer("asked", torch.full((2,), 0.1, dtype=torch.float32))
            self.register_buffer("converted", torch.full((2,), 0.1).float())
            self.register_buffer("from_integers", 1 / 10000 ** (torch.arange(0, 6, 2) / 6))
            self.register_buffer("count", torch.tensor(3))

    with offramp.zero.Init(config_dict_or_path=config(dtype)):
        model = Encoder()
    engine, *_ = offramp.initialize(model=model, config=config(dtype))
    expected = dict(Encoder().named_buffers())
    expected |= {name: expected[name].to(dtype) for name in ("pe", "mask")}
    assert_same_bits(dict(model.named_buffers()), expected)
    assert engine(torch.ones(1, 300, 6, dtype=dtype) + model.pe).dtype == dtype


def test_autocast_matches_and_a_scripts_own_casts_are_ordinary(device):
    twins = Twins(mlp())

    def loss(model, seed):
        with torch.autocast(device, torch.bfloat16):
            weight = model[0].weight
            assert {type(weight.to(torch.bfloat16)), type(weight.half())} == {torch.Tensor}
            return loss_of(model, seed)

    twins.train(3, loss)


def test_a_graph_keeps_the_casts_of_weights_that_change_before_its_backward(device):
    twins = Twins(mlp())
    for model, backward in zip(
        twins.both, (twins.engine.backward, twins.plain_backward), strict=True
    ):
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model, 0)
        model[2].weight.data.mul_(2)
        backward(loss)
    twins.reference.masters["2.weight"].mul_(2)
    twins.step()


def test_a_copy_for_saving_keeps_a_subclass():
    class Packed(torch.Tensor):
        pass

    engine = start(mlp())
    engine.module.register_buffer("packed", torch.ones(3).as_subclass(Packed))
    assert type(engine._zero3_consolidated_16bit_state_dict()["packed"]) is Packed


@pytest.mark.usefixtures("device")
def test_foreach_operators_pair_each_tensor_with_its_own_arguments():
    twins, results = Twins(mlp()), []
    twins.backward(loss_of, 0)
    for model in twins.both:
        gradients, weights = zip(*((p.grad, p.data) for p in model.parameters()), strict=True)
        torch._foreach_addcmul_(gradients, weights, weights, torch.arange(4.0, device="cpu"))
        torch._foreach_mul_(gradients, torch.tensor(3.0))
        found = torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor([0.5]))
        results.append([found, *torch._foreach_add(gradients, [1, 2, 3, 4])])
        results[-1] += torch._foreach_pow(2.0, weights)
        with pytest.raises(RuntimeError, match=r"tensor list|lists"):
            torch._foreach_add_(gradients, weights[:-1])
    assert_same_bits(*results)
    twins.step()


def with_nadam(settings, model=None):
    model = model or mlp(20_000)
    settings = {key: value for key, value in settings.items() if key != "optimizer"}
    optimizer = torch.optim.NAdam(model.parameters())
    return offramp.initialize(model=model, optimizer=optimizer, config=settings)[0]


def test_an_optimizer_s_own_state_without_ram_or_a_folder_is_refused_before_any_change():
    before = copy.deepcopy(model := mlp(20_000))
    with pytest.raises(MemoryError, match=r"1\.7 MiB of the optimizer's own state: .* of the 2\.5"):
        with_nadam(config(offramp={"host_memory": "2560KiB"}), model)
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
    assert_same_bits(model.state_dict(), before.state_dict())


def test_ram_that_was_planned_for_that_state_is_kept_from_copies(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    engine = with_nadam(config(offramp={"host_memory": "4MiB"}))
    memory = engine._managed.weights.memory
    assert not memory.has_ram_for(MIB)
    _taken = [memory.empty(1 << 10, torch.float32) for _ in range(256) if memory.has_ram_for(4096)]
    train(engine, 2)
    assert engine.stats()["disk_written_bytes"] == 0
    assert "on disk" not in caplog.text


def test_that_state_is_reserved_and_announced_before_the_first_step(tmp_path, caplog):
    (model := mlp(20_000))[0].requires_grad_(False)
    engine = with_nadam(config(swap=tmp_path), model)
    planned = engine.stats()["disk_bytes"]
    assert f"472.0 KiB on disk in {tmp_path} hold the optimizer's own state" in caplog.text
    train(engine, 2)
    assert engine.stats()["disk_bytes"] == planned
    model[0].requires_grad_()
    engine.backward(loss_of(engine, 0))
    assert "1.2 MiB more on disk" in caplog.text
    train(engine, 2)
    assert caplog.text.count("hold the optimizer's own state") == 2


def test_an_earlier_engine_that_holds_the_budget_is_named():
    settings = config(offramp={"host_memory": "5MiB"})
    earlier, *_ = offramp.initialize(model=mlp(20_000), config=settings)
    with pytest.raises(ValueError, match=r"earlier engine holds its part until .* destroy\(\)"):
        offramp.initialize(model=mlp(20_000), config=settings)
    earlier.destroy()
    train(offramp.initialize(model=mlp(20_000), config=settings)[0], 1)


class LowRank(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            rows = p.grad[:16]
            sums = self.state[p].setdefault("sums", torch.zeros_like(rows)).add_(rows)
            p[:16] -= 0.1 * sums


def test_state_of_a_low_rank_is_not_taken_for_state_of_the_full_shape():
    model = nn.Linear(512, 1024, bias=False)
    settings = config(offramp={"host_memory": "5MiB"}) | {"optimizer": None}
    optimizer = LowRank(model.parameters())
    engine, *_ = offramp.initialize(model=model, optimizer=optimizer, config=settings)
    engine.backward(model.weight.sum())
    engine.step()
    assert optimizer.state[model.weight]["sums"].shape == (16, 512)
