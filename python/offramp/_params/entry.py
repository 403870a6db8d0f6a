"""The ordinary tensor that `state_dict()` has handed out for streamed weights.

Its holder writes unseen. So while it `has_newest` values, reads come from it and not from a block.
"""

import torch
from torch import Tensor

from offramp._base.tensors import same_bits
from offramp._gate.aliases import Alias, ArenaAlias
from offramp._params.stored import StoredWeights
from offramp._params.written import Written


class LiveEntry:
    """The engine's own memory, where a write lands in the stored weights."""

    def __init__(self, alias: ArenaAlias, stored: StoredWeights) -> None:
        self.alias, self._stored = alias, stored
        #: False once nobody has been seen to hold it any more.
        self.has_newest = True

    def read(self) -> Tensor:
        self._stored.native.wait_weights(self._stored.index)
        return self.alias.flat.to(self._stored.device, copy=True)

    def may_be_written(self, compare: bool) -> bool:
        """Tells the engine of any write."""
        alias, was_held = self.alias, self.has_newest
        self.has_newest = is_held = alias.is_held()
        is_written = (compare or not is_held or alias.has_new_version()) and alias.report(
            self._stored.native, self._stored.index, False
        )
        # A holder that has gone may have written through `.data`, which nothing records.
        return is_written or (was_held and not is_held)


class CopiedEntry:
    """A copy, for weights that are on disk or on several ranks."""

    def __init__(self, alias: Alias, written: Written, has_newest: bool = False) -> None:
        self.alias, self._written = alias, written
        #: False from a change to the weights until `refresh`.
        self.has_newest = has_newest

    def refresh(self, values: Tensor | None = None) -> None:
        flat = self.alias.flat
        self._written.copy_newest(flat) if values is None else flat.copy_(values)
        self.alias.take_write()
        self.has_newest = True

    def is_written(self, compare: bool) -> bool:
        # Only a comparison shows a write through `.data`; it is too slow to make at every read.
        return self.alias.take_write() or (
            (compare or not self.alias.is_held())
            and self.has_newest
            and not same_bits(self._written.newest(), self.alias.flat)
        )

    def read(self, device: torch.device) -> Tensor:
        return self.alias.flat.to(device)
