"""What the script has written to streamed weights, until the engines have it.

note      a write through the gate, a raw pointer or an entry    any -> WRITTEN
commit    a write to another weight, a step, a save, or a        WRITTEN -> STORED, or PRIVATE
          read of `state_dict()` or of the optimizer's state
publish   the ranks merge their writes                           any -> STORED
"""

from enum import Enum, auto

import torch
from torch import Tensor

from offramp._base import card
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import outside_inference, same_bits
from offramp._params.stored import StoredWeights


class Newest(Enum):
    STORED = auto()
    #: In a copy, which may be on the device, and which the engine has not heard of.
    WRITTEN = auto()
    #: In a copy on the CPU until the ranks agree on it. If each stored its own at once,
    #: `p.mul_(2)` on all would be applied to the weights that they share several times.
    PRIVATE = auto()


class Written:
    def __init__(self, stored: StoredWeights, memory: HostMemory) -> None:
        self._stored, self._memory, self.stage = stored, memory, Newest.STORED
        #: None if the newest values are STORED.
        self.flat: Tensor | None = None
        self._stream: torch.cuda.Stream | None = None

    def note(self, flat: Tensor) -> None:
        self.stage, self.flat, self._stream = Newest.WRITTEN, flat, card.stream_of(flat.device)

    def newest(self) -> Tensor:
        """The written values wherever they are, or else the stored ones on the device."""
        if self.flat is None:
            return self._stored.fetch()
        if self.flat.is_cuda and card.use_here(self.flat, self._stream):
            card.follow(self._stream)
        return self.flat

    def copy_newest(self, flat: Tensor) -> None:
        if self.flat is None and flat.device == self._stored.device:
            self._stored.fetch(flat)
        else:
            flat.copy_(self.newest())

    def commit(self) -> bool:
        """Returns whether the stored weights have changed."""
        if self.stage is not Newest.WRITTEN:
            return False
        flat = outside_inference(self.newest().cpu)
        if is_alone := self._stored.ranks.size == 1:
            self._stored.store(flat)
        if is_alone or same_bits(self._stored.fetch(), flat):
            self.forget()
        else:
            self.stage, self.flat = Newest.PRIVATE, self._memory.copy(flat)
        return is_alone

    def publish(self, writers: list[int], name: str) -> Tensor | None:
        """Makes these ranks' writes everyone's, and drops the others'. All ranks must be idle.
        Returns the new values, if there are writers."""
        merged = self._stored.merge(self.flat, writers, name) if writers else None
        self.forget()
        if merged is not None:
            self._stored.store(merged)
        return merged

    def overlay(self, masters: Tensor) -> None:
        if self.flat is not None:
            masters.copy_(torch.where(self.flat == self._stored.fetch().cpu(), masters, self.flat))

    def forget(self) -> None:
        self.stage, self.flat = Newest.STORED, None
