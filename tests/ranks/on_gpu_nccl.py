"""Training over NCCL. The bundle runs this on two GPUs, or else as a group of one.

It makes its own process group, so it needs a launcher and pytest's --noconftest.
"""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import offramp
from offramp.utils import safe_get_full_grad
from parity import RANK, RANKS, Twins, assert_same_bits, config, loss_of, mlp, state_of, train
from test_stage3 import stage3


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    """Gloo stands in for NCCL on the CPU."""
    device, backend = torch.device("cpu"), "gloo"
    if request.param == "cuda":
        if torch.cuda.device_count() < RANKS or not dist.is_nccl_available():
            pytest.skip("it needs NCCL, and a GPU for each rank")
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", device.type)
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=30))
        yield device
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def folder(device, tmp_path):
    paths = [tmp_path]
    dist.broadcast_object_list(paths)
    return paths[0]


def on_a_grid(gradient):
    """Sums of such values are exact, so their order changes no bit.

    The engine and the reference add ranks and micro-batches in different orders. Where a sum
    cancels to about `eps`, Adam turns its last bit into more than the weights' tolerance.
    """
    return (gradient * 2**16).round() / 2**16


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_train_as_data_parallel_pytorch(stage, device, folder):
    settings = stage3(folder) if stage == 3 else {}
    twins = Twins(mlp(1001).to(device), gradient_accumulation_steps=2, **settings)
    assert twins.engine.device == device
    pairs = list(zip(twins.model.parameters(), twins.plain.parameters(), strict=True))
    for ours, plain in pairs:
        ours.register_hook(on_a_grid)
        plain.register_hook(on_a_grid)
    for seed in range(6):
        twins.backward(loss_of, seed)
        for ours, plain in pairs:
            assert_same_bits(safe_get_full_grad(ours), plain.grad)
        twins.step()
    twins.engine.destroy()


def test_the_users_own_collectives_read_and_write_weights(device, folder):
    engine, optimizer, _, _ = offramp.initialize(model=mlp(), config=config(**stage3(folder)))
    bias, everyone = engine.module[2].bias, torch.zeros(3 * RANKS, device=device)
    dist.all_gather_into_tensor(everyone, bias.data)
    assert everyone.tolist() == bias.tolist() * RANKS
    dist.reduce_scatter_tensor(bias.data, torch.full_like(everyone, RANK + 1))
    optimizer.param_groups[0]["lr"] = 0
    train(engine, 1)
    assert bias.tolist() == [RANKS * (RANKS + 1) / 2] * 3
    engine.destroy()


def test_a_checkpoint_resumes_with_the_same_bits(device, folder):
    first, second = (
        offramp.initialize(model=mlp(), config=config(**stage3(folder)))[0] for _ in range(2)
    )
    train(first, 2)
    first.save_checkpoint(folder / "saved")
    second.load_checkpoint(folder / "saved")
    for engine in (first, second):
        train(engine, 2, start=2)
    assert_same_bits(state_of(second), state_of(first))
    for engine in (first, second):
        engine.destroy()
