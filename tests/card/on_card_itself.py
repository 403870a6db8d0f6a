"""The simulated card behaves as a GPU does, and notices what it should."""

import copy
import ctypes
import gc
import mmap
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention

import offramp
from parity import assert_near, config, loss_of, mlp

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _idle_and_without_limits():
    yield
    simulated_card.bus()
    simulated_card.compute()
    torch.cuda.synchronize()


def card_bytes(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


def test_a_model_has_the_cpus_gradients_and_runs_backward_on_the_devices_thread():
    on_cpu = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2))
    on_card, batch, threads = copy.deepcopy(on_cpu).cuda(), torch.randn(4, 8), []
    on_card[0].weight.register_hook(lambda _: threads.append(threading.get_ident()))
    on_cpu(batch).square().sum().backward()
    on_card(batch.cuda()).square().sum().backward()
    assert torch.equal(on_card[0].weight.grad.cpu(), on_cpu[0].weight.grad)
    assert threads[0] != threading.get_ident()
    with torch.autocast("cuda", torch.bfloat16):
        assert on_card(batch.cuda()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="same device"):
        on_card(batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layer",
    [nn.RMSNorm(8), nn.RMSNorm((4, 8), elementwise_affine=False), nn.GRUCell(8, 3)],
    ids=["rms", "rms of two dimensions", "gru"],
)
def test_kernels_that_only_cuda_has_give_the_cpus_gradients(layer, dtype):
    for p in layer.parameters():
        p.data.normal_()
    batch, results = torch.randn(4, 8).to(dtype), []
    for place in [("cpu", torch.float64), ("cuda", dtype)]:
        own = copy.deepcopy(layer).to(dtype).to(*place)
        output = own(values := batch.to(*place).requires_grad_())
        results.append(torch.autograd.grad(output.sin().sum(), [values, *own.parameters()]))
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, "a gradient", max(2e-5, 4 * torch.finfo(dtype).eps))


def test_products_of_halves_can_give_fp32():
    left, right = torch.randn(2, 2, 5, 5, device="cuda").bfloat16()
    addend, out = torch.randn(5, 5, device="cuda"), torch.empty(5, 5, device="cuda")
    exact = left.float() @ right.float()
    torch.testing.assert_close(torch.bmm(left, right, out_dtype=torch.float32), exact)
    torch.testing.assert_close(torch.mm(left[0], right[0], out_dtype=torch.float32), exact[0])
    torch.addmm(addend, left[0], right[0], out_dtype=torch.float32, alpha=2, out=out)
    torch.testing.assert_close(out, addend + 2 * exact[0])


def test_random_numbers_follow_the_cards_generator_alone():
    ones, cpu_state = torch.ones(100, device="cuda"), torch.get_rng_state()
    state = torch.cuda.get_rng_state()
    first, second = dropout(ones), dropout(ones)
    torch.cuda.set_rng_state(state)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_memory_ends_at_the_cards_size_or_at_the_processs_fraction():
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    assert total_bytes == 96 * MIB
    held, refusals = card_bytes(60 * MIB), torch.cuda.memory_stats()["num_ooms"]
    assert torch.cuda.mem_get_info()[0] == free_bytes - 60 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        card_bytes(40 * MIB)
    del held
    torch.cuda.empty_cache()
    # PyTorch reads this once, so it is the size from before the fixture's.
    first_bytes = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(48 * MIB / first_bytes)
    card_bytes(30 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        card_bytes(60 * MIB)
    assert torch.cuda.memory_stats()["num_ooms"] == refusals + 2


def test_wsl_s_driver_spills_where_another_refuses():
    free_bytes = torch.cuda.mem_get_info()[0]
    simulated_card.spill(True)
    try:
        held = card_bytes(60 * MIB)
        assert simulated_card.spilled_bytes() == 0
        assert card_bytes(40 * MIB).fill_(7)[-1].item() == 7
        assert torch.cuda.mem_get_info() == (0, 96 * MIB)
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == free_bytes - held.nbytes
        assert simulated_card.spilled_bytes() == 100 * MIB - free_bytes
    finally:
        simulated_card.spill(False)
    assert simulated_card.spilled_bytes() == 0
    with pytest.raises(torch.OutOfMemoryError):
        card_bytes(40 * MIB)


def test_device_memory_is_resident_from_its_first_use_until_it_is_freed():
    def resident():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return torch.tensor([simulated_card.resident_bytes(), pages * mmap.PAGESIZE]) / MIB

    def assert_grown_by(mib):
        of_card, of_process = (resident() - before).tolist()
        assert of_card == mib
        assert abs(of_process - mib) < 4

    card_bytes(1).fill_(1)
    torch.cuda.empty_cache()
    before = resident()
    held = card_bytes(64 * MIB)
    assert_grown_by(0)
    held.fill_(1)
    assert_grown_by(64)
    del held
    torch.cuda.empty_cache()
    assert_grown_by(0)


@pytest.mark.parametrize("wait", ["none", "stream", "host"])
def test_two_streams_race_unless_something_waits(wait):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if wait == "stream":
        side.wait_stream(torch.cuda.current_stream())
    elif wait == "host":
        torch.cuda.synchronize()
    with torch.cuda.stream(side):
        values.mul_(2)
    race = "race: a write of 16 bytes by aten::mul_ is not ordered after a write by aten::fill_"
    assert simulated_card.faults() == [f"{race} on another stream"] * (wait == "none")


def test_a_blocking_stream_and_the_default_stream_wait_for_each_other():
    handle = torch.zeros(1, dtype=torch.int64)
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(handle.data_ptr()))
    values = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
        values.mul_(2)
    assert values.add_(1).tolist() == [3] * 4
    assert simulated_card.faults() == []


@pytest.mark.parametrize("is_recorded", [False, True])
def test_reusing_memory_under_another_streams_kernel_is_a_race(is_recorded):
    values, side = torch.ones(3 * MIB, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if is_recorded:
        values.record_stream(side)
    del values
    torch.zeros(3 * MIB, device="cuda")
    assert len(simulated_card.faults()) == (not is_recorded)


def test_a_pinned_download_lands_only_when_it_is_waited_for():
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert pinned.tolist() == [0] * 4
    torch.cuda.synchronize()
    assert pinned.tolist() == [1] * 4


def test_a_kernel_on_raw_addresses_reads_writes_and_races():
    values = torch.arange(4, dtype=torch.uint8, device="cuda")
    at = values.data_ptr()
    assert simulated_card.kernel("swap", [(at, 4)], [(at + 1, b"\7\7")]) == [b"\0\1\2\3"]
    with torch.cuda.stream(torch.cuda.Stream()):
        simulated_card.kernel("late", reads=[(at + 2, 1)])
    (race,) = simulated_card.faults()
    assert "a read of 1 bytes by late is not ordered after a write by swap" in race
    assert values.tolist() == [0, 7, 7, 3]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        simulated_card.kernel("stray", reads=[(torch.ones(1).data_ptr(), 4)])
    assert "not device memory" in simulated_card.faults()[0]


def test_the_trace_has_each_piece_of_work_at_the_modelled_rates():
    pinned = torch.ones(100, 100).pin_memory()
    simulated_card.bus(gb_per_second=0.004, latency_us=1000)
    simulated_card.compute(launch_us=2000, flops=1e8)
    with simulated_card.trace() as rows:
        matrix = pinned.to("cuda", non_blocking=True)
        (matrix @ matrix).cpu()
    upload, product, download, wait, *_ = rows
    assert [(row.kind, row.what, row.bytes) for row in (upload, product, download)] == [
        ("h2d", "pinned", 40_000),
        ("kernel", "aten::mm", 120_000),
        ("d2h", "pageable", 40_000),
    ]
    durations = [row.end - row.start for row in (upload, product, download)]
    assert durations == pytest.approx([0.011, 0.022, 0.011])
    assert upload.end <= product.start < product.end <= download.start < download.end <= wait.end
    assert (wait.kind, wait.stream, wait.thread) == ("wait", 0, "main")


def test_skipped_products_keep_their_shapes_and_their_time():
    simulated_card.compute(flops=1e9, skip_matmuls=True)
    query = torch.randn(1, 2, 50, 8, device="cuda", requires_grad=True)
    with simulated_card.trace() as rows:
        mixed = scaled_dot_product_attention(query, query, query)
        mixed.backward(mixed)
        outputs = nn.functional.linear(mixed, query[0, 0, :3], query[0, 0, 0, :3])
    assert outputs.shape == (1, 2, 50, 3)
    for result in (mixed, query.grad / 3, outputs):
        torch.testing.assert_close(result, torch.full_like(result, 1e-3))
    fused = [row.end - row.start for row in rows if "attention" in row.what]
    assert fused == pytest.approx([160e-6, 400e-6], rel=1e-3)


def test_the_products_of_experts_are_skipped_and_timed_too():
    simulated_card.compute(flops=1e9, skip_matmuls=True)
    tokens, experts = (
        torch.ones(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in ((32, 16), (4, 16, 8))
    )
    ends = torch.tensor([8, 16, 24, 32], device="cuda", dtype=torch.int32)
    with simulated_card.trace() as rows:
        (mixed := nn.functional.grouped_mm(tokens, experts, offs=ends)).backward(mixed)
    for result in (mixed, tokens.grad, experts.grad):
        torch.testing.assert_close(result, torch.full_like(result, 1e-3))
    grouped = [row.end - row.start for row in rows if "grouped" in row.what]
    assert grouped == pytest.approx([2 * 32 * 16 * 8e-9] * 3, rel=1e-2)


ATTENTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "masked": {"attn_mask": lambda: torch.rand(2, 1, 24, 24) > 0.3},
    "biased": {"attn_mask": lambda: torch.randn(1, 4, 24, 24).requires_grad_()},
    "grouped": {"is_causal": True, "enable_gqa": True},
    "narrow values": {"is_causal": True},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_the_cpus_in_fp64(name, dtype):
    options = dict(ATTENTIONS[name])
    heads, width = 2 if name == "grouped" else 4, 8 if name == "narrow values" else 16
    shapes = [(2, 4, 24, 16), (2, heads, 24, 16), (2, heads, 24, width)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    inputs += [options.pop("attn_mask")()] if "attn_mask" in options else []
    direction = torch.randn(2, 4, 24, width)

    def results(device, precision):
        given = [t.to(dtype).to(precision) if t.requires_grad else t for t in inputs]
        output = scaled_dot_product_attention(*(t.to(device) for t in given), **options)
        trained = [t for t in inputs if t.requires_grad]
        return output, *torch.autograd.grad(output, trained, direction.to(output))

    for actual, expected in zip(results("cuda", dtype), results("cpu", torch.float64), strict=True):
        assert_near(actual, expected, name, 2e-5 if dtype == torch.float32 else 2**-6)


def test_attentions_backward_drops_what_its_forward_dropped():
    query, key = (torch.randn(1, 2, 16, 16, device="cuda", requires_grad=True) for _ in range(2))
    # With these values the output is the weights themselves.
    value = torch.eye(16, device="cuda").repeat(1, 2, 1, 1).requires_grad_()
    output = scaled_dot_product_attention(query, key, value, dropout_p=0.25)
    assert 0.15 < (output == 0).float().mean() < 0.35
    expected = ((query @ key.mT / 4).softmax(-1) * (output != 0) / 0.75) @ value
    direction = torch.randn_like(output)
    ours, theirs = (
        torch.autograd.grad(y, (query, key, value), direction) for y in (output, expected)
    )
    torch.testing.assert_close((output, ours), (expected, theirs))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"is_causal": True, "enable_gqa": True}),
        (torch.float32, {"is_causal": True}),
        (torch.float32, {"attn_mask": torch.ones(1, 1024, dtype=torch.bool)}),
        (torch.float32, {"dropout_p": 0.1}),
    ],
    ids=["grouped", "causal", "masked", "dropout"],
)
def test_attention_keeps_no_matrix_of_scores(dtype, options):
    query = torch.randn(1, 4, 1024, 8, device="cuda", dtype=dtype, requires_grad=True)
    key = query[:, :2] if "enable_gqa" in options else query
    options = {name: v.cuda() if torch.is_tensor(v) else v for name, v in options.items()}
    before = torch.cuda.memory_allocated()
    output = scaled_dot_product_attention(query, key, key, **options)
    assert torch.cuda.memory_allocated() - before < MIB
    output.sum().backward()
    assert "dropout_p" in options or torch.cuda.max_memory_allocated() - before < MIB


def test_a_function_that_the_card_lacks_is_a_fault():
    assert int(torch.cuda.cudart().cudaProfilerStart()) == 801
    assert simulated_card.faults() == ["not simulated: cudaProfilerStart"]
    assert ctypes.CDLL(None).cudaGetLastError() == 801


CHILD = """
import ctypes, os, simulated_card, sys

cuda, address = ctypes.CDLL(None), ctypes.c_void_p()
assert cuda.cudaMalloc(ctypes.byref(address), 4) == 0
"""


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("cuda.cudaFree(address)", 0),
        ("cuda.cudaFree(address); cuda.cudaFree(address)", 70),
        ("cuda.cudaFree(address); cuda.cudaFree(address); assert simulated_card.faults()", 0),
        ("ctypes.string_at(address, 4)", -signal.SIGSEGV),
        ("os.fork() or os._exit(cuda.cudaFree(address)); sys.exit(os.wait()[1] >> 8)", 3),
    ],
    ids=["clean", "fault", "reported fault", "host reads the card", "fork"],
)
def test_the_status_of_a_child_process(script, status, tmp_path):
    command = [sys.executable, "-c", CHILD + script]
    assert subprocess.run(command, cwd=tmp_path).returncode == status


def test_a_script_under_offramp_run_has_the_card_and_the_environments_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("IS_THE_ENVIRONMENTS = True")
    (script := tmp_path / "script.py").write_text(
        "import deepspeed, sitecustomize, torch\n"
        "assert sitecustomize.IS_THE_ENVIRONMENTS and 'offramp' in deepspeed.__version__\n"
        "assert torch.ones(3, device='cuda').sum() == 3"
    )
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path / "site")])
    command = [sys.executable, "-m", "offramp", "run", script]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode == 0


def faults_of_training(**settings):
    engine, *_ = offramp.initialize(model=mlp(64), config=config(**settings))
    for step in range(3):
        engine.backward(loss_of(engine, step))
        engine.step()
    engine.destroy()
    del engine
    gc.collect()
    torch.cuda.synchronize()
    return simulated_card.faults()


def test_training_races_without_any_one_of_offramps_waits():
    stage3 = {"stage": 3, "offload_param": {"device": "cpu"}}
    jobs = [{}, {"zero_optimization": stage3, "offramp": {"device_memory": 1}}]
    simulated_card.wait_sites()
    assert not any(faults_of_training(**job) for job in jobs)
    sites = simulated_card.wait_sites()
    # The host also waits for PyTorch's streams, but only to tell their time from the copies'.
    for_meters = [site for site in sites if site.stream is None]
    with simulated_card.without_waits(*for_meters):
        assert not any(faults_of_training(**job) for job in jobs)
    # Each direction has a stream, which waits for PyTorch's and is waited for.
    needed = [site for site in sites if site.stream is not None]
    assert len(needed) == 4, needed
    for site in needed:
        with simulated_card.without_waits(site, *for_meters):
            faults = [fault for job in jobs for fault in faults_of_training(**job)]
        assert any(fault.startswith("race") for fault in faults), site
