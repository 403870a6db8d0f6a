"""How Transformers would lay a model's tensors out in files, as recipes that the engine follows.

Its own conversion runs on tensors without memory, and each operator is noted. So no list of
architectures is kept here, and an export needs neither PyTorch nor a whole tensor.
"""

import copy
import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from offramp._base import torch_internals as internals

#: A key, a view or a join, as `offload/src/checkpoint/origin.rs` reads them.
Recipe = str | dict[str, Any]
_ATEN = torch.ops.aten


def trace(
    model: nn.Module, tensors: dict[str, tuple[str, Tensor]], source: Path | None
) -> dict[str, tuple[list[int], Recipe]]:
    """The shape and the recipe for each name in the files. `tensors` has, for each of the model's
    names, its key in the checkpoint and a meta tensor like it."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = cache(lambda: _shapes_in(source))

    def as_in_the_source(name: str) -> SimpleNamespace:
        return SimpleNamespace(shape=torch.Size(shapes().get(name) or tensors[name][1].shape))

    # A conversion that transposes only where the shapes differ asks the model for its goal.
    asked: Any = copy.copy(model)
    vars(asked)["get_parameter"] = as_in_the_source
    with _Recorder(dict(tensors.values())) as recorder:
        found = revert_weight_conversion(asked, {name: t for name, (_, t) in tensors.items()})
    return {name: (list(t.shape), recorder.recipe_of(t)) for name, t in found.items()}


def _shapes_in(source: Path | None) -> dict[str, list[int]]:
    from safetensors import safe_open

    shapes: dict[str, list[int]] = {}
    for path in source.glob("model*.safetensors") if source else ():
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    return shapes


class _Recorder(TorchDispatchMode):
    def __init__(self, leaves: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: By storage: a tensor that keeps its id from being used again, and its contents.
        self._made: dict[int, tuple[Tensor, Recipe]] = {
            internals.storage_id(tensor): (tensor, key) for key, tensor in leaves.items()
        }

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.is_view or operator is _ATEN._unsafe_view.default:
            return result
        recipe: Recipe
        if operator is _ATEN.clone.default and result.is_contiguous():
            recipe = self.recipe_of(args[0])
        elif operator in (_ATEN.cat.default, _ATEN.stack.default) and result.is_contiguous():
            dimension = (args[1] if len(args) > 1 else 0) % result.dim()
            parts = (part for part in args[0] if part.numel())
            recipe = {"turns": [(self.recipe_of(p), math.prod(p.shape[dimension:])) for p in parts]}
        else:
            raise NotImplementedError(f"its conversion uses {operator}")
        self._made[internals.storage_id(result)] = result, recipe
        return result

    def recipe_of(self, tensor: Tensor) -> Recipe:
        whole, recipe = self._made[internals.storage_id(tensor)]
        if tensor.dtype != whole.dtype:
            raise NotImplementedError(f"its conversion reads {whole.dtype} as {tensor.dtype}")
        if not tensor.numel() or (tensor.is_contiguous() and tensor.numel() == whole.numel()):
            return recipe
        flat = tensor.view(-1) if tensor.is_contiguous() else tensor.squeeze()
        place = {"offset": flat.storage_offset(), "shape": flat.shape, "strides": flat.stride()}
        return {"of": recipe, **place}
