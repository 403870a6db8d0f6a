"""`deepspeed.checkpointing`, and its states of random numbers."""

import pytest
import torch
from torch import nn

from offramp._deepspeed import checkpointing
from parity import Twins, assert_same_bits


@pytest.fixture(autouse=True)
def _not_configured(monkeypatch):
    monkeypatch.setattr(checkpointing, "_SETTINGS", checkpointing._Settings())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.calls = nn.Linear(7, 7), nn.Linear(7, 3), 0
        self.checkpoints = False

    def forward(self, batch):
        run = checkpointing.checkpoint if self.checkpoints else lambda f, *a, **k: f(*a, **k)
        hidden, label = run(self.block, batch, gain=self.outer.bias.sum(), label="kept")
        assert label == "kept"
        return self.outer(hidden)

    def block(self, batch, gain, label):
        self.calls += 1
        with checkpointing.get_cuda_rng_tracker().fork():
            batch = nn.functional.dropout(batch)
        return nn.functional.dropout(self.inner(batch)).tanh() * gain, label


def test_a_checkpoint_replays_both_kinds_of_random_numbers(device):
    twins = Twins(Noisy())
    twins.model.checkpoints = True

    def loss(model, seed):
        checkpointing.model_parallel_cuda_manual_seed(seed)
        return model(torch.ones(5, 7)).square().mean()

    twins.train(2, loss)
    assert twins.model.calls == 2 * twins.plain.calls


def test_a_fork_has_numbers_of_its_own():
    checkpointing.model_parallel_cuda_manual_seed(5)
    with (tracker := checkpointing.get_cuda_rng_tracker()).fork():
        forked = torch.rand(3)
    expected = [torch.rand(3, generator=torch.Generator().manual_seed(one)) for one in (2723, 5)]
    assert_same_bits([forked, torch.rand(3)], expected)
    with pytest.raises(ValueError, match="'other'"), tracker.fork("other"):
        pass
    with pytest.raises(ValueError, match="taken"):
        tracker.add("other", 2723)


def test_configure_reads_the_config_unless_an_argument_overrides_it():
    settings = {"activation_checkpointing": {"cpu_checkpointing": True}}
    assert not checkpointing.is_configured()
    checkpointing.configure(None, settings)
    assert checkpointing.is_configured()
    assert checkpointing._SETTINGS.offloads
    checkpointing.configure(None, settings, checkpoint_in_cpu=False)
    assert not checkpointing._SETTINGS.offloads
