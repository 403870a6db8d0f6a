"""Forks, Ctrl-C and interpreter exit, while an update is under way."""

import gc
import os
import pickle
import signal
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import offramp
from marks import ON_CUDA
from parity import Twins, assert_same_bits, config, loss_of, mlp, run_script, state_of, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def forked(collate, batches=1):
    return DataLoader(
        range(batches),
        num_workers=1,
        collate_fn=collate,
        multiprocessing_context="fork",
        timeout=60,
    )


def test_forked_loader_workers_do_not_disturb_training(tmp_path):
    twins = Twins(mlp(), swap=tmp_path)
    for _ in range(2):
        for seed in forked(lambda items: items[0], batches=3):
            twins.train(1, start=seed)


def test_a_forked_worker_that_uses_the_model_gets_an_error():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    train(engine, 1)
    loss_of(engine, 0)
    with pytest.raises(RuntimeError, match="forked process"):
        list(forked(lambda _: loss_of(engine.module, 0).item()))
    train(engine, 1)


def test_a_forked_process_can_read_state_dicts_taken_before_the_fork():
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    train(engine, 1)
    large = nn.Parameter(torch.ones(1 << 20))
    large.grad, optimizer = torch.ones_like(large), offramp.optim.Adam([large])
    optimizer.step()
    tensors = [engine.module.state_dict()["0.bias"], optimizer.state_dict()["state"][0]["exp_avg"]]
    optimizer.step()
    assert list(forked(lambda _: [t[:9].tolist() for t in tensors])) == [
        [t[:9].tolist() for t in tensors]
    ]


def test_a_forked_process_that_uses_the_optimizer_gets_an_error():
    large = nn.Parameter(torch.ones(1 << 20))
    large.grad, optimizer = torch.ones_like(large), offramp.optim.Adam([large])
    optimizer.step()
    for use in (
        optimizer.step,
        optimizer.state_dict,
        lambda: optimizer.state[large]["exp_avg"][0].item(),
    ):
        with pytest.raises(RuntimeError, match="forked process"):
            list(forked(lambda _, use=use: use()))


def large_engine(swap):
    torch.manual_seed(0)
    model = nn.Sequential(*mlp())
    model.large = nn.Parameter(torch.ones(4 << 20))
    return offramp.initialize(model=model, config=config(swap=swap))[0]


def large_step(engine):
    engine.zero_grad()
    engine.backward(loss_of(engine, engine.global_steps) + engine.module.large.square().mean())
    engine.step()
    engine.synchronize()


def test_ctrl_c_at_any_moment_leaves_whole_steps(tmp_path, device):
    engine, interruptions = large_engine(tmp_path), 0
    for attempt in range(25):
        timer = threading.Timer(attempt * 0.003, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            for _ in range(1000):
                large_step(engine)
        except KeyboardInterrupt:
            interruptions += 1
        timer.join()
    large_step(engine)
    assert interruptions == 25

    unbroken = large_engine(tmp_path)
    while unbroken.global_steps < engine.global_steps:
        large_step(unbroken)
    assert_same_bits(state_of(engine), state_of(unbroken))


@pytest.mark.parametrize("section", [{}, {"device_memory": 1}], ids=["resident", "streamed"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=ON_CUDA)])
def test_the_interpreter_exits_cleanly_during_an_update(
    accelerator, section, tmp_path, monkeypatch
):
    monkeypatch.setenv("DS_ACCELERATOR", accelerator)
    script = f"""
        import parity, test_process
        parity.OFFRAMP_SECTION.update({section})
        engine = test_process.large_engine(sys.argv[1])
        assert engine.device.type == {accelerator!r}
        engine.backward(engine.module.large.sum())
        engine.step()
    """
    assert "Error" not in run_script(script, tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_a_dropped_engine_is_collected(device):
    engine, *rest = offramp.initialize(model=mlp(), config=config())
    train(engine, 2)
    engine.backward(loss_of(engine, 0))
    connection = weakref.ref(engine._managed.connection)
    del engine, rest
    gc.collect()
    assert connection() is None


def test_a_model_that_the_first_release_pickled_finds_its_hook():
    model, hook = mlp(), pickle.loads(b"cofframp._weights\nexpose_state_dict\n.")
    model[0].register_state_dict_post_hook(hook)
    assert_same_bits(model.state_dict(), dict(model.named_parameters()))
