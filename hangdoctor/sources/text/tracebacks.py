"""Python's and rich's tracebacks, followed for each line prefix. One that is interleaved with another gets no stack.

A fatal error that has no traceback goes into `_FATAL` and `CUES`. Whose fault an exception is goes into
`analysis/knowledge/exceptions.py`. One whose text matches a pattern of `c10d.py` counts as a symptom.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import takewhile

from hangdoctor.model.log_events import PrintedException
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.sources.limits import FRAMES
from hangdoctor.sources.text.events import MESSAGE_CHARS, QUOTED_CHARS, frame
from hangdoctor.sources.text.lines import EXCEPTION, Line, LinePrefix
from hangdoctor.sources.text.message import LogMessage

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


@dataclass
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

    @property
    def stack(self) -> Stack | None:
        return Stack(tuple(reversed(self.frames))) if self.frames and not self.interleaved else None


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[LinePrefix, Traceback] = {}
        self._closed: dict[LinePrefix, Traceback] = {}

    def feed(self, line: Line) -> bool:
        """Whether the line is a traceback's header, frame or preamble."""
        body = line.body
        if found := _FRAME.match(body) or (line.prefix in self._open and _RICH_FRAME.match(body)):
            traceback = self._traceback(line)
            if len(traceback.frames) >= FRAMES:
                del traceback.frames[FRAMES // 2]
            traceback.frames.append(frame(*found.groups()))
            traceback.source, traceback.after_frame = None, True
        elif "Traceback (most recent call last)" in body and not body.startswith("Original"):
            traceback = self._traceback(line, _LOST_ITS_END_LINES)
            traceback.interleaved |= traceback.depth > 0
            traceback.depth += 1
            if (passed_on := _OF_A_RANK.search(body)) and not traceback.interleaved:
                traceback.of_rank = int(passed_on[1])
        elif found := _PREAMBLE.match(body):
            self._prepare(self._traceback(line), found, self._closed.get(line.prefix))
        else:
            if (earlier := self._open.get(line.prefix)) and earlier.after_frame and body:
                earlier.source = None if _RAISED.match(body) else body.strip()[:QUOTED_CHARS]
                earlier.after_frame = False
            return False
        return True

    def forget(self, prefix: LinePrefix) -> None:
        """A traceback that never came to its end would otherwise be mixed into those of the next run."""
        self._open.pop(prefix, None)

    def _traceback(self, line: Line, stale_lines: int = _STALE_LINES) -> Traceback:
        traceback = self._open.get(line.prefix)
        if traceback is None or line.number - traceback.number > stale_lines:
            if len(self._open) >= _MOST_PREFIXES:
                del self._open[next(iter(self._open))]
            traceback = self._open[line.prefix] = Traceback()
        traceback.number = line.number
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


def _continuation(message: LogMessage, told: str) -> str:
    first, *later = message.lines
    own = takewhile(lambda line: line.prefix == first.prefix and not _STOCK_PHRASE.match(line.body), later)
    lines = [line.body.strip() for line in own if line.body.strip() not in told]
    return " ".join(lines)[:MESSAGE_CHARS] if first.prefix.rank is not None else ""


def add_exception(message: LogMessage, raised: tuple[str, str], traceback: Traceback, known: bool) -> None:
    kind, text = raised
    later = [line.body.strip() for line in message.lines[1:]]
    if "Tried to allocate" in text and "by PyTorch" not in text:  # the figures may be wrapped
        text = " ".join([text, *later])
    elif later and message.lines[0].body.endswith(":"):
        text = f"{text} {later[0]}".lstrip()
    reason = _NCCLS_REASON.search("\n".join([raised[1], *later]))
    has_start = traceback.depth or kind in _WITHOUT_HEADER
    is_top = _is_top(traceback.frames[0]) if traceback.frames and has_start else None
    message.events.add(
        PrintedException,
        message.lines[0],
        type=kind,
        message=text[:MESSAGE_CHARS],
        reason=reason[1][:MESSAGE_CHARS] if reason else None,
        continuation=_continuation(message, text),
        stack=message.stack,
        source=None if traceback.interleaved else traceback.source,
        rank=message.lines[0].prefix.rank if traceback.of_rank is None else traceback.of_rank,
        outermost=traceback.fatal or (is_top if traceback.of_rank is None else None),
        thread_name=traceback.thread_name,
        ignored=traceback.ignored,
        chained=traceback.chained,
        spawn_index=traceback.spawn_index,
        quoted=traceback.quoted,
        mixed_stack=Stack(tuple(reversed(dict.fromkeys(traceback.frames)))) if traceback.interleaved else None,
        known=known,
    )
