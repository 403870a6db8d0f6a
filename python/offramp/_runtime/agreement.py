"""What the ranks agree on among themselves around a step."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from offramp._base.fingerprint import Watch
from offramp._params.connection import Connection
from offramp._params.slot import Slot, TrainedSlot
from offramp._params.streamed import StreamedWeights


class Norm(NamedTuple):
    sum_of_squares: float
    #: The first parameter whose gradient is not finite.
    culprit: int | None
    any_gradient: bool


def publish_writes(
    connection: Connection, slots: Sequence[Slot], only_from: int | None = None
) -> None:
    """Gives all ranks what each of them, or only rank `only_from`, has written to the weights.

    On return every rank is idle, and no rank is still reading another's weights.
    """
    Watch.judge([slot.weights.watch for slot in slots if slot.weights.watch is not None])
    for slot in slots:
        slot.weights.commit()
    connection.native.synchronize()
    if connection.ranks.size == 1:
        return
    streamed = [slot.weights for slot in slots if isinstance(slot.weights, StreamedWeights)]
    flags = connection.ranks.exchange([weights.written.flat is not None for weights in streamed])
    for weights, column in zip(streamed, zip(*flags, strict=True), strict=True):
        writers = (rank for rank, wrote in enumerate(column) if wrote and only_from in (None, rank))
        weights.publish(list(writers))
    if any(map(any, flags)):
        connection.ranks.barrier()


def has_unpublished_writes(slots: Sequence[Slot], trained: Sequence[TrainedSlot]) -> bool:
    """Whether this rank holds writes to weights or moments that wait for the ranks to meet."""
    for slot in slots:
        slot.weights.commit()
    streamed = (slot.weights for slot in slots if isinstance(slot.weights, StreamedWeights))
    moments = (moment.stored for slot in trained for moment in slot.state_tensors)
    return any(one.written.flat is not None for one in streamed) or any(
        one.has_edits for one in moments
    )


def copy_between_machines(connection: Connection, slots: Sequence[Slot]) -> None:
    """Sends this machine's changed shards to the others, and takes theirs."""
    if len(connection.ranks.mates) == connection.ranks.size:
        return
    for slot in slots:
        assert isinstance(slot.weights, StreamedWeights)
        slot.weights.stored.copy_between_machines()
    connection.ranks.barrier()


def global_norm(connection: Connection, slots: Sequence[TrainedSlot]) -> Norm:
    """The norm over every rank's shards, summed in the order of the ranks."""
    squares, culprit, any_gradient = connection.native.norm()
    if connection.ranks.size == 1:
        return Norm(squares, culprit, any_gradient)
    rows = connection.ranks.exchange(
        [squares, -1 if culprit is None else culprit]
        + [slot.gradient.is_present * (1 + slot.gradient.edits) for slot in slots]
        + [_state_history(slot) for slot in slots]
    )
    all_squares, culprits, *columns = zip(*rows, strict=True)
    for (what, slot), column in zip(product(("gradient", "state"), slots), columns, strict=True):
        if len(set(column)) > 1:
            raise RuntimeError(
                f"the {what} of '{slot.name}' was edited or cleared on some ranks only. Each "
                "rank holds a shard of it, so all must make the same changes"
            )
    return Norm(
        sum(all_squares),
        min((int(at) for at in culprits if at >= 0), default=None),
        any_gradient,
    )


def _state_history(slot: TrainedSlot) -> int:
    return 2 * (slot.shown_steps or 0) + any(moment.is_edited for moment in slot.state_tensors)
