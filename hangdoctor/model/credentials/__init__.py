"""Masks credentials in text from the job. Lines keep their numbers, and the time taken is linear in the length."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from hangdoctor.model.credentials import names, shapes, source
from hangdoctor.model.credentials.shapes import Span

MASK = "***"
_SHORT = 300


def mask(text: str) -> str:
    """Any text, such as a message or a line of a log. It may have been cut short in the middle of a credential."""
    return _mask_short(text) if len(text) <= _SHORT else _mask_short.__wrapped__(text)


@lru_cache(maxsize=8192)  # the names of files and functions come again in every rank's stacks
def _mask_short(text: str) -> str:
    return _masked(text, [*shapes.find(text), *names.find(text)])


@lru_cache(maxsize=256)
def mask_source(text: str) -> str:
    """A Python file. Only strings and comments change, so it parses as it did before."""
    return _masked(text, source.find(text))


def _masked(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > max(start, done):
            *whole, last = text[max(start, done) : end].split("\n")
            pieces += [text[done:start], *map(_masked_line, whole), MASK if last and (whole or start >= done) else ""]
            done = end
    return "".join([*pieces, text[done:]])


def _masked_line(line: str) -> str:
    content = line.rstrip("\\\r")  # a backslash may continue the string
    return f"{MASK if content else ''}{line[len(content) :]}\n"
