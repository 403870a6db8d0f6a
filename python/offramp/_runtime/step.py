"""One optimizer step. All that can be refused comes first, so that a step is whole or not begun."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offramp import _native
from offramp._base.log import logger, warn
from offramp._base.tensors import current_stream, outside_inference
from offramp._gate.followers import Assigned
from offramp._gate.lazy import Source
from offramp._gate.lock import GATE_LOCK
from offramp._params.gradient import Gradient
from offramp._ranks.group import Request
from offramp._runtime import agreement, clipping, optimizer_state
from offramp._runtime.external_step import step_externally
from offramp._runtime.growth import train_newcomers
from offramp._runtime.managed import ManagedModel, refresh_aliases
from offramp._runtime.state import TrainingState
from offramp._runtime.tiers import fit_activations


class Step:
    """Making one brings the engine up to date with the user's edits, and agrees on the norm."""

    def __init__(self, managed: ManagedModel, state: TrainingState) -> None:
        self._managed, self._state, connection = managed, state, managed.connection
        self._stream = current_stream(connection.device)
        managed.backward.conclude()
        managed.check_members()
        train_newcomers(managed)
        self._groups, self._group_of = self._read_groups(state.groups)
        for slot in managed.trained:
            slot.gradient.reconcile()
        managed.reconcile_state(managed.trained)
        self._with_assigned = {slot for slot in managed.trained if slot.check_assigned()}
        present = [slot for slot in managed.trained if slot.gradient.is_present]
        managed.check_not_converted(present)
        managed.prepare_for_change(present)
        connection.meet(Request.STEP)
        managed.flush_edits(keeps_factors=True)
        agreement.publish_writes(connection, managed.slots)
        self._measured = measured = clipping.measure(managed)
        self._norm, self._clip = measured.stored, clipping.factor_of_step(managed, measured)
        # A script that calls `engine.step()` expects it to clear them.
        self._keeps_gradients = managed.backward.keeps_gradients and state.window_end is None
        # Only now: a rank that waited at the meeting may have been given others' gradients.
        self._updated = [slot for slot in managed.trained if slot.gradient.is_present]
        self._exposed = [slot for slot in managed.slots if slot.weights.is_exposed()]
        connection.native.weights().set_inherited(bool(self._exposed))
        fit_activations(managed)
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
        consumed = [] if self._keeps_gradients else self._updated
        try:
            copies = {slot.gradient: slot.gradient.copy_if_kept() for slot in consumed}
            yield
            self._step_externally()
        except BaseException:
            for slot in consumed:
                slot.gradient.show_placeholder()
            raise
        self._take(copies)

    def refresh_aliases(self) -> None:
        """Waits for the update, if tensors outside the gate have to show it."""
        if self._exposed:
            self._managed.note_exposure(self._exposed[0].name)
        refresh_aliases(self._exposed)

    def _step_externally(self) -> None:
        managed, slots = self._managed, [slot for slot in self._updated if slot.is_external]
        if self.will_be_skipped or not slots:
            return
        with GATE_LOCK:
            for slot in slots:
                slot.weights.invalidate()
            outside_inference(
                step_externally, managed, slots, self._clip / managed.backward.loss_scale
            )

    def _take(self, copies: dict[Gradient, Source | None]) -> None:
        """Starts the update, consumes the gradients in `copies`, and counts the step."""
        managed, connection = self._managed, self._managed.connection
        with GATE_LOCK:  # Or another thread might cache weights that are about to change.
            try:
                outcome = self._start_update()
            finally:
                connection.epoch += 1
                for gradient, kept in copies.items():
                    gradient.consume(kept)
                for slot in self._updated:  # Or one that stays would refuse the next `zero_grad()`.
                    slot.gradient.has_counted = False
                managed.backward.count([])
                managed.is_clipped_by_script = False
            managed.backward.loss_scale = outcome.loss_scale
            try:
                self._follow_update(outcome)
            finally:
                self._state.count_step(self._measured.unclipped, outcome.culprit is not None)

    def _start_update(self) -> _native.Outcome:
        connection = self._managed.connection
        for slot in () if self.will_be_skipped else self._updated:
            slot.weights.invalidate()
        factors = [1.0] * len(self._managed.slots)
        for slot in self._updated:
            factors[slot.index] = slot.gradient.factor
        terms = 1.0 if self.will_be_skipped else self._clip, factors, self._keeps_gradients
        return connection.native.step(self._norm, terms, self._groups, self._group_of, self._stream)

    def _follow_update(self, outcome: _native.Outcome) -> None:
        managed, updated, shown = self._managed, self._updated, self._managed.shown_state
        if outcome.culprit is not None:
            self._log_skip(managed.slots[outcome.culprit].name, outcome.loss_scale)
            return
        # As after any in-place update, a graph that saved the old weights refuses to run.
        torch.autograd.graph.increment_version([slot.parameter for slot in updated])
        agreement.copy_between_machines(managed.connection, updated)
        managed.connection.ranks.barrier()  # Any rank may now read any shard of the state.
        sharing = filter(self._with_assigned.__contains__, updated)
        Assigned.share_with_all(dict(one for s in sharing for one in s.take_assigned().items()))
        optimizer_state.count_step(shown, updated)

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
        place_of = {id(p): at for at, group in enumerate(groups) for p in group["params"]}
        are_external = [managed.rule.is_external(group) for group in groups]
        for slot in managed.trained:
            found[slot.index] = own = place_of.get(id(slot.parameter))
            if own is None:
                raise RuntimeError(
                    f"parameter '{slot.name}' was removed from the optimizer; set its "
                    "requires_grad to False instead"
                )
            if are_external[own] != slot.is_external:
                raise RuntimeError(
                    f"parameter '{slot.name}' has changed between Muon and Adam; call "
                    "offramp.initialize again for that"
                )
        return [self._state.rule.read_group(group) for group in groups], found
