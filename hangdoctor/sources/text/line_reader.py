"""Hands each line to the parser that knows it. The messages are in those parsers.

A new parser must also be asked in `is_plain`, or it will miss the lines that repeat.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from hangdoctor.model.log_events import KnownMessage, MessageKind
from hangdoctor.model.stacks import Stack
from hangdoctor.sources.text import (
    error_lines,
    job_output,
    nccl,
    outside,
    own_reports,
    patterns,
    ras,
    stackdumps,
    tracebacks,
    watchdog,
)
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.forms import NOT_PLAIN, Form
from hangdoctor.sources.text.lines import C10_HEADER, EXCEPTION, NCCL_HEADER, NO_PREFIX, Line, LinePrefix, split_line
from hangdoctor.sources.text.message import LogMessage
from hangdoctor.sources.text.tracebacks import Part

_ROOT_CAUSE = "Root Cause (first"
_MESSAGE_LINES = 24
_NEW_MESSAGE = re.compile(
    rf"{C10_HEADER}|{NCCL_HEADER}|[IWEF]\d{{4}} \d\d:|\[\d{{4}}-\d\d-\d\d |(?:INFO|WARNING|ERROR)[: ]|\s*what\(\):"
    r"|terminate called|srun: |slurmstepd|frame #|\s*\d{1,3}%\||-{20}|={20}|\[[1-9]\d*\]:$"
)
_WORLD_SIZE = re.compile(
    r"(?<![a-z][_ -])(?<![a-z])world[_ ]size\W{0,3}(?:[=:]|\.{3,}) ?(\d{1,6})\b(?!\.\d)", re.IGNORECASE
)
_SIGN_OF_AN_ERROR = re.compile(
    r'Traceback|File "|frame #|#\d+ \S+ from |\[[EF][\d ]|Error|Exception|what\(\)|terminate|[Tt]ime[d ]*out'
)
_INSIDE_AN_ERROR = re.compile(rf'\s*(?:File "|frame #|#\d+ \S+ from |{EXCEPTION}\b)')
_CHAINED = ("  During handling of the above", "  The above exception was")  # indented as in torchrun's summary
_SUMMARY_RANK = re.compile(r"\s*rank +: (\d{1,6}) \(local_rank")


def is_plain(body: str) -> bool:
    """Whether the line can matter only as part of a traceback or a message, or as the job's output."""
    if nccl.MARK in body or _ROOT_CAUSE in body or _is_damaged_frame(body) or _WORLD_SIZE.search(body):
        return False
    if _SUMMARY_RANK.match(body) or _starts_a_quote(body):
        return False
    return not (own_reports.heeds(body) or stackdumps.heeds(body) or ras.heeds(body))


def _is_damaged_frame(body: str) -> bool:
    return body.lstrip().startswith('File "') and ", line" not in body


def _starts_a_quote(body: str) -> bool:
    return body.lstrip().startswith("traceback : Traceback") or body.startswith(_CHAINED)


class LineReader:
    def __init__(self, events: EventCollector) -> None:
        self.events = events
        self.nccl = nccl.NcclLog(events)
        self._ras = ras.RasText(events)
        self._dumps = stackdumps.StackDumps(events)
        self._tracebacks = tracebacks.Tracebacks()
        self._reports = own_reports.OwnReports(events)
        self._output = job_output.JobOutputReader(events)
        self._message_lines: list[Line] = []
        self._message_raw = ""  # its first line, with the prefixes
        self._message_may_be_known = False
        self._raised: tuple[tuple[str, str], tracebacks.Traceback] | None = None
        self._summarised: Line | None = None  # the line of torchrun's summary that names a rank
        self._quoting = False  # that rank's traceback follows
        self._calm = True  # no line so far belongs to an error
        self.takes_shortcuts = False  # no parser is in a state in which a plain line would matter to it
        self.calm_lines = 0
        self.ranks: set[int] = set()

    def feed(self, lines: Iterable[tuple[int, str]]) -> None:
        for number, text in lines:
            for line in split_line(number, text):
                self._line(line, text)
        every_line_matters = self._calm or self._quoting or self._reports.is_open or self._dumps.in_watchdogs_stack
        self.takes_shortcuts = not every_line_matters

    def feed_plain(self, line: Line, raw: str, form: Form) -> None:
        """A shortcut for a plain line that is not empty."""
        if line.prefix.rank is not None:
            self.ranks.add(line.prefix.rank)
        self._output.feed_plain(line, raw, form.bearing, form.dated)
        if form.part is Part.EXCEPTION:
            self._message_line(line, raw, form)
        else:
            self._traceback_or_message(line, raw, form)

    def feed_frames(self, first: int, last: int, prefix: LinePrefix, inside: tracebacks.Inside) -> None:
        """A shortcut for a traceback's header and the plain lines after it, which have those numbers.

        If they end in a source line, the exception must be fed next.
        """
        if prefix.rank is not None:
            self.ranks.add(prefix.rank)
        self._output.feed_traceback(first, last)
        self._end_message()
        self._tracebacks.feed_frames(first, last, prefix, inside)

    @property
    def needs_date(self) -> bool:
        """No line has told when the run began, so a dated one must not go to `feed_frames`."""
        return not self._output.has_begun

    def _line(self, line: Line, raw: str) -> None:
        if self._reports.feed(line) or not line.body:
            return
        if line.prefix.rank is not None:
            self.ranks.add(line.prefix.rank)
        self._output.feed(line, raw)
        if job_output.is_launch(line.body) or _ROOT_CAUSE in line.body:
            self._tracebacks.forget(line.prefix)
        if self._calm:
            self._calm = not _SIGN_OF_AN_ERROR.search(line.body)
            self.calm_lines += self._calm
            if not self._calm and _INSIDE_AN_ERROR.match(line.body):
                self.calm_lines = 0  # the file starts inside a traceback, so those lines were its source code
        if nccl.MARK in line.body:
            self._end_message()
            self.nccl.feed(line, raw)
            if line.body.endswith("x across cluster]"):
                self.events.add(KnownMessage, line, message_kind=MessageKind.FOLDED)
            return
        line = self._attributed(line)
        if self._dumps.feed(line) or self._ras.feed(line):
            self._end_message()
        else:
            self._traceback_or_message(line, raw, NOT_PLAIN)

    def _traceback_or_message(self, line: Line, raw: str, form: Form) -> None:
        if self._tracebacks.feed(line):
            self._end_message()
        else:
            self._message_line(line, raw, form)

    def _message_line(self, line: Line, raw: str, form: Form) -> None:
        if not form.plain and _is_damaged_frame(line.body):
            self._damaged(line, "frame")
        continues = self._continues(line)
        is_reason = continues and self._message_lines[-1].body.endswith("Last error:")
        cannot_raise = form.part is Part.SOURCE or (is_reason and line.body.startswith("Error"))
        raised = None if cannot_raise else self._tracebacks.raised(line)
        if raised or not continues:
            self._end_message()
        if raised:
            traceback = self._tracebacks.close(line)
            traceback.quoted, self._quoting = self._quoting, False
            self._raised = raised, traceback
        elif form.may_give_reason:
            error_lines.read(line, self.events)
            outside.read_shells_report(line, self.events)
        if not form.plain and "size" in line.body.lower() and (size := _WORLD_SIZE.search(line.body)):
            self.events.add(KnownMessage, line, message_kind=MessageKind.WORLD_SIZE, values=(size[1],))
        if not self._message_lines:
            self._message_raw = raw
        self._message_may_be_known = form.may_be_known or bool(self._message_lines)  # a cue may span two lines
        self._message_lines.append(line)

    def _damaged(self, line: Line, what: str) -> None:
        self.events.add(KnownMessage, line, message_kind=MessageKind.DAMAGED, values=(what,))

    def _attributed(self, line: Line) -> Line:
        """Under `@record`, torchrun's summary quotes a worker's traceback."""
        if found := _SUMMARY_RANK.match(line.body):
            self._summarised, self._quoting = line._replace(prefix=line.prefix._replace(rank=int(found[1]))), False
        elif self._summarised and line.prefix.label == self._summarised.prefix.label and line.prefix.rank is None:
            self._quoting |= _starts_a_quote(line.body)
            if self._quoting:
                return line._replace(prefix=self._summarised.prefix)
        return line

    def _continues(self, line: Line) -> bool:
        if not 0 < len(self._message_lines) < _MESSAGE_LINES or line.number - self._message_lines[-1].number > 2:
            return False
        prefix = self._message_lines[0].prefix
        same_writer = line.prefix in (prefix, NO_PREFIX) or (
            line.prefix.rank is None and line.prefix == prefix._replace(rank=None)
        )
        return same_writer and not _NEW_MESSAGE.match(line.body)

    def _end_message(self) -> None:
        lines, raised = self._message_lines, self._raised
        if not lines:
            return
        self._message_lines, self._raised = [], None
        known = self._message_may_be_known and self._read_patterns(lines, raised[1].stack if raised else None)
        if raised:
            tracebacks.add_exception(self.events, lines, *raised, known=known)

    def _read_patterns(self, lines: list[Line], stack: Stack | None) -> bool:
        """Whether any has matched."""
        message = LogMessage(lines, self.events, self._message_raw, stack)
        known = False
        for pattern in patterns.cued(message.squeezed):
            for match in pattern.matches(message):
                pattern.read(message, match)
                known = True
        if not known and watchdog.looks_like_timeout(message.squeezed):
            self._damaged(message.lines[0], "timeout")
        return known

    def finish(self) -> None:
        self._end_message()
        self._output.flush()
        self.nccl.finish()
        self._ras.finish()
        self._dumps.finish()
