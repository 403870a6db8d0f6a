"""The blocks of a streamed model, and the groups of them that a module's call opens."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from offramp._params.block import Block
from offramp._params.cache import cache_of
from offramp._params.streamed import StreamedWeights
from offramp._params.weights import Weights


class Blocks:
    """Those of one engine."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        #: For each weight, a number that it shares with those that the same modules use.
        self.numbers: dict[Weights, int] = {}

    def divide(self, by_id: Mapping[int, Weights], called: Sequence[Sequence[nn.Module]]) -> None:
        """Gives a block to each weight that has none. Each list of modules is `called` as one."""
        callers: dict[int, dict[int, None]] = defaultdict(dict)
        for at, modules in enumerate(called):
            for parameter in (p for one in modules for p in one.parameters(recurse=False)):
                callers[id(parameter)][at] = None
        alike: dict[tuple[int, ...], list[Weights]] = defaultdict(list)
        for key, weights in by_id.items():
            if weights not in self.numbers:
                alike[tuple(callers[key])].append(weights)
        for block in self._blocks:  # The engine may have grown.
            block.find_parts()
        for users, members in alike.items():
            self.numbers |= dict.fromkeys(members, len(self.numbers))
            if streamed := [one for one in members if isinstance(one, StreamedWeights)]:
                self._blocks += _make_blocks(streamed, is_one_module=bool(users))
        for block in self._blocks:
            cache_of(block.members[0].stored.device).note_tier(block)


def _make_blocks(weights: Sequence[StreamedWeights], is_one_module: bool) -> list[Block]:
    """Those of a module move as one, unless the next module's could then not come meanwhile."""
    tenant = weights[0].seat.tenant
    bound_bytes = tenant.plan.cache_bytes or 0
    room_bytes = min(bound_bytes, tenant.plan.floor_bytes)
    size_bytes = sum(one.stored.size_bytes for one in weights)
    is_whole = is_one_module and not room_bytes // 2 < size_bytes <= bound_bytes
    pieces: list[list[StreamedWeights]] = []
    piece_bytes = 0
    for one in weights:
        piece_bytes += one.stored.size_bytes
        if not pieces or (not is_whole and piece_bytes > room_bytes // 4):
            pieces.append([])
            piece_bytes = one.stored.size_bytes
        pieces[-1].append(one)
    blocks = [Block(piece) for piece in pieces]
    for block, piece in zip(blocks, pieces, strict=True):
        piece[0].seat.cache.add(block, tenant)
        for at, one in enumerate(piece):
            one.seat.join(block, at)
    return blocks


class Group:
    def __init__(self, weights: Iterable[StreamedWeights]) -> None:
        self._weights = list(weights)
        self._cache, self._tenant = self._weights[0].seat.cache, self._weights[0].seat.tenant
        self._blocks = list(
            dict.fromkeys(filter(None, (one.seat.block() for one in self._weights)))
        )
        self._numbers = [block.number for block in self._blocks]

    def open(self, input_elements: int) -> int:
        """Returns how many refer to its memory already. The caller holds the gate's lock."""
        self._cache.enter(self._tenant, self._numbers, input_elements)
        opened: list[Block] = []
        try:
            for block in self._blocks:
                block.open()
                opened.append(block)
        except BaseException:
            self._close(opened)
            raise
        return sum(map(Block.holders, opened))

    def close(self, holders: int | None) -> bool:
        """If more than `holders` now refer to its memory, they get that on loan, so that they
        follow the weights. Returns whether that was so."""
        is_kept = holders is not None and self._is_kept(holders)
        places = [block.places for block in self._blocks]
        self._close(self._blocks)
        for block, own in zip(self._blocks, places, strict=True):
            held = [at for at, place in enumerate(own) if place.holders()] if is_kept else ()
            for at in held:
                self._cache.give_up(block)
                if at not in block.stale:
                    block.members[at].lend_place(own[at])
            for at in list(block.stale):
                block.members[at].end_call()
        return is_kept

    def _close(self, blocks: list[Block]) -> None:
        try:
            for block in blocks:
                block.close()
        finally:
            self._cache.leave(self._numbers)

    def _is_kept(self, holders: int) -> bool:
        if sum(map(Block.holders, self._blocks)) <= holders:
            return False
        for one in self._weights:  # A write through the gate holds the memory until then.
            if one.written.flat is not None:
                one.commit()
        is_last = all(map(Block.is_open_once, self._blocks))
        return is_last and sum(map(Block.holders, self._blocks)) > holders
