"""Credentials that are known by their form: a service's token, a part of a URL, a private key.

No span holds a NUL, a brace or half of an escape, on which `source.py` relies.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

Span = tuple[int, int]

_CUT = r"(?= ?\.\.\.|`|\Z)"  # where a quotation may have been cut short
_IN_URL = r"""[^\s\0/?#"'`\\{}<>]"""
_IN_QUERY = r"""[^\s\0&#"'`\\{}<>)\],;]"""
_SIGNS = "sig|signature|token|credential|key|apikey|jwt|auth|sas"


def _word_starts(prefix: str) -> str:
    """Also after an escape, a colour or an encoded `=`. The prefix comes first, since `re` then skips to it."""
    return rf"{prefix}(?:(?<![A-Za-z0-9]{prefix})|(?<=\\[nrt]{prefix})|(?<=\dm{prefix})|(?<=%3D{prefix}))"


# The first group of each is masked. A prefix stays, since it tells the reader which service refused.
_CERTAIN = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?:hf_|api_org_|gh[pousr]_)([A-Za-z0-9]{30,})",
        r"(?:github_pat_|glpat-|wandb_v1_|nvapi-|AIza|ya29\.|pypi-AgE)([\w-]{20,})",
        _word_starts("sk-") + r"(?:ant|proj|svcacct|admin|or)-([\w-]{16,})",
        _word_starts("sk-") + r"([A-Za-z0-9]{20,})",
        r"k_live_([A-Za-z0-9]{20,})",
        r"x(?:ox[abeoprs]|app)-(\d[\w-]*)",
        _word_starts("A[KS]IA") + rf"([A-Z0-9]{{16}}\b|[A-Z0-9]{{3,15}}{_CUT})",
        _word_starts("eyJ") + rf"([\w-]{{10,}}(?:\.[\w-]+){{0,4}}|[\w-]{{4,9}}{_CUT})",  # a JWT
        r"\.com/(?:(?<=slack\.com/)(?:services|workflows|triggers)|api/webhooks)/([\w/-]+)",
        rf"""://[^\s/?#:"'`\\]{{0,256}}:(?![$%]\D)({_IN_URL}{{1,2048}})@""",
        r"://(?=[A-Za-z_-]{0,64}\d)([\w-]{20,512})@",  # a token in the user's place
        r"://[\w.%+-]{0,256}:(?!\d{1,5}\b)([\w.%+~!$&*=-]{1,512}?)(?= ?\.\.\.|\Z)",  # cut before the `@`
        r"://[\w.%+-]{1,256}:(?!\d{1,5}\b)([\w%+=-]{1,128}(?:[/#?][\w%+=-]{0,128}){1,8})@",  # it was not encoded
        rf"[?&](?:amp;)?(?:[\w-]{{0,32}}[_-])?(?i:{_SIGNS})=({_IN_QUERY}+)",
        r"""[Aa](?i:uthorization\\?["']?\]?(?:: ?| ?= ?|, )b?\\?["']?(?:bearer|basic|token|apikey)) +([\w.~+/=-]+)""",
        r"wandb[. ]login\b[^\n\0]{0,80}?\b((?:local-)?[0-9a-f]{8,})",
        r"""curl [^\n\0]{0,200}?(?:-u|--user) ?["']?[\w.@-]{1,64}:(?![$%])([^\s\0"'`\\{}]+)""",
    )
]
# These are masked only if they look like no word or name.
_DOUBTFUL = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|wandb_v1_|nvapi-|AIza|ya29\.)" + rf"([\w-]{{4,80}}){_CUT}",
        _word_starts("sk-") + rf"(?:ant-|proj-)?([\w-]{{4,31}}){_CUT}",
        r"(?:hf_|gh[pousr]_|sk-)([A-Za-z0-9]{16,})",
        _word_starts("sk-") + r"(?!ant-|proj-)([\w-]{32,})",
        r" \.\.\. ([\w+/=-]{8,})",  # what is left of one whose start was cut away
        r"""(?:\A|[\s\0"'])([A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})(?![\w+/=.-])""",  # one line of a private key
    )
]
_BEARER = re.compile(r"[Bb]earer +([\w.~+/=-]{6,})", re.ASCII)
_KEY_OPENS = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_KEY_LINE = re.compile(r"""(?:\\{1,2}[nr]|[\s\0"',#]|(?:Proc-Type|DEK-Info): [\w,-]{1,80}){0,200}([A-Za-z0-9+/=]+)""")
_FULL_KEY_LINE = 40
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def find(text: str) -> Iterator[Span]:
    for pattern in _CERTAIN:
        yield from (found.span(1) for found in pattern.finditer(text))
    for pattern in _DOUBTFUL:
        yield from (found.span(1) for found in pattern.finditer(text) if looks_random(found[1]))
    yield from (found.span(1) for found in _BEARER.finditer(text) if not is_word(found[1]))
    yield from _private_keys(text)


def looks_random(value: str) -> bool:
    """Letters of both cases, in shorter runs than the words of `CamelCase` are."""
    pieces = _PIECE.findall(value[:200])
    return value not in (value.lower(), value.upper()) and sum(map(len, pieces)) < 3.5 * len(pieces)


def is_word(value: str) -> bool:
    """What a sentence or a program might hold, such as `expired.`, `Optional` or `next_id`."""
    return re.fullmatch(r"[A-Za-z][a-z]{0,15}(?:[_/-][a-z]{1,15}){0,5}[.:!?]*", value) is not None


def _private_keys(text: str) -> Iterator[Span]:
    """The lines after the header, up to the first short one, whatever quotes and escapes lie between them."""
    for header in _KEY_OPENS.finditer(text):
        position, is_first = header.end(), True
        while line := _KEY_LINE.match(text, position):
            is_full = len(line[1]) >= _FULL_KEY_LINE
            if is_full or not (is_first and is_word(line[1])):
                yield line.span(1)
            if not is_full:
                break
            position, is_first = line.end(), False
