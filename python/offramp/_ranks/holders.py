"""Which engine on this machine holds each rank's shards of the weights."""

from offramp._ranks.group import Ranks


class Holders:
    """A machine keeps one copy of the weights. Each rank holds its own shards, and the ranks take
    turns to hold copies of other machines' shards, as frozen parameters after their own.
    """

    def __init__(self, ranks: Ranks, parameters: int) -> None:
        self.parameters = parameters
        remote = [rank for rank in range(ranks.size) if rank not in ranks.mates]
        self.peers = [rank for rank in ranks.mates if rank != ranks.rank]
        #: The remote ranks whose shards this one holds.
        self.copied = remote[ranks.mates.index(ranks.rank) :: len(ranks.mates)]
        holders = {rank: (rank, 0) for rank in ranks.mates}
        for turn, rank in enumerate(remote):
            lap, mate = divmod(turn, len(ranks.mates))
            holders[rank] = ranks.mates[mate], 1 + lap
        self._holders = [holders[rank] for rank in range(ranks.size)]

    def parts(self, index: int) -> list[tuple[int | None, int]]:
        """For each rank's shard: the peer that holds it or None, and its index there."""
        return [
            (
                self.peers.index(holder) if holder in self.peers else None,
                lap * self.parameters + index,
            )
            for holder, lap in self._holders
        ]
