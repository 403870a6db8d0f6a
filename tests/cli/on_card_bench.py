"""The sections of `offramp bench` that have Reflow as a contender run on the card."""

import pytest
import torch

from offramp._cli._benchmarks import worker
from offramp._cli._benchmarks.suite import SECTIONS

pytestmark = pytest.mark.usefixtures("small_card")


def test_only_reflows_sections_take_the_card():
    assert [name for name, section in SECTIONS.items() if section.gpu()] == ["ram", "nvme"]


@pytest.mark.parametrize("name", ["Offramp", "PyTorch", "the model alone"])
def test_a_contender_steps_on_the_card(name, tmp_path):
    before = torch.cuda.memory_allocated()
    run = worker.build(name, "layers", 2, 1 << 18, str(tmp_path), "cuda")
    built = torch.cuda.memory_allocated()
    assert built - before >= 1 << 20
    torch.cuda.reset_peak_memory_stats()
    run()
    assert torch.cuda.max_memory_allocated() - built >= 1 << 19  # One layer's gradient.
