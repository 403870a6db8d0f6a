"""A driver that pins only so much, as WSL2's does, on a machine that looks like any other."""

from pathlib import Path
from typing import Any

import pytest
import torch

import offramp
from large_model import streaming, tower, train
from on_card_activations import Deep, start, trained
from parity import assert_same_bits, run_script

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")

#: It has a ring of 16 MiB.
CAPPED = {"host_memory": "1GiB"}


def weights(_swap: str) -> Any:
    """They take 64 MiB."""
    engine = offramp.initialize(model=tower(16), config=streaming(**CAPPED))[0]
    train(engine, 2)
    return engine


def activations(_swap: str) -> Any:
    """They take 128 MiB."""
    trained(engine := start(Deep("plain"), offramp=CAPPED))
    return engine


def activations_on_disk(swap: str) -> Any:
    trained(engine := start(Deep("plain"), swap=swap, offramp={"host_memory": "48MiB"}))
    return engine


#: A process of its own, since PyTorch keeps what earlier tests have pinned.
LIMITED = """
    import simulated_card, torch, on_card_pinning as t
    job, limit_mib, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    simulated_card.resize(96)
    simulated_card.limit_pinning(limit_mib)
    engine = getattr(t, job)(folder)
    rows = torch.zeros(limit_mib // 8, 1 << 20, dtype=torch.uint8)
    batches = list(torch.utils.data.DataLoader(rows, batch_size=None, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    torch.save(engine.module.state_dict(), f"{folder}/state.pt")
"""


@pytest.mark.parametrize(
    ("job", "limit_mib", "warning"),
    [
        ("weights", 16, "the pinned ring has"),
        ("weights", 82, None),
        ("activations", 128, "the driver limits pinned memory"),
        ("activations_on_disk", 32, "the driver limits pinned memory"),
    ],
)
def test_a_data_loader_can_still_pin_and_the_bits_are_the_same(
    job: str, limit_mib: int, warning: str | None, tmp_path: Path
) -> None:
    lines = run_script(LIMITED, job, limit_mib, tmp_path).stderr.splitlines()
    assert [warning in line for line in lines if "pinned" in line] == [True] * bool(warning)
    unlimited = globals()[job](str(tmp_path)).module.state_dict()
    assert_same_bits(torch.load(tmp_path / "state.pt"), unlimited)
