"""Clipping by the global norm. It is a factor that the update applies, so it moves no gradient."""

import math
from typing import NamedTuple

from torch import Tensor

from offramp._ranks.group import Request
from offramp._runtime import agreement
from offramp._runtime.growth import train_newcomers
from offramp._runtime.managed import ManagedModel, manager_of

#: What `clip_grad_norm_` adds to the norm that it divides by.
_EPSILON = 1e-6


class Measured(NamedTuple):
    #: Of the gradients as the engine holds them.
    stored: agreement.Norm
    #: The factor that the script's clipping has given them so far.
    clip: float
    #: As the script sees them.
    norm: float

    def clip_to(self, max_norm: float) -> float:
        """The further factor for that limit."""
        return min(max_norm / (self.norm + _EPSILON), 1.0)


def flush_keeping_clip(managed: ManagedModel) -> float:
    """Returns the clip factor that all gradients share, after applying any that they do not."""
    clips = {slot.gradient.clip for slot in managed.trained if slot.gradient.is_present}
    managed.flush_edits(keeps_clip=len(clips) == 1)
    return clips.pop() if len(clips) == 1 else 1.0


def measure(managed: ManagedModel, clip: float) -> Measured:
    stored = agreement.global_norm(managed.connection, managed.trained)
    norm = math.sqrt(stored.sum_of_squares) / managed.backward.loss_scale * clip
    # An overflow leaves NaN wherever two infinities meet, and the true norm is large.
    has_overflowed = stored.culprit is not None and managed.config.loss_scale is not None
    return Measured(stored, clip, math.inf if has_overflowed else norm)


def clip_gradients(managed: ManagedModel, max_norm: float) -> float:
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    managed.backward.conclude()
    train_newcomers(managed)
    for slot in managed.trained:
        slot.gradient.reconcile()
    managed.connection.meet(Request.CLIPPING)
    measured = measure(managed, flush_keeping_clip(managed))
    if measured.stored.culprit is None:
        factor = measured.clip_to(max_norm)
        for slot in managed.trained:
            if slot.gradient.is_present:
                slot.gradient.clip_by(factor)
    managed.is_clipped_by_script |= max_norm < math.inf
    return measured.norm


def note_clipping(parameters: list[Tensor], max_norm: float) -> None:
    """Hears of PyTorch's own function. Scripts call it with no limit, to learn the norm."""
    for managed in set(map(manager_of, parameters)) if max_norm < math.inf else ():
        if managed is not None:
            managed.is_clipped_by_script = True


def factor_of_step(managed: ManagedModel, measured: Measured) -> float:
    """The script's own limit takes the place of a config's default."""
    config = managed.config
    gives_way = config.clips_by_default and managed.is_clipped_by_script
    if gives_way or not config.gradient_clipping:
        return measured.clip
    return measured.clip * measured.clip_to(config.gradient_clipping)
