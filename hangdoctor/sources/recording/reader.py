"""Our own run folders. A live job and a post-mortem are read by the same code."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator

import msgspec

from hangdoctor.model.diagnosis import Gap, Job
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.facts import Fact
from hangdoctor.probe import wire
from hangdoctor.rundir import Run
from hangdoctor.sources.recording.facts import MALFORMED
from hangdoctor.sources.recording.frames import NewerFormat
from hangdoctor.sources.recording.log import LogReader

READ_AHEAD = 16  # logs


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._known: set[str] = set()
        self._logs: list[LogReader] = []

    def poll(self, *, last: bool = False) -> Iterator[Evidence]:
        """All that is new. The heads come first and then a segment of each log in turn, so memory stays bounded."""
        self._discover()
        yield self._heads()
        reading = list(self._logs)
        while reading:
            again = []
            for number, log in enumerate(reading):
                for later in reading[number + READ_AHEAD : number + READ_AHEAD + 1] if last else ():
                    later.read_ahead()
                if evidence := self._next_piece(log):
                    again.append(log)
                    yield evidence
            reading = again
        # Only now is it certain that everything before each log's end has been read.
        finished = [log for log in self._logs if last or log.closed]
        self._logs = [log for log in self._logs if not (last or log.closed)]
        yield Evidence(facts=tuple(fact for log in finished for fact in log.damage()))

    def _discover(self) -> None:
        try:
            names = sorted(entry.name for entry in os.scandir(self.run.logs) if entry.is_dir())
        except OSError:
            return
        self._logs += [LogReader(self.run.logs / name, self.run.sources) for name in names if name not in self._known]
        self._known.update(names)

    def _heads(self) -> Evidence:
        facts: list[Fact] = []
        gaps = []
        for log in list(self._logs):
            try:
                facts += log.head()
            except NewerFormat as newer:
                self._logs.remove(log)
                gaps.append(_newer(newer.version))
        in_order = sorted(_timed(facts), key=lambda pair: pair[0])
        return Evidence(facts=tuple(fact for _, fact in in_order), gaps=tuple(gaps), unreadable=bool(gaps))

    def _next_piece(self, log: LogReader) -> Evidence | None:
        try:
            frames = log.frames()
            if frames is None:
                return None
            head = [] if log.closed else log.head()
        except NewerFormat as newer:
            return Evidence(gaps=(_newer(newer.version),))
        facts, tracks = log.decode(frames)
        return Evidence(facts=(*head, *facts), tracks=tuple(tracks))


def read(run: Run) -> Iterator[Evidence]:
    """A whole run, as it is now."""
    yield from RunReader(run).poll(last=True)
    yield Evidence(job=job_of(run))


def reported(run: Run) -> list[str]:
    """The messages of the findings in the report that its supervisor saved."""
    try:
        return [str(each["message"])[:300] for each in json.loads((run.path / "report.json").read_bytes())["findings"]]
    except (OSError, *MALFORMED):
        return []


def outcome(run: Run) -> str | None:
    """The verdict of that report, with its first finding or gap."""
    try:
        report = json.loads((run.path / "report.json").read_bytes())
        first = next(iter([*report["findings"], *report["gaps"]]), {"message": "no fault was found"})
        lead = f"{first['kind']} ({first['certainty']})" if report["findings"] else report["verdict"]
        return f"{lead}: {first['message']}"[:400]
    except (OSError, *MALFORMED):
        return None


def job_of(run: Run) -> Job:
    try:
        return msgspec.json.decode(run.ending.read_bytes(), type=Job)
    except (OSError, *MALFORMED):
        return Job()


def _timed(facts: Iterable[Fact]) -> Iterator[tuple[int, Fact]]:
    """Times that keep each process's facts in their order, even if its clock jumped back."""
    latest: dict[str, int] = {}
    for fact in facts:
        latest[fact.process] = max(latest.get(fact.process, 0), fact.time_ns)
        yield latest[fact.process], fact


def _newer(version: int) -> Gap:
    message = f"a log has format {version}, and this release reads up to format {wire.VERSION}"
    return Gap(message, "upgrade hangdoctor to the release that made the recording")
