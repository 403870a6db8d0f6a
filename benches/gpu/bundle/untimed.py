"""Runs parts side by side, and gathers their cases."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bundle import processes, recorder
from bundle.parts import Part
from bundle.results import Case, Outcome, Result

_GOOD_STATUSES = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def run(parts: list[Part], at_once: int, logs: Path, deadline: float) -> list[Result]:
    with ThreadPoolExecutor(at_once) as pool:
        started = [
            [pool.submit(_run_share, part, share, logs, deadline) for share in range(part.shares)]
            for part in parts
        ]
        return [
            _join(part.name, [share.result() for share in shares])
            for part, shares in zip(parts, started, strict=True)
        ]


def _run_share(part: Part, share: int, logs: Path, deadline: float) -> Result:
    name = f"{part.name}-{share}" if part.shares > 1 else part.name
    with tempfile.TemporaryDirectory() as folder:
        (records := Path(folder, "records")).mkdir()
        command = [*part.command(), f"--record={records}", f"--share={share}/{part.shares}"]
        # The tests' files then go with this folder, even if pytest is killed.
        variables = part.variables | {"PYTEST_DEBUG_TEMPROOT": folder}
        ending = processes.run(command, variables, logs / f"{name}.log", deadline)
        if ending.status is None:
            unfinished = Outcome.NOT_REACHED, "was running when the time ran out"
        else:
            unfinished = Outcome.FAILED, ending.cause()
        cases = list(recorder.read(records, unfinished))
    # A process may also fail or hang outside its cases: as it starts, collects or exits.
    if ending.status not in _GOOD_STATUSES and all(c.outcome is not unfinished[0] for c in cases):
        is_cut = ending.status is None
        reason = "the time ran out outside any case, so more may be missing" if is_cut else None
        cases.append(Case(name, unfinished[0], reason or unfinished[1]))
    return Result(name, ending.seconds, cases)


def _join(name: str, shares: list[Result]) -> Result:
    """Every rank reports each case, and the worst report holds."""
    worst: dict[str, Case] = {}
    for outcome in Outcome:
        for share in shares:
            for case in share.having(outcome):
                worst.setdefault(case.name, case)
    cases = list(worst.values()) or [Case(name, Outcome.SKIPPED, "it has no case for this machine")]
    return Result(name, max(share.seconds for share in shares), cases)
