"""Python's and rich's tracebacks, followed per speaker. One that is tangled with another gets no stack."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from hangdoctor.model.log_events import PrintedException
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.sources.limits import FRAMES
from hangdoctor.sources.text.events import QUOTED_CHARS, frame
from hangdoctor.sources.text.lines import EXCEPTION, Line, LinePrefix
from hangdoctor.sources.text.message import LogMessage

CUES = (
    '.py", line ',
    "most recent call",
    "Exception in thread",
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
    r"|-- Process (?P<spawn>\d{1,3}) terminated)"
)
_PROGRAM_TOPS = (None, "", "<module>", "_run_module_as_main", "_bootstrap", "_wrap", "spawn_main")
_MOST_SPEAKERS = 4096
_STALE_LINES = 5000


@dataclass
class Traceback:
    depth: int = 0  # headers that no exception line has closed
    tangled: bool = False
    frames: list[Frame] = field(default_factory=list)  # outermost first
    source: str | None = None
    after_frame: bool = False
    number: int = 0
    thread_name: str | None = None
    ignored: bool = False
    chained: bool = False
    spawn_index: int | None = None

    @property
    def stack(self) -> Stack | None:
        return Stack(tuple(reversed(self.frames))) if self.frames and not self.tangled else None


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[LinePrefix, Traceback] = {}
        self._closed: dict[LinePrefix, Traceback] = {}

    def feed(self, line: Line) -> bool:
        """Whether the line is a traceback's header, frame or preamble."""
        body = line.body
        if found := _FRAME.match(body) or (line.prefix in self._open and _RICH_FRAME.match(body)):
            state = self._state(line)
            if len(state.frames) >= FRAMES:
                del state.frames[FRAMES // 2]
            state.frames.append(frame(*found.groups()))
            state.source, state.after_frame = None, True
        elif "Traceback (most recent call last)" in body and not body.startswith("Original"):
            state = self._state(line)
            state.tangled |= state.depth > 0
            state.depth += 1
        elif found := _PREAMBLE.match(body):
            self._prepare(self._state(line), found, self._closed.get(line.prefix))
        else:
            if (earlier := self._open.get(line.prefix)) and earlier.after_frame and body:
                earlier.source = None if _RAISED.match(body) else body.strip()[:QUOTED_CHARS]
                earlier.after_frame = False
            return False
        return True

    def _state(self, line: Line) -> Traceback:
        state = self._open.get(line.prefix)
        if state is None or line.number - state.number > _STALE_LINES:
            if len(self._open) >= _MOST_SPEAKERS:
                del self._open[next(iter(self._open))]
            state = self._open[line.prefix] = Traceback()
        state.number = line.number
        return state

    @staticmethod
    def _prepare(state: Traceback, preamble: re.Match[str], previous: Traceback | None) -> None:
        if preamble["chained"] and previous:
            state.thread_name, state.ignored, state.spawn_index = (
                previous.thread_name,
                previous.ignored,
                previous.spawn_index,
            )
        state.thread_name = preamble["thread"] or state.thread_name
        state.ignored |= bool(preamble["ignored"])
        state.chained |= bool(preamble["chained"])
        state.spawn_index = int(preamble["spawn"]) if preamble["spawn"] else state.spawn_index

    def raised(self, line: Line) -> tuple[str, str] | None:
        """Type and message, if the line ends a traceback or states a fatal error."""
        if " error: " in line.body and (fatal := _FATAL.match(line.body)):
            return fatal[1] or fatal[3], fatal[2] or fatal[4] or ""
        found = _RAISED.match(line.body)
        if not found and (state := self._open.get(line.prefix)) and state.frames and state.source and not state.tangled:
            found = (
                _ANY_RAISED.match(line.body) if state.source != line.body and state.source.startswith("raise") else None
            )
        return (found[1], found[2] or "") if found else None

    def close(self, line: Line) -> Traceback:
        """Ends the speaker's traceback at its exception line."""
        state = self._open.pop(line.prefix, None) or Traceback()
        if state.depth > 1:
            self._open[line.prefix] = Traceback(state.depth - 1, True, state.frames[:1], number=line.number)
        if len(self._closed) >= _MOST_SPEAKERS:
            self._closed.clear()
        self._closed[line.prefix] = state
        return state


def _is_top(frame: Frame) -> bool:
    return frame.function in _PROGRAM_TOPS or frame.file.endswith(
        "elastic/multiprocessing/errors/__init__.py"
    )  # `@record`


def state_exception(passage: LogMessage, raised: tuple[str, str], state: Traceback, known: bool) -> None:
    kind, message = raised
    if not message and len(passage.lines) > 1:
        message = passage.lines[1].body.strip()
    passage.record.state(
        PrintedException,
        passage.lines[0],
        type=kind,
        message=message[:QUOTED_CHARS],
        stack=passage.stack,
        source=None if state.tangled else state.source,
        outermost=_is_top(state.frames[0]) if state.frames and state.depth else None,
        thread_name=state.thread_name,
        ignored=state.ignored,
        chained=state.chained,
        spawn_index=state.spawn_index,
        known=known,
    )
