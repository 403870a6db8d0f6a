"""The parameters that one engine manages, and their step."""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _agreement, _card, _model, _native, _takeover
from offramp._config import Config
from offramp._gate import LazyTensor
from offramp._interrupts import uninterrupted
from offramp._loans import end_loans
from offramp._log import logger, warn
from offramp._ranks import Ranks, Request
from offramp._slot import STATE_REQUESTS, Slot, TrainedSlot
from offramp._tensors import current_stream

Groups = list[dict[str, Any]]
#: Each group's, and for each parameter the index of its group.
_Hyperparameters = tuple[list[_native.Group], list[int | None]]


class Runtime:
    """Takes over the parameters in `groups` that require a gradient, and any that are streamed."""

    def __init__(
        self, model: nn.Module, groups: Groups, config: Config, device: torch.device
    ) -> None:
        self._model, self.rule = model, config.rule
        self.steps = self.skipped_steps = 0
        self.norm: float | None = None
        self.overflow = False
        self.on_destroy: list[Callable[[], None]] = []
        #: Hears whether a step will be skipped, just before it is taken.
        self.before_step: Callable[[bool], None] = lambda _: None
        self._noted_exposure = False
        self._job = config.job

        ranks, trained = Ranks(device), _takeover.name_trained(model, groups)
        _takeover.check(model, trained, config, ranks)
        for earlier in dict.fromkeys(filter(None, map(runtime_of, trained.values()))):
            logger.info("these parameters belonged to an earlier engine, which is now destroyed")
            earlier.destroy()
        if config.job and any(runtime._job == config.job for runtime in _LIVE):
            gc.collect()  # An engine that the script has dropped must not count as a live client.
        self.shared, self._managed, self.cache = _takeover.take_over(
            model, trained, config, device, ranks
        )
        self.slots = {id(slot.parameter): slot for slot in self._managed}
        self.trained = [slot for slot in self._managed if isinstance(slot, TrainedSlot)]
        for slot in self._managed:
            vars(slot.parameter)["offramp_runtime"] = self
        self._members = {
            name: p
            for name, p in model.named_parameters(remove_duplicate=False)
            if self.trained_slot(p)
        }
        # Weak, because the gradient hooks reach `ranks` from where the collector cannot see.
        serve = partial(Runtime._serve, weakref.proxy(self))
        ranks.servers |= {
            request: partial(serve, field) for field, request in STATE_REQUESTS.items()
        }
        ranks.servers[Request.GRADIENT] = partial(serve, None)
        _LIVE.add(self)

    def trained_slot(self, parameter: Tensor) -> TrainedSlot | None:
        slot = self.slots.get(id(parameter))
        return slot if isinstance(slot, TrainedSlot) else None

    def zero_grad(self, parameters: Iterable[Tensor], set_to_none: bool) -> None:
        self.shared.settle()
        for parameter in parameters:
            if slot := self.trained_slot(parameter):
                slot.gradient.zero(set_to_none)
            elif set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()

    def count_micro_batch(self) -> None:
        self.shared.settle()
        for slot in self.trained:
            slot.gradient.reconcile()
            slot.gradient.count()
        self.shared.counted = [slot.gradient for slot in self.trained if slot.gradient.is_present]

    def step(self, groups: Groups, when_taken: Callable[[], None]) -> None:
        """Starts the update, and calls `when_taken` unless there was no gradient at all."""
        self.shared.settle()
        self._check_members()
        hyperparameters = self._read_groups(groups)
        for slot in self.trained:
            slot.gradient.reconcile()
        self._prepare_for_change([slot for slot in self.trained if slot.gradient.is_present])
        self.shared.ranks.meet(Request.STEP)
        _agreement.publish_writes(self.shared, self._managed)
        norm = _agreement.global_norm(self.shared, self.trained)
        updated = [slot for slot in self.trained if slot.gradient.is_present]
        exposed = [slot for slot in self._managed if slot.weights.is_exposed()]
        self.shared.native.set_weights_inherited(bool(exposed))
        if not updated:
            warn(
                "step() found no gradients, so nothing changed. The usual cause is a zero_grad() "
                "between backward and step: call it before backward, or not at all"
            )
        else:
            with uninterrupted():
                self._prepare_gradients(updated, is_skipped=norm[1] is not None)
                self._start_update(norm, hyperparameters, updated)
                if not self.overflow:
                    _agreement.copy_between_machines(self.shared, updated)
                when_taken()
        if exposed and not self._noted_exposure:
            self._noted_exposure = True
            logger.info(
                "a state_dict() entry or another alias of '%s' is alive, so step() waits for its "
                "update. Delete the alias to overlap the update with the next forward",
                exposed[0].name,
            )
        _refresh_aliases(exposed)

    def share_writes(self, slots: Sequence[Slot], only_from: int | None = None) -> None:
        """Gives every rank the writes to these weights now, instead of at the next step."""
        self.shared.ranks.meet(Request.WRITE, slots[0].index)
        _agreement.publish_writes(self.shared, slots, only_from)
        _refresh_aliases(slots)

    def write_master(self, slot: TrainedSlot, values: Tensor) -> None:
        with self.rewriting([slot]):
            slot.write_state("master", values)

    @contextlib.contextmanager
    def rewriting(self, slots: Sequence[Slot]) -> Iterator[None]:
        """A block, on all ranks, in which each may set its own shards of these weights."""
        self._prepare_for_change(slots)
        if slots:
            self.share_writes(slots)
        if self.shared.device.type == "cuda":  # Kernels may still be reading the old weights.
            torch.cuda.current_stream(self.shared.device).synchronize()
        self.shared.ranks.barrier()
        for slot in slots:
            slot.weights.invalidate()
        yield
        self.shared.ranks.barrier()
        _agreement.copy_between_machines(self.shared, slots)
        _refresh_aliases(slots)

    def destroy(self) -> None:
        if self.shared.is_closed:
            return
        healthy = True
        try:
            self.shared.native.synchronize()
        except (OSError, RuntimeError) as failure:
            healthy = False
            logger.warning(
                "the engine had failed, so the weights may be partly updated: %s", failure
            )
        with uninterrupted():
            # Other ranks may be gone, so their shards of a gradient cannot be asked for.
            keep = healthy and self.shared.ranks.size == 1
            if healthy:
                self._prepare_for_change(self._managed)
            self.shared.memory.lift_cap()
            gradients = {slot: slot.gradient.release(keep) for slot in self.trained}
            for slot in self._managed:
                del vars(slot.parameter)["offramp_runtime"]
                if healthy or self.cache is None:  # A failed engine cannot fetch them.
                    slot.weights.release()
            if healthy and self.cache is not None and self.shared.plan.offloads:
                _model.move_rest(self._model, torch.device("cpu"))
            _return_gradients(gradients, self.shared.device)
            self.shared.close()
            for callback in self.on_destroy:
                callback()

    def _prepare_for_change(self, slots: Sequence[Slot]) -> None:
        """Collects what was written past the gate, and gives copies their own values."""
        end_loans(self.shared.device)
        torch.clear_autocast_cache()  # Its casts are of the old weights.
        for slot in slots:
            slot.weights.prepare_for_change()

    def _prepare_gradients(self, updated: list[TrainedSlot], is_skipped: bool) -> None:
        """If this raises, the step has not begun, and can be taken again."""
        try:
            for slot in updated:
                slot.gradient.prepare_to_consume()
            self.before_step(is_skipped)
        except BaseException:
            for slot in updated:
                slot.gradient.keep_after_all()
            raise

    def _start_update(
        self,
        norm: _agreement.Norm,
        hyperparameters: _Hyperparameters,
        updated: list[TrainedSlot],
    ) -> None:
        shared, (squares, culprit, _) = self.shared, norm
        shared.epoch += 1
        if culprit is None:
            for slot in updated:
                slot.weights.invalidate()
        try:
            unscaled = shared.native.step(norm, *hyperparameters, current_stream(shared.device))
        finally:
            for slot in updated:
                slot.gradient.consume()
            shared.counted = []
            shared.loss_scale = shared.native.loss_scale()
        self.norm, self.overflow = squares if unscaled is None else unscaled, culprit is not None
        self.steps += 1
        if culprit is None:
            # As after any in-place update, a graph that saved the old weights now refuses to run.
            torch.autograd.graph.increment_version([slot.parameter for slot in updated])
            return
        self.skipped_steps += 1
        scale = "" if shared.loss_scale == 1 else f"; the loss scale is now {shared.loss_scale:g}"
        name = self._managed[culprit].name
        logger.warning(
            "step %d skipped: the gradient of '%s' is not finite%s", self.steps, name, scale
        )

    def _serve(self, field: str | None, index: int) -> None:
        """Adds this rank's shard to what another is reading."""
        slot = self._managed[index]
        assert isinstance(slot, TrainedSlot)
        if field is None:
            slot.gradient.gather()
        else:
            slot.gather_state(field)

    def _read_groups(self, groups: Groups) -> _Hyperparameters:
        found: list[int | None] = [None] * len(self._managed)
        for at, group in enumerate(groups):
            for parameter in group["params"]:
                if slot := self.trained_slot(parameter):
                    found[slot.index] = at
                elif parameter.grad is not None:
                    names = (name for name, p in self._model.named_parameters() if p is parameter)
                    raise RuntimeError(
                        f"parameter '{next(names, tuple(parameter.shape))}' has a gradient, but it "
                        "was frozen or not in the optimizer when offramp.initialize ran. Call "
                        "initialize again to train it"
                    )
        for slot in self.trained:
            if found[slot.index] is None:
                raise RuntimeError(
                    f"parameter '{slot.name}' was removed from the optimizer; set its "
                    "requires_grad to False instead"
                )
        return [self.rule.read_group(group) for group in groups], found

    def _check_members(self) -> None:
        current = dict(self._model.named_parameters(remove_duplicate=False))
        moved = [name for name, p in self._members.items() if current.get(name) is not p]
        # Pruning and parametrizations keep a Parameter under a new name, which is harmless.
        kept = {id(p) for p in current.values()} if moved else set()
        for name in moved:
            if name in current or id(self._members[name]) not in kept:
                raise RuntimeError(
                    f"parameter '{name}' was replaced after offramp.initialize, so the engine "
                    "would train the old one. Copy the values into it, or call initialize again"
                )


def runtime_of(parameter: Tensor) -> Runtime | None:
    """The engine that manages `parameter`, if any does."""
    runtime: Runtime | None = vars(parameter).get("offramp_runtime")
    return runtime


def _return_gradients(gradients: dict[TrainedSlot, Tensor | None], device: torch.device) -> None:
    """Makes them ordinary tensors beside their weights. On a full GPU they stay parked."""
    size_bytes = sum(gradient.nbytes for gradient in gradients.values() if gradient is not None)
    has_room = device.type == "cpu" or size_bytes <= _card.room_bytes(device) // 2
    for slot, gradient in gradients.items():
        if isinstance(gradient, LazyTensor) and slot.parameter.is_cpu:
            gradient = gradient.exposed()
        elif isinstance(gradient, LazyTensor) and has_room:
            gradient = gradient.clone()
        slot.parameter.grad = None if gradient is None else gradient.to(slot.parameter.device)


def _refresh_aliases(slots: Sequence[Slot]) -> None:
    """A tensor outside the gate cannot wait for its new values, so whoever changed them has to."""
    for slot in slots:
        if slot.weights.is_exposed():
            slot.weights.expose()


_LIVE: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


@atexit.register
def _drain_workers() -> None:
    """Lets updates finish while the device and the tensors are there; other ranks may need them."""
    for runtime in list(_LIVE):
        with contextlib.suppress(OSError, RuntimeError):
            runtime.shared.native.synchronize()
