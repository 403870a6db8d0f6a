"""The state of a script's own optimizer, in a checkpoint.

Its large tensors are saved like parameters that no engine manages and no key of the model names:
whole, by the first rank. So any number of ranks can load them, one tensor at a time. The rest of
each entry is plain data, with a gap for each of those.
"""

from typing import Any

import torch
from torch import Tensor

from offramp._base import torch_internals as internals
from offramp._checkpoint.inventory import STORED_TYPES, Item
from offramp._checkpoint.saved import Saved
from offramp._optim.entries import described, revived
from offramp._params.slot import TrainedSlot
from offramp._runtime import external_state, optimizer_state
from offramp._runtime.managed import ManagedModel


def capture(managed: ManagedModel, items: list[Item]) -> tuple[dict[str, Any], list[Item]]:
    """The plain data, and the large tensors."""
    entries, large = {}, []
    for item in items:
        if not (isinstance(item.slot, TrainedSlot) and item.slot.is_external):
            continue
        leaves, rebuild = internals.flatten(
            described(dict(managed.shown_state.get(item.tensor) or {}))
        )
        gaps = {}
        for at, leaf in enumerate(leaves):
            if external_state.stash_behind(item.slot, leaf) and leaf.dtype in STORED_TYPES:
                gaps[at], leaves[at] = f"optimizer/{item.name}/{at}", None
                large.append(Item(gaps[at], leaf, None, is_state=True))
        entries[item.name] = {"entry": rebuild(leaves), "gaps": gaps}
    client = managed.client
    attributes = {name: getattr(client, name) for name in sorted(managed.noted_attributes)}
    return {"entries": entries, "attributes": attributes}, large


class Restorer:
    """Making one reads all that it will load, and changes nothing."""

    def __init__(self, saved: Saved, state: dict[str, Any]) -> None:
        self._attributes = dict(state["attributes"])
        self._entries: dict[str, dict[str, Any]] = {}
        for name, own in state["entries"].items():
            leaves, rebuild = internals.flatten(own["entry"])
            for at, stored in own["gaps"].items():
                leaves[at] = _verified(saved.tensor(stored))
            self._entries[name] = dict(revived(rebuild(leaves)))

    def apply(self, managed: ManagedModel, items: list[Item]) -> None:
        for item in items:
            if isinstance(item.slot, TrainedSlot) and item.slot.is_external:
                entry = external_state.adopt(item.slot, self._entries.get(item.name, {}))
                optimizer_state.set_entry(managed.shown_state, item.tensor, entry)
        if (client := managed.client) is not None:
            vars(client).update(self._attributes)
            managed.noted_attributes.update(self._attributes)


def _verified(lazy: Tensor) -> Tensor:
    torch.clone(lazy)
    return lazy
