"""Holds all that a job puts on its drives against their free space."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from offramp._cli._planning.machine import survey_drive
from offramp._cli._planning.workload import ELEMENT_BYTES, Workload
from offramp._native import format_bytes

#: A checkpoint has the master and both moments of a trained parameter.
_STATE_BYTES = 12
SWAP, CHECKPOINTS, DOWNLOAD = "swap", "checkpoints", "the download"


class Need(NamedTuple):
    purpose: str
    folder: Path
    size_bytes: int


@dataclass(frozen=True)
class Drives:
    #: Where checkpoints go, and how many of them are kept.
    output: Path
    checkpoints: int
    #: Only Trainer leaves frozen weights out of them.
    saves_frozen: bool
    download: Need
    #: Whether the folders are on this machine, whose drives then tell their room.
    are_here: bool
    #: Of all drives together, if the user has said it.
    free_bytes: int | None = None

    def needs(self, swap: dict[str, int], workload: Workload) -> list[Need]:
        needs = [Need(SWAP, Path(folder), size_bytes) for folder, size_bytes in swap.items()]
        saved_bytes = self._checkpoint_bytes(workload)
        needs += [Need(CHECKPOINTS, self.output, saved_bytes), self.download]
        return [need for need in needs if need.size_bytes or need.purpose == SWAP]

    def problems(self, needs: list[Need]) -> list[str]:
        if self.free_bytes is not None:
            return _lack("the drive", self.free_bytes, "", needs)
        # Folders on one file system share its room.
        pools: dict[str, tuple[dict[str, Any], list[Need]]] = {}
        for need in needs if self.are_here else ():
            drive = survey_drive(need.folder.absolute())
            pools.setdefault(drive["pool"], (drive, []))[1].append(need)
        problems = []
        for drive, own in pools.values():
            folder = own[0].folder.absolute()
            if drive["refusal"] and own[0].purpose == SWAP:
                problems.append(f"{folder} cannot keep swap: {drive['refusal']}")
            elif drive["free_bytes"] is not None:
                problems += _lack(str(folder), drive["free_bytes"], drive["remark"], own)
        return problems

    def _checkpoint_bytes(self, workload: Workload) -> int:
        """Each has the trained weights too, which a save copies once more. It keeps the oldest
        until the newest is whole, and all of them share the frozen weights."""
        if not self.checkpoints:
            return 0
        trained, element_bytes = workload.trained_parameters, ELEMENT_BYTES[workload.dtype]
        frozen = sum(one.elements for one in workload.weights) - trained
        each_bytes = trained * (_STATE_BYTES + element_bytes)
        once_bytes = (trained + self.saves_frozen * frozen) * element_bytes
        return (self.checkpoints + 1) * each_bytes + once_bytes


def by_purpose(needs: list[Need]) -> dict[str, int]:
    purposes = (SWAP, CHECKPOINTS, DOWNLOAD)
    return {one: sum(need.size_bytes for need in needs if need.purpose == one) for one in purposes}


def in_words(sizes: dict[str, int]) -> str:
    """Such as "3 GiB: 1 GiB for swap, 2 GiB for checkpoints"."""
    parts = [f"{format_bytes(size)} for {purpose}" for purpose, size in sizes.items() if size]
    return f"{format_bytes(sum(sizes.values()))}: " * (len(parts) > 1) + ", ".join(parts)


def _lack(name: str, free_bytes: int, remark: str, needs: list[Need]) -> list[str]:
    sizes = by_purpose(needs)
    said = f"{name} has {format_bytes(free_bytes)} free{remark}, and needs {in_words(sizes)}"
    return [said] * (sum(sizes.values()) > free_bytes)
