"""Where ZeRO's files have each trained parameter's master and moments.

Each rank's file has one flat tensor for each *bundle* of parameters, and its moments beside it. In
stages 1 and 2 a bundle is a parameter group: its parameters are joined, and the whole is cut into
one part a rank. In stage 3 it is a sub-group: each parameter is cut into equal parts, with padding,
and a rank joins its own parts.
"""

import math
import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offramp._checkpoint.foreign.pickles import Pickle, Run

#: For each optimizer, the role of each moment that one of DeepSpeed's or PyTorch's classes has.
_ROLES = {
    "adam": {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"},
    "lion": {"exp_avg": "exp_avg"},
    "adagrad": {"sum": "exp_avg_sq", "exp_avg_sq": "exp_avg_sq"},
}


@dataclass(frozen=True)
class Trained:
    shape: list[int]
    #: For "weights" and for each moment, the runs that make it up.
    runs: dict[str, list[Run]]
    steps: int
    #: Its parameter group's index.
    group: int


class _Share:
    """One rank's optimizer file."""

    def __init__(self, file: Pickle, rank: int, is_stage_3: bool) -> None:
        self._file, self._rank = file, rank
        self.top: dict[str, Any] = file.contents["optimizer_state_dict"]
        if is_stage_3:
            self.masters, base = self.top["fp32_flat_groups"], self.top["optimizer_state_dict"]
        else:
            self.masters = self.top["single_partition_of_fp32_groups"]
            base = self.top["base_optimizer_state"]
        if isinstance(base, list):  # `elastic_checkpoint` saves no groups.
            base = {"state": dict(enumerate(base)), "param_groups": []}
        self.groups: list[dict[str, Any]] = file.with_values(base["param_groups"])
        self._state: dict[int, dict[str, Any]] = base["state"]

    def group_of(self, bundle: int) -> int:
        return next((at for at, one in enumerate(self.groups) if bundle in one["params"]), bundle)

    def steps(self, bundle: int) -> int:
        group = self.groups[self.group_of(bundle)] if self.groups else {}
        shared = group.get("step", self.top.get("base_optimizer_state_step", 0))
        return int(self._file.with_values(self._state.get(bundle, {}).get("step", shared)))

    def optimizer(self) -> str:
        kept = {key for entry in self._state.values() for key in entry} - {"step"}
        options = self.groups[0] if self.groups else {"betas": None, "eps": None}
        name = "adagrad" if "betas" not in options else "adam" if "eps" in options else "lion"
        # DeepSpeed's Lion has a second moment, which it never uses.
        is_known = kept <= {*_ROLES[name], "exp_avg_sq"} and ("eps" in options or name == "lion")
        return name if is_known else f"an optimizer that keeps {', '.join(sorted(kept)) or 'none'}"

    def runs(self, bundle: int, roles: dict[str, str], folder: str) -> dict[str, Run]:
        master, entry = self.masters[bundle], self._state.get(bundle, {})
        tensors = {"weights": master} | {roles[key]: entry[key] for key in roles if key in entry}
        return {role: self._run_of(tensor, folder) for role, tensor in tensors.items()}

    def _run_of(self, tensor: Tensor, folder: str) -> Run:
        if tensor.numel() or (swap_id := getattr(tensor, "ds_id", None)) is None:
            return self._file.run_of(tensor)
        # It was on NVMe, and its swap file was copied.
        name = f"offloaded_tensors/rank{self._rank:02}/{swap_id}.tensor.swp"
        if not os.path.isfile(path := os.path.join(folder, name)):
            raise ValueError(f"{name} is missing")
        return Run(name, 0, os.path.getsize(path) // tensor.itemsize, tensor.dtype)


class Partitions:
    def __init__(
        self, folder: str, files: list[Pickle], bundles: list[dict[str, Any]], is_stage_3: bool
    ) -> None:
        """`bundles` has the shape of each parameter in each, by name."""
        shares = [_Share(file, rank, is_stage_3) for rank, file in enumerate(files)]
        first = shares[0]
        self.groups, self.optimizer = first.groups, first.optimizer()
        self.loss_scaler: object = first.top.get("loss_scaler")
        self.trained: dict[str, Trained] = {}
        for file, share in zip(files, shares, strict=True):
            if len(share.masters) != len(bundles) or any(
                share.steps(at) != first.steps(at) for at in range(len(bundles))
            ):
                raise ValueError(f"{file.name} is from another save than the other files")
        for at, shapes in enumerate(bundles):
            flats = [share.runs(at, _ROLES.get(self.optimizer, {}), folder) for share in shares]
            paddings = first.top.get("param_alignment_paddings")
            start = 0
            for index, (name, shape) in enumerate(shapes.items()):
                elements, cut = math.prod(shape), cut_evenly if is_stage_3 else _cut_joined
                runs = {
                    role: cut([flat[role] for flat in flats], start, elements) for role in flats[0]
                }
                self.trained[name] = Trained(list(shape), runs, first.steps(at), first.group_of(at))
                start += -(-elements // len(shares)) if is_stage_3 else elements
                start += paddings[at][index] if paddings else 0


def cut_evenly(flats: list[Run], start: int, elements: int) -> list[Run]:
    """A tensor that has an equal part at `start` of each rank's."""
    each = -(-elements // len(flats))
    return [
        flat.part(start, start + max(min(each, elements - rank * each), 0))
        for rank, flat in enumerate(flats)
    ]


def _cut_joined(flats: list[Run], start: int, elements: int) -> list[Run]:
    """A tensor that begins at `start` of all the ranks' together."""
    runs = []
    for flat in flats:
        runs.append(flat.part(start, start + elements))
        start -= flat.elements
    return runs
