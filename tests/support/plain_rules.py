"""What `sequences.py` compares an engine with."""

import copy

import torch
from torch import nn

from parity import ADAMW, average_gradients

DEPTH, CLIP = 4, 0.5
NAMES = [f"layers.{at}.{kind}" for at in range(DEPTH) for kind in ("weight", "bias")]


class Plain:
    """The rules of docs/training.md in plain PyTorch."""

    def __init__(self, model, window):
        self.model, self.window, self.micro_steps, self.counted = model, window, 0, set()
        self.masters = {name: self.weight(name).detach().float().clone() for name in NAMES}
        self.optimizer = torch.optim.AdamW(self.masters.values(), **ADAMW)
        self.updated, self.has_uncounted = self.weights(), False

    def weight(self, name):
        return self.model.get_parameter(name)

    def weights(self):
        return {name: self.weight(name).detach().clone() for name in NAMES}

    def backward(self, loss):
        """Averages this backward over the ranks, and adds it to the earlier ones."""
        earlier, self.has_uncounted = {p: p.grad for p in self.model.parameters()}, True
        self.model.zero_grad()
        try:
            loss.backward()
        finally:
            average_gradients(self.model)
            for p, gradient in earlier.items():
                if gradient is not None:
                    p.grad = gradient if p.grad is None else gradient.add_(p.grad)

    def clear(self, name):
        if self.has_uncounted or name not in self.counted:
            self.weight(name).grad = None
            self.counted.discard(name)

    def current_masters(self):
        return {
            name: torch.where(weights == self.updated[name], self.masters[name], weights.float())
            for name, weights in self.weights().items()
        }

    def step(self):
        """The norm, if this micro-batch ends a window that has gradients."""
        self.micro_steps, self.has_uncounted = self.micro_steps + 1, False
        self.counted = {name for name in NAMES if self.weight(name).grad is not None}
        if self.micro_steps % self.window or not self.counted:
            return None
        present, self.counted, current = self.counted, set(), self.current_masters()
        for name, master in self.masters.items():
            master.grad = self.weight(name).grad.float().clone() if name in present else None
        self.model.zero_grad()
        norm = nn.utils.clip_grad_norm_(self.masters.values(), CLIP)
        if norm.isfinite():
            for name in present:
                self.masters[name].copy_(current[name])
            self.optimizer.step()
            for name in present:
                self.updated[name] = self.weight(name).data.copy_(self.masters[name]).clone()
        return norm

    def adopt(self, weights):
        """Masters that agree can still round apart, so this goes on from the engine's weights."""
        for name, ours in weights.items():
            is_rounded = self.weight(name).detach() == self.updated[name]
            self.updated[name].copy_(ours.where(is_rounded, self.updated[name]))
            self.weight(name).data.copy_(ours)

    def save(self):
        gradients = {name: self.weight(name).grad for name in self.counted}
        state, steps = self.optimizer.state_dict(), self.micro_steps
        if gradients and self.has_uncounted:  # It goes back to the start of the window.
            gradients, steps = {}, steps - steps % self.window
        return copy.deepcopy((self.weights(), self.current_masters(), gradients, state, steps))

    def load(self, saved):
        self.updated, masters, gradients, state, self.micro_steps = copy.deepcopy(saved)
        self.optimizer.load_state_dict(state)
        self.counted, self.has_uncounted = set(gradients), False
        for name in NAMES:
            self.masters[name].copy_(masters[name])
            self.weight(name).data.copy_(self.updated[name])
            self.weight(name).grad = gradients.get(name)
