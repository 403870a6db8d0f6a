"""The part of a step that the script's own optimizer takes, a parameter at a time.

One rank *owns* each parameter. It leases the whole master, gradient and state, has the optimizer
step them on the device, and deals the results out. In a *round*, each rank owns one. Meanwhile a
thread stores the last round and leases the next, so the host holds two parameters' tensors at most.
"""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from offramp._base.heap import note_freed
from offramp._base.log import warn
from offramp._base.rules import MUON
from offramp._optim import alone, entries
from offramp._optim.trial import can_skip_groups, is_cheap_to_try, late_objection_to
from offramp._params.sharded import Sharded
from offramp._params.slot import TrainedSlot
from offramp._params.stash import announce_stashes
from offramp._runtime import external_state, optimizer_state
from offramp._runtime.external_state import Entry
from offramp._runtime.managed import ManagedModel


class _Lease(NamedTuple):
    """Copies on the CPU."""

    master: Tensor
    gradient: Tensor
    entry: Entry


class _Stepped(NamedTuple):
    outline: Entry
    notes: alone.Notes


_Shards = list[tuple[Sharded, Tensor]]


def step_externally(managed: ManagedModel, slots: list[TrainedSlot], factor: float) -> None:
    """Updates `slots` from their gradients times `factor`. All ranks must be idle, and call it."""
    optimizer, connection = managed.client, managed.connection
    if optimizer is None:
        raise RuntimeError("the optimizer that steps these parameters no longer exists")
    if connection.device.type == "cuda":  # Kernels may still be reading the old weights.
        torch.cuda.current_stream(connection.device).synchronize()
    skips_groups = all(connection.ranks.together(lambda: _try_again(managed, optimizer)))
    step = _ExternalStep(managed, optimizer, factor, skips_groups)
    try:
        with ThreadPoolExecutor(1, "offramp-lease") as mover:
            step.run(slots, mover)
        announce_stashes(managed.weights.memory)
    except Exception as cause:
        if step.has_stored:
            connection.native.fail(
                f"{type(optimizer).__name__} failed in the middle of a step, which is half taken, "
                f"so load a checkpoint into a new engine: {cause!r}"
            )
        raise


def _try_again(managed: ManagedModel, optimizer: Optimizer) -> bool:
    """Whether a parameter's turn needs only its own group. Raises if no turns will do."""
    ranks = managed.connection.ranks
    trial = optimizer, managed.connection.device, ranks.rank, ranks.size
    if managed.rule is MUON or can_skip_groups(*trial):
        return True
    is_due = is_cheap_to_try(optimizer) or managed.connection.epoch.bit_count() == 1
    if is_due and (cause := late_objection_to(*trial)):
        raise RuntimeError(
            f"Offramp cannot run {type(optimizer).__name__} any further: {cause}. This step is not "
            "taken, so you can save a checkpoint, and go on with an optimizer that steps each "
            "parameter by itself"
        )
    return False


class _ExternalStep:
    def __init__(
        self, managed: ManagedModel, optimizer: Optimizer, factor: float, skips_groups: bool
    ) -> None:
        self._managed, self._optimizer, self._factor = managed, optimizer, factor
        self._ranks, self._device = managed.connection.ranks, managed.connection.device
        self._members = {id(one.parameter): one for one in alone.members_of(optimizer)}
        self._soloist = alone.Soloist(optimizer, skips_groups)
        self._changes: list[tuple[alone.Member, alone.Notes]] = []
        self.has_stored = False

    def run(self, slots: list[TrainedSlot], mover: ThreadPoolExecutor) -> None:
        size, state = self._ranks.size, self._optimizer.state
        new = [one.parameter for one in self._members.values() if one.parameter not in state]
        # Neighbours in size, so that no rank waits long for another.
        slots = sorted(slots, key=lambda slot: -slot.layout.elements) if size > 1 else slots
        rounds = [slots[start : start + size] for start in range(0, len(slots), size)]
        shards: _Shards = []
        coming = mover.submit(self._move, shards, rounds[0])
        for current, following in zip(rounds, [*rounds[1:], []], strict=True):
            leases = self._wait_for(coming)
            coming = mover.submit(self._move, shards, following)
            shards = self._take_round(current, leases)
        self._wait_for(coming)
        self._wait_for(mover.submit(self._move, shards, []))
        for parameter in (p for p in new if p in state):  # PyTorch's entries are in this order.
            state[parameter] = state.pop(parameter)
        alone.take_notes(self._optimizer, alone.merged(self._changes))
        self._managed.noted_attributes |= {
            key for _, notes in self._changes for owner, key in notes if owner == "attribute"
        }

    def _wait_for(self, moved: "Future[list[_Lease]]") -> list[_Lease]:
        self._ranks.together(lambda: len(moved.result()))
        return moved.result()

    def _move(self, shards: _Shards, slots: list[TrainedSlot]) -> list[_Lease]:
        """Stores `shards`, and leases this rank's one of `slots`, if there is one."""
        while shards:
            place, shard = shards.pop()
            place.store_own(shard)
            note_freed(shard.nbytes)
            del shard
        return [self._lease(slot) for slot in slots[self._ranks.rank :][:1]]

    def _lease(self, slot: TrainedSlot) -> _Lease:
        def copy_of(tensor: Tensor) -> Tensor:
            moment = external_state.stash_behind(slot, tensor)
            return tensor if moment is None else moment.stored.read().view(moment.shape)

        entry = dict(self._optimizer.state.get(slot.parameter) or {})
        master, gradient = slot.master.read(), slot.gradient.host.read_on_cpu()
        return _Lease(master, gradient, entries.mapped(Tensor, copy_of, entry))

    def _take_round(self, slots: list[TrainedSlot], leases: list[_Lease]) -> _Shards:
        """Returns what this rank has to store."""
        wholes: list[Tensor] = []

        def step_own() -> _Stepped | None:
            if not leases:
                return None
            stepped = self._step(slots[self._ranks.rank], leases.pop(), wholes)
            if self._ranks.size > 1:
                pickle.dumps(stepped)  # Here, where a failure reaches the other ranks.
            return stepped

        results, shards = self._ranks.together(step_own), []
        self.has_stored = True
        for owner, (slot, stepped) in enumerate(zip(slots, results, strict=False)):
            assert stepped is not None
            self._changes.append((self._members[id(slot.parameter)], stepped.notes))
            entry = external_state.furnish(slot, stepped.outline)
            optimizer_state.set_entry(self._optimizer.state, slot.parameter, entry)
            for at, place in enumerate([slot.master, *(one.stored for one in slot.stashes)]):
                whole = wholes[at] if owner == self._ranks.rank else None
                shards.append((place, self._ranks.deal(whole, place.elements, place.dtype, owner)))
        return shards

    def _step(self, slot: TrainedSlot, lease: _Lease, wholes: list[Tensor]) -> _Stepped:
        try:
            return self._step_on(self._device, slot, lease, wholes)
        except torch.OutOfMemoryError:
            self._managed.weights.cache.empty()
        try:
            return self._step_on(self._device, slot, lease, wholes)
        except torch.OutOfMemoryError:
            warn(f"the GPU has no room for the step of '{slot.name}', so the CPU takes it")
        return self._step_on(torch.device("cpu"), slot, lease, wholes)

    def _step_on(
        self, device: torch.device, slot: TrainedSlot, lease: _Lease, wholes: list[Tensor]
    ) -> _Stepped:
        """Fills `wholes` with the new master and the large tensors of the state."""
        member, layout = self._members[id(slot.parameter)], slot.layout
        stand_in = alone.stand_in_for(slot.parameter, layout.shaped(lease.master.to(device)))
        factor = self._factor * slot.gradient.factor
        stand_in.grad = layout.shaped(lease.gradient.to(device).float().mul_(factor))
        group = self._optimizer.param_groups[member.group]
        counts_on_device = group.get("fused") or group.get("capturable")
        shown = set(map(id, entries.tensors_in(self._shown(slot))))

        def placed(tensor: Tensor) -> Tensor:
            if tensor.shape == stand_in.shape and tensor.stride() != layout.strides:
                return layout.shaped(layout.copy(tensor, device, tensor.dtype))
            return tensor.to(device, copy=id(tensor) in shown)

        entry = {
            key: entries.mapped(
                Tensor, placed if key != "step" or counts_on_device else Tensor.clone, value
            )
            for key, value in lease.entry.items()
        }
        entry, notes = self._soloist.step(member, stand_in, entry)
        stand_in.grad = None
        outline, large = external_state.split(entry)
        master = layout.dense(stand_in.detach().float()).as_strided((layout.elements,), (1,))
        wholes[:] = [master.cpu(), *map(external_state.flat_on_cpu, large)]
        return _Stepped(outline, notes)

    def _shown(self, slot: TrainedSlot) -> dict[str, Any]:
        return dict(self._optimizer.state.get(slot.parameter) or {})
