"""Finds credentials in Python source, and only inside its strings and comments. The file need not be valid."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangdoctor.model.credentials import names, shapes
from hangdoctor.model.credentials.shapes import Span

# Not `tokenize`, which gives up at the first syntax that this Python does not know.
_OPENING = re.compile(r"""\#|(?P<quote>"{3}|'{3}|["'])""")
_AFTER_F = re.compile(r"(?i)(?<=\b[ft])|(?<=\b(?:[ft]r|r[ft]))")
_BODIES: dict[str | None, re.Pattern[str]] = {
    None: re.compile(r"[^\r\n]*"),
    **{mark: re.compile(rf"(?:[^\\\n{mark}]+|\\\r?.)*", re.DOTALL) for mark in "\"'"},
    **{mark * 3: re.compile(rf"(?:[^\\{mark}]+|\\.|{mark}(?!{mark}{mark}))*", re.DOTALL) for mark in "\"'"},
}
_FIELD = re.compile(r"\{\{|\{(?P<code>(?:[^{}]|\{[^{}]{0,200}\}){1,400})\}")
_LOGIN = re.compile(r"""wandb\.login\(\s{0,80}["'](?=(?:local-)?[0-9a-f]{32})""")
_JOINS_STRINGS = re.compile(r"""["']{1,3}[\s+\\]*[bru]{0,2}["']{1,3}""")


def find(text: str) -> Iterator[Span]:
    bodies, prose, fields = _split(text)
    yield from shapes.find(prose)
    yield from names.find(prose)
    yield from _given_to_names(text, bodies)
    for offset, code in fields:
        if "'" in code or '"' in code:
            yield from ((offset + start, offset + end) for start, end in find(code))


def _split(text: str) -> tuple[list[Span], str, list[tuple[int, str]]]:
    """The insides of strings without fields; the text with NULs in place of all code; the code in f-strings."""
    bodies, pieces, fields = [], [], list[tuple[int, str]]()
    position = done = 0
    while opening := _OPENING.search(text, position):
        body = _BODIES[opening["quote"]].match(text, opening.end())
        assert body is not None
        is_formatted = opening["quote"] and _AFTER_F.match(text, opening.start())
        own = [each for each in _FIELD.finditer(text, *body.span()) if each["code"]] if is_formatted else []
        edges = [body.start(), *(edge for field in own for edge in field.span("code")), body.end()]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            pieces += ["\0" * (start - done), text[start:end]]
            done = end
        fields += [(field.start("code"), field["code"]) for field in own]
        if opening["quote"] and not own:
            bodies.append(body.span())
        position = body.end() + len(opening["quote"] or "")
    return bodies, "".join([*pieces, "\0"]), fields


def _given_to_names(text: str, bodies: list[Span]) -> Iterator[Span]:
    """Whole strings, with those that are joined to them."""
    starts = {start for start, _ in names.find(text, only_literals=True)}
    starts |= {call.end() for call in _LOGIN.finditer(text)}
    secret_end = None
    for start, end in bodies:
        if start in starts or (secret_end is not None and _JOINS_STRINGS.fullmatch(text, secret_end, start)):
            yield start, end
            secret_end = end
        else:
            secret_end = None
