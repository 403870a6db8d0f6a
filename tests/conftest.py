import datetime
import os

import pytest
import torch

import offramp._takeover
import offramp._weights
import parity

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
    pytest.param("cuda", marks=NEEDS_CUDA),
    pytest.param("cuda-streamed", marks=NEEDS_CUDA),
]


@pytest.fixture(autouse=True, scope="session")
def _process_group():
    if parity.RANKS > 1:  # test_ranks.py runs parts of this suite under torchrun.
        torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))


@pytest.fixture(autouse=True)
def _seeded_on_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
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
