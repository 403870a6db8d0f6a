"""A model whose parameters an engine has, from its takeover until `destroy`."""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import card
from offramp._base.config import Config
from offramp._base.interrupts import uninterrupted
from offramp._base.log import logger
from offramp._gate.lazy import LazyTensor
from offramp._gate.loans import end_loans
from offramp._params.slot import STATE_REQUESTS, Slot, TrainedSlot
from offramp._ranks.group import Ranks, Request
from offramp._runtime import agreement, takeover
from offramp._runtime.checks import check_model
from offramp._runtime.unmanaged import move_rest


class ManagedModel:
    """Takes over the parameters in `groups` that require a gradient, and any that are streamed."""

    def __init__(
        self, model: nn.Module, groups: list[dict[str, Any]], config: Config, device: torch.device
    ) -> None:
        self.model, self.rule = model, config.rule
        self.on_destroy: list[Callable[[], None]] = []
        self._noted_exposure = False
        self._job = config.job

        ranks, trained = Ranks(device), takeover.name_trained(model, groups)
        check_model(model, trained, config, ranks)
        for earlier in dict.fromkeys(filter(None, map(manager_of, trained.values()))):
            logger.info("these parameters belonged to an earlier engine, which is now destroyed")
            earlier.destroy()
        if config.job and any(managed._job == config.job for managed in _LIVE):
            gc.collect()  # An engine that the script has dropped must not count as a live client.
        taken = takeover.take_over(model, trained, config, device, ranks)
        self.weights, self.backward, self.slots, self.cache = taken
        self.connection = self.weights.connection
        self._by_id = {id(slot.parameter): slot for slot in self.slots}
        self.trained = [slot for slot in self.slots if isinstance(slot, TrainedSlot)]
        for slot in self.slots:
            vars(slot.parameter)["offramp_manager"] = self
        self._members = {
            name: p
            for name, p in model.named_parameters(remove_duplicate=False)
            if self.trained_slot(p)
        }
        # Weak, because the gradient hooks reach `ranks` from where the collector cannot see.
        serve = partial(ManagedModel._serve, weakref.proxy(self))
        ranks.servers |= {
            request: partial(serve, field) for field, request in STATE_REQUESTS.items()
        }
        ranks.servers[Request.GRADIENT] = partial(serve, None)
        _LIVE.add(self)

    def slot_of(self, parameter: Tensor) -> Slot:
        return self._by_id[id(parameter)]

    def trained_slot(self, parameter: Tensor) -> TrainedSlot | None:
        slot = self._by_id.get(id(parameter))
        return slot if isinstance(slot, TrainedSlot) else None

    def zero_grad(self, parameters: Iterable[Tensor], set_to_none: bool) -> None:
        self.backward.conclude()
        for parameter in parameters:
            if slot := self.trained_slot(parameter):
                slot.gradient.zero(set_to_none)
            elif set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()

    def count_micro_batch(self) -> None:
        self.backward.conclude()
        for slot in self.trained:
            slot.gradient.reconcile()
            slot.gradient.count()
        self.backward.counted = [slot.gradient for slot in self.trained if slot.gradient.is_present]

    def note_exposure(self, name: str) -> None:
        if not self._noted_exposure:
            self._noted_exposure = True
            logger.info(
                "a state_dict() entry or another alias of '%s' is alive, so step() waits for its "
                "update. Delete the alias to overlap the update with the next forward",
                name,
            )

    def share_writes(self, slots: Sequence[Slot], only_from: int | None = None) -> None:
        """Gives every rank the writes to these weights now, instead of at the next step."""
        self.connection.ranks.meet(Request.WRITE, slots[0].index)
        agreement.publish_writes(self.connection, slots, only_from)
        refresh_aliases(slots)

    def write_master(self, slot: TrainedSlot, values: Tensor) -> None:
        with self.rewriting([slot]):
            slot.write_state("master", values)

    @contextlib.contextmanager
    def rewriting(self, slots: Sequence[Slot]) -> Iterator[None]:
        """A block, on all ranks, in which each may set its own shards of these weights."""
        self.prepare_for_change(slots)
        if slots:
            self.share_writes(slots)
        if self.connection.device.type == "cuda":  # Kernels may still be reading the old weights.
            torch.cuda.current_stream(self.connection.device).synchronize()
        self.connection.ranks.barrier()
        for slot in slots:
            slot.weights.invalidate()
        yield
        self.connection.ranks.barrier()
        agreement.copy_between_machines(self.connection, slots)
        refresh_aliases(slots)

    def destroy(self) -> None:
        if self.connection.is_closed:
            return
        healthy = True
        try:
            self.connection.native.synchronize()
        except (OSError, RuntimeError) as failure:
            healthy = False
            logger.warning(
                "the engine had failed, so the weights may be partly updated: %s", failure
            )
        with uninterrupted():
            # Other ranks may be gone, so their shards of a gradient cannot be asked for.
            keep = healthy and self.connection.ranks.size == 1
            if healthy:
                self.prepare_for_change(self.slots)
            self.weights.memory.lift_cap()
            gradients = {slot: slot.gradient.release(keep) for slot in self.trained}
            for slot in self.slots:
                del vars(slot.parameter)["offramp_manager"]
                if healthy or self.cache is None:  # A failed engine cannot fetch them.
                    slot.weights.release()
            if healthy and self.cache is not None and self.weights.plan.offloads:
                move_rest(self.model, torch.device("cpu"))
            _return_gradients(gradients, self.connection.device)
            self.close()
            for callback in self.on_destroy:
                callback()

    def close(self) -> None:
        """Lets go of the engine, and leaves the model as it is."""
        self.connection.close()
        self.weights.leave_budget()

    def prepare_for_change(self, slots: Sequence[Slot]) -> None:
        """Collects what was written past the gate, and gives copies their own values."""
        end_loans(self.connection.device)
        torch.clear_autocast_cache()  # Its casts are of the old weights.
        for slot in slots:
            slot.weights.prepare_for_change()

    def _serve(self, field: str | None, index: int) -> None:
        """Adds this rank's shard to what another is reading."""
        slot = self.slots[index]
        assert isinstance(slot, TrainedSlot)
        if field is None:
            slot.gradient.host.gather()
        else:
            slot.gather_state(field)

    def check_members(self) -> None:
        current = dict(self.model.named_parameters(remove_duplicate=False))
        moved = [name for name, p in self._members.items() if current.get(name) is not p]
        # Pruning and parametrizations keep a Parameter under a new name, which is harmless.
        kept = {id(p) for p in current.values()} if moved else set()
        for name in moved:
            if name in current or id(self._members[name]) not in kept:
                raise RuntimeError(
                    f"parameter '{name}' was replaced after offramp.initialize, so the engine "
                    "would train the old one. Copy the values into it, or call initialize again"
                )


def manager_of(parameter: Tensor) -> ManagedModel | None:
    """The engine that manages `parameter`, if any does."""
    managed: ManagedModel | None = vars(parameter).get("offramp_manager")
    return managed


def _return_gradients(gradients: dict[TrainedSlot, Tensor | None], device: torch.device) -> None:
    """Makes them ordinary tensors beside their weights. On a full GPU they stay parked."""
    size_bytes = sum(gradient.nbytes for gradient in gradients.values() if gradient is not None)
    has_room = device.type == "cpu" or size_bytes <= card.room_bytes(device) // 2
    for slot, gradient in gradients.items():
        if isinstance(gradient, LazyTensor) and slot.parameter.is_cpu:
            gradient = gradient.exposed()
        elif isinstance(gradient, LazyTensor) and has_room:
            gradient = gradient.clone()
        slot.parameter.grad = None if gradient is None else gradient.to(slot.parameter.device)


def refresh_aliases(slots: Sequence[Slot]) -> None:
    """A tensor outside the gate cannot wait for its new values, so whoever changed them has to."""
    for slot in slots:
        if slot.weights.is_exposed():
            slot.weights.expose()


_LIVE: "weakref.WeakSet[ManagedModel]" = weakref.WeakSet()


@atexit.register
def _drain_workers() -> None:
    """Lets updates finish while the device and the tensors are there; other ranks may need them."""
    for managed in list(_LIVE):
        with contextlib.suppress(OSError, RuntimeError):
            managed.connection.native.synchronize()
