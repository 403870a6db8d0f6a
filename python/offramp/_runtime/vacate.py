"""Frees the GPU of an engine's weights, for a while. Any weight comes back if it is used."""

import torch

from offramp._base.calls import ask
from offramp._base.interrupts import uninterrupted
from offramp._gate.lazy import LazyTensor, Snapshot
from offramp._gate.loans import end_loans
from offramp._gate.lock import GATE_LOCK
from offramp._gate.model import can_gate, is_waiting
from offramp._gate.off_device import is_parked, park_parameter, unpark
from offramp._gate.packed import weights_of
from offramp._gate.state_dict import add_state_dict_hooks
from offramp._native import release_tensors
from offramp._params.streamed import StreamedWeights
from offramp._params.weights import MirroredWeights
from offramp._runtime.managed import ManagedModel


def empty_cache(managed: ManagedModel) -> None:
    """Drops the streamed weights that the device holds."""
    managed.connection.native.check()
    with GATE_LOCK:
        managed.passes.close_sites()
        end_loans(managed.connection.device)
        for slot in managed.slots:
            slot.weights.commit()
        managed.connection.native.synchronize()
        managed.weights.cache.empty()
    release_tensors()
    torch.clear_autocast_cache()
    torch.cuda.empty_cache()


def vacate(managed: ManagedModel) -> None:
    """Takes the weights that normally stay there off the device too."""
    managed.backward.conclude()
    empty_cache(managed)
    with uninterrupted(), GATE_LOCK:
        if mirrored := _mirrored(managed):
            ask(managed.connection.native, "detach_mirrors")
        for weights in mirrored:
            weights.leave_device()
        for slot in managed.slots:
            if isinstance(slot.weights, StreamedWeights):
                slot.weights.end_loan()
        memory, model = managed.weights.memory, managed.model
        rest = [p for p in weights_of(model) if p.is_cuda and not isinstance(p, LazyTensor)]
        for parameter in rest:
            if can_gate(parameter) and not parameter.requires_grad:
                park_parameter(parameter, Snapshot(memory.copy(parameter)), parameter, memory)
        add_state_dict_hooks(model, set(map(id, rest)))
    empty_cache(managed)


def move_back(managed: ManagedModel) -> None:
    """Streamed weights return as they are used."""
    with GATE_LOCK:
        for weights in _mirrored(managed):
            weights.read()
        for parameter in weights_of(managed.model):
            if isinstance(parameter, LazyTensor) and is_parked(parameter) and is_waiting(parameter):
                unpark(parameter)


def _mirrored(managed: ManagedModel) -> list[MirroredWeights]:
    return [slot.weights for slot in managed.slots if isinstance(slot.weights, MirroredWeights)]
