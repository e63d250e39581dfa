"""Counts what was watched, in the process that reports, and fails a run in which nothing was."""

from __future__ import annotations

from typing import Any

import pytest

from hangdoctor.pytest_plugin.client import Result

MOST_LINES = 10
NOTHING_WATCHED = (
    "no test was watched, so this run proves nothing. A test's ranks must call `init_process_group`, all on this host, "
    "in a Python that keeps PYTHONPATH; if pytest is itself started once per rank, use `hangdoctor check`"
)


class Summary:
    def __init__(self) -> None:
        self._ran: set[str] = set()
        self._watched: set[str] = set()
        self._faults: dict[str, Result] = {}
        self._accepted: dict[str, None] = {}
        self._unmatched: list[str] | None = None
        self._gaps: dict[str, str] = {}
        self._unsupported: dict[str, str] = {}
        self._broken: str | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result: Result = getattr(report, "hangdoctor", Result())
        self._ran.add(report.nodeid)
        self._broken = self._broken or result.get("broken")
        if "commands" in result:
            self._faults.setdefault(report.nodeid, result)
        if "unsupported" in result and report.when != "teardown":  # where ranks are killed on purpose
            self._unsupported.setdefault(report.nodeid, result["unsupported"])
        elif result.get("gaps"):
            self._gaps[report.nodeid] = result["gaps"][0]
        if result.get("watched"):
            self._watched.add(report.nodeid)
            self._accepted.update(dict.fromkeys(result["accepted"]))
            earlier = result["unmatched"] if self._unmatched is None else self._unmatched
            self._unmatched = [note for note in earlier if note in result["unmatched"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and (self._broken or not self._watched):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._ran:
            return
        problem = self._broken or (None if self._watched else NOTHING_WATCHED)
        count = f"watched {len(self._watched)} of {len(self._ran)} tests, and found a fault in {len(self._faults)}"
        terminalreporter.write_sep("=", f"hangdoctor: {count}", red=bool(problem or self._faults), bold=True)
        gaps = [f"{test} was not watched: {gap}" for test, gap in self._gaps.items() if test not in self._watched]
        gaps[:0] = (f"{test} was not judged: {limit}" for test, limit in self._unsupported.items())
        for label, lines in (("note", [*self._accepted, *(self._unmatched or ())]), ("gap", gaps[:MOST_LINES])):
            for line in lines:
                terminalreporter.write_line(f"{label}: {line}")
        if problem:
            terminalreporter.write_line(f"error: {problem}", red=True)
        if self._faults:
            from hangdoctor.report import github

            if github.running():
                for result in list(self._faults.values())[: github.MOST_ANNOTATIONS]:
                    github.publish(result["commands"], result["summary"], terminalreporter)
