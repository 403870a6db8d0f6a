import pytest
import torch

import offramp._slot
import offramp._weights

DEVICES = [
    "cpu",
    # CPU tensors on the path that CUDA takes: the model computes on a copy that workers refresh.
    "mirrored",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
    ),
]


@pytest.fixture(autouse=True)
def _seeded_on_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "mirrored":
        monkeypatch.setattr(offramp._slot, "slot_class", lambda _: offramp._weights.MirroredWeights)
    if request.param != "cuda":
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
