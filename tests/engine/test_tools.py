"""What DeepSpeed's users ask of an engine and a config, beyond training with them."""

import argparse
import copy
import csv
import os
import sys
import types

import pytest
import torch
from torch import nn

import offramp
from offramp import utils
from offramp._base import network
from offramp._deepspeed.loader import add_workers
from parity import (
    ADAMW,
    RANK,
    RANKS,
    Reference,
    Twins,
    assert_same_bits,
    config,
    loss_of,
    mlp,
    run_script,
    state_of,
    train,
)

# A machine that runs the GPU bundle may lack these.
bitsandbytes, torchao_optim = map(pytest.importorskip, ("bitsandbytes", "torchao.optim"))
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

LION = {"lr": 1e-2, "betas": (0.9, 0.99), "weight_decay": 0.1}


def start(model=None, dtype=torch.float32, optimizer=None, **settings):
    return offramp.initialize(
        model=model or mlp(), optimizer=optimizer, config=config(dtype, **settings)
    )[0]


@pytest.mark.parametrize(
    ("compact", "exact", "options"),
    [
        (bitsandbytes.optim.PagedAdamW8bit, torch.optim.AdamW, ADAMW),
        (bitsandbytes.optim.Adam8bit, torch.optim.AdamW, ADAMW),
        (bitsandbytes.optim.Lion8bit, offramp.optim.Lion, LION),
        (torchao_optim.AdamW8bit, torch.optim.AdamW, ADAMW),
        (torchao_optim.Adam4bit, torch.optim.Adam, ADAMW),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_compact_optimizer_is_the_exact_one_of_its_kind(compact, exact, options, caplog):
    states, model = [], mlp()
    for kind in (compact, exact):
        own = copy.deepcopy(model)
        # A rate that torchao's fp32 holds exactly.
        engine = start(own, optimizer=kind(own[0].parameters(), **options | {"lr": 2**-7}))
        engine.optimizer.add_param_group({"params": own[2].parameters()})
        train(engine, 3)
        states.append(state_of(engine, ["exp_avg"]))
    assert_same_bits(*states)
    assert caplog.text.count("offramp.moments") == 1


def test_bitsandbytes_own_adam_decays_as_we_take_it_to():
    p = nn.Parameter(torch.ones(4))
    p.grad = torch.zeros(4)
    bitsandbytes.optim.Adam([p], lr=0.5, weight_decay=0.5).step()
    assert p.tolist() == [0.75] * 4


def test_what_bitsandbytes_would_do_differently_is_refused():
    def overridden(parameters):
        optimizer = bitsandbytes.optim.AdamW8bit(parameters)
        optimizer.mng.pid2config[id(parameters[0])] = {"lr": 1.0}
        return optimizer

    def stepped(parameters):
        optimizer = bitsandbytes.optim.AdamW8bit(parameters)
        optimizer.state[parameters[0]]["state1"] = torch.ones(1)
        return optimizer

    for make, message in [
        (bitsandbytes.optim.AdEMAMix8bit, "optimizer AdEMAMix8bit of bitsandbytes"),
        (bitsandbytes.optim.LAMB8bit, "optimizer LAMB8bit of bitsandbytes"),
        (stepped, "moments that this AdamW8bit has already"),
        (overridden, "own setting of lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            start(optimizer=make)
    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


def test_bf16_optimizer_states_are_bf16_moments():
    section = {
        "enabled": True,
        "bf16_optimizer_states": True,
        "bf16_master_weights_and_grads": True,
    }
    model, states = mlp(), []
    for settings in ({"bf16": section}, {"offramp": {"moments": "bf16"}}):
        train(engine := start(copy.deepcopy(model), torch.bfloat16, **settings), 3)
        states.append(state_of(engine))
    assert_same_bits(*states)
    assert_same_bits(
        states[0]["0.weight.exp_avg"].bfloat16().float(), states[0]["0.weight.exp_avg"]
    )


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 65536)])
def test_torch_autocast_is_pytorch_s(dtype, scale, device):
    twins = Twins(mlp(), torch_autocast={"enabled": True, "dtype": dtype})
    assert twins.optimizer.loss_scaler.cur_scale == scale
    assert twins.optimizer.loss_scaler.dynamic == (scale > 1)
    assert twins.engine(torch.ones(7)).dtype == dtype
    for seed in range(3):
        twins.engine.backward(loss_of(twins.engine, seed, 0.01))
        with torch.autocast(device, dtype):
            loss = loss_of(twins.plain, seed, 0.01)
        twins.plain_backward(loss)
        twins.step()


class Routed(nn.Module):
    """It lists what must stay in fp32 as Transformers' models do."""

    _keep_in_fp32_modules_strict = ("route*bias",)
    _keep_in_fp32_modules = ("gain",)

    def __init__(self):
        super().__init__()
        self.body, self.gain = mlp(), nn.Parameter(torch.ones(3))
        self.router_bias = nn.Parameter(torch.full((3,), 1.001))
        self.register_buffer("routed_bias", torch.full((3,), 1.001))

    def forward(self, rows):
        rows = rows.to(self.body[0].weight.dtype)
        return self.body(rows) * self.gain + self.router_bias + self.routed_bias


@pytest.mark.parametrize(
    ("dtype", "listed", "kept"),
    [
        (torch.bfloat16, "auto", {"0.router_bias", "0.routed_bias"}),
        (torch.float16, None, {"0.router_bias", "0.routed_bias", "0.gain"}),
        (torch.bfloat16, ["gain"], {"0.gain"}),
        (torch.bfloat16, [], set()),
    ],
)
@pytest.mark.parametrize("built", ["plainly", "under zero.Init", "onto the disk"])
def test_keep_in_fp32_modules(dtype, listed, kept, built, tmp_path):
    types = {"keep_in_fp32_modules": listed} | (
        {"buffer_dtype": dtype} if built == "plainly" else {}
    )
    settings = config(dtype, data_types=types)
    if built == "onto the disk":
        nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
        settings["zero_optimization"] = {"stage": 3, "offload_param": nvme}
    with offramp.zero.Init(config_dict_or_path=settings, enabled=built != "plainly"):
        model = nn.Sequential(Routed(), nn.Identity())
        model[1].gain = nn.Parameter(
            torch.ones(1), requires_grad=False
        )  # Outside the lists' module.
    model.load_state_dict({"0.router_bias": torch.full((3,), 1.001)}, strict=False)
    engine, *_ = offramp.initialize(model=model, config=settings)
    found = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    assert found == kept | ({"1.gain"} if listed == ["gain"] else set())
    assert (model[0].router_bias[0] == torch.tensor(1.001)) == ("0.router_bias" in kept) or not kept
    reference = Reference(copy.deepcopy(model))
    for seed in range(2):
        engine.backward(loss_of(engine, seed))
        engine.step()
        (loss_of(reference.model, seed) * engine.optimizer.loss_scale).backward()
        reference.step(engine.optimizer.loss_scale)
        reference.check(engine)


def test_a_pattern_that_is_none_is_named():
    with pytest.raises(ValueError, match=r"keep_in_fp32_modules: 'norm\('"):
        start(dtype=torch.bfloat16, data_types={"keep_in_fp32_modules": ["norm("]})


def test_csv_and_tensorboard_get_deepspeed_s_series_and_ours(tmp_path):
    section = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    settings = {"gradient_accumulation_steps": 2, "wall_clock_breakdown": True}
    engine = start(dtype=torch.float16, csv_monitor=section, tensorboard=section, **settings)
    losses = []
    for seed in range(4):
        losses.append(engine.backward(loss_of(engine, seed)).item())
        engine.step()
    board = events.EventAccumulator(str(tmp_path / "job")).Reload()

    def series(name):
        with open(tmp_path / "job" / f"{name.replace('/', '_')}.csv") as file:
            header, *rows = csv.reader(file)
        assert header == ["step", name.rpartition("/")[2]]
        found = {int(step): float(value) for step, value in rows}
        assert {event.step: event.value for event in board.Scalars(name)} == pytest.approx(found)
        return found

    assert series("Train/Samples/train_loss") == pytest.approx(
        {0: sum(losses[:2]), 2: sum(losses[2:])}
    )
    assert series("Train/Samples/lr") == {2: 0.01, 4: 0.01}
    assert series("Train/Samples/loss_scale") == {2: 64, 4: 64}
    assert series("Train/Samples/elapsed_time_ms_backward")[4] > 0
    assert series("Offramp/stalled_seconds")[4] < series("Offramp/seconds")[4]


def test_wandb_gets_them_too(tmp_path):
    script = """
        import os
        os.environ.update(WANDB_MODE="offline", WANDB_DIR=sys.argv[1], WANDB_CACHE_DIR=sys.argv[1])
        os.environ.update(WANDB_ERROR_REPORTING="false")
        import offramp, wandb
        from parity import config, mlp, train

        section = {"enabled": True, "project": "tests", "group": "one"}
        train(offramp.initialize(model=mlp(), config=config(wandb=section))[0], 2)
        wandb.run.log({}, commit=True)
        assert (wandb.run.project, wandb.run.group) == ("tests", "one")
        assert wandb.run.summary["Train/Samples/lr"] == 0.01
        wandb.finish()
    """
    run_script(script, tmp_path)


def test_a_monitor_writes_nothing_outside_its_folder_or_to_another_s_file(tmp_path, caplog):
    section = {"enabled": True, "output_path": str(tmp_path / "logs")}
    for kind in ("csv_monitor", "tensorboard"):
        with pytest.raises(ValueError, match=rf"{kind}\.job_name: .* inside output_path"):
            start(**{kind: section | {"job_name": "../out"}})
    assert not list(tmp_path.iterdir())
    (mine := tmp_path / "mine").write_text("step,train_loss\n")
    files = [tmp_path / "logs" / job / "Train_Samples_train_loss.csv" for job in ("link", "other")]
    for file in files:
        file.parent.mkdir(parents=True)
    files[0].symlink_to(mine)
    files[1].write_text("something else")
    for job in ("link", "other", "own", "own"):
        train(start(csv_monitor=section | {"job_name": job}), 1)
    assert (mine.read_text(), files[1].read_text()) == ("step,train_loss\n", "something else")
    assert caplog.text.count("the csv monitor has stopped") == 2
    assert len((tmp_path / "logs/own" / files[0].name).read_text().splitlines()) == 3


def test_a_monitor_that_fails_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    section = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    engine = start(wandb={"enabled": True}, csv_monitor=section)
    (tmp_path / "job").rmdir()
    train(engine, 2)
    assert caplog.text.count("the wandb monitor stays off") == 1
    assert caplog.text.count("the csv monitor has stopped") == 1


def test_the_script_s_scheduler_is_said_to_replace_the_config_s(caplog):
    offramp.initialize(
        model=mlp(),
        config=config(scheduler={"type": "WarmupLR"}),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
    )
    assert "script's scheduler replaces the config's WarmupLR" in caplog.text


def test_local_state_is_an_equal_padded_share():
    engine = start()
    train(engine, 1)
    engine.backward(loss_of(engine, 1))
    engine.allreduce_gradients()
    p, each = engine.module[0].weight, -(-91 // RANKS)
    for name, key in [("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg",))]:
        whole = getattr(utils, f"safe_get_full_{name}")(p, *key)
        padded = torch.cat([whole.flatten(), torch.zeros(each * RANKS - 91)])
        part = getattr(utils, f"safe_get_local_{name}")(p, *key)
        assert_same_bits(part, padded.view(RANKS, each)[RANK])
        getattr(utils, f"safe_set_local_{name}")(p, part * 2, *key)
        assert_same_bits(getattr(utils, f"safe_get_full_{name}")(p, *key), whole * 2)
    with pytest.raises(ValueError, match=f"'0.weight' has {each} elements, not 3"):
        utils.safe_set_local_grad(p, torch.ones(3))
    engine.step()


def test_a_custom_load_fn_loads_the_weights(device, tmp_path):
    train(saved := start(dtype=torch.bfloat16), 2)
    saved.save_checkpoint(tmp_path)
    engine = start(dtype=torch.bfloat16)
    engine.load_checkpoint(tmp_path, custom_load_fn=lambda src, dst: dst.load_state_dict(src))
    assert_same_bits(state_of(engine), state_of(saved))

    def only_the_first(src, dst):
        dst[0].load_state_dict({name: src[f"0.{name}"] for name in ("weight", "bias")})

    other = start(nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 1)), torch.bfloat16)
    last = other.module[2].weight.clone()
    other.load_checkpoint(tmp_path, load_module_only=True, custom_load_fn=only_the_first)
    assert_same_bits(
        [other.module[0].weight, other.module[2].weight], [saved.module[0].weight, last]
    )


def test_weights_that_were_offloaded_train_on(device):
    twins = Twins(mlp())
    for seed, free in enumerate((twins.engine.offload_states, twins.engine.empty_partition_cache)):
        twins.train(1, start=seed)
        free()
        twins.backward(seed=seed + 2)
        free()
        twins.step()
        twins.engine.reload_states()
    with pytest.raises(ValueError, match="not to nvme"):
        twins.engine.offload_states(device="nvme")
    twins.engine.offload_states()
    twins.engine.destroy()
    assert_same_bits(twins.model[0].weight.cpu(), twins.plain[0].weight.cpu())


def test_the_throughput_timer_leaves_out_the_first_two_steps(monkeypatch):
    clock = types.SimpleNamespace(monotonic=iter(range(1, 99)).__next__)
    monkeypatch.setattr("offramp._engine.reports.time", clock)
    train(engine := start(train_micro_batch_size_per_gpu=3, gradient_accumulation_steps=2), 4)
    assert engine.tput_timer.avg_samples_per_sec() == float("-inf")
    train(engine, 4)
    assert engine.tput_timer.avg_samples_per_sec() == 3


def test_args_get_the_local_rank_and_only_deepspeed_s_loader_gets_workers():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    args = argparse.Namespace(local_rank=-1)
    pids = {"config": config(), "collate_fn": lambda _: os.getpid()}
    for data, workers in ((range(3), 2), (Stream(), 0)):
        engine, _, loader, _ = offramp.initialize(args, mlp(), training_data=data, **pids)
        train(engine, 1)
        assert list(loader) == [os.getpid()] * 3
        add_workers(loader, engine.device)
        assert (len(list(loader)), len(set(loader) - {os.getpid()})) == (3, workers)
    assert args.local_rank == 0


def test_deepspeed_timeout_is_in_minutes(monkeypatch):
    given = {}
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **k: given.update(k))
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "90")
    offramp.init_distributed()
    assert given["timeout"].total_seconds() == 5400
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="DEEPSPEED_TIMEOUT"):
        offramp.init_distributed()


def test_gloo_gets_the_interface_that_leads_to_the_first_machine(monkeypatch):
    assert network.interface_towards("127.0.0.1") == "lo"
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first", "LOCAL_WORLD_SIZE": "2"})
    monkeypatch.setattr(network, "interface_towards", {"first": "eth7"}.get)
    with network.joining_ranks(2):
        assert os.environ.pop("GLOO_SOCKET_IFNAME") == "lo"
    os.environ["MASTER_ADDR"] = "first"
    with pytest.raises(RuntimeError, match=r"refused.* GLOO_SOCKET_IFNAME .*here it is eth7"):  # noqa: SIM117
        with network.joining_ranks(4):
            raise RuntimeError("refused")
