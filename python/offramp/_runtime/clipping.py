"""Clipping by the global norm. It is a factor that the update applies, so it moves no gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

from offramp._params.gradient import Gradient, sum_of_squares
from offramp._ranks.group import Request
from offramp._runtime import agreement
from offramp._runtime.growth import train_newcomers
from offramp._runtime.managed import ManagedModel

#: What `clip_grad_norm_` adds to the norm that it divides by.
EPSILON = 1e-6


class Measured(NamedTuple):
    #: Of the gradients as the engine holds them.
    stored: agreement.Norm
    #: As the script sees them.
    norm: float
    #: The same, but for the engine's own clipping.
    unclipped: float

    def clip_to(self, max_norm: float) -> float:
        """The further factor for that limit."""
        return min(max_norm / (self.norm + EPSILON), 1.0)


def measure(managed: ManagedModel) -> Measured:
    """The ranks have met, and have flushed their edits."""
    stored = agreement.global_norm(managed.connection, managed.trained)
    # An overflow leaves NaN wherever two infinities meet, and the true norm is large.
    if stored.culprit is not None and managed.config.loss_scale is not None:
        return Measured(stored, math.inf, math.inf)
    present = [slot.gradient for slot in managed.trained if slot.gradient.is_present]

    def norm(factor_of: Callable[[Gradient], float]) -> float:
        if len(factors := set(map(factor_of, present))) > 1:
            return math.sqrt(sum_of_squares(present, factor_of))
        unscaled = math.sqrt(stored.sum_of_squares) / managed.backward.loss_scale
        return unscaled * abs(max(factors, default=1.0))

    return Measured(stored, norm(lambda one: one.factor), norm(lambda one: one.script_factor))


def clip_gradients(managed: ManagedModel, max_norm: float) -> float:
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    managed.backward.conclude()
    train_newcomers(managed)
    for slot in managed.trained:
        slot.gradient.reconcile()
    managed.connection.meet(Request.CLIPPING)
    managed.flush_edits(keeps_factors=True)
    if (measured := measure(managed)).stored.culprit is None:
        factor = measured.clip_to(max_norm)
        for slot in managed.trained:
            if slot.gradient.is_present:
                slot.gradient.scale_by(factor, is_by_script=False)
    managed.is_clipped_by_script |= max_norm < math.inf
    return measured.norm


def factor_of_step(managed: ManagedModel, measured: Measured) -> float:
    """Beyond each gradient's own. The script's limit takes the place of a config's default."""
    config = managed.config
    gives_way = config.clips_by_default and managed.is_clipped_by_script
    if gives_way or not config.gradient_clipping:
        return 1.0
    return measured.clip_to(config.gradient_clipping)
