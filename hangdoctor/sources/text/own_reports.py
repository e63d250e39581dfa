"""What hangdoctor itself printed around a job: where it recorded, and the first finding of each report."""

from __future__ import annotations

import re
from itertools import takewhile

from hangdoctor.model.diagnosis import Certainty, Excerpt, Finding, Kind, Place
from hangdoctor.model.log_events import KnownMessage, MessageKind
from hangdoctor.model.output_events import Completed, ReportPrinted, RunAnnounced
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.lines import Line

_TITLES = ("deadlock", *(kind.value for kind in Kind))
CUES = ("hangdoctor: ",)
OPENINGS = tuple(sorted({f"{title[-1]} ({certainty.value}): " for title in _TITLES for certainty in Certainty}))

_TITLE = re.compile(rf"(?:^|\])({'|'.join(_TITLES)}) \((proven|likely|predicted)\): (.*)")  # or right after a bar
_END = re.compile(r"more: hangdoctor explain ([\w-]+)")
_RECORDING = re.compile(r"hangdoctor: recording in (.+)")
_WITHDRAWN = re.compile(
    r"hangdoctor: (?:the deadlock has dissolved|the job is moving again|clean: |inconclusive: )|clean: no fault in "
)
_SOURCE = re.compile(r"([>? ]) +(\d{1,9}) \|(?: (.*))?")
_FILE = re.compile(r"(\S+\.py):\d")
_PLACE = re.compile(r"rank (\d{1,7}) \((?:([^\s,()]+)(?:, |\)))?(?:pid (\d{1,9}))?(?:(?:, )?GPU ([^)]+))?")
_SPAN = re.compile(r"(\d{1,7})(?:-(\d{1,7}))?")
_LONGEST_LINES = 200


def heeds(body: str) -> bool:
    """Whether the line can matter while no report is open."""
    return body.startswith("hangdoctor: ") or bool(_TITLE.search(body) or _WITHDRAWN.match(body))


class OwnReports:
    def __init__(self, events: EventCollector) -> None:
        self._events = events
        self._lines: list[Line] = []

    @property
    def is_open(self) -> bool:
        return bool(self._lines)

    def feed(self, line: Line) -> bool:
        """Whether the line belongs to a report, whose quotations must not pass for the job's own errors."""
        body = line.body
        if "): " in body and _TITLE.search(body):
            self._lines = [line]
        elif self._lines and line.prefix == self._lines[0].prefix and _is_laid_out(body):
            self._lines.append(line)
            if end := _END.match(body):
                self._add(end[1])
            if end or len(self._lines) > _LONGEST_LINES:
                self._lines = []
        elif recording := _RECORDING.match(body):
            self._events.add(RunAnnounced, line, folder=recording[1][:1000])
        elif _WITHDRAWN.match(body):
            self._events.add(KnownMessage, line, message_kind=MessageKind.REPORT_WITHDRAWN)
            if "clean: " in body:
                self._events.add(Completed, line, rank=None)
        else:
            return body.startswith("hangdoctor: ")
        return True

    def _add(self, kind: str) -> None:
        title = _TITLE.search(self._lines[0].body)
        if title is None or kind not in _TITLES[1:]:
            return
        at_fault = self._paragraph("at fault: ") or self._paragraph("waited for: ")
        places = [Place(int(m[1]), m[2], int(m[3]) if m[3] else None, m[4]) for m in _PLACE.finditer(at_fault)]
        finding = Finding(
            kind=Kind(kind),
            certainty=Certainty(title[2]),
            message=self._continued(0, title[3]),
            help=self._paragraph("help: "),
            culprits=_ranks(at_fault),
            places=tuple(places),
            excerpts=self._excerpts(),
        )
        self._events.add(ReportPrinted, self._lines[0], finding=finding, rank=None)

    def _paragraph(self, lead: str) -> str:
        starts = (index for index, line in enumerate(self._lines) if line.body.startswith(lead))
        index = next(starts, None)
        return "" if index is None else self._continued(index, self._lines[index].body.removeprefix(lead))

    def _continued(self, index: int, text: str) -> str:
        """With the indented lines that follow, up to an empty one."""
        later = takewhile(lambda line: line.body.startswith("  "), self._lines[index + 1 :])
        return " ".join([text, *(line.body.strip() for line in later)])

    def _excerpts(self) -> tuple[Excerpt, ...]:
        """The first one. Its file is named above it, unless it is that of every frame."""
        file, rows = None, list[re.Match[str]]()
        for line in self._lines[1:]:
            if row := _SOURCE.fullmatch(line.body):
                if rows and int(row[2]) <= int(rows[-1][2]):
                    break
                rows.append(row)
            elif rows and line.body.strip() != ":":
                break
            elif (named := _FILE.search(line.body)) and (file is None or "-->" in line.body):
                file = named[1]
        marked = next((row for row in rows if row[1] != " "), None)
        if file is None or marked is None:
            return ()
        return (Excerpt(file, tuple((int(row[2]), row[3] or "") for row in rows), int(marked[2]), marked[1] == ">"),)


def _is_laid_out(body: str) -> bool:
    """Other writers may print between a report's lines."""
    leads = (" ", "> ", "? ", "stalled: ", "at fault: ", "waited for: ", "help: ", "more: ")
    return not body or (body.startswith(leads) and not body.startswith('  File "'))


def _ranks(at_fault: str) -> tuple[int, ...]:
    listed = re.split(r" on | and ", re.sub(r"\([^)]*\)", "", at_fault))[0]
    spans = [(int(low), int(high or low)) for low, high in _SPAN.findall(listed)[:64]]
    return tuple(sorted({rank for low, high in spans if high < RANKS for rank in range(low, high + 1)}))
