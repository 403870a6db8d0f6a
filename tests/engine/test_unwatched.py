"""Training that nothing looks at until its end, as in a script: updates overlap the next step."""

import pytest
import torch

from marks import IS_LONG, ON_CUDA
from parity import train_unwatched
from tiers import Tower, settings_for

PLACES = [
    ("cpu", "ram"),
    ("cpu", "nvme"),
    ("streamed", "ram"),
    ("streamed", "disk"),
    pytest.param("cuda", "nvme", marks=ON_CUDA),
    pytest.param("cuda-streamed", "ram", marks=ON_CUDA),
    pytest.param("cuda-streamed", "disk", marks=ON_CUDA),
]
#: Every page's journal is compacted at least once, and most end with entries.
UPDATES = 7
RUNS = [(torch.float32, 1), (torch.bfloat16, 2)]
if IS_LONG:
    PLACES += [("mirrored", "nvme"), ("streamed", "nvme"), ("served", "nvme")]
    RUNS += [(torch.float32, 2), (torch.bfloat16, 1), (torch.float16, 2)]


@pytest.mark.parametrize(("dtype", "window"), RUNS)
@pytest.mark.parametrize(("device", "tier"), PLACES, indirect=["device"])
def test_it_ends_with_the_bits_of_a_watched_run(device, tier, dtype, window, folder):
    model = Tower(depth=6, width=384)
    size = sum(p.numel() for p in model.parameters()) * dtype.itemsize
    # The cap makes the pages small and the rings short, so that nothing is served from them.
    cap = {"host_memory": 2 * size + (3 << 20)} if tier == "nvme" else {}
    settings = settings_for(tier, model, folder, **cap)
    watched, unwatched = train_unwatched(
        model, UPDATES * window, dtype, gradient_accumulation_steps=window, **settings
    )
    if tier != "ram" and dtype != torch.float32:
        written = [stats["disk_written_bytes"] for stats in (watched, unwatched)]
        assert written[1] < 0.9 * written[0], "the journal was not in use"
