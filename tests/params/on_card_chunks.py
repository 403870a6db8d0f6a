"""Losses that take a large head in chunks, and what they send over the bus."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import offramp
from large_model import streaming
from offramp.utils import safe_get_full_grad
from parity import Reference, assert_near

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")

WIDTH, WORDS, TOKENS, CHUNKS = 128, 40_000, 16, 8


def by_trl(head, hidden, labels):
    from trl.kernels import chunked_logprob

    function = chunked_logprob.ChunkedLogProbFunction
    outputs = function.apply(hidden, head.weight, head.bias, labels, 1.0, WORDS // CHUNKS)
    return -outputs[0].mean()


def by_liger(head, hidden, labels):
    from liger_kernel.chunked_loss import LigerFusedLinearCPOLoss

    loss = LigerFusedLinearCPOLoss(compiled=False)
    return loss(head.weight, hidden.view(8, 2, WIDTH), labels.view(8, 2), head.bias)[0]


def by_backwards(head, hidden, labels):
    """As DeepSpeed's tiled loss does it."""
    apart = hidden.detach().requires_grad_()
    for rows, wanted in zip(apart.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True):
        (functional.cross_entropy(head(rows), wanted) / CHUNKS).backward()
    return (hidden * apart.grad).sum()


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.head, self.loss = nn.Linear(WIDTH, WORDS), loss

    def forward(self, seed):
        generator, device = torch.Generator().manual_seed(seed), self.head.weight.device
        inputs = torch.randn(TOKENS, WIDTH, generator=generator).to(device)
        labels = torch.randint(WORDS, (TOKENS,), generator=generator).to(device)
        return self.loss(self.head, self.body(inputs), labels)


@pytest.mark.parametrize("loss", [by_trl, by_liger, by_backwards])
def test_the_head_crosses_the_bus_no_more_often_for_its_chunks(loss, monkeypatch):
    monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
    simulated_card.resize(160 if loss is by_liger else 96)  # It holds the gradient four times.
    reference = Reference(copy.deepcopy(model := Model(loss)))
    offloading = {"activation_checkpointing": {"cpu_checkpointing": True}}
    engine = offramp.initialize(model=model, config=streaming(device_memory="1MiB") | offloading)[0]
    for seed in range(2):
        with simulated_card.trace() as rows:
            engine.backward(engine(seed))
        reference.model(seed).backward()
        for name, p in reference.model.named_parameters():
            assert_near(safe_get_full_grad(model.get_parameter(name)), p.grad, name)
        engine.zero_grad()
        reference.model.zero_grad()
    up, down = (sum(row.bytes for row in rows if row.kind == kind) for kind in ("h2d", "d2h"))
    # The sum of the first chunk comes back to the card, and leaves with the others added.
    crossings = 2 if loss is by_backwards else 1
    assert max(up, down) < (crossings + 0.1) * WIDTH * WORDS * 4
