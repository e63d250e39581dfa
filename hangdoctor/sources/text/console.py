"""Reads any text as a stream. One file can hold a console, NCCL's log, RAS answers and stack dumps at once.

A new parser goes into `line_reader.py`. It must add its cues to `_prefilter`, or it will not see its lines.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.log_events import TextRead
from hangdoctor.sources import limits, names
from hangdoctor.sources.text import (
    error_lines,
    job_output,
    kernel,
    nccl,
    outside,
    own_reports,
    ras,
    stackdumps,
    tracebacks,
)
from hangdoctor.sources.text.block_reader import BlockReader
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.line_reader import LineReader
from hangdoctor.sources.text.lines import Unwrapper
from hangdoctor.sources.text.patterns import PATTERNS
from hangdoctor.sources.text.prefilter import LastLines, Prefilter, PrefilterScan

_WITHOUT_CUE = LastLines(
    (*job_output.PROGRESS_WORDS, *outside.BARE_WORDS),
    lambda text: job_output.is_progress(text) or text.encode().endswith(outside.BARE_WORDS),
    job_output.PROGRESS_LINES,
)


@cache
def _prefilter() -> Prefilter:
    cues = [pattern.cue for pattern in PATTERNS] + ["world_size=", "world_size:", "WORLD_SIZE=", "world size:"]
    cues += ["ProcessGroupNCCL.cpp", "distributed/elastic/", "distributed.elastic."]
    cues += [*nccl.CUES, *ras.CUES, *stackdumps.CUES, *tracebacks.CUES]
    cues += [*error_lines.CUES, *job_output.CUES, *kernel.CUES, *outside.CUES, *own_reports.CUES]
    return Prefilter(cues, (*ras.OPENINGS, *stackdumps.OPENINGS, *own_reports.OPENINGS, *kernel.OPENINGS))


def read_text(name: str, chunks: Iterable[bytes], room: int = limits.LOG_EVENTS) -> Evidence:
    """The log events in UTF-8 text, at most `room` of them."""
    reader, unwrapper = LineReader(EventCollector(name, room)), Unwrapper()
    blocks = BlockReader(reader)
    scan = PrefilterScan(_prefilter(), _WITHOUT_CUE)
    node = kernel.KernelLog(name)
    for numbers, texts in scan.blocks(chunks):
        unwrapper.measure(texts)
        lines = zip(numbers, texts, strict=True)
        if nccl.has_calls(texts):  # one at a time, since a line that is read tells which later ones can be skipped
            reader.feed(unwrapper.feed(node.without_own(reader.nccl.without_calls(lines))))
            continue
        all_the_jobs = node.passes_over(texts)
        if unwrapper.is_active or not all_the_jobs:
            left = list(unwrapper.feed(lines if all_the_jobs else node.without_own(lines)))
            numbers, texts = [number for number, _ in left], [text for _, text in left]
        blocks.feed(numbers, texts)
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
