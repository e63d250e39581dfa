"""Lines that give the reason of a failure without an exception: usage messages, C++ and NCCL's warnings."""

from __future__ import annotations

import re

from hangdoctor.model.output_events import ErrorLogged, ErrorSource
from hangdoctor.sources.text.events import MESSAGE_CHARS, EventCollector
from hangdoctor.sources.text.lines import Line

CUES = (
    ".py: error: ",
    "unrecognized arguments",
    "arguments are required",
    "nrecognized options",
    "can't open file",
    "No module named",
    "loading shared libraries",
    ": Assertion `",
    "Could not load library",
    "LLVM ERROR: ",
    "Exception in aoti",
    "worker died or was killed",
)

_SOURCES = (
    (
        ErrorSource.USAGE,
        r"(?!srun|slurm|sbatch|salloc)[\w./-]{1,200}(?:\.py|run|speed|launch|train): error: (.+)"
        r"|[^:]{1,80}: error: ((?:unrecognized|the following|one of the) arguments.+"
        r"|(?:argument|ambiguous option):? -.+)"
        r"|(?:srun|sbatch): (?:error: )?((?:[Ii]nvalid|[Uu]nrecognized|Unable to (?:create step|allocate)) .+)"
        r"|((?:Unrecognized (?:options|arguments):|FATAL Flags parsing error:|Could not override) .+)"
        r"|Error: ((?:No such (?:option|command)|Missing (?:option|argument)|Invalid value).+)"
        r"|\S{0,300}python[\d.]*: ((?:can't open file|No module named|Error while finding module) .+)",
    ),
    (ErrorSource.UNCAUGHT, r"\s*what\(\): +(?! |\[PG|\[Rank)(.+)|\(raylet\) (A worker died or was killed) "),
    (ErrorSource.NCCL, r".{0,300}? NCCL WARN (.+)"),
    (
        ErrorSource.NATIVE,
        r"\[[EF](?:\d{3,4} [\d:.]{8,20})? ?(?!ProcessGroup|socket\.|TCPStore)[\w.]{1,60}:\d{1,6}\] (.+)"
        r"|.{0,600}?(Assertion `.+ failed\.?)$"
        r"|.{0,300}?: (error while loading shared libraries: .+)"
        r"|((?:Could not load library|Unable to load any of|LLVM ERROR:|OMP: Error|double free or"
        r"|(?:free|malloc|munmap_chunk)\(\):) .+)",
    ),
    (
        ErrorSource.LOGGER,
        r"(?!.{0,120}distributed[./]elastic|.{0,80}launch\.py)(?:.{0,80}?\W)??(?:ERROR|CRITICAL|FATAL)\W{1,4}(\w.+)"
        r"|(?!srun|slurm|sbatch|salloc)(?:[^:]{1,80}: )?(?:[Ee]rror|[Ff]atal(?: error)?): (.+)",
    ),
)
_COMPILED = [(source, re.compile(regex)) for source, regex in _SOURCES]
_MAYBE = re.compile(r"rror|atal|ERROR|CRITICAL|FATAL|WARN |\[[EF]|what|Assertion|not |Un[ar]|python|free|\(\):")


def heeds(body: str) -> bool:
    return any(regex.match(body) for _, regex in _COMPILED)


def read(line: Line, events: EventCollector) -> None:
    body = line.body[: 2 * MESSAGE_CHARS]
    if _MAYBE.search(body):
        for source, regex in _COMPILED:
            if found := regex.match(body):
                events.add(ErrorLogged, line, source=source, reason=found[found.lastindex or 0].strip()[:MESSAGE_CHARS])
                return
