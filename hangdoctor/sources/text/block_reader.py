"""Reads a block of lines with the same result as `LineReader.feed`, but much faster where they are tracebacks.

There are two shortcuts. A plain line, as `forms.py` defines it, goes past the parsers that would ignore it. And a
traceback that one process has printed without a break is read in one step, with the frames that it had the last time.
"""

from __future__ import annotations

import re
from functools import lru_cache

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


class BlockReader:
    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._forms = KnownForms(is_plain)
        self._prefixes: dict[str, LinePrefix] = {}

    def feed(self, lines: list[tuple[int, str]]) -> None:
        forms = self._forms.of([text for _, text in lines])
        done = 0
        for found in _UNBROKEN.finditer("".join([form.part for form in forms])):
            start, stop = found.span()
            self._singly(lines, forms, done, start)
            done = stop if self._at_once(lines, forms, start, stop) else start
        self._singly(lines, forms, done, len(lines))

    def _singly(self, lines: list[tuple[int, str]], forms: list[Form], start: int, stop: int) -> None:
        reader = self._reader
        for index in range(start, stop):
            (number, text), form = lines[index], forms[index]
            if not (form.plain and reader.takes_shortcuts):
                reader.feed([(number, text)])
            elif body := text[form.body]:
                reader.feed_plain(Line(number, self._prefix(text, form), body), text, form)

    def _at_once(self, lines: list[tuple[int, str]], forms: list[Form], start: int, stop: int) -> bool:
        """Reads a header and its frames, unless they must be read singly."""
        reader, (first, header), last = self._reader, lines[start], lines[stop - 1][0]
        if not reader.takes_shortcuts or last - first != stop - 1 - start:
            return False
        writer, needs_date, bodies = header[forms[start].naming], reader.needs_date, []
        for index in range(start, stop + (forms[stop - 1].part is Part.SOURCE)):  # with the exception after that
            text, form = lines[index][1], forms[index]
            if text[form.naming] != writer or (needs_date and form.dated):
                return False
            bodies.append(text[form.body])
        inner = tuple(bodies[1 : stop - start])
        inside = _inside(inner) if sum(map(len, inner)) <= _LONGEST_TRACEBACK else None
        if inside is not None:
            reader.feed_frames(first, last, self._prefix(header, forms[start]), inside)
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
