"""The evidence of a run: all of it as JSON, and what a terminal's last screens hold as text."""

import json
from collections import defaultdict
from dataclasses import asdict
from itertools import accumulate

from bundle import race
from bundle.results import Outcome, Result, is_green

#: The printed text, with its newline, is shorter than this.
LIMIT_CHARACTERS = 8000
_REASON_CHARACTERS = 160
_NAMES_A_REASON = 3
_COLUMNS = {
    "step_seconds": ("s a step", ".2f"),
    "tokens_a_second": ("tokens/s", ",.0f"),
    "start_seconds": ("start, s", ".0f"),
    "ram_gib": ("RAM, GiB", ".1f"),
    "vram_gib": ("VRAM, GiB", ".1f"),
    "loss": ("2nd loss", ".3f"),
}


def as_json(machine: str, results: list[Result]) -> str:
    parts = [
        {"name": one.name, "verdict": one.verdict, "counts": _counts([one])} | asdict(one)
        for one in results
    ]
    whole = {"machine": machine, "is_green": is_green(results), "counts": _counts(results)}
    return json.dumps(whole | {"parts": parts}, indent=1)


def as_text(machine: str, results: list[Result], is_miniature: bool) -> str:
    lines = [machine, "", _row("part", "verdict", "seconds", [one.value for one in Outcome])]
    for one in results:
        lines.append(_row(one.name, one.verdict, f"{one.seconds:.0f}", [*_counts([one]).values()]))
    lines.append(
        _row("all", "ok" if is_green(results) else "RED", "", [*_counts(results).values()])
    )
    for result in results:
        if result.name == race.NAME:
            lines += _race(result, is_miniature)
    # Each list gets its share of the room, and what it leaves goes to the next.
    lists = {
        Outcome.SKIPPED: "Could not run",
        Outcome.NOT_REACHED: "Not reached",
        Outcome.FAILED: "Failed",
    }
    for at, (outcome, title) in enumerate(lists.items()):
        room = (LIMIT_CHARACTERS - _length(lines) - 1) // (len(lists) - at)
        if entries := [entry for result in results for entry in _entries(result, outcome)]:
            lines += _fitted(["", f"{title}:", *entries], room)
    return "\n".join(lines)


def _counts(results: list[Result]) -> dict[str, int]:
    return {one.value: sum(len(result.having(one)) for result in results) for one in Outcome}


def _row(name: str, verdict: str, seconds: str, counts: list[object]) -> str:
    return f"{name:<12}{verdict:<14}{seconds:>7}" + "".join(f"{count:>13}" for count in counts)


def _race(result: Result, is_miniature: bool) -> list[str]:
    figures = {case.name: case.figures for case in result.having(Outcome.PASSED)}
    lines = ["", "The race, in MINIATURE: no figure is a GPU's" if is_miniature else "The race"]
    lines.append(" " * 29 + "".join(f"{title:>11}" for title, _ in _COLUMNS.values()))
    for name, own in figures.items():
        cells = (f"{own[key]:>11{style}}" for key, (_, style) in _COLUMNS.items())
        lines.append(f"{name:<29}" + "".join(cells))
    for job in race.JOBS:
        names = {engine: f"{job.name} {engine}" for engine in job.engines}
        rates = {one: figures[n]["tokens_a_second"] for one, n in names.items() if n in figures}
        ours, plain = rates.pop(race.OFFRAMP, None), rates.pop(race.PLAIN, None)
        if (usual := rates.pop(race.USUAL, None)) and ours:
            lines.append(
                f"{job.name}: turns are {ours / usual:.2f} times as fast as the usual order."
            )
        if ours and plain:
            lines.append(f"{job.name}: Offramp has {ours / plain:.0%} of plain's rate.")
        if ours and rates:
            best = max(rates, key=rates.__getitem__)
            lines.append(
                f"{job.name}: Offramp is {ours / rates[best]:.2f} times as fast as {best}."
            )
    return lines if figures else []


def _entries(result: Result, outcome: Outcome) -> list[str]:
    """One for each reason, since a fault tends to fail many cases alike."""
    names = defaultdict(list)
    for case in result.having(outcome):
        names[case.reason or "never started"].append(case.name.removeprefix("tests/"))
    entries = []
    for reason, own in names.items():
        shown = own[: _NAMES_A_REASON if outcome is Outcome.FAILED else 1]
        heading = f"  {result.name}, {len(own)}: {reason[:_REASON_CHARACTERS]}"
        entries.append("\n      ".join([heading, *(one for one in shown if one != result.name)]))
    return entries


def _fitted(entries: list[str], room: int) -> list[str]:
    if _length(entries) <= room:
        return entries
    note = "  and {} more reasons, which summary.json has"
    room -= _length([note.format(len(entries))])
    kept = sum(end <= room for end in accumulate(len(entry) + 1 for entry in entries))
    return [*entries[:kept], note.format(len(entries) - kept)]


def _length(lines: list[str]) -> int:
    return sum(len(line) + 1 for line in lines)
