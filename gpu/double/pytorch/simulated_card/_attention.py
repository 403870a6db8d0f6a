"""CUDA's two fused attentions, flash and memory-efficient, on the CPU's flash kernel.

PyTorch's own code chooses between them and the unfused path, as it would on a GPU. The CPU's kernel
lacks dropout, a gradient for the bias, and values of another width than the keys. Those cases are
computed a head at a time, so they too keep no matrix of scores for the backward.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


@dataclass
class _Attention:
    """One call. Tensors are laid out as (batch, head, token, feature)."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    #: On the CPU. The backward draws the same dropout from it again.
    seed: Tensor

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each softmax's denominator."""
        if self._suits_cpu_kernel():
            output, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(
                *self._inputs(), 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale
            )
            return output, log_sums
        batch, heads, tokens, _ = self.query.shape
        output = self.query.new_empty(batch, tokens, heads, self.value.size(-1)).transpose(1, 2)
        log_sums = self.query.new_empty(batch, heads, tokens, dtype=torch.float32)
        for head, shared, scores, kept in self._heads():
            log_sums[:, head] = scores.logsumexp(-1).nan_to_num(neginf=0)
            weights = (scores - log_sums[:, head, :, None]).exp()
            output[:, head] = (weights * kept) @ self.value[:, shared].float()
        return output, log_sums

    def backward(
        self, gradient: Tensor, output: Tensor, log_sums: Tensor, for_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of the query, the key, the value and the bias."""
        if self._suits_cpu_kernel() and not for_bias:
            of_query, of_key, of_value = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(gradient, *self._inputs(), output, log_sums, 0.0, self.is_causal),
                attn_mask=self.bias,
                scale=self.scale,
            )
            return of_query, of_key, of_value, None
        of_query, of_key, of_value = (torch.zeros_like(tensor) for tensor in self._inputs())
        of_bias = (
            self.bias.new_empty(self.bias.shape) if for_bias and self.bias is not None else None
        )
        for head, shared, scores, kept in self._heads():
            weights, of_output = (
                (scores - log_sums[:, head, :, None]).exp(),
                gradient[:, head].float(),
            )
            of_weights = of_output @ self.value[:, shared].float().mT * kept
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
            of_query[:, head] = of_scores @ self.key[:, shared].float() * self._factor()
            of_key[:, shared] += of_scores.mT @ self.query[:, head].float() * self._factor()
            of_value[:, shared] += (weights * kept).mT @ of_output
            if of_bias is not None:
                of_bias[:, head] = of_scores
        return of_query, of_key, of_value, of_bias

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def _suits_cpu_kernel(self) -> bool:
        return self.dropout == 0 and self.value.size(-1) == self.key.size(-1)

    def _factor(self) -> float:
        return self.query.size(-1) ** -0.5 if self.scale is None else self.scale

    def _heads(self) -> Iterator[tuple[int, int, Tensor, Tensor | float]]:
        """Each head, the head of keys that it shares, its scores, and dropout's factor on them."""
        generator = torch.Generator(self.query.device).manual_seed(int(self.seed))
        for head in range(self.query.size(1)):
            shared = head * self.key.size(1) // self.query.size(1)
            scores = self.query[:, head].float() @ self.key[:, shared].float().mT * self._factor()
            if self.bias is not None:
                scores += self.bias[:, head]
            if self.is_causal:
                scores += scores.new_full(scores.shape[1:], -torch.inf).triu(1)
            kept: Tensor | float = float(self.dropout == 0)
            if 0 < self.dropout < 1:
                drawn = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
                kept = drawn / (1 - self.dropout)
            yield head, shared, scores, kept


def _draw_seed(device: torch.device, dropout: float) -> Tensor:
    """Advances the card's generator as a fused kernel would, without waiting for the card."""
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    if dropout:
        generator.set_offset(offset + 4)
    return torch.tensor(abs(hash((generator.initial_seed(), offset))), device="cpu")


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    seed = _draw_seed(query.device, dropout_p)
    results = _Attention(query, key, value, None, dropout_p, is_causal, scale, seed).forward()
    lengths = query.size(2), key.size(2)
    return *results, None, None, *lengths, seed, seed.clone(), query.new_empty(0)


def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    _query_starts: Tensor | None,
    _key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    dropout_p: float,
    is_causal: bool,
    seed: Tensor,
    _offset: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    attention = _Attention(query, key, value, None, dropout_p, is_causal, scale, seed)
    return attention.backward(gradient, output, log_sums, for_bias=False)[:3]


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _needs_log_sums: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    seed = _draw_seed(query.device, dropout_p)
    results = _Attention(query, key, value, bias, dropout_p, is_causal, scale, seed).forward()
    return *results, seed, seed.clone()


def _efficient_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    _offset: Tensor,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    attention = _Attention(query, key, value, bias, dropout_p, is_causal, scale, seed)
    return attention.backward(gradient, output, log_sums, for_bias=wanted[3])


KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
