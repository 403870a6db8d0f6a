"""One job twice: with its micro-batches one after another, and taking turns."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from parity import RANK, assert_same_bits, config, state_of

WINDOW, WIDTH, WORDS = 4, 16, 23


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Stack(nn.Module):
    """`reentrant` chooses a kind of checkpointing, and a batch may `skip` layers."""

    def __init__(self, layer=Layer, reentrant=None, depth=5, width=WIDTH, words=WORDS, tied=False):
        super().__init__()
        self.embedding, self.reentrant = nn.Embedding(words, width), reentrant
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, skip=()):
        hidden = self.embedding(tokens)
        for at, layer in enumerate(self.layers):
            if at in skip:
                continue
            if self.reentrant is None:
                hidden = layer(hidden)
            else:
                hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
        logits = self.head(self.norm(hidden)).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def batches(step, count=WINDOW, length=5, words=WORDS):
    """Each of another shape."""
    draw = torch.Generator().manual_seed(step + 1000 * RANK)
    shapes = [(1 + at % 2, length + at) for at in range(count)]
    return [torch.randint(words, shape, generator=draw, device="cpu") for shape in shapes]


def start(model, turns=True, dtype=torch.float32, window=WINDOW, section=None, **settings):
    section = {"turns": turns} | (section or {})
    settings = config(dtype, gradient_accumulation_steps=window, offramp=section, **settings)
    return offramp.initialize(model=model, config=settings)[0]


def plain_loss(engine, batch):
    return engine(batch.to(engine.device))


def usual_window(engine, loss_of, window):
    losses = []
    for batch in window:
        losses.append((loss := loss_of(engine, batch)).detach())
        engine.backward(loss)
        engine.step()
    return losses


def in_turns(engine, loss_of, window):
    return engine.run_window(lambda batch: loss_of(engine, batch), window)


def outcome(engine, run, loss_of=plain_loss, windows=batches, steps=2):
    found = {}
    for step in range(steps):
        found[f"losses {step}"] = torch.stack(run(engine, loss_of, windows(step)))
        found[f"norm {step}"] = engine.get_global_grad_norm()
    found["counts"] = engine.global_steps, engine.micro_steps, engine.skipped_steps
    buffers = {name: buffer.clone() for name, buffer in engine.module.named_buffers()}
    return found | state_of(engine) | buffers


def assert_usual_bits(model, loss_of=plain_loss, windows=batches, steps=2, **settings):
    """Returns the engine that was asked for turns."""
    usual = start(copy.deepcopy(model), False, **settings)
    expected = outcome(usual, usual_window, loss_of, windows, steps)
    usual.destroy()
    engine = start(model, **settings)
    assert_same_bits(outcome(engine, in_turns, loss_of, windows, steps), expected)
    return engine
