"""What the ranks settle among themselves around a step."""

from collections.abc import Sequence

from offramp._shared import Shared
from offramp._slot import Slot, TrainedSlot
from offramp._streamed import StreamedWeights

Norm = tuple[float, int | None, bool]


def publish_writes(shared: Shared, slots: Sequence[Slot], only_from: int | None = None) -> None:
    """Gives all ranks the weights that the lowest writing rank, or rank `only_from`, wrote.

    On return every rank is idle, and no rank is still reading another's weights.
    """
    for slot in slots:
        slot.weights.commit()
    shared.native.synchronize()
    streamed = [slot.weights for slot in slots if isinstance(slot.weights, StreamedWeights)]
    if shared.ranks.size == 1:
        return
    flags = shared.ranks.exchange([weights.is_written for weights in streamed])
    for weights, column in zip(streamed, zip(*flags, strict=True), strict=True):
        writers = (rank for rank, wrote in enumerate(column) if wrote and only_from in (None, rank))
        weights.publish(next(writers, None))
    if any(map(any, flags)):
        shared.ranks.barrier()


def copy_between_machines(shared: Shared, slots: Sequence[Slot]) -> None:
    """Sends this machine's changed shards to the others, and takes theirs."""
    if len(shared.ranks.mates) == shared.ranks.size:
        return
    for slot in slots:
        assert isinstance(slot.weights, StreamedWeights)
        slot.weights.copy_between_machines()
    shared.ranks.barrier()


def global_norm(shared: Shared, slots: Sequence[TrainedSlot]) -> Norm:
    """The norm over every rank's shards, summed in the order of the ranks."""
    squares, culprit, any_gradient = shared.native.norm()
    if shared.ranks.size == 1:
        return squares, culprit, any_gradient
    histories = [slot.gradient.history for slot in slots]
    rows = shared.ranks.exchange([squares, -1 if culprit is None else culprit, *histories])
    all_squares, culprits, *columns = zip(*rows, strict=True)
    for slot, column in zip(slots, columns, strict=True):
        if len(set(column)) > 1:
            raise RuntimeError(
                f"the gradient of '{slot.name}' was edited or cleared on some ranks only. Each "
                "rank holds a shard of it, so all must make the same changes"
            )
    return (
        sum(all_squares),
        min((int(at) for at in culprits if at >= 0), default=None),
        any_gradient,
    )
