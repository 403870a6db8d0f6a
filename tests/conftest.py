import contextlib
import datetime
import json
import os
import uuid

import pytest
import torch

import offramp._initialize
import offramp._takeover
import offramp._weights
import parity
from serving import Service

# The models are tiny, and PyTorch's threads would only spin against those of other tests.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = [
    "cpu",
    # CPU tensors on the path that CUDA takes: the model computes on a copy that workers refresh.
    "mirrored",
    # The smallest cache of weights: each is evicted as soon as another is needed.
    "streamed",
    # The engine in a service, in another process.
    "served",
    pytest.param("cuda", marks=NEEDS_CUDA),
    pytest.param("cuda-streamed", marks=NEEDS_CUDA),
    pytest.param("cuda-served", marks=NEEDS_CUDA),
]


@pytest.fixture(autouse=True, scope="session")
def _process_group():
    if parity.RANKS > 1:  # test_ranks.py runs parts of this suite under torchrun.
        torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))


@pytest.fixture(autouse=True)
def _seeded_on_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="session")
def service():
    with Service() as running:
        yield running


@pytest.fixture
def _a_job_for_each_engine(service, monkeypatch):
    read, jobs = offramp._initialize.Config, []

    def read_with_a_job(source, ranks):
        jobs.append(uuid.uuid4().hex)
        source = source if isinstance(source, dict) else json.loads(source.read_text())
        section = source.get("offramp", {}) | service.section(jobs[-1])
        return read(source | {"offramp": section}, ranks)

    monkeypatch.setattr(offramp._initialize, "Config", read_with_a_job)
    yield
    for runtime in list(offramp._runtime._LIVE):
        if runtime._job in jobs and not runtime.shared.is_closed:
            runtime.shared.close()
    for job in service.ask("list"):
        if job["job"] in jobs:
            with contextlib.suppress(ValueError):  # One that had failed is going by itself.
                service.ask({"drop": job["job"]})


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param.endswith("served"):
        request.getfixturevalue("_a_job_for_each_engine")
    if request.param == "mirrored":
        monkeypatch.setattr(
            offramp._takeover, "resident_class", lambda _: offramp._weights.MirroredWeights
        )
    if request.param.endswith("streamed"):
        monkeypatch.setitem(parity.OFFRAMP_SECTION, "device_memory", 1)
    if "cuda" not in request.param:
        yield "cpu"
        return
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Parity is held to fp32 rounding, which TF32 and racing atomic adds would both exceed.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.device("cuda"):
        yield "cuda"
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def folder(tmp_path):
    """A temporary folder that is the same on every rank."""
    paths = [tmp_path]
    if parity.RANKS > 1:
        torch.distributed.broadcast_object_list(paths)
    return paths[0]
