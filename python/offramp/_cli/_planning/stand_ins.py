"""What a GPU's kernels and other libraries' would allocate and multiply, on fake tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from offramp._base import torch_internals as internals
from offramp._cli._planning.workload import TILE_WORDS, packed_bytes

#: Hears of products that run in tiles: their operations, their weight, and the bytes of a tile.
NoteTiles = Callable[[float, Tensor, int], None]
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
#: What CUDA's autocast runs in fp32, and in 16 bits, as far as it bears on large tensors.
_WIDENED = {functional.layer_norm, functional.group_norm, functional.rms_norm, Tensor.pow}
_NARROWED = {functional.linear, functional.conv2d, functional.conv3d, torch.matmul}
_NARROWED |= {functional.scaled_dot_product_attention, functional.multi_head_attention_forward}


class AsOnGpu(TorchFunctionMode):
    """The CPU would keep more for dropout, and a matrix of scores for attention with it."""

    def __init__(self, autocast: torch.dtype | None) -> None:
        super().__init__()
        self._autocast = autocast

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._autocast and (function in _WIDENED or function in _NARROWED):
            dtype = torch.float32 if function in _WIDENED else self._autocast
            args, kwargs = internals.map_tensors(
                lambda one: one.to(dtype) if one.is_floating_point() else one, (args, kwargs)
            )
        stand_ins = {functional.dropout: _dropout, functional.scaled_dot_product_attention: _attend}
        return stand_ins.get(function, function)(*args, **kwargs or {})  # type: ignore[operator]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> Tensor:
    mask = None if attn_mask is None else attn_mask.detach().to(query.dtype)
    output: Tensor = FLASH(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    return output


class Linear4bit(nn.Module):
    """As bitsandbytes' layer, it unpacks its weight for each product and saves no input."""

    def __init__(self, linear: Any, has_small_scales: bool) -> None:
        super().__init__()
        weight = linear.weight
        self.shape = weight.shape if isinstance(linear, nn.Linear) else weight.shape[::-1]
        self.weight, self.scales = (
            nn.Parameter(weight.new_empty(math.ceil(size_bytes / weight.itemsize)), False)
            for size_bytes in packed_bytes(weight.numel(), has_small_scales)
        )
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = _PackedProduct.apply(inputs.to(self.weight.dtype), self)
        return output.to(inputs.dtype)

    def unpacked(self) -> Tensor:
        """It is made from both tensors, so that the trace sees them used."""
        return unpack(self.weight, self.scales, self.shape)  # type: ignore[no-any-return]


@torch.library.custom_op("offramp_plan::unpack", mutates_args=())
def unpack(codes: Tensor, scales: Tensor, shape: list[int]) -> Tensor:
    return codes.new_empty(shape)


unpack.register_fake(lambda codes, scales, shape: codes.new_empty(shape))


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Linear4bit) -> Tensor:
        ctx.layer = layer
        return functional.linear(inputs, layer.unpacked(), layer.bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ ctx.layer.unpacked(), None


def score_in_tiles(head: Any, note: NoteTiles) -> None:
    """The head then gives one score a token, as it does under TRL's chunked loss."""
    head.forward = partial(_TiledScores.apply, note, head.weight)


class _TiledScores(torch.autograd.Function):
    """Backward computes each tile again, and sums its gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, note: NoteTiles, weight: Tensor, hidden: Tensor) -> Tensor:
        tokens = hidden.numel() // hidden.size(-1)
        ctx.sizes = note, 2.0 * tokens * weight.numel(), tokens * TILE_WORDS * weight.itemsize
        ctx.save_for_backward(weight, hidden)
        note(ctx.sizes[1], weight, ctx.sizes[2])
        return hidden.new_empty(*hidden.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        (note, flops, tile_bytes), saved = ctx.sizes, ctx.saved_tensors
        sums = [
            torch.zeros_like(one, dtype=torch.float32) if is_wanted else None
            for one, is_wanted in zip(saved, ctx.needs_input_grad[1:], strict=True)
        ]
        rounded = [None if one is None else one.to(saved[0].dtype) for one in sums]
        note(flops * (1 + sum(ctx.needs_input_grad)), saved[0], tile_bytes)
        return None, *rounded
