"""Reads any text as a stream. One file can hold a console, NCCL's log, RAS answers and stack dumps at once."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.log_events import KnownMessage, MessageKind, TextRead
from hangdoctor.sources import limits, names
from hangdoctor.sources.text import c10d, launchers, nccl, ras, stackdumps, tracebacks, watchdog
from hangdoctor.sources.text.events import Record
from hangdoctor.sources.text.lines import C10_HEADER, EXCEPTION, NCCL_HEADER, NOBODY, Line, Unwrapper, spoken
from hangdoctor.sources.text.message import LogMessage
from hangdoctor.sources.text.prefilter import Prefilter, PrefilterPass

WORDINGS = (*watchdog.WORDINGS, *c10d.WORDINGS, *launchers.WORDINGS)
_PASSAGE_LINES = 24
_NEW_MESSAGE = re.compile(
    rf"{C10_HEADER}|{NCCL_HEADER}|[IWEF]\d{{4}} \d\d:|\[\d{{4}}-\d\d-\d\d |(?:INFO|WARNING|ERROR)[: ]|\s*what\(\):"
    r"|terminate called|srun: |slurmstepd|frame #|\s*\d{1,3}%\||-{20}|={20}|\[[1-9]\d*\]:$"
)
_WORLD_SIZE = re.compile(
    r"(?<![a-z][_ -])(?<![a-z])world[_ ]size\W{0,3}(?:[=:]|\.{3,}) ?(\d{1,6})\b(?!\.\d)", re.IGNORECASE
)
_ALARMING = re.compile(
    r'Traceback|File "|frame #|#\d+ \S+ from |\[[EF][\d ]|Error|Exception|what\(\)|terminate|[Tt]ime[d ]*out'
)
_INSIDE_AN_ERROR = re.compile(rf'\s*(?:File "|frame #|#\d+ \S+ from |{EXCEPTION}\b)')
_SUMMARY_RANK = re.compile(r"\s*rank +: (\d{1,6}) \(local_rank")


@cache
def _prefilter() -> Prefilter:
    cues = [pattern.cue for pattern in WORDINGS] + ["world_size=", "world_size:", "WORLD_SIZE=", "world size:"]
    cues += ["ProcessGroupNCCL.cpp", "distributed/elastic/", "distributed.elastic."]
    cues += [*nccl.CUES, *ras.CUES, *stackdumps.CUES, *tracebacks.CUES]
    return Prefilter(cues, (*ras.OPENINGS, *stackdumps.OPENINGS))


def read_text(name: str, chunks: Iterable[bytes], room: int = limits.STATEMENTS) -> Evidence:
    """The statements in UTF-8 text, at most `room` of them."""
    reader, sifting, unwrapper = _Reader(Record(name, room)), PrefilterPass(_prefilter()), Unwrapper()
    for numbers, texts in sifting.runs(chunks):
        unwrapper.measure(texts)
        reader.feed(unwrapper.feed(reader.nccl.without_calls(zip(numbers, texts, strict=True))))
    reader.feed(unwrapper.flush())
    reader.finish()
    read = TextRead(
        process="",
        at=reader.record.tick(),
        file=name,
        line=sifting.lines,
        calm_lines=reader.calm_lines,
        named_rank=names.rank_in(name),
        named_job=names.job_in(name),
        named_attempt=names.attempt_in(name),
    )
    gaps = []
    if reader.record.full:
        message = f"{name} was read only in part: there are more than {limits.STATEMENTS} different messages"
        gaps.append(Gap(message, "pass the logs of one job, or only their last part"))
    return Evidence(log_events=(*reader.record.statements(), read), gaps=tuple(gaps))


class _Reader:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.nccl = nccl.NcclLog(record)
        self._ras = ras.RasText(record)
        self._dumps = stackdumps.StackDumps(record)
        self._tracebacks = tracebacks.Tracebacks()
        self._passage: list[Line] = []
        self._raised: tuple[tuple[str, str], tracebacks.Traceback] | None = None
        self._summarised: Line | None = None  # the line of torchrun's summary that names a rank
        self._quoting = False  # that rank's traceback follows
        self._calm = True
        self.calm_lines = 0

    def feed(self, lines: Iterable[tuple[int, str]]) -> None:
        for number, text in lines:
            for line in spoken(number, text):
                self._line(line, text)

    def _line(self, line: Line, raw: str) -> None:
        if not line.body:
            return
        if self._calm:
            self._calm = not _ALARMING.search(line.body)
            self.calm_lines += self._calm
            if not self._calm and _INSIDE_AN_ERROR.match(line.body):
                self.calm_lines = 0  # they were its source lines, and its start is cut off
        if nccl.MARK in line.body:
            self._end_passage()
            self.nccl.feed(line, raw)
            if line.body.endswith("x across cluster]"):
                self.record.state(KnownMessage, line, message_kind=MessageKind.FOLDED)
            return
        line = self._attributed(line)
        if self._dumps.feed(line) or self._ras.feed(line) or self._tracebacks.feed(line):
            self._end_passage()
            return
        if line.body.lstrip().startswith('File "') and ", line" not in line.body:
            self._damaged(line, "frame")
        raised = self._tracebacks.raised(line)
        if raised or not self._continues(line):
            self._end_passage()
        if raised:
            self._raised, self._quoting = (raised, self._tracebacks.close(line)), False
        if "size" in line.body.lower() and (size := _WORLD_SIZE.search(line.body)):
            self.record.state(KnownMessage, line, message_kind=MessageKind.WORLD_SIZE, values=(size[1],))
        self._passage.append(line)

    def _damaged(self, line: Line, what: str) -> None:
        self.record.state(KnownMessage, line, message_kind=MessageKind.DAMAGED, values=(what,))

    def _attributed(self, line: Line) -> Line:
        """Under `@record`, torchrun's summary quotes a worker's traceback."""
        if found := _SUMMARY_RANK.match(line.body):
            self._summarised, self._quoting = line._replace(prefix=line.prefix._replace(rank=int(found[1]))), False
        elif self._summarised and line.prefix.label == self._summarised.prefix.label and line.prefix.rank is None:
            self._quoting |= line.body.lstrip().startswith("traceback : Traceback")
            if self._quoting:
                return line._replace(prefix=self._summarised.prefix)
        return line

    def _continues(self, line: Line) -> bool:
        if not 0 < len(self._passage) < _PASSAGE_LINES or line.number - self._passage[-1].number > 2:
            return False
        prefix = self._passage[0].prefix
        return line.prefix in (NOBODY, prefix, prefix._replace(rank=None)) and not _NEW_MESSAGE.match(line.body)

    def _end_passage(self) -> None:
        if not self._passage:
            return
        passage, raised = LogMessage(self._passage, self.record), self._raised
        self._passage, self._raised = [], None
        if raised:
            passage.stack = raised[1].stack
        known = False
        for pattern in WORDINGS:
            if pattern.key in passage.squeezed:
                for match in pattern.matches(passage):
                    pattern.read(passage, match)
                    known = True
        if not known and "WorkNCCL(Seq" in passage.squeezed and "aughtcollective" in passage.squeezed:
            self._damaged(passage.lines[0], "timeout")
        if raised:
            tracebacks.state_exception(passage, *raised, known=known)

    def finish(self) -> None:
        self._end_passage()
        self.nccl.finish()
        self._ras.finish()
        self._dumps.finish()
