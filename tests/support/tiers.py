"""A small model on each tier, for tests of what scripts do to it."""

import pytest
import torch
from torch import nn

from marks import ON_CUDA
from parity import RANKS, Twins

#: A value of the `device` fixture, and where weights and state are.
PLACES = [
    ("cpu", "ram"),
    ("cpu", "nvme"),
    ("mirrored", "ram"),
    ("streamed", "ram"),
    ("streamed", "disk"),
    ("served", "nvme"),
    pytest.param("cuda", "ram", marks=ON_CUDA),
    pytest.param("cuda-streamed", "ram", marks=ON_CUDA),
    pytest.param("cuda-streamed", "disk", marks=ON_CUDA),
]
on_every_tier = pytest.mark.parametrize(("device", "tier"), PLACES, indirect=["device"])


class Tower(nn.Module):
    def __init__(self, depth=3, width=8):
        super().__init__()
        sizes = [7, *[width] * (depth - 1), 3]
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return hidden


def settings_for(tier, model, folder, **section):
    """On "disk" the weights are there too, on two drives, behind a frozen one that fills RAM."""
    nvme = {"device": "nvme", "nvme_path": [str(folder), str(folder / "second")]}
    if tier != "disk":
        return {"swap": folder if tier == "nvme" else None, "offramp": section}
    model.ballast = nn.Parameter(torch.zeros(RANKS << 19), requires_grad=False)
    zero = {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme}
    return {"zero_optimization": zero, "offramp": {"host_memory": RANKS << 20} | section}


def twins_on(tier, folder, model=None, dtype=torch.float32, section=None, **settings):
    model = Tower() if model is None else model
    return Twins(model, dtype, **settings_for(tier, model, folder, **section or {}) | settings)
