"""Asks the engine's `tools/planner/` for the best plan of a job."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from offramp import _native
from offramp._cli._planning.machine import ASSUMED_RATES, Machine
from offramp._cli._planning.workload import Pass, Workload

#: The fields of the engine's `Answer`.
Answer = dict[str, Any]


@dataclass(frozen=True)
class Request:
    machine: Machine
    tokens_a_step: int | None
    folders: list[str]
    #: The path of the user's own config; None has one chosen.
    config_path: str | None
    moments: str


def choose(workload: Workload, request: Request) -> Answer:
    """If no plan fits, the one that comes nearest."""
    machine = replace(request.machine, rates=ASSUMED_RATES | request.machine.rates)
    job = vars(workload) | {
        "weights": [one._asdict() for one in workload.weights],
        "dtype": workload.dtype.replace("fp", "f"),
        "passes": [_fields_of(workload.passes.get(checkpoints)) for checkpoints in (False, True)],
    }
    question = {"workload": job, "request": asdict(replace(request, machine=machine))}
    return dict(json.loads(_native.plan(json.dumps(question))))


def _fields_of(traced: Pass | None) -> dict[str, Any] | None:
    if traced is None:
        return None
    return vars(traced) | {"moments": [one._asdict() for one in traced.moments]}
