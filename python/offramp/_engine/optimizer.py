"""The optimizer that `initialize` returns: PyTorch's interface to the engine's step."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base import torch_internals as internals
from offramp._base.interrupts import uninterrupted
from offramp._base.rules import ADAGRAD, ADAM, Rule
from offramp._checkpoint.job import JobClient
from offramp._optim.optimizer import HostOptimizer
from offramp._optim.saved_state import match_saved_state, pack_groups, restore_groups
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState
from offramp._runtime.step import Step

_REDIRECTED = ("step", "zero_grad", "state_dict", "load_state_dict")


def check_client(client: object) -> Rule:
    """The rule that `client` follows. Refuses one whose update the engine would not reproduce."""
    by_step = {
        inspect.unwrap(torch.optim.Adam.step): ADAM,
        inspect.unwrap(torch.optim.AdamW.step): ADAM,
        inspect.unwrap(torch.optim.Adagrad.step): ADAGRAD,
    }
    if isinstance(client, HostOptimizer):
        by_step[inspect.unwrap(HostOptimizer.step)] = client.rule
    if not isinstance(client, Optimizer) or inspect.unwrap(type(client).step) not in by_step:
        raise ValueError(
            f"Offramp does not implement the optimizer {type(client).__name__}. Use Adam, AdamW "
            "or Adagrad, from torch.optim or offramp.optim, or offramp.optim.Lion"
        )
    rule = by_step[inspect.unwrap(type(client).step)]
    for group in client.param_groups:
        rule.read_group(group)
    return rule


class _State(Mapping[Tensor, dict[str, Tensor]]):
    """`optimizer.state`. Each look-up copies the parameter's state out of the engine."""

    def __init__(self, managed: ManagedModel) -> None:
        self._managed = managed

    def __contains__(self, parameter: object) -> bool:
        return isinstance(parameter, Tensor) and self._steps(parameter) > 0

    def __getitem__(self, parameter: Tensor) -> dict[str, Tensor]:
        slot, steps = self._managed.trained_slot(parameter), self._steps(parameter)
        if slot is None or steps == 0:
            return {}
        fields = dict(self._managed.rule.moments)
        if parameter.dtype != torch.float32:
            fields["master"] = "master"
        step = torch.tensor(steps, dtype=torch.float32, device="cpu")
        return {"step": step} | {name: slot.read_state(field) for name, field in fields.items()}

    def __iter__(self) -> Iterator[Tensor]:
        return (slot.parameter for slot in self._managed.trained if slot.parameter in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))

    def _steps(self, parameter: Tensor) -> int:
        slot = self._managed.trained_slot(parameter)
        return self._managed.connection.native.step_count(slot.index) if slot else 0


class EngineOptimizer(Optimizer):
    """Shares its groups with `client`, whose methods now lead here, so either can be used."""

    def __init__(
        self,
        managed: ManagedModel,
        training: TrainingState,
        job: JobClient | None,
        client: Optimizer,
        client_state: dict[str, Any] | None,
    ) -> None:
        self._managed, self.optimizer, self.rule = managed, client, managed.rule
        self._training, self._job = training, job
        self.__setstate__(
            {
                "defaults": client.defaults,
                "state": _State(managed),
                "param_groups": client.param_groups,
            }
        )
        internals.share_step_hooks(client, self)
        if client_state is not None:
            self.load_state_dict(client_state)
        client.state = self.state
        managed.on_destroy.append(lambda: setattr(client, "state", defaultdict(dict)))
        for name in _REDIRECTED:
            self._redirect(name)

    @property
    def loss_scale(self) -> float:
        """The fp16 loss scale of the next backward; 1 otherwise."""
        return self._managed.backward.loss_scale

    cur_scale = loss_scale

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped for a non-finite gradient."""
        return self._training.overflow

    def backward(
        self, loss: Tensor, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """The same as `engine.backward`."""
        backward, steps = self._managed.backward, self._managed.backward.accumulation_steps
        share = loss if steps == 1 else loss / steps
        backward.run(share, retain_graph=retain_graph or create_graph, create_graph=create_graph)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps on the gradients so far and consumes them. The scheduler is left alone."""
        with torch.enable_grad():
            loss = closure() if closure else None
        internals.mark_stepped(self)
        internals.mark_stepped(self.optimizer)
        step = Step(self._managed, self._training)
        if step.has_gradients:
            with uninterrupted(), step.taking():
                if self._job is not None:
                    self._job.stage_step(step.will_be_skipped)
        step.refresh_aliases()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, except micro-batches that `engine.step()` has counted."""
        self._managed.zero_grad(self._parameters(), set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state in PyTorch's format, with 16-bit weights' masters."""
        state = {key: self.state[p] for key, p in enumerate(self._parameters()) if p in self.state}
        return {"state": state, "param_groups": pack_groups(self.param_groups)}

    def __getstate__(self) -> NoReturn:
        raise TypeError("the engine's optimizer cannot be copied or pickled; use its state_dict()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` gave, here or in PyTorch. Masters set the weights."""
        native, rule = self._managed.connection.native, self.rule
        saved = match_saved_state(rule, self.param_groups, state_dict)
        restore_groups(self.param_groups, state_dict)
        fresh = torch.tensor(rule.fresh_moment(self.defaults), dtype=torch.float32, device="cpu")
        for slot in self._managed.trained:
            state = saved.get(id(slot.parameter), {})
            native.set_step_count(slot.index, int(state.get("step", 0)))
            for name, field in rule.moments.items():
                slot.write_state(field, state.get(name, fresh.expand(slot.parameter.shape)))
            if "master" in state:
                self._managed.write_master(slot, state["master"])

    def _parameters(self) -> Iterable[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _redirect(self, name: str) -> None:
        def redirected(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(self, name)(*args, **kwargs)

        internals.mark_scheduler_aware(redirected)
        attributes = vars(self.optimizer)
        earlier = attributes.get(name)
        attributes[name] = MethodType(redirected, self.optimizer)
        self._managed.on_destroy.append(
            lambda: attributes.update({name: earlier}) if earlier else attributes.pop(name)
        )
