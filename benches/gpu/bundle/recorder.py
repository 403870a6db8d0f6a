"""A pytest plugin that records each case at once, so that a process that is ended loses nothing.

Each process appends to a file of its own. A case's last line holds: it is written when the case is
collected, when it starts, and when it ends.
"""

import faulthandler
import json
import os
import re
import signal
import sys
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from bundle.results import Case, Outcome

_RUNNING = "running"
_MISSING_PACKAGE = re.compile(r"^E +ModuleNotFoundError: (No module named '(?!offramp')\w+')", re.M)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="the folder for the records")
    parser.addoption("--share", default="0/1", help="run share I of N of the cases, as I/N")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config))
    # The log then shows where a case hung. The copy outlasts pytest's capture.
    faulthandler.register(signal.SIGTERM, os.dup(sys.stderr.fileno()), chain=True)


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._path: Path = config.getoption("record") / f"{os.getpid()}.jsonl"
        self._reports: list[pytest.TestReport] = []

    def _write(self, name: str, outcome: str, reason: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([name, outcome, reason]), file=file)

    def _write_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        reason = ""
        if isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
        elif report.longrepr:
            text = report.longreprtext
            reason = (re.findall(r"^E +(\S.*)", text, re.M) or text.splitlines())[0]
        self._write(report.nodeid, report.outcome, reason)

    def _log_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        output = [text for _, text in report.sections]
        print("", report.nodeid, report.longreprtext, *output, sep="\n", flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed and (missing := _MISSING_PACKAGE.search(report.longreprtext)):
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, missing[1])
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._log_failure(report)
        if not report.passed:
            self._write_report(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        share, shares = map(int, self._config.getoption("share").split("/"))
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % shares == share]
        for item in items:
            self._write(item.nodeid, Outcome.NOT_REACHED)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports.clear()
        self._write(nodeid, _RUNNING)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        if report.failed:
            self._log_failure(report)
        # A failure is recorded at once, since its teardown may hang.
        if report.failed or report.when == "teardown":
            self._write_report(max(self._reports, key=lambda one: (one.failed, one.skipped)))


def read(folder: Path, if_running: tuple[Outcome, str]) -> Iterator[Case]:
    """The cases of every process. One that never ended gets the given outcome and reason."""
    for path in sorted(folder.iterdir()):
        whole_lines = path.read_text().split("\n")[:-1]
        latest = {name: rest for name, *rest in map(json.loads, whole_lines)}
        for name, (outcome, reason) in latest.items():
            ending = if_running if outcome == _RUNNING else (Outcome(outcome), reason)
            yield Case(name, *ending)
