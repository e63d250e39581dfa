"""Python's and rich's tracebacks, followed for each line prefix. One that is interleaved with another gets no stack.

A fatal error that has no traceback goes into `_FATAL` and `CUES`. Whose fault an exception is goes into
`analysis/knowledge/exceptions.py`. One whose text matches a pattern of `c10d.py` counts as a symptom.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from hangdoctor.model.log_events import PrintedException
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.sources.limits import FRAMES
from hangdoctor.sources.text.events import MESSAGE_CHARS, QUOTED_CHARS, EventCollector, frame
from hangdoctor.sources.text.lines import EXCEPTION, Line, LinePrefix

CUES = (
    '.py", line ',
    "most recent call",
    "Exception in thread",
    "in creation task",
    "ception ignored",
    "terminated with",
    "Fatal Python",
    "OutOfMemoryError",
    "RuntimeError: ",
    "CUDA error: ",
    "KeyboardInterrupt",
    "throwing an instance",
    "─" * 6,
)

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'\s*File "([^"]{1,1000})", line (\d{1,9})(?:, in ?(\S*))?\s*$')
_RICH_FRAME = re.compile(r"(\S{1,1000}\.py):(\d{1,9}) in (\S+)$")
_RAISED = re.compile(rf"\s{{0,4}}({EXCEPTION})(?::\s*(.*)|$)")
_ANY_RAISED = re.compile(r"((?:\w{1,60}\.){0,9}[A-Z][a-z]\w{1,60}|\w{1,60}(?:\.\w{1,60}){1,9})(?:: (.*)|$)")
_FATAL = re.compile(
    r"(Fatal Python error): (.*)|.{0,300}?(?:terminated with exception|what\(\)): +((?:CUDA|HIP) error): (.*)"
)
_PREAMBLE = re.compile(
    r"\s*(?:Exception in thread (?P<thread>.{1,100}?):?$"
    r"|(?P<ignored>Exception ignored|Error in atexit|--- Logging error)"
    r"|(?P<chained>During handling of the above|The above exception was the direct)"
    r"|(?P<fatal>Error executing job with overrides|Exception raised in creation task)"  # Hydra's and Ray's
    r"|-- Process (?P<spawn>\d{1,3}) terminated)"
)
_NCCLS_REASON = re.compile(r"Last error:\s*(?!Exception raised)(\w.*)")
_STOCK_PHRASE = re.compile(
    r"\s*(?:Exception raised from|Original Traceback|CUDA kernel errors|Search for `|nccl[A-Z]|Last error|Set TORCH"
    r"|\[[IWEF][\d ])"
)
_OF_A_RANK = re.compile(r"\(RANK (\d{1,6})\)$")  # in a CheckpointException, which every rank raises
_WITHOUT_HEADER = ("SyntaxError", "IndentationError", "TabError")  # in the script itself
_PROGRAM_TOPS = (None, "", "<module>", "_run_module_as_main", "_bootstrap", "_wrap", "spawn_main")
_MOST_PREFIXES = 4096
_STALE_LINES = 5000
_LOST_ITS_END_LINES = 100  # before a header; tracebacks that are printed into each other have no such pause

_LONGEST_REMEMBERED = 1000  # of a frame's line


class Part(str, Enum):
    """What a line would be in a traceback that has nothing unusual about it."""

    HEADER = "H"
    FRAME = "F"
    SOURCE = "S"  # or the marks under it
    EXCEPTION = "E"
    OTHER = "."


def part_of(body: str) -> Part:
    if body == _HEADER + ":":
        return Part.HEADER
    if _FRAME.match(body):
        return Part.FRAME
    if _HEADER in body or _PREAMBLE.match(body) or _RICH_FRAME.match(body) or _FATAL.match(body):
        return Part.OTHER
    if _RAISED.match(body):
        return Part.OTHER if body.startswith("Error") else Part.EXCEPTION  # that may be NCCL's `Last error:`
    return Part.SOURCE if body.startswith(" ") and not body.lstrip().startswith('File "') else Part.OTHER


@dataclass(slots=True)
class Traceback:
    depth: int = 0  # headers that no exception line has closed
    interleaved: bool = False
    frames: list[Frame] = field(default_factory=list)  # outermost first
    source: str | None = None
    after_frame: bool = False
    number: int = 0  # of its latest line
    thread_name: str | None = None
    ignored: bool = False
    chained: bool = False
    of_rank: int | None = None  # that raised it, where another prints it
    quoted: bool = False
    fatal: bool = False  # a framework prints it as the process ends, without the frames at the top
    spawn_index: int | None = None

    def extend(self, frames: Sequence[Frame]) -> None:
        """Of too many frames, those in the middle are dropped."""
        self.frames += frames
        if (extra := len(self.frames) - FRAMES) > 0:
            del self.frames[FRAMES // 2 : FRAMES // 2 + extra]

    @property
    def stack(self) -> Stack | None:
        return Stack(tuple(reversed(self.frames))) if self.frames and not self.interleaved else None


class Inside(NamedTuple):
    """What stands between a traceback's header and its exception. `source` follows the last frame."""

    frames: tuple[Frame, ...]
    source: str | None


def read_inside(bodies: Sequence[str]) -> Inside:
    """`bodies` are frames and source lines, and start with a frame."""
    frames = [_remembered_frame(body) for body in bodies]
    after_last = bodies[max(index for index, called in enumerate(frames) if called) + 1 :]
    return Inside(tuple(filter(None, frames)), after_last[0].strip()[:QUOTED_CHARS] if after_last else None)


def _frame(body: str) -> Frame | None:
    found = _FRAME.match(body)
    return frame(*found.groups()) if found else None


_remembered_frame = lru_cache(maxsize=8192)(_frame)


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[LinePrefix, Traceback] = {}
        self._closed: dict[LinePrefix, Traceback] = {}

    def feed(self, line: Line) -> bool:
        """Whether the line is a traceback's header, frame or preamble."""
        body = line.body
        if called := self._frame_of(line):
            traceback = self._traceback(line.number, line.prefix)
            traceback.extend([called])
            traceback.source, traceback.after_frame = None, True
        elif _HEADER in body and not body.startswith("Original"):
            traceback = self._begin(line.number, line.prefix)
            if (passed_on := _OF_A_RANK.search(body)) and not traceback.interleaved:
                traceback.of_rank = int(passed_on[1])
        elif found := _PREAMBLE.match(body):
            self._prepare(self._traceback(line.number, line.prefix), found, self._closed.get(line.prefix))
        else:
            if (earlier := self._open.get(line.prefix)) and earlier.after_frame and body:
                earlier.source = None if _RAISED.match(body) else body.strip()[:QUOTED_CHARS]
                earlier.after_frame = False
            return False
        return True

    def feed_frames(self, first: int, last: int, prefix: LinePrefix, inside: Inside) -> None:
        """Does what `feed` does, for a header and the lines after it, which have those numbers."""
        traceback = self._begin(first, prefix)
        traceback.extend(inside.frames)
        traceback.number, traceback.source, traceback.after_frame = last, inside.source, inside.source is None

    def forget(self, prefix: LinePrefix) -> None:
        """A traceback that never came to its end would otherwise be mixed into those of the next run."""
        self._open.pop(prefix, None)

    def _frame_of(self, line: Line) -> Frame | None:
        body = line.body
        if 'File "' in body and (called := (_remembered_frame if len(body) <= _LONGEST_REMEMBERED else _frame)(body)):
            return called
        rich = _RICH_FRAME.match(body) if ".py:" in body and line.prefix in self._open else None
        return frame(*rich.groups()) if rich else None

    def _begin(self, number: int, prefix: LinePrefix) -> Traceback:
        traceback = self._traceback(number, prefix, _LOST_ITS_END_LINES)
        traceback.interleaved |= traceback.depth > 0
        traceback.depth += 1
        return traceback

    def _traceback(self, number: int, prefix: LinePrefix, stale_lines: int = _STALE_LINES) -> Traceback:
        traceback = self._open.get(prefix)
        if traceback is None or number - traceback.number > stale_lines:
            if len(self._open) >= _MOST_PREFIXES:
                del self._open[next(iter(self._open))]
            traceback = self._open[prefix] = Traceback()
        traceback.number = number
        return traceback

    @staticmethod
    def _prepare(traceback: Traceback, preamble: re.Match[str], previous: Traceback | None) -> None:
        if preamble["chained"] and previous:
            traceback.thread_name, traceback.spawn_index = previous.thread_name, previous.spawn_index
            traceback.ignored, traceback.fatal = previous.ignored, previous.fatal
        traceback.thread_name = preamble["thread"] or traceback.thread_name
        traceback.ignored |= bool(preamble["ignored"])
        traceback.fatal |= bool(preamble["fatal"])
        traceback.chained |= bool(preamble["chained"])
        traceback.spawn_index = int(preamble["spawn"]) if preamble["spawn"] else traceback.spawn_index

    def raised(self, line: Line) -> tuple[str, str] | None:
        """Type and message, if the line ends a traceback or states a fatal error."""
        if " error: " in line.body and (fatal := _FATAL.match(line.body)):
            return fatal[1] or fatal[3], fatal[2] or fatal[4] or ""
        found, traceback = _RAISED.match(line.body), self._open.get(line.prefix)
        if not found and traceback and traceback.frames and not traceback.interleaved:
            after_raise = traceback.source and "raise " in traceback.source and traceback.source != line.body
            found = _ANY_RAISED.match(line.body) if after_raise else None  # a class with any name
        return (found[1], found[2] or "") if found else None

    def close(self, line: Line) -> Traceback:
        """Ends the traceback of the line's prefix, at its exception line."""
        traceback = self._open.pop(line.prefix, None) or Traceback()
        if traceback.depth > 1:
            self._open[line.prefix] = Traceback(traceback.depth - 1, True, traceback.frames[:], number=line.number)
        if len(self._closed) >= _MOST_PREFIXES:
            self._closed.clear()
        self._closed[line.prefix] = traceback
        return traceback


def _is_top(frame: Frame) -> bool:
    in_record_decorator = frame.file.endswith("elastic/multiprocessing/errors/__init__.py")
    return frame.function in _PROGRAM_TOPS or in_record_decorator


def _continuation(message: list[Line], told: str) -> str:
    first, *later = message
    if first.prefix.rank is None:
        return ""
    own = takewhile(lambda line: line.prefix == first.prefix and not _STOCK_PHRASE.match(line.body), later)
    lines = [line.body.strip() for line in own if line.body.strip() not in told]
    return " ".join(lines)[:MESSAGE_CHARS]


def add_exception(
    events: EventCollector, lines: list[Line], raised: tuple[str, str], traceback: Traceback, known: bool
) -> None:
    """`lines` are those of its message."""
    (kind, text), first = raised, lines[0]
    later = [line.body.strip() for line in lines[1:]]
    if "Tried to allocate" in text and "by PyTorch" not in text:  # the figures may be wrapped
        text = " ".join([text, *later])
    elif later and first.body.endswith(":"):
        text = f"{text} {later[0]}".lstrip()
    reason = _NCCLS_REASON.search("\n".join([raised[1], *later]) if later else raised[1])
    has_start = traceback.depth or kind in _WITHOUT_HEADER
    is_top = _is_top(traceback.frames[0]) if traceback.frames and has_start else None
    events.add(
        PrintedException,
        first,
        type=kind,
        message=text[:MESSAGE_CHARS],
        reason=reason[1][:MESSAGE_CHARS] if reason else None,
        continuation=_continuation(lines, text) if later else "",
        stack=traceback.stack,
        source=None if traceback.interleaved else traceback.source,
        rank=first.prefix.rank if traceback.of_rank is None else traceback.of_rank,
        outermost=traceback.fatal or (is_top if traceback.of_rank is None else None),
        thread_name=traceback.thread_name,
        ignored=traceback.ignored,
        chained=traceback.chained,
        spawn_index=traceback.spawn_index,
        quoted=traceback.quoted,
        mixed_stack=Stack(tuple(reversed(dict.fromkeys(traceback.frames)))) if traceback.interleaved else None,
        known=known,
    )
