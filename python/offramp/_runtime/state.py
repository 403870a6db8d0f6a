"""What training keeps outside the engine, as one value that checkpoints and jobs store."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from offramp._base.rules import Rule


class Window:
    """Where the micro-batches stand in their accumulation window."""

    def __init__(self, length: int) -> None:
        self.length = length
        #: A count of micro-steps at which a window began. A run may be resumed with another length.
        self._origin = 0

    def position(self, micro_steps: int) -> int:
        """How many of them the open window has."""
        return (micro_steps - self._origin) % self.length

    def resume(self, micro_steps: int, position: int) -> None:
        self._origin = micro_steps - min(position, self.length - 1)


class WindowEnd(NamedTuple):
    """What `engine.step()` does beyond `optimizer.step()`."""

    micro_steps: int
    #: None leaves the scheduler to the script.
    scheduler_arguments: dict[str, Any] | None


@dataclass(eq=False)
class TrainingState:
    #: `engine.module`, which a script may wrap after `initialize`.
    module: nn.Module
    window: Window
    rule: Rule
    scheduler: Any
    #: The script's own optimizer, which schedulers watch, and the engine's, which has the groups.
    client: Optimizer | None
    optimizer: Optimizer | None = None
    global_steps: int = 0
    micro_steps: int = 0
    skipped_steps: int = 0
    #: Of the last step.
    norm: float | None = None
    overflow: bool = False
    #: Whether the last `engine.step()` updated the weights.
    step_applied: bool = False
    #: Set while the optimizer's step is one that `engine.step()` asked for.
    window_end: WindowEnd | None = None

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [] if self.optimizer is None else self.optimizer.param_groups

    def count_step(self, norm: float, is_skipped: bool) -> None:
        self.norm, self.overflow = norm, is_skipped
        self.global_steps += 1
        self.skipped_steps += is_skipped
        if (end := self.window_end) is not None:
            self.micro_steps, self.step_applied = end.micro_steps, not is_skipped
            if self.step_applied and end.scheduler_arguments is not None:
                self.scheduler.step(**end.scheduler_arguments)
