"""What training keeps outside the engine, as one value that checkpoints and jobs store."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from offramp._base.heap import weakly
from offramp._base.rules import Rule


class Window:
    """Where the micro-batches stand in their accumulation window."""

    def __init__(self, length: int) -> None:
        self.length = length
        #: A count of micro-steps at which a window began. A run may be resumed with another length.
        self._origin = 0
        #: Whether the next step ends the window, if the script says so itself.
        self.ends_by_hand: bool | None = None
        #: Whether it has said no since the last step, so that every gradient so far belongs to it.
        self.is_held_open = False

    def end_by_hand(self, ends: bool | None) -> None:
        self.ends_by_hand = ends
        self.is_held_open = ends is not None and (self.is_held_open or not ends)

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


class HasClient:
    """Refers to the script's own optimizer without keeping it alive."""

    def __init__(self, client: Optimizer | None) -> None:
        self._client = weakly(client)

    @property
    def client(self) -> Optimizer | None:
        """It has the groups and the `state`, and schedulers watch it."""
        return self._client()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [] if (client := self.client) is None else client.param_groups


class TrainingState(HasClient):
    """The script's optimizer keeps this alive, so it holds neither that nor its scheduler."""

    def __init__(
        self,
        module: nn.Module,
        window: Window,
        rule: Rule,
        scheduler: Any,
        client: Optimizer | None,
    ) -> None:
        super().__init__(client)
        #: `engine.module`, which a script may wrap after `initialize`.
        self.module, self.window, self.rule = module, window, rule
        self._scheduler = weakly(scheduler)
        #: The engine's, which must outlive their place in the model and in the groups.
        self.parameters: list[Tensor] = []
        self.global_steps = self.micro_steps = self.skipped_steps = 0
        #: What the script has added to the config's batch size, and the samples of that so far.
        self.batch_growth = self.added_samples = 0
        #: The change to the modules that has ended turns for good. A resumed job that looked again
        #: would add a tied embedding's gradients in another order meanwhile.
        self.end_of_turns: str | None = None
        #: Of the last step.
        self.norm: float | None = None
        self.overflow = False
        #: Whether the last `engine.step()` updated the weights.
        self.step_applied = False
        #: Set while the optimizer's step is one that `engine.step()` asked for.
        self.window_end: WindowEnd | None = None

    @property
    def scheduler(self) -> Any:
        return self._scheduler()

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self._scheduler = weakly(scheduler)

    def samples(self, batch_size: int) -> int:
        """Of all steps so far, given the present batch size."""
        return self.global_steps * (batch_size - self.batch_growth) + self.added_samples

    def count_step(self, norm: float, is_skipped: bool) -> None:
        self.norm, self.overflow = norm, is_skipped
        self.window.is_held_open = self.window.ends_by_hand is False
        self.global_steps += 1
        self.added_samples += self.batch_growth
        self.skipped_steps += is_skipped
        if (end := self.window_end) is not None:
            self.micro_steps, self.step_applied = end.micro_steps, not is_skipped
            if self.step_applied and end.scheduler_arguments is not None:
                self.scheduler.step(**end.scheduler_arguments)
