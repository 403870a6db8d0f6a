"""A model's tensors as a checkpoint lists them: each once, under all of its names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base.tensors import as_held
from offramp._gate.packed import key_of_codes, load_state, weights_of
from offramp._params.slot import Slot, TrainedSlot
from offramp._runtime.managed import ManagedModel

STORED_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_NAME = {stored: dtype for dtype, stored in STORED_TYPES.items()}
_CHUNK_BYTES = 8 << 20


@dataclass
class Item:
    name: str
    tensor: Tensor
    slot: Slot | None
    #: False for what a state-dict hook made up, which only `load_state_dict` can take back.
    is_registered: bool = True
    keys: list[str] = field(default_factory=list)
    #: Whether it belongs to the state of the script's own optimizer.
    is_state: bool = False
    #: The quantized weight that it serves to unpack. It is saved and loaded only along with that.
    codes: "Item | None" = None

    @property
    def kind(self) -> str:
        if self.slot is not None:
            return "trained" if isinstance(self.slot, TrainedSlot) else "frozen"
        return "unmanaged" if self.is_state or isinstance(self.tensor, nn.Parameter) else "buffer"

    @property
    def is_frozen(self) -> bool:
        weight = self.codes or self
        return weight.kind in ("frozen", "unmanaged") and not weight.tensor.requires_grad

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "keys": self.keys,
            "kind": self.kind,
            "dtype": STORED_TYPES[
                self.tensor.dtype if self.slot is None else self.slot.weights.dtype
            ],
            "shape": list(self.tensor.shape),
            # Only the engine's own tensors are stored in another order than row-major.
            "order": [] if self.slot is None else order_of(self.tensor),
        }


def order_of(tensor: Tensor) -> list[int]:
    """Its dimensions in memory, outermost first; none if it is row-major."""
    strides = () if tensor.is_contiguous() else tensor.stride()
    return sorted(range(len(strides)), key=lambda at: -strides[at])


def take_inventory(managed: ManagedModel, model: nn.Module) -> tuple[list[Item], dict[str, Any]]:
    """The tensors, and whatever else the model's `state_dict()` holds."""
    items = {id(slot.parameter): Item(slot.name, slot.parameter, slot) for slot in managed.slots}
    entries = model.state_dict(keep_vars=True)  # First, since it gives repacked codes a new state.
    registered = {id(tensor) for tensor in (*weights_of(model), *model.buffers())}
    extra_state = {}
    for key, value in entries.items():
        if not isinstance(value, Tensor) or key.endswith("_extra_state"):
            extra_state[key] = value
            continue
        if value.dtype not in STORED_TYPES or value.layout != torch.strided or value.is_meta:
            raise TypeError(
                f"a checkpoint cannot hold '{key}', a {value.layout} tensor of {value.dtype} on "
                f"{value.device}"
            )
        item = items.setdefault(id(value), Item(key, value, None, id(value) in registered))
        item.keys.append(key)
    for item in items.values():
        item.name = next(iter(item.keys), item.name)
        if item.keys and (key := key_of_codes(item.name)) != item.name:
            item.codes = items.get(id(entries.get(key)))
    kept = (item for item in items.values() if not _is_replaced(item, entries))
    return list(kept), extra_state


def _is_replaced(item: Item, entries: dict[str, Any]) -> bool:
    """As when PEFT merges an adapter into a quantized weight."""
    return item.kind == "frozen" and not item.keys and item.name in entries


def hand_to_model(model: nn.Module, items: Iterable[Item], entries: dict[str, Any]) -> None:
    """Loads its extra state, and what its hooks made up."""
    if entries:
        model.load_state_dict(entries, strict=False)
        for item in items:
            load_state(next(iter(item.keys), item.name), item.tensor, entries)


def describe_shards(items: Iterable[Item], with_fresh: bool = False) -> list[dict[str, Any]]:
    """Gradients go along if a window has counted them, or `with_fresh` ones too."""
    return [
        {
            "parameter": item.slot.index,
            "tensor": item.describe(),
            "start": _shard_start(item.slot),
            "with_gradient": isinstance(item.slot, TrainedSlot)
            and (item.slot.gradient.is_present if with_fresh else item.slot.gradient.has_counted),
        }
        for item in items
        if item.slot is not None
    ]


def _shard_start(slot: Slot) -> int:
    elements, dtype = as_held(slot.layout.elements, slot.weights.dtype)
    start: int = slot.connection.ranks.shard(elements).start
    return start * dtype.itemsize // slot.weights.dtype.itemsize


def shard_bytes(items: Iterable[Item]) -> int:
    """About what this rank's engine writes for them."""
    return sum(
        item.slot.connection.ranks.shard_length(item.tensor.numel())
        * (12 if item.kind == "trained" else item.tensor.itemsize)
        for item in items
        if item.slot is not None
    )


def outlines_of(tensors: dict[str, Tensor]) -> list[tuple[str, str, list[int]]]:
    """Widest types first, which keeps each aligned when they lie back to back."""
    widest_first = sorted(tensors.items(), key=lambda entry: -entry[1].itemsize)
    return [(name, STORED_TYPES[t.dtype], list(t.shape)) for name, t in widest_first]


def staged_runs(tensors: Iterable[Tensor]) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """For each part of each tensor: the tensor's index, the part's first element, a view of it, and
    CPU memory like it. That memory is reused, since a new block each time would litter the heap."""
    staging = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    for index, tensor in enumerate(tensors):
        start = 0
        for run in _runs(tensor):
            yield index, start, run, staging[: run.nbytes].view(run.dtype).view(run.shape)
            start += run.numel()


def _runs(tensor: Tensor) -> Iterator[Tensor]:
    """Views of bounded size that make up `tensor` in row-major order."""
    tensor = tensor.detach()
    if tensor.nbytes <= _CHUNK_BYTES:
        yield tensor
    elif (row_bytes := tensor.nbytes // len(tensor)) <= _CHUNK_BYTES:
        yield from tensor.split(_CHUNK_BYTES // row_bytes)
    else:
        for row in tensor:
            yield from _runs(row)
