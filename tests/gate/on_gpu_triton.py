"""Real Triton kernels on managed weights. The bundle runs this on a GPU, or in the interpreter."""

import json
import os

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import offramp
from parity import Twins, config
from test_stage3 import stage3

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# More layers than the engine keeps addresses for, and a width that ends inside a block.
LAYERS, WIDTH, BLOCK = 20, 60_000, 8192
GRID = (triton.cdiv(WIDTH, BLOCK),)

pytestmark = pytest.mark.parametrize("device", ["streamed", "cuda", "cuda-streamed"], indirect=True)


@pytest.fixture(autouse=True)
def _needs_a_gpu_or_the_interpreter(device):
    if not IS_INTERPRETED and not (device == "cuda" and torch.cuda.is_available()):
        pytest.skip("Triton needs a GPU, or TRITON_INTERPRET=1")


@triton.jit
def multiply_kernel(values, weight, product, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    result = tl.load(values + at, mask=inside) * tl.load(weight + at, mask=inside)
    tl.store(product + at, result, mask=inside)


def multiply(values, weight, product):
    multiply_kernel[GRID](values, weight, product, WIDTH, BLOCK=BLOCK)
    return product


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, weight):
        ctx.save_for_backward(values, weight)
        return multiply(values, weight, torch.empty_like(values))

    @staticmethod
    def backward(ctx, gradient):
        values, weight = ctx.saved_tensors
        return multiply(gradient.contiguous(), weight, torch.empty_like(values)), gradient * values


def scales():
    """Every other one is frozen."""
    weights = (1 + torch.randn(WIDTH) / 20 for _ in range(LAYERS))
    return nn.ParameterList(nn.Parameter(w, at % 2 == 0) for at, w in enumerate(weights))


def loss_of(weights, seed, product=Multiply.apply):
    values = torch.linspace(-1, 1 + seed, WIDTH)
    for weight in weights:
        values = product(values, weight)
    return values.square().mean()


def train(engine, steps):
    for seed in range(steps):
        engine.backward(loss_of(engine.module, seed))
        engine.step()
    engine.synchronize()


def train_beside_pytorch(twins, seed):
    twins.engine.backward(loss_of(twins.model, seed))
    twins.plain_backward(loss_of(twins.plain, seed, torch.mul))
    twins.step()


def test_a_kernel_reads_the_current_weights():
    twins = Twins(scales())
    for seed in range(3):
        train_beside_pytorch(twins, seed)


def test_what_a_kernel_writes_is_trained_on():
    twins, factors = Twins(scales()), torch.linspace(0.9, 1.1, WIDTH)
    for seed in range(3):
        train_beside_pytorch(twins, seed)
        for ours, plain in zip(*twins.both, strict=True):
            multiply(factors, ours, ours)
            plain.detach().mul_(factors)
        twins.reference.adopt_writes()
    for ours, plain in zip(*twins.both, strict=True):
        assert torch.equal(ours, plain)


def test_reading_rewrites_no_weight_on_disk(tmp_path):
    settings = config(**stage3(tmp_path, host_memory="2MiB"))
    engine, *_ = offramp.initialize(model=scales(), config=settings)
    train(engine, 1)
    before = engine.stats()
    with torch.no_grad():
        for seed in range(2):  # The second pass takes back the addresses of the first.
            loss_of(engine.module, seed)
    engine.synchronize()
    assert engine.stats()["disk_read_bytes"] > before["disk_read_bytes"]
    assert engine.stats()["disk_written_bytes"] == before["disk_written_bytes"]


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter copies every argument to the host")
def test_reading_downloads_no_more_than_the_gradients(tmp_path):
    engine, *_ = offramp.initialize(model=scales(), config=config())
    train(engine, 1)
    # The driver's own record has PyTorch's copies as well as the engine's.
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording:
        train(engine, 2)
        torch.cuda.synchronize()
    recording.export_chrome_trace(str(path := tmp_path / "trace.json"))
    events = json.loads(path.read_text())["traceEvents"]
    copies = [event for event in events if event.get("cat") == "gpu_memcpy"]
    if not copies:
        pytest.skip("CUPTI records no copies on this machine")
    sizes = [copy["args"]["bytes"] for copy in copies if "DtoH" in copy["name"]]
    gradient_bytes = sum(weight.nbytes for weight in engine.module if weight.requires_grad)
    # A scalar is the answer to whether a kernel has written.
    assert sum(size for size in sizes if size > 8) == 2 * gradient_bytes
