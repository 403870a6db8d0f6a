"""What became of each case and each part."""

from dataclasses import dataclass, field
from enum import Enum


class Outcome(str, Enum):
    """From the worst to the least telling."""

    FAILED = "failed"
    NOT_REACHED = "not reached"
    PASSED = "passed"
    SKIPPED = "skipped"


_VERDICTS = {
    Outcome.FAILED: "FAILED",
    Outcome.NOT_REACHED: "OUT OF TIME",
    Outcome.PASSED: "ok",
    Outcome.SKIPPED: "could not run",
}


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Outcome
    #: One line on why it did not pass.
    reason: str = ""
    #: What a contender of the race measured.
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    cases: list[Case]

    def having(self, outcome: Outcome) -> list[Case]:
        return [case for case in self.cases if case.outcome is outcome]

    @property
    def verdict(self) -> str:
        return next(_VERDICTS[outcome] for outcome in Outcome if self.having(outcome))


def is_green(results: list[Result]) -> bool:
    """A run in which nothing could run proves nothing."""
    outcomes = {case.outcome for result in results for case in result.cases}
    return outcomes - {Outcome.SKIPPED} == {Outcome.PASSED}
