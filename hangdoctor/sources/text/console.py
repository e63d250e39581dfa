"""Reads any text as a stream, and hands each line to the parser that knows it. The messages are in those parsers.

One file can hold a console, NCCL's log, RAS answers and stack dumps at once. A new parser must add its cues to
`_prefilter`, or it will not see its lines.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.log_events import KnownMessage, MessageKind, TextRead
from hangdoctor.sources import limits, names
from hangdoctor.sources.text import (
    c10d,
    error_lines,
    job_output,
    kernel,
    launchers,
    nccl,
    outside,
    own_reports,
    ras,
    stackdumps,
    tracebacks,
    watchdog,
)
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.lines import C10_HEADER, EXCEPTION, NCCL_HEADER, NO_PREFIX, Line, Unwrapper, split_line
from hangdoctor.sources.text.message import LogMessage
from hangdoctor.sources.text.prefilter import LastLines, Prefilter, PrefilterScan

PATTERNS = (*watchdog.PATTERNS, *c10d.PATTERNS, *launchers.PATTERNS, *outside.PATTERNS)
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
_WITHOUT_CUE = LastLines(
    (*job_output.PROGRESS_WORDS, *outside.BARE_WORDS),
    lambda text: job_output.is_progress(text) or text.encode().endswith(outside.BARE_WORDS),
    job_output.PROGRESS_LINES,
)
_CHAINED = ("  During handling of the above", "  The above exception was")  # indented as in torchrun's summary
_SUMMARY_RANK = re.compile(r"\s*rank +: (\d{1,6}) \(local_rank")


@cache
def _prefilter() -> Prefilter:
    cues = [pattern.cue for pattern in PATTERNS] + ["world_size=", "world_size:", "WORLD_SIZE=", "world size:"]
    cues += ["ProcessGroupNCCL.cpp", "distributed/elastic/", "distributed.elastic."]
    cues += [*nccl.CUES, *ras.CUES, *stackdumps.CUES, *tracebacks.CUES]
    cues += [*error_lines.CUES, *job_output.CUES, *kernel.CUES, *outside.CUES, *own_reports.CUES]
    return Prefilter(cues, (*ras.OPENINGS, *stackdumps.OPENINGS, *own_reports.OPENINGS, *kernel.OPENINGS))


def read_text(name: str, chunks: Iterable[bytes], room: int = limits.LOG_EVENTS) -> Evidence:
    """The log events in UTF-8 text, at most `room` of them."""
    reader, unwrapper = _TextReader(EventCollector(name, room)), Unwrapper()
    scan = PrefilterScan(_prefilter(), _WITHOUT_CUE)
    node = kernel.KernelLog(name)
    for numbers, texts in scan.blocks(chunks):
        unwrapper.measure(texts)
        reader.feed(unwrapper.feed(node.without_own(reader.nccl.without_calls(zip(numbers, texts, strict=True)))))
    reader.feed(unwrapper.flush())
    reader.finish()
    read = TextRead(
        process="",
        at=reader.events.next_at(),
        file=name,
        line=scan.lines,
        calm_lines=reader.calm_lines,
        prefixed_ranks=frozenset(reader.ranks),
        named_rank=names.rank_in(name),
        named_job=names.job_in(name),
        named_attempt=names.attempt_in(name),
    )
    gaps = []
    if reader.events.full:
        message = f"{name} was read only in part: there are more than {limits.LOG_EVENTS} different messages"
        gaps.append(Gap(message, "pass the logs of one job, or only their last part"))
    return Evidence(log_events=(*reader.events.in_order(), *node.events(), read), gaps=tuple(gaps))


class _TextReader:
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
        self._raised: tuple[tuple[str, str], tracebacks.Traceback] | None = None
        self._summarised: Line | None = None  # the line of torchrun's summary that names a rank
        self._quoting = False  # that rank's traceback follows
        self._calm = True  # no line so far belongs to an error
        self.calm_lines = 0
        self.ranks: set[int] = set()

    def feed(self, lines: Iterable[tuple[int, str]]) -> None:
        for number, text in lines:
            for line in split_line(number, text):
                self._line(line, text)

    def _line(self, line: Line, raw: str) -> None:
        if self._reports.feed(line) or not line.body:
            return
        if line.prefix.rank is not None:
            self.ranks.add(line.prefix.rank)
        self._output.feed(line, raw)
        if job_output.is_launch(line.body) or "Root Cause (first" in line.body:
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
        if self._dumps.feed(line) or self._ras.feed(line) or self._tracebacks.feed(line):
            self._end_message()
            return
        if line.body.lstrip().startswith('File "') and ", line" not in line.body:
            self._damaged(line, "frame")
        is_reason = self._continues(line) and self._message_lines[-1].body.endswith("Last error:")
        raised = None if is_reason and line.body.startswith("Error") else self._tracebacks.raised(line)
        if raised or not self._continues(line):
            self._end_message()
        if raised:
            traceback = self._tracebacks.close(line)
            traceback.quoted, self._quoting = self._quoting, False
            self._raised = raised, traceback
        else:
            error_lines.read(line, self.events)
            outside.read_shells_report(line, self.events)
        if "size" in line.body.lower() and (size := _WORLD_SIZE.search(line.body)):
            self.events.add(KnownMessage, line, message_kind=MessageKind.WORLD_SIZE, values=(size[1],))
        if not self._message_lines:
            self._message_raw = raw
        self._message_lines.append(line)

    def _damaged(self, line: Line, what: str) -> None:
        self.events.add(KnownMessage, line, message_kind=MessageKind.DAMAGED, values=(what,))

    def _attributed(self, line: Line) -> Line:
        """Under `@record`, torchrun's summary quotes a worker's traceback."""
        if found := _SUMMARY_RANK.match(line.body):
            self._summarised, self._quoting = line._replace(prefix=line.prefix._replace(rank=int(found[1]))), False
        elif self._summarised and line.prefix.label == self._summarised.prefix.label and line.prefix.rank is None:
            self._quoting |= line.body.lstrip().startswith("traceback : Traceback") or line.body.startswith(_CHAINED)
            if self._quoting:
                return line._replace(prefix=self._summarised.prefix)
        return line

    def _continues(self, line: Line) -> bool:
        if not 0 < len(self._message_lines) < _MESSAGE_LINES or line.number - self._message_lines[-1].number > 2:
            return False
        prefix = self._message_lines[0].prefix
        return line.prefix in (NO_PREFIX, prefix, prefix._replace(rank=None)) and not _NEW_MESSAGE.match(line.body)

    def _end_message(self) -> None:
        if not self._message_lines:
            return
        message, raised = LogMessage(self._message_lines, self.events, self._message_raw), self._raised
        self._message_lines, self._raised = [], None
        if raised:
            message.stack = raised[1].stack
        known = False
        for pattern in PATTERNS:
            if pattern.squeezed_cue in message.squeezed:
                for match in pattern.matches(message):
                    pattern.read(message, match)
                    known = True
        if not known and watchdog.looks_like_timeout(message):
            self._damaged(message.lines[0], "timeout")
        if raised:
            tracebacks.add_exception(message, *raised, known=known)

    def finish(self) -> None:
        self._end_message()
        self._output.flush()
        self.nccl.finish()
        self._ras.finish()
        self._dumps.finish()
