"""Generated models and loops, held to plain PyTorch with the smallest cache."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity import RANK, RANKS, Twins
from test_stage3 import random_on_this_rank, stage3

WIDTH = 6


class Raw(nn.Module):
    """Uses its weights through views, beside ones that are empty or never used."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.scale, self.empty = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.empty(0, 2))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, hidden):
        first, second = self.weight.t().chunk(2, dim=1)
        return torch.cat([hidden @ first, hidden @ second * self.scale], -1) + self.empty.sum()


class Attention(nn.MultiheadAttention):
    def forward(self, hidden):
        return super().forward(hidden, hidden, hidden)[0]


class Recurrent(nn.GRU):
    def forward(self, hidden):
        return super().forward(hidden)[0]


LAYERS = [
    Raw,
    nn.PReLU,
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
    lambda: Attention(WIDTH, 2, batch_first=True),
    lambda: Recurrent(WIDTH, WIDTH, batch_first=True),
]


def generate_model(draw):
    layers = [nn.Linear(WIDTH, WIDTH), *(draw.choice(LAYERS)() for _ in range(draw.randint(1, 6)))]
    for layer in layers[1:]:
        if isinstance(layer, nn.Linear | Raw) and draw.random() < 0.4:
            layer.weight = layers[0].weight
        else:
            for parameter in layer.parameters():
                parameter.requires_grad_(draw.random() < 0.8)
    return nn.ModuleList(layers)


def run(model, seed, may_checkpoint=True):
    """A pass whose path depends on the seed and the rank."""
    draw = random.Random(f"{seed} {RANK}")
    hidden = model[0](random_on_this_rank(seed, 3, WIDTH, WIDTH))
    for layer in draw.choices(model, k=draw.randint(0, 6)):
        how = draw.choice(["call", "call", "reentrant", "recomputed"]) if may_checkpoint else "call"
        output = (
            layer(hidden)
            if how == "call"
            else checkpoint(layer, hidden, use_reentrant=how == "reentrant")
        )
        hidden = hidden + output.tanh()
    return (hidden - 1).square().mean()


def penalized(model, seed):
    loss = run(model, seed, may_checkpoint=False)
    (gradient,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
    return loss + gradient.square().sum()


def evaluate(model, seed, mode):
    with mode():
        loss = run(model.eval(), seed, may_checkpoint=False)
    model.train()
    return loss


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("seed", range(40) if RANKS == 1 else range(6 * RANKS, 6 * RANKS + 6))
def test_a_generated_job_matches(seed, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    window = draw.randint(1, 2)
    # A large epsilon keeps Adam from blowing up the rounding noise in gradients that are truly 0.
    adamw = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    twins = Twins(
        generate_model(draw),
        make_optimizer=lambda named: torch.optim.AdamW(named.values(), **adamw),
        gradient_accumulation_steps=window,
        **stage3(tmp_path if seed % 2 else None),
    )
    for _ in range(3 * window):
        for _ in range(draw.randint(1, 3)):
            twins.backward(draw.choice([run, run, penalized]), draw.randrange(1000))
            if draw.random() < 0.3:
                batch, mode = (
                    draw.randrange(1000),
                    draw.choice([torch.no_grad, torch.inference_mode]),
                )
                torch.testing.assert_close(*(evaluate(model, batch, mode) for model in twins.both))
        twins.step()
    torch.testing.assert_close(*(dict(model.named_buffers()) for model in twins.both))
