"""One managed parameter: its weights and, if it is trained, its gradient and optimizer state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offramp._base.tensors import Layout, span
from offramp._params.connection import Connection
from offramp._params.gradient import Gradient
from offramp._params.weights import Weights
from offramp._ranks.group import Request

STATE_REQUESTS = {
    "master": Request.MASTER,
    "exp_avg": Request.EXP_AVG,
    "exp_avg_sq": Request.EXP_AVG_SQ,
}


@dataclass(eq=False)
class Slot:
    connection: Connection
    index: int
    name: str
    parameter: Tensor
    layout: Layout
    weights: Weights


@dataclass(eq=False)
class TrainedSlot(Slot):
    gradient: Gradient

    def read_state(self, field: str) -> Tensor:
        """A copy of "master", "exp_avg" or "exp_avg_sq", on the CPU."""
        self.connection.ranks.meet(STATE_REQUESTS[field], self.index)
        whole = self.gather_state(field)
        if field == "master":
            self.weights.overlay_writes(whole)
        return self.layout.shaped(whole)

    def gather_state(self, field: str) -> Tensor:
        native, ranks = self.connection.native, self.connection.ranks
        native.wait_weights(self.index)
        self.weights.commit()
        shard = torch.empty(
            ranks.shard_length(self.layout.elements), dtype=torch.float32, device="cpu"
        )
        native.read(self.index, field, span(shard))
        return ranks.gather(shard, self.layout.elements)

    def write_state(self, field: str, values: Tensor) -> None:
        """Sets this rank's shard. For masters, see `ManagedModel.write_master`."""
        if values.shape != self.layout.shape:
            raise ValueError(
                f"'{self.name}' has shape {tuple(self.layout.shape)}, not {tuple(values.shape)}"
            )
        shard = self.layout.copy(values, "cpu", torch.float32)[
            self.connection.ranks.shard(self.layout.elements)
        ]
        self.connection.native.wait_weights(self.index)
        self.connection.native.write(self.index, field, span(shard))
