"""An open checkpoint, as far as Python reads it: the training state, and single tensors."""

import json
import math
import os
from typing import Any

import torch
from torch import Tensor

from offramp import _native
from offramp._base.tensors import Layout, span
from offramp._checkpoint import plain_data
from offramp._checkpoint.inventory import DTYPES_BY_NAME, STORED_TYPES, Item
from offramp._gate.lazy import Link, Source
from offramp._gate.packed import key_of_codes
from offramp._runtime.state import TrainingState


class Saved:
    """In Offramp's own format."""

    def __init__(self, native: _native.Checkpoint) -> None:
        self.native = native
        self.model: dict[str, Any] = json.loads(native.model())

    def verification(self) -> tuple[str, dict[str, str]]:
        """The call, and its arguments, with which the engine opens the same files."""
        folder = os.path.abspath(self.native.folder())
        return "verify", {"folder": folder, "identity": self.native.identity()}

    def state(self, training: TrainingState, items: list[Item]) -> dict[str, Any]:
        """What `training_state.capture` made, and the client's state."""
        return plain_data.decode_each(json.loads(self.native.state()), self._read_whole)

    def weights(self, dtype: torch.dtype | None = None, with_frozen: bool = True) -> dict[str, Any]:
        """The model's `state_dict()`, on the CPU. An entry reads the files whenever it is used.
        `dtype` is for the parameters that are floats."""
        entries: dict[str, Tensor] = {}
        kinds = {key: tensor["kind"] for tensor in self.model["tensors"] for key in tensor["keys"]}
        for tensor in self.model["tensors"]:
            weight = key_of_codes(tensor["name"])
            if not with_frozen and kinds.get(weight, tensor["kind"]) in ("frozen", "unmanaged"):
                continue
            own = DTYPES_BY_NAME[tensor["dtype"]]
            is_packed = f"{weight}.absmax" in kinds
            is_cast = tensor["kind"] != "buffer" and own.is_floating_point and not is_packed
            lazy = self._lazy(tensor, dtype if dtype and is_cast else own)
            entries |= dict.fromkeys(tensor["keys"], lazy)
        return entries

    def tensor(self, name: str) -> Tensor:
        """Like an entry of `weights`, by its name in the files."""
        (tensor,) = (one for one in self.model["tensors"] if one["name"] == name)
        return self._lazy(tensor, DTYPES_BY_NAME[tensor["dtype"]])

    def _lazy(self, tensor: dict[str, Any], dtype: torch.dtype) -> Tensor:
        source = _InFiles(self.native, tensor, dtype)
        link = Link(source, dtype, torch.device("cpu"), source.elements)
        return link.tensor(Layout(torch.empty(tensor["shape"], device="meta")))

    def _read_whole(self, name: str) -> Tensor:
        _, stored, shape = json.loads(self.native.outline(name))
        tensor = torch.empty(shape, dtype=DTYPES_BY_NAME[stored], device="cpu")
        self.native.read_whole(name, span(tensor))
        return tensor


class _InFiles(Source):
    def __init__(
        self, native: _native.Checkpoint, tensor: dict[str, Any], dtype: torch.dtype
    ) -> None:
        self._native, self.dtype, self.elements = native, dtype, math.prod(tensor["shape"])
        self._wanted = json.dumps(tensor | {"dtype": STORED_TYPES[dtype], "order": []})
        #: Its values, once they have been written.
        self._own: Tensor | None = None

    def read(self) -> Tensor:
        if self._own is not None:
            return self._own
        flat = torch.empty(self.elements, dtype=self.dtype, device="cpu")
        self._native.read_weights(self._wanted, 0, span(flat))
        return flat

    def expose(self, raw: bool = False) -> Tensor:
        self._own = self.read()
        return self._own

    def end_write(self, flat: Tensor) -> None:
        self._own = flat
