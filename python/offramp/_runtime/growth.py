"""Parameters that the script unfreezes, or adds to the optimizer, in mid-run.

An engine's pages are fixed, so a larger engine starts and takes over from it. Everything in Python
stays the object that it is, and every parameter keeps its index.
"""

from collections.abc import Set

from torch import Tensor

from offramp import _native
from offramp._base.interrupts import handlers_deferred, uninterrupted
from offramp._base.log import logger
from offramp._gate.loans import end_loans
from offramp._gate.lock import GATE_LOCK
from offramp._gate.model import can_stream, check_trainable, dtype_after_cast
from offramp._params.backward import Start
from offramp._params.converted import refusal
from offramp._params.stash import announce_stashes
from offramp._ranks.group import Request
from offramp._runtime import checks, takeover
from offramp._runtime.external_state import foreseen_bytes
from offramp._runtime.managed import ManagedModel


def train_newcomers(managed: ManagedModel, also: Set[int] = frozenset()) -> None:
    """Trains all of the optimizer's parameters that want it, and those whose ids are in `also`.
    With several ranks, all must call it. Signal handlers must be deferred."""
    newcomers = _newcomers(managed, also)
    name = next((name for name, p in newcomers.items() if p.grad is not None), None)
    if name is not None and managed.config.job:
        raise RuntimeError(
            f"parameter '{name}' was frozen or not in the optimizer when offramp.initialize ran, "
            "and a job in the service cannot grow. Give initialize all that will ever train, and "
            "set requires_grad to False after it"
        )
    if newcomers and not managed.config.job and (name is not None or not _is_converted(managed)):
        _grow(managed, newcomers, _prepare(managed, newcomers))


def train_newcomers_early(managed: ManagedModel) -> None:
    """Around a backward, so that their gradients are like all others, and do not pile up on the
    device. The script may only be looking at them, so a refusal waits for the step."""
    if managed.config.job or managed.has_refused_newcomers:
        return
    if not _newcomers(managed) or _is_converted(managed):
        return
    with handlers_deferred():
        if not (newcomers := _newcomers(managed)):  # A handler has come first.
            return
        try:
            successor = _prepare(managed, newcomers)
        except (MemoryError, OSError, RuntimeError, TypeError, ValueError):
            managed.has_refused_newcomers = True
            return
        _grow(managed, newcomers, successor)


def train_newcomers_or_leave(managed: ManagedModel, needs_gradients: bool) -> dict[str, Tensor]:
    """For a save, which must work even if the engine cannot grow. Returns those that it has left:
    they have had no update, so their weights are all that there is of them."""
    train_newcomers_early(managed)
    if needs_gradients and any(p.grad is not None for p in _newcomers(managed).values()):
        train_newcomers(managed)
    return _newcomers(managed)


def _is_converted(managed: ManagedModel) -> bool:
    return any(slot.weights.is_converted for slot in managed.trained)


def _newcomers(managed: ManagedModel, also: Set[int] = frozenset()) -> dict[str, Tensor]:
    untrained = managed.untrained()
    ids = {id(p) for p in untrained if p.requires_grad or p.grad is not None or id(p) in also}
    if not ids:
        return {}
    managed.passes.close_sites()  # The model must show the parameters themselves.
    return takeover.name_parameters(managed.model, managed.groups, ids)


def _prepare(managed: ManagedModel, newcomers: dict[str, Tensor]) -> _native.Engine:
    """All that can be refused. It returns the larger engine, which is still empty."""
    ranks, ids = managed.connection.ranks, set(map(id, newcomers.values()))
    managed.connection.meet(Request.NEW_PARAMETER, len(newcomers))
    ranks.together(lambda: _check(managed, newcomers))
    if len({tuple(names) for names in ranks.together(lambda: list(newcomers))}) > 1:
        raise RuntimeError("the ranks have unfrozen different parameters; all must train the same")
    added = {name: p for name, p in newcomers.items() if managed.find_slot(p) is None}
    trained = [*managed.trained, *(slot for slot in managed.slots if id(slot.parameter) in ids)]
    external = managed.external_ids() & ids
    managed.taken.external |= external
    stash_bytes = foreseen_bytes(managed.client, external, ranks, managed.connection.device)
    return takeover.start_successor(
        managed.taken, added, {slot.index for slot in trained}, stash_bytes
    )


def _grow(managed: ManagedModel, newcomers: dict[str, Tensor], new: _native.Engine) -> None:
    connection, ranks, taken = managed.connection, managed.connection.ranks, managed.taken
    with GATE_LOCK:
        end_loans(connection.device)
        for slot in managed.slots:
            slot.weights.commit()
        connection.native.synchronize()
        ranks.barrier()  # No rank is still reading another's weights.
        old, count = connection.native, len(managed.slots)
        added = [p for p in newcomers.values() if managed.find_slot(p) is None]
        with uninterrupted():
            laps, total = 1 + len(taken.holders.copied), count + len(added)
            places = [lap * total + index for lap in range(laps) for index in range(count)]
            keeps_weights = any(slot.weights.is_exposed() for slot in managed.slots)
            ranks.together(lambda: new.succeed(old, places, keeps_weights))
            managed.timing.move_to(new)
            connection.move_to(new)
            taken.holders.parameters = total
            for slot in managed.slots:
                slot.weights.rehome()
            _add_slots(managed, newcomers)
    logger.info("now training %s too", checks.listed(list(newcomers)))
    announce_stashes(managed.weights.memory)


def _check(managed: ManagedModel, newcomers: dict[str, Tensor]) -> None:
    managed.check_members()
    managed.check_not_converted(managed.trained)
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


def _add_slots(managed: ManagedModel, newcomers: dict[str, Tensor]) -> None:
    taken, backward, late = managed.taken, managed.backward, []
    added = [p for p in newcomers.values() if managed.find_slot(p) is None]
    followers = takeover.followers_of(added, managed.model)
    for name, parameter in newcomers.items():
        # One that was put straight into a group has had a plain backward, or it would be here.
        factor = 1.0 if managed.watch.remove(parameter) else Start().missing_factor(backward)
        values, parameter.grad = parameter.grad, None
        slot = managed.find_slot(parameter) or taken.manage(
            name, parameter, followers.pop(id(parameter), ())
        )
        late.append((taken.train(slot).gradient, values, factor))
    managed.index_slots()
    if backward.reduction is not None:
        backward.reduction.begin()
    for gradient, values, factor in late:
        if values is not None:
            gradient.add(values.to(managed.connection.device, gradient.dtype) * factor, 1.0)
    backward.conclude()
    managed.connection.native.wait_gradients()
