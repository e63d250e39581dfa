"""Reads a block of lines with the same result as `LineReader.feed`, but much faster where they are tracebacks.

There are two shortcuts. A plain line, as `forms.py` defines it, goes past the parsers that would ignore it. And a
traceback that one process has printed without a break is read in one step, with the frames that it had the last time.
"""

from __future__ import annotations

import re
from functools import lru_cache

from hangdoctor.sources.text import patterns, tracebacks, watchdog
from hangdoctor.sources.text.forms import Form, KnownForms
from hangdoctor.sources.text.line_reader import LineReader, is_plain
from hangdoctor.sources.text.lines import Line, LinePrefix, split_prefix

# Over the letters of `tracebacks.Part`: a header, frames with their source lines, and an exception.
_UNBROKEN = re.compile("H(?:FS{0,8}){1,200}E")
_LONGEST_TRACEBACK = 32_000  # characters
_MOST_PREFIXES = 16_384


class BlockReader:
    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._forms = KnownForms(is_plain)
        self._prefixes: dict[str, LinePrefix] = {}

    def feed(self, lines: list[tuple[int, str]]) -> None:
        texts = [text for _, text in lines]
        forms = self._forms.of(texts)
        done = 0
        for found in _UNBROKEN.finditer("".join([form.letter for form in forms])):
            start, stop = found.span()
            if done < start:
                self._singly(lines[done:start], forms[done:start])
            first, last = lines[start][0], lines[stop - 1][0]
            done = stop if self._at_once(first, last, texts[start:stop], forms[start:stop]) else start
        self._singly(lines[done:], forms[done:])

    def _singly(self, lines: list[tuple[int, str]], forms: list[Form]) -> None:
        reader = self._reader
        for (number, text), form in zip(lines, forms, strict=True):
            if not (form.plain and reader.takes_shortcuts):
                reader.feed([(number, text)])
            elif body := text[form.body]:
                reader.feed_plain(Line(number, self._prefix(text, form), body), text, form)

    def _at_once(self, first: int, last: int, texts: list[str], forms: list[Form]) -> bool:
        """Reads the traceback between those line numbers, unless its lines must be read singly."""
        reader = self._reader
        if not reader.takes_shortcuts or last - first != len(texts) - 1 or sum(map(len, texts)) > _LONGEST_TRACEBACK:
            return False
        writer, needs_date, bodies = texts[0][forms[0].naming], reader.needs_date, []
        for text, form in zip(texts, forms, strict=True):
            if text[form.naming] != writer or (needs_date and form.dated):
                return False
            bodies.append(text[form.body])
        inside = _inside(tuple(bodies[1:-1]))
        if inside is None:
            return False
        prefix = self._prefix(texts[0], forms[0])
        reader.feed_traceback(first, inside, Line(last, prefix, bodies[-1]), texts[-1], forms[-1])
        return True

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
    squeezed = "".join("".join(bodies).split())
    return None if patterns.cued(squeezed) or watchdog.looks_like_timeout(squeezed) else tracebacks.read_inside(bodies)
