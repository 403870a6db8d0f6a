"""DeepSpeed's five learning-rate schedulers, with its signatures and its rates.

Each constructor sets the rate for the first update, and `step()` sets the next one. Arguments that
are rates or momenta may be lists with one value for each parameter group.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from offramp import _native

__all__ = [
    "LRRangeTest",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "build_scheduler",
]

PerGroup = float | Sequence[float]

_NOT_STARTED = -1


def _number(key: str, value: Any) -> float:
    minimum = _native.scheduler_minimum(key)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not minimum <= float(value) < math.inf:
        raise ValueError(f"{key} must be a finite number of at least {minimum}, not {value!r}")
    return float(value)


def _total_steps(value: float) -> float:
    return value if value == math.inf else _number("total_num_steps", value)


class _Scheduler(ABC):
    """A rate for each group as a function of `last_batch_iteration`, the only state."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = int(_number("last_batch_iteration", last_batch_iteration))
        self._last_lr = self._own_rates = self._group_rates()

    @abstractmethod
    def get_lr(self) -> list[float]:
        """The rate of each group at the current iteration."""

    def get_last_lr(self) -> list[float]:
        """The rates that were last put in force."""
        return self._last_lr

    def step(
        self, last_batch_iteration: int | None = None, *, batch_iteration: int | None = None
    ) -> None:
        """Move on by one iteration, or to the given one (DeepSpeed has both names for it)."""
        target = batch_iteration if last_batch_iteration is None else last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if target is None else target
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        """Return to a saved position, and put its rates in force."""
        self.step(sd["last_batch_iteration"])

    def _start(self) -> None:
        if self.last_batch_iteration == _NOT_STARTED:
            self._apply()

    def _apply(self) -> None:
        rates, groups = self.get_lr(), self.optimizer.param_groups
        self._last_lr = rates + [self._follow(rates, group) for group in groups[len(rates) :]]
        for group, rate in zip(groups, self._last_lr, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _follow(self, rates: list[float], added: dict[str, Any]) -> float:
        """A group that was added later follows the fastest, in proportion to their own rates."""
        own, most = added.setdefault("initial_lr", float(added["lr"])), max(self._own_rates)
        if own and not most:
            raise ValueError(
                f"a group with the rate {own} cannot follow a schedule that was made for an "
                "optimizer with the rate 0. Give the optimizer the schedule's highest rate"
            )
        return rates[self._own_rates.index(most)] * (float(own) / most if most else 1)

    def _group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _per_group(self, key: str, value: PerGroup) -> list[float]:
        groups = len(self.optimizer.param_groups)
        values = value if isinstance(value, list | tuple) else [value] * groups
        if len(values) != groups:
            raise ValueError(f"{key} has {len(values)} values for {groups} parameter groups")
        return [_number(key, item) for item in values]


class _Warmup(_Scheduler):
    def __init__(
        self, optimizer: Optimizer, num_steps: int, warmup_type: str, last_batch_iteration: int
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if warmup_type not in ("log", "linear"):
            raise ValueError(f"warmup_type must be 'log' or 'linear', not {warmup_type!r}")
        self.warmup_type = warmup_type
        # A logarithmic ramp over fewer steps would divide by zero.
        self.warmup_num_steps = max(2, int(_number("warmup_num_steps", num_steps)))

    def _ramp(self) -> float:
        """How much of the warm-up is done, from 0 to 1."""
        done = max(0, self.last_batch_iteration)
        if done >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return done / self.warmup_num_steps
        return math.log(done + 1, self.warmup_num_steps)


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's) and stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        peak = self._group_rates() if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = self._per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._per_group("warmup_max_lr", peak)
        self._start()

    def get_lr(self) -> list[float]:
        return _between(self.min_lrs, self.max_lrs, self._height())

    def _height(self) -> float:
        return self._ramp()


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: float,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _total_steps(total_num_steps)
        super().__init__(
            optimizer,
            warmup_min_lr,
            warmup_max_lr,
            warmup_num_steps,
            warmup_type,
            last_batch_iteration,
        )

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps or self.total_num_steps == math.inf:
            return self._ramp()
        steps_left = max(0, self.total_num_steps - self.last_batch_iteration)
        return steps_left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Warms up to the optimizer's rate, then follows a cosine down to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: float,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = _total_steps(total_num_steps)
        self.warmup_min_ratio = _number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = _number("cos_min_ratio", cos_min_ratio)
        self.org_lrs = self._group_rates()
        self._start()

    def get_lr(self) -> list[float]:
        return [rate * self.get_lr_ratio() for rate in self.org_lrs]

    def get_lr_ratio(self) -> float:
        """The current rate as a fraction of the optimizer's original one."""
        if self.last_batch_iteration < 0:
            return 0.0
        past_warmup = self.last_batch_iteration + 1 - self.warmup_num_steps
        if past_warmup <= 0:
            floor, height = self.warmup_min_ratio, self._ramp()
        else:
            progress = min(1, past_warmup / max(1, self.total_num_steps - self.warmup_num_steps))
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return floor + (1 - floor) * height


class LRRangeTest(_Scheduler):
    """Raises the rate without end, to find the largest one that trains."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lr = self._per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _number("lr_range_test_step_size", lr_range_test_step_size)
        self.step_rate = _number("lr_range_test_step_rate", lr_range_test_step_rate)
        self.staircase = lr_range_test_staircase
        self._start()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * (1 + growth) for rate in self.min_lr]


class OneCycle(_Scheduler):
    """Takes the rate up and down once while momentum does the opposite, then decays."""

    # DeepSpeed overwrites the optimizer's second beta with this whenever it cycles the first.
    _SECOND_BETA = 0.99

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.min_lrs = self._per_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._per_group("cycle_max_lr", cycle_max_lr)
        self.first_step_size = _number("cycle_first_step_size", cycle_first_step_size)
        self.second_step_size = _number("cycle_second_step_size", cycle_second_step_size)
        self.total_size = self.first_step_size + self.second_step_size
        self.first_stair_count = _number("cycle_first_stair_count", cycle_first_stair_count)
        self.second_stair_count = _number("cycle_second_stair_count", cycle_second_stair_count)
        self.decay_step_size = _number("decay_step_size", decay_step_size)
        self.decay_lr_rate = _number("decay_lr_rate", decay_lr_rate)
        self.decay_mom_rate = _number("decay_mom_rate", decay_mom_rate)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self._min_momenta = self._per_group("cycle_min_mom", cycle_min_mom)
        self._max_momenta = self._per_group("cycle_max_mom", cycle_max_mom)
        self._start()

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self.total_size:
            return _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / self._decay(self.decay_lr_rate) for rate in self.min_lrs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """The betas of each group at the current iteration, or None if they do not cycle."""
        if not self.cycle_momentum:
            return None
        if self.last_batch_iteration == _NOT_STARTED:
            # DeepSpeed takes the first update at the bottom of the momentum range.
            momenta = self._min_momenta
        elif self.last_batch_iteration < self.total_size:
            momenta = _between(self._max_momenta, self._min_momenta, self._height())
        else:
            momenta = [top * self._decay(self.decay_mom_rate) for top in self._max_momenta]
        return [(momentum, self._SECOND_BETA) for momentum in momenta]

    def _apply(self) -> None:
        super()._apply()
        if momenta := self.get_mom():
            for at, group in enumerate(self.optimizer.param_groups):
                group["betas"] = momenta[at if at < len(momenta) else 0]

    def _height(self) -> float:
        position = (self.last_batch_iteration + 1) % self.total_size
        if position <= self.first_step_size:
            steps, length, stairs = position, self.first_step_size, self.first_stair_count
        else:
            steps = self.total_size - position
            length, stairs = self.second_step_size, self.second_stair_count
        return steps * stairs // length / stairs if stairs else steps / length

    def _decay(self, rate: float) -> float:
        steps_past_cycle = self.last_batch_iteration + 1 - self.total_size
        return 1 + rate * steps_past_cycle / self.decay_step_size if self.decay_step_size else 1


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


_SCHEDULERS = {
    scheduler.__name__: scheduler
    for scheduler in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)
}


def build_scheduler(name: str, params: dict[str, Any], optimizer: Optimizer) -> Any:
    """Build the scheduler of a config: one of the five here, or one of PyTorch's.

    Without `total_num_steps`, the rate holds after the warm-up. Bad input raises `ValueError`.
    """
    torch_class = getattr(lr_scheduler, name, None)
    is_torch = isinstance(torch_class, type) and issubclass(torch_class, lr_scheduler.LRScheduler)
    scheduler = torch_class if is_torch else _SCHEDULERS.get(name)
    if scheduler is None:
        raise ValueError(
            f"scheduler.type: {name!r} is not one of {', '.join(_SCHEDULERS)} "
            "or a class of torch.optim.lr_scheduler"
        )
    if scheduler in (WarmupDecayLR, WarmupCosineLR):
        params = {"total_num_steps": math.inf, **params}
    _check_arguments(scheduler, params)
    try:
        return scheduler(optimizer=optimizer, **params)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"scheduler.params: {name} does not accept {params}: {error}") from error


def _check_arguments(scheduler: type, params: dict[str, Any]) -> None:
    name = scheduler.__name__
    accepted = dict(inspect.signature(scheduler).parameters)
    accepted.pop("optimizer", None)
    for key, value in params.items():
        if key not in accepted:
            raise ValueError(f"scheduler.params.{key}: {name} takes only {', '.join(accepted)}")
        # PyTorch's schedulers would trip over a wrong type only at some later step.
        wants_number = accepted[key].annotation in (int, float, "int", "float")
        if wants_number and not isinstance(value, Real):
            raise ValueError(f"scheduler.params.{key}: expected a number, found {value!r}")
    for key, parameter in accepted.items():
        if parameter.default is parameter.empty and key not in params:
            raise ValueError(f"scheduler.params.{key}: {name} needs this key")
