"""Repairs what terminals and launchers do to lines, and reads from their prefixes which process wrote each.

A new launcher's or log collector's prefix goes into `_PREFIX`. A rank is given only where a prefix leaves no doubt.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from hangdoctor.sources.limits import LINE_BYTES, RANKS

_NARROWEST, _WIDEST = 40, 400
_NO_DIGITS = str.maketrans("", "", "0123456789abcdef")
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_PREFIX = re.compile(
    r"""
    \[rank(?P<rank>\d{1,9})\]:\ ?
  | \[(?:[\w.@-]{1,80},(?:mpirank:)?)?(?P<mpi>\d{1,9})(?:,[\w.-]{1,80})?\]\ ?<std(?:out|err)>:\ ?
  | \[[A-Za-z_]{1,20}(?P<local>\d{1,3})\]:
  | \ {0,6}(?P<task>\d{1,6}):(?:\ |$)
  | \((?P<ray>(?:[\w.:]{1,80}\ )?pid=\d{1,9}(?:,\ ip=[\w.:-]{1,80})?)\)(?:\ |$)
  | \[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\](?:\ |$)
  | (?P<torchx>[\w-]{1,63}/\d{1,6})\ (?=\[)
  | (?P<compose>[\w.-]{1,63}\d)\ {1,20}\|[ ]
  | (?P<host>(?=[a-z.]{0,63}[\d-])[a-z\d][a-z\d.-]{2,63}|[a-z]{3,20}(?=:\ +(?:\[|Traceback|File\ "|[\w.]{1,80}Error)))
    :(?:\ |$)
  | \d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?[\ \t](?:std(?:out|err)\ [FP]\ )?
  | \[\d{4}-\d\d-\d\d\ \d\d:\d\d:\d\d\][ ]
  | \[\d{1,9}\]\ (?!finished|joined|started|is\ setting|Timeout\ at)
    """,
    re.VERBOSE,
)
C10_HEADER = r"\[[IWEF](?:\d{3,4} [\d:.]{8,20})? ?[\w.]{1,60}:\d{1,6}\]"
NCCL_HEADER = r"[\w.-]{1,100}:\d{1,9}:\d{1,9} \[-?\d{1,3}\] "
EXCEPTION = r"(?:\w{1,60}\.){0,9}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|SystemExit|StopIteration)"
_SURE_START = re.compile(
    rf"\[rank\d+\]:|{C10_HEADER}|{NCCL_HEADER}|[IWEF]\d{{4}} \d\d:"
    r"|\s*(?:Traceback \(|File \"|Thread \w+ \(|Rank \d+ -- )"
    rf"|{EXCEPTION}: |\s+\S+ \(\S+:\d+\)$|#\d+ \S+ from |[=-]{{20}}|\s*[│╭╰]|\s*\d{{1,3}}%\|"
)
# Where another process's text starts in the middle of a line.
_NEXT_WRITER = re.compile(
    rf"\[rank\d+\]:|(?<!\]:)(?<!\]: ){C10_HEADER}|(?<=\S)Traceback \(most|(?<=[A-Z\d.)\]])(?:Runtime|Value)Error: "
    r"|[IWEF]\d{4} [\d:.]{15} +\d{1,19} \S{1,200}\.py:\d{1,6}\]|slurmstepd: error: |srun: [Je]"
)
_MAYBE_NEXT_WRITER = re.compile(r"\[[rIWEF]|Traceback|Error: |\.py:\d+\]|slurmstepd|srun: ")
_BARS_END = re.compile(r" \[[\d:]{5,10}<[^\]]{1,300}\](?=\S)")  # a progress bar ends no line
_BOX = re.compile(r"^ ?│ ?| ?│ *$")


class LinePrefix(NamedTuple):
    label: str = ""  # all of the prefix but the rank, such as `host gpu7 task 2`
    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None


NO_PREFIX = LinePrefix()


class Line(NamedTuple):
    number: int
    prefix: LinePrefix
    body: str


class Unwrapper:
    """Joins lines that were cut at a terminal's width, which shows as a length that no line exceeds."""

    def __init__(self) -> None:
        self._width = 0
        self._full: set[str] = set()  # two lines of that length that differ in more than their numbers
        self._held: list[str] = []
        self._first = self._last = 0

    def measure(self, texts: list[str]) -> None:
        """Looks at the lines that are about to be fed."""
        width = max(self._width, max(map(len, texts)))
        if width > self._width:
            self._width, self._full = width, set()
        if len(self._full) < 2 and width <= _WIDEST:
            full = islice((text for text in texts if len(text) == width), 64)
            self._full.update(text.translate(_NO_DIGITS) for text in full)

    @property
    def is_active(self) -> bool:
        """Whether `feed` may give other lines than it gets."""
        return bool(self._held) or self._is_wrapped

    @property
    def _is_wrapped(self) -> bool:
        return _NARROWEST <= self._width <= _WIDEST and len(self._full) >= 2

    def feed(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        held, width = self._held, self._width
        if not self._is_wrapped:
            yield from self.flush()
            yield from lines
            return
        for number, text in lines:
            if not held and len(text) < width:
                yield number, text
                continue
            if held and (number > self._last + 1 or len(held) * width > LINE_BYTES or _starts_anew(held[0], text)):
                yield from self.flush()
            if not held:
                self._first = number
            self._last = number
            held.append(text)
            if len(text) < width or text.endswith("   "):  # padded to the width
                yield from self.flush()

    def flush(self) -> Iterator[tuple[int, str]]:
        if self._held:
            text = "".join(self._held)
            self._held.clear()
            yield self._first, text


def _starts_anew(before: str, text: str) -> bool:
    if _SURE_START.match(text) or text.startswith("   "):
        return True
    prefix = _PREFIX.match(text)
    return prefix is not None and (other := _PREFIX.match(before)) is not None and other.lastgroup == prefix.lastgroup


def split_line(number: int, text: str) -> Iterator[Line]:
    """The parts of one line that different processes wrote, each with its prefix."""
    if text.startswith('{"') and (message := _logged(text)) is not None:
        for part in message.splitlines():
            yield from _parts(number, part)
    else:
        yield from _parts(number, text)


def form_of(text: str) -> bytes:
    """The text with every digit made a zero."""
    return text.encode(errors="replace").translate(_ZEROS)


def forms_of(texts: list[str], longest: int) -> list[bytes]:
    """Those of each line's first `longest` characters."""
    if max(map(len, texts), default=0) > longest:
        texts = [text[:longest] for text in texts]
    return form_of("\n".join(texts)).split(b"\n") if texts else []


def lone_body(text: str) -> slice | None:
    """Where the body lies, if the line has one writer and its body stands in it as it is."""
    if text.startswith('{"'):
        return None
    start = split_prefix(text)[1]
    first, *others = _parts(0, text)
    return slice(start, start + len(first.body)) if not others and text.startswith(first.body, start) else None


def _logged(text: str) -> str | None:
    """The message in one JSON record of Docker's or a cloud's log."""
    try:
        record = json.loads(text) if len(text) <= LINE_BYTES else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    return next((record[key] for key in ("log", "textPayload", "message") if isinstance(record.get(key), str)), None)


def _parts(number: int, text: str) -> Iterator[Line]:
    prefix, start = split_prefix(text)
    outer = prefix._replace(rank=None) if prefix.rank is not None else prefix
    while boundary := _next_writer(text, start + 1):
        yield Line(number, prefix, _body(text[start:boundary]))
        inner, start = split_prefix(text, boundary)
        prefix = outer._replace(rank=inner.rank)
    yield Line(number, prefix, _body(text[start:]))


def _next_writer(text: str, start: int) -> int | None:
    """Where its text starts. A plain search first, since one with look-behinds is ten times as slow."""
    found = _NEXT_WRITER.search(text, start) if _MAYBE_NEXT_WRITER.search(text, start) else None
    bar = _BARS_END.search(text, start, found.start() if found else len(text)) if "<" in text else None
    return bar.end() if bar else found.start() if found else None


def _body(text: str) -> str:
    text = text[:LINE_BYTES].rstrip()
    return _BOX.sub("", text).rstrip() if "│" in text[:2] else text


def split_prefix(text: str, start: int = 0) -> tuple[LinePrefix, int]:
    """What the stacked prefixes say together, and where they end."""
    stacked = _stacked(text, start)
    if not stacked:
        return NO_PREFIX, start
    named = tuple([(prefix.lastgroup, prefix[prefix.lastgroup]) for prefix in stacked if prefix.lastgroup])
    return (_prefix(named) if named else NO_PREFIX), stacked[-1].end()


def naming_span(text: str) -> slice:
    """From the first prefix that says something of the writer to the last."""
    named = [prefix for prefix in _stacked(text, 0) if prefix.lastgroup]
    return slice(named[0].start(), named[-1].end()) if named else slice(0)


def _stacked(text: str, start: int) -> list[re.Match[str]]:
    found: list[re.Match[str]] = []
    while len(found) < 8 and (prefix := _PREFIX.match(text, start)):
        if prefix.lastgroup in ("host", "task") and any(earlier.lastgroup == "rank" for earlier in found):
            break  # `[rank3]:` is the innermost, so this belongs to the message
        found.append(prefix)
        start = prefix.end()
    return found


@lru_cache(maxsize=16384)
def _prefix(named: tuple[tuple[str, str], ...]) -> LinePrefix:
    values = dict(named)
    ranks = {int(value) for kind, value in named if kind == "rank"}  # two of them: the line may be either's
    task, local = values.get("task") or values.get("mpi"), values.get("local")
    return LinePrefix(
        label=" ".join(f"{kind} {value}" for kind, value in named if kind != "rank"),
        rank=min(ranks) if len(ranks) == 1 and min(ranks) < RANKS else None,
        task=int(task) if task and int(task) < RANKS else None,
        local_rank=int(local) if local else None,
        host=values.get("host") or values.get("pod"),
    )
