import contextlib
import datetime
import json
import os
import signal
import uuid

import pytest
import torch

import offramp._base.heap
import offramp._engine.initialize
import offramp._params.weights
import offramp._runtime.takeover
import parity
from marks import ON_CUDA
from offramp._cli import main
from serving import Service

try:
    import simulated_card
except ImportError:  # It exists only under gpu/double/on-card.
    simulated_card = None

# The models are tiny, and PyTorch's threads would only spin against those of other tests.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMALL_CARD_MIB = 96
DEVICES = [
    "cpu",
    # CPU tensors on the path that CUDA takes: the model computes on a copy that workers refresh.
    "mirrored",
    # The smallest cache of weights: each is evicted as soon as another is needed.
    "streamed",
    # The engine in a service, in another process.
    "served",
    pytest.param("cuda", marks=ON_CUDA),
    pytest.param("cuda-streamed", marks=ON_CUDA),
    pytest.param("cuda-served", marks=ON_CUDA),
]


@pytest.fixture(autouse=True, scope="session")
def _process_group():
    if parity.RANKS == 1:  # test_ranks.py and test_card.py run parts of this suite under torchrun.
        return
    backend = "gloo"
    if torch.cuda.device_count() >= parity.RANKS == int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        torch.cuda.set_device(parity.RANK)
        backend = "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=40))


@pytest.fixture(autouse=True, scope="session")
def _no_state_in_the_real_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _no_fault_on_the_card():
    yield
    if simulated_card and (faults := simulated_card.faults()):
        distinct = "\n".join(list(dict.fromkeys(faults))[:10])
        pytest.fail(f"the simulated card recorded {len(faults)} faults:\n{distinct}", pytrace=False)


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
    read, jobs = offramp._engine.initialize.Config, []

    def read_with_a_job(source, ranks):
        jobs.append(uuid.uuid4().hex)
        source = source if isinstance(source, dict) else json.loads(source.read_text())
        section = source.get("offramp", {}) | service.section(jobs[-1])
        return read(source | {"offramp": section}, ranks)

    monkeypatch.setattr(offramp._engine.initialize, "Config", read_with_a_job)
    yield
    for managed in list(offramp._runtime.managed._LIVE):
        if managed.config.job in jobs and not managed.connection.is_closed:
            managed.close()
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
            offramp._runtime.takeover,
            "resident_class",
            lambda _: offramp._params.weights.MirroredWeights,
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


def resize_card(mebibytes):
    if simulated_card:
        simulated_card.resize(mebibytes)
    else:
        torch.cuda.set_per_process_memory_fraction((mebibytes << 20) / torch.cuda.mem_get_info()[1])


@pytest.fixture
def small_card(_seeded_on_cpu, monkeypatch):
    """Gives the test an empty card of 96 MiB, simulated or real."""
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    offramp._base.heap.collect_dropped_engines()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _, total_bytes = torch.cuda.mem_get_info()
    resize_card(SMALL_CARD_MIB)
    yield
    resize_card(total_bytes >> 20)
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def folder(tmp_path):
    """A temporary folder that is the same on every rank."""
    paths = [tmp_path]
    if parity.RANKS > 1:
        torch.distributed.broadcast_object_list(paths)
    return paths[0]


@pytest.fixture
def command(capsys):
    """Runs `offramp` with some words, and gives its status and its output."""

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in words else output.out + output.err

    return run
