"""Runs a module a chunk of tokens at a time, and saves only its input for backward.

Backward runs each chunk again. A weight's gradient is summed in fp32 from products that were never
rounded, so it is rounded once, as that of the whole product is.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._passes.replay import Replay, swapped
from offramp._passes.tokenwise import is_norm, is_transposed, width_of

#: What follows the module. It gets a chunk's output, and which of the tokens those are.
Sequel = Callable[[Tensor, slice], Tensor]
#: Products run fastest on a multiple of this many rows.
_ROWS_A_TILE = 8


def _nothing_more(output: Tensor, _: slice) -> Tensor:
    return output


class Chunks:
    """One call of a module that treats each token alone. Its inputs have a row for each."""

    def __init__(self, module: nn.Module, tokens: Tensor, chunk_bytes: int) -> None:
        self._module, self._chunk_bytes = module, chunk_bytes
        self._call = dynamo.call_of(module)
        self._replay, self._is_norm = Replay(module, tokens.device), is_norm(module)
        width = max(tokens.shape[-1], *map(width_of, module.modules()))
        rows = max(chunk_bytes // (4 * width * _ROWS_A_TILE), 1) * _ROWS_A_TILE
        self._spans = [slice(at, at + rows) for at in range(0, len(tokens), rows)]
        #: By id, the values that parameters had before they changed.
        self.old_weights: dict[int, Tensor] = {}

    def run(self, tokens: Tensor, sequel: Sequel = _nothing_more) -> Tensor:
        with self._replay.running(), ExitStack() as stack:
            for table in map(internals.parameter_table, self._module.modules()):
                kept = {name: self.old_weights.get(id(one)) for name, one in table.items()}
                old = {name: one.to(tokens.device) for name, one in kept.items() if one is not None}
                stack.enter_context(swapped(table, old))
            pieces = self._pieces(tokens, sequel)
            span, first = next(pieces)
            values = first.new_empty(len(tokens), *first.shape[1:])
            values[span] = first
            del first
            # A checkpoint's second forward ends with the last thing that is saved, so right here.
            result = self.attach(values, tokens, sequel)
            values = result.detach()
            for span, piece in pieces:
                values[span] = piece
                del piece
        return result

    def sample(self, tokens: Tensor) -> Tensor:
        """An output of the right width and dtype."""
        with torch.no_grad():
            output: Tensor = self._call(tokens[:1])
        return output

    def attach(self, output: Tensor, tokens: Tensor, sequel: Sequel = _nothing_more) -> Tensor:
        """Puts `output` in the graph, whether or not it has its values yet."""
        if not torch.is_grad_enabled():
            return output
        # Frozen ones of a subclass, such as 4-bit weights, stay where their module finds them.
        places = [
            (one, name, weight)
            for one in self._module.modules()
            for name, weight in internals.parameter_table(one).items()
            if weight is not None
            and (weight.requires_grad or internals.parameter_of(weight) is not weight)
        ]
        owners, weights = [place[:2] for place in places], [place[2] for place in places]
        backward = partial(self._backward, owners, sequel)
        result: Tensor = InChunks.apply(backward, [output], tokens, *weights)
        return result

    def _pieces(self, tokens: Tensor, sequel: Sequel) -> Iterator[tuple[slice, Tensor]]:
        @torch.no_grad()
        def run(span: slice) -> Tensor:
            return sequel(self._call(tokens[span]), span)

        return ((span, run(span)) for span in self._spans)

    def _backward(
        self,
        owners: list[tuple[nn.Module, str]],
        sequel: Sequel,
        upstream: Tensor,
        saved: tuple[Tensor, ...],
        are_wanted: tuple[bool, ...],
    ) -> list[Tensor | None]:
        tokens, *weights = (one.detach() for one in saved)
        sums = {owner: _Sum(weight) for owner, weight in zip(owners, weights, strict=True)}
        wanted = {
            owner: sums[owner] for owner, is_so in zip(owners, are_wanted[1:], strict=True) if is_so
        }
        upstream = upstream.reshape(len(tokens), *upstream.shape[-1:][: upstream.dim() - 1])
        below = torch.empty_like(tokens)
        with ExitStack() as stack:
            stack.enter_context(self._replay.running())
            leaves = self._put_in_place(owners, weights, wanted, stack)
            for span in self._spans:
                chunk = (tokens[span].float() if self._is_norm else tokens[span]).requires_grad_()
                with torch.enable_grad():
                    output = sequel(self._call(chunk), span)
                with torch.autocast(tokens.device.type, enabled=False):
                    below[span], *parts = torch.autograd.grad(
                        output, [chunk, *leaves.values()], upstream[span].to(output.dtype)
                    )
                del output
                for total, part in zip(leaves, parts, strict=True):
                    total.add(part)
        return [below if are_wanted[0] else None, *(sums[owner].take() for owner in owners)]

    def _put_in_place(
        self,
        owners: list[tuple[nn.Module, str]],
        weights: list[Tensor],
        wanted: dict[tuple[nn.Module, str], "_Sum"],
        stack: ExitStack,
    ) -> dict["_Sum", Tensor]:
        """Returns the weights whose gradients autograd is to give: a norm's, which runs in fp32."""
        leaves = {}
        for (module, name), weight in zip(owners, weights, strict=True):
            if is_norm(module) and (module, name) in wanted:
                weight = leaves[wanted[module, name]] = weight.float().detach().requires_grad_()
            stack.enter_context(swapped(internals.parameter_table(module), {name: weight}))
        for module in {module for module, _ in wanted if not is_norm(module)}:
            sums = wanted.get((module, "weight")), wanted.get((module, "bias"))
            forward = partial(self._forward_of_linear, module, *sums)
            stack.enter_context(swapped(vars(module), {"forward": forward}))
        return leaves

    def _forward_of_linear(
        self, module: nn.Module, weight: "_Sum | None", bias: "_Sum | None", tokens: Tensor
    ) -> Tensor:
        def add(upstream: Tensor) -> None:
            if weight is not None:
                factors = upstream, tokens.detach().to(upstream.dtype)
                left, right = reversed(factors) if is_transposed(module) else factors
                weight.add_product(left.T, right, self._chunk_bytes)
            if bias is not None:
                bias.add(upstream.sum(0, dtype=bias.dtype))

        output: Tensor = type(module).forward(module, tokens)
        output.register_hook(add)
        return output


class _Sum:
    """A weight's gradient. One that no chunk has used gets none."""

    def __init__(self, weight: Tensor) -> None:
        self._form, self._device = internals.form_of(weight), weight.device
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        self._total: Tensor | None = None

    def add(self, part: Tensor) -> None:
        self._begin().add_(part)

    def add_product(self, left: Tensor, right: Tensor, most_bytes: int) -> None:
        total = self._begin()
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        rows = max(most_bytes // total[0].nbytes, 1)
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            part.add_(torch.mm(factor, right, out_dtype=total.dtype))

    def take(self) -> Tensor | None:
        total, self._total = self._total, None
        return None if total is None else total.to(self._form.dtype)

    def _begin(self) -> Tensor:
        if self._total is None:
            self._total = torch.zeros(self._form.shape, dtype=self.dtype, device=self._device)
        return self._total


class InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, output: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.run_backward = backward
        ctx.save_for_backward(*inputs)
        return output.pop()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "this batch ran in chunks so that it would fit the GPU, and those have no second "
                "derivative. Use a shorter batch for a backward with create_graph=True"
            )
        return None, None, *ctx.run_backward(upstream, ctx.saved_tensors, ctx.needs_input_grad[2:])
