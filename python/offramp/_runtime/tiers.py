"""Makes room in RAM for activations, by moving the engine's pages to the drive and back.

Only this rank's engine moves, so the ranks need not agree. Call it while no pass runs.
"""

import weakref
from typing import Any

from offramp import _native
from offramp._base import pinned
from offramp._base.calls import ask
from offramp._base.interrupts import uninterrupted
from offramp._base.log import logger
from offramp._gate.lock import GATE_LOCK
from offramp._native import format_bytes
from offramp._params.streamed import StreamedWeights
from offramp._runtime.managed import ManagedModel

_KINDS = ("weights", "gradients", "optimizer state")
#: As `replan` last heard them.
_PASSES: "weakref.WeakKeyDictionary[ManagedModel, int]" = weakref.WeakKeyDictionary()


def replan(managed: ManagedModel, activation_bytes: int, passes: int) -> int:
    """Returns the RAM that activations now have, which is less than they want only if nothing more
    can move. RAM goes back to the pages once they want under half of what they were given.

    `passes` is how often a step fetches the weights for forward and backward, and lands all
    gradients.
    """
    _PASSES[managed], demand = passes, _demand(managed, activation_bytes, passes)
    if ask(managed.connection.native, "must_replan", **demand):
        _move(managed, demand)
    return managed.weights.memory.account.activation_bytes()


def activation_room(managed: ManagedModel) -> int:
    """The most that `replan` could give to activations, while a journal keeps its rings."""
    if managed.config.job:  # The service has its pages.
        return managed.weights.memory.account.activation_bytes()
    return int(ask(managed.connection.native, "activation_room", **_demand(managed, 0, 1)))


def next_round(managed: ManagedModel, **window: object) -> list[int]:
    """For each of its micro-batches, the RAM that a round wants which ends with that one."""
    window |= {"ram_bytes": activation_room(managed)}
    native, demand = managed.connection.native, _demand(managed, 0, 1)
    return list(ask(native, "next_round", window=window, demand=demand))


def fit_activations(managed: ManagedModel) -> None:
    """Plans again if saved activations have outgrown their RAM since the last call."""
    account = managed.weights.memory.account
    if (peak_bytes := account.take_activation_peak()) and peak_bytes > account.activation_bytes():
        replan(managed, peak_bytes, _PASSES.get(managed, managed.backward.accumulation_steps))


def _demand(managed: ManagedModel, activation_bytes: int, passes: int) -> dict[str, Any]:
    streamed = _streamed(managed)
    is_in_place = managed.connection.device.type == "cpu" and not streamed
    return {
        "budget_bytes": managed.weights.memory.account.shared_bytes(),
        "activation_bytes": activation_bytes,
        "passes": passes,
        "weights_stay": is_in_place or any(one.is_exposed() for one in streamed),
    }


def _streamed(managed: ManagedModel) -> list[StreamedWeights]:
    return [slot.weights for slot in managed.slots if isinstance(slot.weights, StreamedWeights)]


def _move(managed: ManagedModel, demand: dict[str, Any]) -> None:
    native, streamed = managed.connection.native, _streamed(managed)
    native.synchronize()
    is_shrinking = demand["activation_bytes"] < managed.weights.memory.account.activation_bytes()
    if is_shrinking and managed.connection.device.type == "cuda":
        pinned.give_back(managed.connection.device)
    with uninterrupted(), GATE_LOCK:
        for weights in () if demand["weights_stay"] else streamed:
            weights.commit()  # One who held a `state_dict()` may have written to the engine's RAM.
            weights.rehome()
        moved, after = ask(native, "replan", **demand), ask(native, "stats")
        managed.weights.memory.claim(managed.connection, after["host_bytes"])
        for block in {one.seat.block() for one in streamed}:
            if block is not None:
                managed.weights.cache.note_tier(block)
    for notice in dict.fromkeys(_native.take_notices()):
        logger.warning(notice)
    wanted = f"{format_bytes(demand['activation_bytes'])} of saved activations"
    if moved["refusal"]:
        logger.warning("nothing has moved to make room for %s: %s", wanted, moved["refusal"])
        return
    lacks_journal = moved["left_bytes"][-1] > 0 and not after["journal_bytes"]
    logger.info(
        "beside %s, %s. The engine now has %s in RAM, and %s on disk in %s%s",
        wanted,
        ", ".join(_changes(moved)),
        format_bytes(after["host_bytes"]),
        format_bytes(after["disk_bytes"] + after["journal_bytes"]),
        managed.config.swap_folder,
        ". That state has no journal, so each step rewrites it" * lacks_journal,
    )


def _changes(moved: dict[str, Any]) -> list[str]:
    changes = [
        f"{format_bytes(abs(size))} of {kind} went to {'disk' if size > 0 else 'RAM'}"
        for kind, size in zip(_KINDS, moved["left_bytes"], strict=True)
        if size
    ]
    if dropped_bytes := moved["dropped_bytes"]:
        changes[0] += f" ({format_bytes(dropped_bytes)} are in the model's files, and not written)"
    return changes
