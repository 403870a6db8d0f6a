"""Parameters that the script unfreezes, or adds to the optimizer, in mid-run.

An engine's pages are fixed, so a larger engine starts and takes over from it. Everything in Python
stays the object that it is, and every parameter keeps its index.
"""

from collections.abc import Set

import torch
from torch import Tensor

from offramp._base import torch_internals as internals
from offramp._base.interrupts import uninterrupted
from offramp._base.log import logger, warn
from offramp._gate.loans import end_loans
from offramp._gate.lock import GATE_LOCK
from offramp._gate.model import can_stream, check_trainable, dtype_after_cast
from offramp._params.converted import refusal
from offramp._ranks.group import Request
from offramp._runtime import checks, takeover
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState


def train_newcomers(
    managed: ManagedModel, training: TrainingState, also: Set[int] = frozenset()
) -> None:
    """Trains all of the optimizer's parameters that want it, and those whose ids are in `also`.
    With several ranks, all must call it."""
    if not (newcomers := _newcomers(managed, also)):
        return
    if managed.config.job is None:
        _grow(managed, training, newcomers)
    elif name := next((name for name, p in newcomers.items() if p.grad is not None), None):
        raise RuntimeError(
            f"parameter '{name}' was frozen or not in the optimizer when offramp.initialize ran, "
            "and a job in the service cannot grow. Give initialize all that will ever train, and "
            "set requires_grad to False after it"
        )


def train_newcomers_early(managed: ManagedModel, training: TrainingState) -> None:
    """Before a forward, so that not even their first gradients pile up on the device. Other ranks
    might not be running one, and whatever is refused here is refused again by the step."""
    if managed.connection.ranks.size > 1 or managed.config.job or not torch.is_grad_enabled():
        return
    if managed.has_refused_newcomers or internals.backward_id() != -1:
        return
    newcomers = _newcomers(managed)
    unmanaged = (p for p in newcomers.values() if managed.find_slot(p) is None)
    if newcomers and not any(map(internals.is_in_a_graph, unmanaged)):
        try:
            _grow(managed, training, newcomers)
        except (MemoryError, OSError, RuntimeError, TypeError, ValueError):
            managed.has_refused_newcomers = True


def _newcomers(managed: ManagedModel, also: Set[int] = frozenset()) -> dict[str, Tensor]:
    untrained = managed.untrained()
    ids = {id(p) for p in untrained if p.requires_grad or p.grad is not None or id(p) in also}
    return takeover.name_parameters(managed.model, managed.groups, ids) if ids else {}


def _grow(managed: ManagedModel, training: TrainingState, newcomers: dict[str, Tensor]) -> None:
    connection, ranks, taken = managed.connection, managed.connection.ranks, managed.taken
    ranks.meet(Request.NEW_PARAMETER, len(newcomers))
    factors = ranks.together(lambda: _check(managed, newcomers))
    if len({tuple(names) for names in ranks.together(lambda: list(newcomers))}) > 1:
        raise RuntimeError("the ranks have unfrozen different parameters; all must train the same")
    with GATE_LOCK:
        end_loans(connection.device)
        for slot in managed.slots:
            slot.weights.commit()
        if managed.cache is not None:
            managed.cache.finish_fetches()
        connection.native.synchronize()
        old, count, ids = connection.native, len(managed.slots), set(map(id, newcomers.values()))
        added = {name: p for name, p in newcomers.items() if managed.find_slot(p) is None}
        trained = [*managed.trained, *(s for s in managed.slots if id(s.parameter) in ids)]
        new = takeover.start_successor(taken, added, {slot.index for slot in trained})
        with uninterrupted():
            laps, total = 1 + len(taken.holders.copied), count + len(added)
            places = [lap * total + index for lap in range(laps) for index in range(count)]
            keeps_weights = any(slot.weights.is_exposed() for slot in managed.slots)
            ranks.together(lambda: new.succeed(old, places, keeps_weights))
            connection.move_to(new)
            taken.holders.parameters = total
            for slot in managed.slots:
                slot.weights.rehome()
            training.parameters += added.values()
            _add_slots(managed, newcomers, factors[ranks.rank])
    logger.info("now training %s too", checks.listed(list(newcomers)))


def _check(managed: ManagedModel, newcomers: dict[str, Tensor]) -> float:
    """Returns what their gradients so far lack, to be as `engine.backward` makes them."""
    managed.check_members()
    precision, added = managed.config.precision, {}
    for name, parameter in newcomers.items():
        if (slot := managed.find_slot(parameter)) is None:
            check_trainable(f"'{name}'", parameter, dtype_after_cast(parameter, precision))
            if not can_stream(parameter, precision):
                raise ValueError(
                    f"parameter '{name}' has the memory of one that an engine manages. Make it "
                    "from a .clone()"
                )
            added[name] = parameter
        elif slot.weights.is_converted:
            raise refusal(name, parameter, slot.weights.dtype, managed.connection.device)
    checks.check_values(added.items(), precision, read_them=True)
    checks.check_unshared(added, managed.model)
    checks.check_swappable(added)
    if aliased := [name for name, p in added.items() if internals.has_other_views(p)]:
        warn(
            f"the engine takes over {checks.listed(aliased)}, and a state_dict() entry or another "
            "view from before keeps the old values. Take it again to follow the training"
        )
    late = next((name for name, p in newcomers.items() if p.grad is not None), None)
    factors = managed.backward.factors or {managed.backward.plain_factor}
    if late is not None and len(factors) > 1:
        raise RuntimeError(
            f"'{late}' has begun to train, and backwards of different kinds added to its gradient "
            "before the engine saw it. Set its .grad to None, or use only engine.backward for now"
        )
    return min(factors)


def _add_slots(managed: ManagedModel, newcomers: dict[str, Tensor], factor: float) -> None:
    taken, backward, late = managed.taken, managed.backward, []
    for name, parameter in newcomers.items():
        values, parameter.grad = parameter.grad, None
        slot = managed.find_slot(parameter) or taken.manage(name, parameter)
        late.append((taken.train(slot).gradient, values))
    taken.finish(managed.model)
    managed.index_slots()
    if backward.reduction is not None:
        backward.reduction.begin()
    for gradient, values in late:
        if values is not None:
            gradient.add(values.to(managed.connection.device, gradient.dtype), factor)
    backward.conclude()
    managed.connection.native.wait_gradients()
