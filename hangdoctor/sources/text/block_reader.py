"""Reads a block of lines with the same result as `LineReader.feed`, but much faster where they are tracebacks.

There are two shortcuts. A plain line, as `forms.py` defines it, goes past the parsers that would ignore it. And a
traceback that one process has printed without a break is read in one step, with the frames that it had the last time.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from hangdoctor.sources.text import patterns, tracebacks
from hangdoctor.sources.text.forms import Form, KnownForms
from hangdoctor.sources.text.line_reader import LineReader, is_plain
from hangdoctor.sources.text.lines import Line, LinePrefix, split_prefix
from hangdoctor.sources.text.tracebacks import Part

# In the letters of `tracebacks.Part`: a header, and frames with their source lines. The last source lines count only
# before an exception, since any other line may continue them as a message.
_UNBROKEN = re.compile("HF(?:S{0,8}F){0,200}(?:S{1,8}(?=E))?")
_LONGEST_TRACEBACK = 32_000  # characters
_MOST_PREFIXES = 16_384


class _Block(NamedTuple):
    numbers: Sequence[int]
    texts: list[str]
    forms: list[Form]


class BlockReader:
    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._forms = KnownForms(is_plain)
        self._prefixes: dict[str, LinePrefix] = {}

    def feed(self, numbers: Sequence[int], texts: list[str]) -> None:
        forms = self._forms.of(texts)
        block, done = _Block(numbers, texts, forms), 0
        for found in _UNBROKEN.finditer("".join([form.part for form in forms])):
            start, stop = found.span()
            self._singly(block, done, start)
            done = stop if self._at_once(block, start, stop) else start
        self._singly(block, done, len(texts))

    def _singly(self, block: _Block, start: int, stop: int) -> None:
        reader, (numbers, texts, forms) = self._reader, block
        for index in range(start, stop):
            number, text, form = numbers[index], texts[index], forms[index]
            if not (form.plain and reader.takes_shortcuts):
                reader.feed([(number, text)])
            elif body := text[form.body]:
                reader.feed_plain(Line(number, self._prefix(text, form), body), text, form)

    def _at_once(self, block: _Block, start: int, stop: int) -> bool:
        """Reads a header and its frames, unless they must be read singly."""
        reader, (numbers, texts, forms) = self._reader, block
        first, last = numbers[start], numbers[stop - 1]
        if not reader.takes_shortcuts or last - first != stop - 1 - start:
            return False
        writer, needs_date, bodies = texts[start][forms[start].naming], reader.needs_date, []
        checked = stop + 1 if forms[stop - 1].part is Part.SOURCE else stop  # the exception must be this writer's too
        for index in range(start, checked):
            text, form = texts[index], forms[index]
            if text[form.naming] != writer or (needs_date and form.dated):
                return False
            bodies.append(text[form.body])
        inner = tuple(bodies[1 : stop - start])
        inside = _inside(inner) if len("".join(inner)) <= _LONGEST_TRACEBACK else None
        if inside is not None:
            reader.feed_frames(first, last, self._prefix(texts[start], forms[start]), inside)
        return inside is not None

    def _prefix(self, text: str, form: Form) -> LinePrefix:
        naming = text[form.naming]
        if (prefix := self._prefixes.get(naming)) is None:
            if len(self._prefixes) >= _MOST_PREFIXES:
                self._prefixes.clear()
            prefix = self._prefixes[naming] = split_prefix(text)[0]
        return prefix


@lru_cache(maxsize=1024)
def _inside(bodies: tuple[str, ...]) -> tracebacks.Inside | None:
    """None if the source lines may quote a known message."""
    return None if patterns.may_be_known("".join(bodies)) else tracebacks.read_inside(bodies)
