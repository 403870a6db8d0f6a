"""Kernels that only CUDA has, made of other operators."""

from collections.abc import Callable

import torch
from torch import Tensor


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = input_gates + hidden_gates
    if input_bias is not None and hidden_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if input_bias is not None and hidden_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    reset, keep, _ = (gates := input_gates + hidden_gates).sigmoid().chunk(3, 1)
    candidate = (input_gates.chunk(3, 1)[2] + reset * hidden_gates.chunk(3, 1)[2]).tanh()
    return candidate + keep * (hidden - candidate), gates


def _rms_norm_backward(
    upstream: Tensor,
    values: Tensor,
    shape: list[int],
    inverse_rms: Tensor,
    weight: Tensor | None,
    is_wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normed, of_values, of_weight = values * inverse_rms, None, None
    upstream = upstream.to(normed.dtype)
    if is_wanted[0]:
        weighted = upstream if weight is None else upstream * weight
        along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
        of_values = ((weighted - normed * along) * inverse_rms).to(values.dtype)
    if is_wanted[1] and weight is not None:
        of_weight = (upstream * normed).sum_to_size(shape).to(weight.dtype)
    return of_values, of_weight


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """CUDA's kernel takes integers, and the CPU's does not."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


CELLS: dict[str, Callable[..., object]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
KERNELS = CELLS | {"_fused_rms_norm_backward": _rms_norm_backward, "histc": _histc}
