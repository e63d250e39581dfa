"""The text of `py-spy dump` and of faulthandler, and the watchdog's stack of a failed collective.

Another tool's stack dump goes here, with a phrase of its first line in `OPENINGS`. JSON is read in `json_documents.py`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from hangdoctor.model.log_events import CallTraced, DumpedThread, StacksDumped
from hangdoctor.model.stacks import PYTHON, Frame, Stack
from hangdoctor.sources.limits import FRAMES, RANKS
from hangdoctor.sources.text.events import EventCollector, frame
from hangdoctor.sources.text.lines import Line, LinePrefix

CUES = ("most recent call first",)
OPENINGS = ('): "MainThread', '(idle): "Thr', "of the failed collective:", "\nPython v3.1")
ARGUMENTS = frozenset({"group", "src", "dst", "group_src", "group_dst", "tag"})

_PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
_PARENT = re.compile(r"Parent Process (\d{1,9}): ")
_HEADING = re.compile(r"[\W_]{0,20}(?:global[ _])?rank[ _:=]{0,3}(\d{1,6})\b[^.]{0,80}$", re.IGNORECASE)
_SPY_THREAD = re.compile(r'\s*Thread (?:0x[0-9A-Fa-f]{1,16}|\d{1,19}) \(([a-z+]{1,20})\)(?:: "(.{0,200})")?$')
_SPY_FRAME = re.compile(r"\s*(\S.{0,400}?) \(([^():]{1,1000})(?::(\d{1,9}))?\)$")
_SPY_LOCAL = re.compile(r"\s+(?:(\w{1,100}): (.*)|Arguments:|Locals:)$")
_FAULT_THREAD = re.compile(
    r"\s*(?:(?:Current t|T)hread (0x[0-9a-f]{1,16})(?: \[(.{0,100})\])?|Stack) \(most recent call first\):"
)
_FAULT_FRAME = re.compile(r'\s*File "([^"]{1,1000})", line (\d{1,9}) in ?(\S*)$')
_TRACED_FRAME = re.compile(r"\s*#(\d{1,4}) (\S{0,200}) ?from (\S{1,1000}):(\d{1,9})$")
_STANDARD = re.compile(
    r"(?:threading|queue|selectors|socket|ssl|subprocess|runpy|contextlib|pdb|bdb|cmd)\.py$|(?:multiprocessing|concurrent|asyncio)/"
)
_MOST_THREADS = 512
_MOST_PREFIXES = 4096


@dataclass
class _OpenThread:
    name: str | None
    state: str = ""
    frames: list[Frame] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)

    @property
    def main(self) -> bool:
        top = self.frames[-1] if self.frames else None
        return self.name == "MainThread" or (top is not None and top.function in ("<module>", "_run_module_as_main"))


@dataclass
class _OpenDump:
    line: Line
    tool: str
    pid: int | None = None
    rank: int | None = None
    parent_pid: int | None = None
    threads: list[_OpenThread] = field(default_factory=list)


def heeds(body: str) -> bool:
    """Whether the line can matter, inside a dump or outside. Any line ends the watchdog's stack."""
    if body.startswith(("Fatal Python error", "Timeout (")) or body.endswith("of the failed collective:"):
        return True
    of_a_dump = (_PROCESS, _PARENT, _HEADING, _SPY_THREAD, _SPY_FRAME, _FAULT_THREAD, _FAULT_FRAME)
    return any(regex.match(body) for regex in of_a_dump) or bool(body.startswith(" " * 8) and _SPY_LOCAL.match(body))


class StackDumps:
    def __init__(self, events: EventCollector) -> None:
        self._events = events
        self._open: dict[LinePrefix, _OpenDump] = {}
        self._heading: tuple[int, int] | None = None  # line and rank of a heading such as `=== rank 3 ===`
        self._fatal_at: int | None = None
        self._traced: tuple[Line, list[Frame]] | None = None

    @property
    def in_watchdogs_stack(self) -> bool:
        return self._traced is not None

    def feed(self, line: Line) -> bool:
        """Whether the line belongs to a dump."""
        body = line.body
        if self._traced and self._continue_trace(body):
            return True
        dump = self._open.get(line.prefix)
        if dump and dump.threads and _extend(dump, body):
            return True
        if "hread " in body or body.startswith("Stack ("):
            return self._thread(line, dump)
        if body.endswith("of the failed collective:"):
            self._traced = line, []
        elif found := _PROCESS.match(body):
            self._begin(line, "py-spy").pid = int(found[1])
        elif dump and not dump.threads and (found := _PARENT.match(body)):
            dump.parent_pid = int(found[1])
        elif body.startswith("Fatal Python error"):
            self._fatal_at = line.number
        elif body.startswith("Timeout ("):
            self._end(line.prefix)
        elif len(body) < 120 and (found := _HEADING.match(body)) and int(found[1]) < RANKS:
            self._heading = line.number, int(found[1])
        return False

    def _continue_trace(self, body: str) -> bool:
        assert self._traced
        line, frames = self._traced
        found = _TRACED_FRAME.match(body)
        if found and int(found[1]) == len(frames) < FRAMES:
            frames.append(frame(found[3], found[4], found[2] or None))
            return True
        if frames:
            self._events.add(CallTraced, line, stack=Stack(tuple(frames)))
        self._traced = None
        return False

    def _thread(self, line: Line, dump: _OpenDump | None) -> bool:
        if spied := _SPY_THREAD.match(line.body):
            tool, thread = "py-spy", _OpenThread(spied[2], "R" if spied[1].startswith("active") else "")
        elif handled := _FAULT_THREAD.match(line.body):
            crashed = self._fatal_at is not None and line.number - self._fatal_at < 2000
            tool, thread = "crash" if crashed else "faulthandler", _OpenThread(handled[2])
        else:
            return False
        # faulthandler prints the main thread last, and py-spy prints it once.
        repeats = dump and any(t.main for t in dump.threads) and (thread.main or tool != "py-spy")
        if dump is None or dump.tool != tool or repeats or (dump.threads and self._follows_heading(line)):
            dump = self._begin(line, tool)
        if len(dump.threads) < _MOST_THREADS:
            dump.threads.append(thread)
        return True

    def _follows_heading(self, line: Line) -> bool:
        return self._heading is not None and line.number - self._heading[0] <= 3

    def _begin(self, line: Line, tool: str) -> _OpenDump:
        self._end(line.prefix)
        if len(self._open) >= _MOST_PREFIXES:
            self._end(next(iter(self._open)))
        rank = self._heading[1] if self._heading and self._follows_heading(line) else None
        self._heading = None
        self._open[line.prefix] = _OpenDump(line, tool, rank=rank if line.prefix.rank is None else line.prefix.rank)
        return self._open[line.prefix]

    def _end(self, prefix: LinePrefix) -> None:
        dump = self._open.pop(prefix, None)
        if dump and dump.threads and dump.tool != "crash":
            threads = tuple(
                DumpedThread(t.name, Stack(tuple(t.frames)), t.main, t.state, None, tuple(t.arguments.items()))
                for t in dump.threads
                if t.frames
            )
            self._events.add(
                StacksDumped, dump.line, pid=dump.pid, rank=dump.rank, threads=threads, parent_pid=dump.parent_pid
            )

    def finish(self) -> None:
        if self._traced:
            self._continue_trace("")
        for prefix in list(self._open):
            self._end(prefix)


def spied_frame(file: str, line: str | int | None, function: str | None) -> Frame:
    """py-spy qualifies a function with its class, and leaves the standard library's folder out."""
    made = frame(file, line, function and function.rpartition(".")[2])
    return replace(made, package=PYTHON) if made.package is None and _STANDARD.match(file) else made


def _extend(dump: _OpenDump, body: str) -> bool:
    thread = dump.threads[-1]
    if dump.tool != "py-spy":
        if (found := _FAULT_FRAME.match(body)) and len(thread.frames) < FRAMES:
            thread.frames.append(frame(*found.groups()))
        return found is not None
    if body.startswith(" " * 8) and (found := _SPY_LOCAL.match(body)):
        if found[1] in ARGUMENTS and thread.frames and thread.frames[-1].file.endswith("distributed_c10d.py"):
            thread.arguments[found[1]] = found[2][:100]
        return True
    if not body.endswith(")") or _SPY_THREAD.match(body) or not (found := _SPY_FRAME.match(body)):
        return False
    python = found[2].endswith((".py", ">"))
    if python and len(thread.frames) < FRAMES:
        thread.frames.append(spied_frame(found[2], found[3], found[1]))
    return python or body.startswith(" ")  # a frame of `--native`
