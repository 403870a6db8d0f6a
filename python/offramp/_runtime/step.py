"""One optimizer step. All that can be refused comes first, so that a step is whole or not begun."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offramp import _native
from offramp._base.log import logger, warn
from offramp._base.tensors import current_stream
from offramp._gate.lazy import Source
from offramp._ranks.group import Request
from offramp._runtime import agreement
from offramp._runtime.managed import ManagedModel, refresh_aliases
from offramp._runtime.state import TrainingState


class Step:
    """Making one brings the engine up to date with the user's edits, and agrees on the norm."""

    def __init__(self, managed: ManagedModel, state: TrainingState) -> None:
        self._managed, self._state, connection = managed, state, managed.connection
        managed.backward.conclude()
        managed.check_members()
        self._groups, self._group_of = self._read_groups(state.groups)
        for slot in managed.trained:
            slot.gradient.reconcile()
        managed.prepare_for_change([slot for slot in managed.trained if slot.gradient.is_present])
        connection.ranks.meet(Request.STEP)
        agreement.publish_writes(connection, managed.slots)
        self._norm = agreement.global_norm(connection, managed.trained)
        # Only now: a rank that waited at the meeting may have been given others' gradients.
        self._updated = [slot for slot in managed.trained if slot.gradient.is_present]
        self._exposed = [slot for slot in managed.slots if slot.weights.is_exposed()]
        connection.native.set_weights_inherited(bool(self._exposed))
        if not self._updated:
            warn(
                "step() found no gradients, so nothing changed. The usual cause is a zero_grad() "
                "between backward and step: call it before backward, or not at all"
            )

    @property
    def has_gradients(self) -> bool:
        return bool(self._updated)

    @property
    def will_be_skipped(self) -> bool:
        return self._norm.culprit is not None

    @contextmanager
    def taking(self) -> Iterator[None]:
        """The block is the last thing that may refuse the step, which is taken as it ends."""
        try:
            copies = [slot.gradient.copy_if_kept() for slot in self._updated]
            yield
        except BaseException:
            for slot in self._updated:
                slot.gradient.show_placeholder()
            raise
        self._take(copies)

    def refresh_aliases(self) -> None:
        """Waits for the update, if tensors outside the gate have to show it."""
        if self._exposed:
            self._managed.note_exposure(self._exposed[0].name)
        refresh_aliases(self._exposed)

    def _take(self, copies: list[Source | None]) -> None:
        """Starts the update, consumes the gradients, and counts the step."""
        managed, connection, updated = self._managed, self._managed.connection, self._updated
        connection.epoch += 1
        if not self.will_be_skipped:
            for slot in updated:
                slot.weights.invalidate()
        try:
            stream = current_stream(connection.device)
            outcome = connection.native.step(self._norm, self._groups, self._group_of, stream)
        finally:
            for slot, kept in zip(updated, copies, strict=True):
                slot.gradient.consume(kept)
            managed.backward.counted = []
        managed.backward.loss_scale = outcome.loss_scale
        try:
            if outcome.culprit is None:
                # As after any in-place update, a graph that saved the old weights refuses to run.
                torch.autograd.graph.increment_version([slot.parameter for slot in updated])
                agreement.copy_between_machines(connection, updated)
            else:
                self._log_skip(managed.slots[outcome.culprit].name, outcome.loss_scale)
        finally:
            self._state.count_step(outcome.norm, is_skipped=outcome.culprit is not None)

    def _log_skip(self, culprit: str, loss_scale: float) -> None:
        scale = "" if loss_scale == 1 else f"; the loss scale is now {loss_scale:g}"
        number = self._state.global_steps + 1
        logger.warning(
            "step %d skipped: the gradient of '%s' is not finite%s", number, culprit, scale
        )

    def _read_groups(
        self, groups: list[dict[str, Any]]
    ) -> tuple[list[_native.Group], list[int | None]]:
        """Each group's hyperparameters, and for each parameter the index of its group."""
        managed = self._managed
        found: list[int | None] = [None] * len(managed.slots)
        for at, group in enumerate(groups):
            for parameter in group["params"]:
                if slot := managed.trained_slot(parameter):
                    found[slot.index] = at
                elif parameter.grad is not None:
                    names = (name for name, p in managed.model.named_parameters() if p is parameter)
                    raise RuntimeError(
                        f"parameter '{next(names, tuple(parameter.shape))}' has a gradient, but it "
                        "was frozen or not in the optimizer when offramp.initialize ran. Call "
                        "initialize again to train it"
                    )
        for slot in managed.trained:
            if found[slot.index] is None:
                raise RuntimeError(
                    f"parameter '{slot.name}' was removed from the optimizer; set its "
                    "requires_grad to False instead"
                )
        return [self._state.rule.read_group(group) for group in groups], found
