"""One managed parameter: its weights and, if it is trained, its gradient and optimizer state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offramp._base.tensors import Layout
from offramp._gate.followers import Assigned
from offramp._gate.lazy import LazyTensor
from offramp._params.arrival import Arrivals
from offramp._params.connection import Connection
from offramp._params.gradient import Gradient
from offramp._params.moment import Moment
from offramp._params.sharded import Sharded
from offramp._params.weights import Weights


@dataclass(eq=False)
class Slot:
    connection: Connection
    index: int
    name: str
    layout: Layout
    weights: Weights

    @property
    def parameter(self) -> Tensor:
        return self.weights.parameter


@dataclass(eq=False)
class TrainedSlot(Slot):
    gradient: Gradient
    master: Sharded
    #: By their names in `optimizer.state`.
    moments: dict[str, Moment]
    #: Whether the script's own optimizer steps it. It then has `stashes`, and no `moments`.
    is_external: bool = False
    stashes: list[Moment] = field(default_factory=list)
    #: The step count in `optimizer.state` as it was last seen; None if that has no entry.
    shown_steps: int | None = None

    def __post_init__(self) -> None:
        self.arrivals = Arrivals(self.gradient)

    def release_gradient(self, keep: bool) -> Tensor | None:
        self.arrivals.close()
        return self.gradient.release(keep)

    @property
    def state_tensors(self) -> list[Moment]:
        return self.stashes or list(self.moments.values())

    def read_master(self) -> Tensor:
        """A copy on the CPU."""
        self.connection.native.wait_weights(self.index)
        self.weights.commit()
        self.weights.overlay_writes(whole := self.master.read())
        return self.layout.shaped(whole)

    def read_moment(self, name: str) -> Tensor:
        """A copy on the CPU."""
        self.moments[name].collect_raw_write()
        return self.layout.shaped(self.moments[name].stored.read())

    def check_assigned(self) -> bool:
        """Returns whether the script has assigned any tensor that this follows."""
        found = [moment.assigned for moment in self.moments.values()]
        found += self.weights.assigned, self.gradient.assigned
        for assigned in filter(None, found):
            assigned.check()
        return any(found)

    def take_assigned(self) -> dict[Assigned, LazyTensor]:
        """For an update, which in PyTorch would change them: each with what it must now show."""
        parameter, taken = self.parameter, {}
        if self.weights.assigned is not None and isinstance(parameter, LazyTensor):
            taken[self.weights.assigned], self.weights.assigned = parameter, None
        for moment in self.moments.values():
            if moment.assigned is not None:
                taken[moment.assigned], moment.assigned = moment.tensor(), None
        return taken

    def write_master(self, values: Tensor) -> None:
        """Only inside `ManagedModel.rewriting`."""
        self.master.overwrite(self.layout.copy(values, "cpu", torch.float32))
        self.master.flush()
