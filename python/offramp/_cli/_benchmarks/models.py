"""The workloads of whole steps. Calling one gives its loss."""

from typing import Any

import torch
from torch import Tensor, nn


class _Layer(nn.Module):
    """Reads its whole weight and gives it a dense gradient, with almost no arithmetic."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(elements, dtype=torch.bfloat16).uniform_(-1, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + (self.weight * hidden).mean()


class Layers(nn.Module):
    def __init__(self, tensors: int, elements: int) -> None:
        super().__init__()
        self.register_buffer("one", torch.ones((), dtype=torch.bfloat16), persistent=False)
        self.layers = nn.Sequential(*(_Layer(elements) for _ in range(tensors)))

    def forward(self) -> Any:
        # Large enough for every step to be clipped.
        return self.layers(self.one).float() * 1e4


class Transformer(nn.Module):
    """The shape of distilgpt2 in fp32, on one sequence of 128 tokens."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        shape: dict[str, Any] = {"n_layer": 6, "use_cache": False}
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))

    def forward(self) -> Any:
        tokens = torch.randint(50_000, (1, 128))
        return self.model(tokens, labels=tokens).loss
