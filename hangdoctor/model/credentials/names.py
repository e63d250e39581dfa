"""Credentials that are known by the name they are given to: in an assignment, a dict, a variable or a flag.

In machine learning most tokens and keys are no secret, so these two words count only beside one such as `api`, or
with a value that looks the part.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterator
from enum import Enum

from hangdoctor.model.credentials.shapes import Span, is_word, looks_random

JUDGED_CHARS = 200  # of a value; a bound keeps `token=token=token=...` linear

_LAST_WORD = r"pass(?:word|wd|phrase)?|pwd|secret|token|key|credentials?|authorization|auth|cookie"
_ASSIGNED = re.compile(
    rf"""(?=[pPsStTkKcCaA])(?P<word>(?i:{_LAST_WORD}))(?:
        \\?["']?\]?(?:
            (?::\ ?[\w.\[\]|\ ]{{1,30}}?\ (?==))?  # an annotation
            (?P<sign>[ \t]{{0,20}}(?:[=!:]=|=>?|:)[ \t]{{0,20}})
            | (?<=["'])(?P<comma>,\s{{0,40}}(?:type=str,\s{{0,40}})?(?:default=)?)
        )
        | (?P<space>\ )
    )(?P<opening>(?:\(\s{{0,80}})?[bfru]{{0,2}}(?P<quote>\\?(?:"{{3}}|'{{3}}|["'])))?""",
    re.VERBOSE | re.ASCII,
)
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_-"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOOKS_UP = re.compile(r"""(?:get|pop|env|setdefault|header)\(\s*["']\Z""")
_LOGS_IN = re.compile(r"login\([^()]*\Z")
_BARE = re.compile(r"""(?:(?!,\S{1,40}=)[^\s\0"'`\\{}()\[\];])*(?<![,.:])""")
_QUOTED = {mark: re.compile(rf"(?:[^\\\n\0{mark}]|\\[^\n\0])*") for mark in "\"'"}
_QUOTED_IN_QUOTES = re.compile(r"[^\\\n\0]*")
_PLACEHOLDER = re.compile(
    r"""[\s),\]]|\$[{(A-Z_]|%[s(]|<.*>\Z|\*+\Z|\.\.\.|.*\{[\w.\[\]"'\0!:]*\}|(?:Bearer|Basic|Token)\b"""
    r"|(?i:none|null|true|false|required|optional)\Z"
)
_NAMES_A_SECRET = re.compile(rf"(?:[a-z]+[_-])*(?:{_LAST_WORD})|(?:[A-Z]+[_-])+(?i:{_LAST_WORD})")
_ATTRIBUTE = re.compile(r"[a-z_]+(?:\.[A-Za-z_]+)+")
_TOKEN_CHARACTERS = re.compile(r"[\w.~+/:!@#$%^&*-]{8,}(?:=[\w%-]{8,})?=*", re.ASCII)

_SERVICES = "api access secret private auth hf hub huggingface github gh gitlab wandb openai anthropic slack aws azure"
_SECRET_AFTER = {
    "token": {*_SERVICES.split(), *"oauth bearer refresh session security bot".split()},
    "key": {*_SERVICES.split(), *"account signing encryption license subscription".split()},
    "pass": {*"db pg mysql redis smtp ssh ftp proxy admin user".split()},
    "pwd": {*"db pg mysql redis smtp ssh ftp proxy admin user".split()},
}
_OF_A_VOCABULARY = {*"bos eos eot pad unk sep cls mask start end stop special image video audio next last".split()}


class _Name(Enum):
    SECRET = "secret"  # such as `password`
    MAYBE = "maybe"  # such as `token`


def find(text: str, *, only_literals: bool = False) -> Iterator[Span]:
    """With `only_literals`, a value counts only in quotes. A span ends with its line, so it may be empty."""
    position = 0
    while found := _ASSIGNED.search(text, position):
        position = found.start() + 1
        if (found["quote"] or not only_literals) and _gives_a_secret(text, found):
            position = found.end() + len(_value(text, found, len(text)))
            yield found.end(), position


def _value(text: str, found: re.Match[str], end: int) -> str:
    quote = found["quote"]
    pattern = _BARE if not quote else _QUOTED_IN_QUOTES if quote[0] == "\\" else _QUOTED[quote[0]]
    value = pattern.match(text, found.end(), end)
    return value[0] if value else ""


def _gives_a_secret(text: str, found: re.Match[str]) -> bool:
    before = text[max(found.start() - 80, 0) : found.start()]
    lead = before[len(before.rstrip(_NAME_CHARACTERS)) :]
    is_flag = lead.startswith("--")
    before = before.removesuffix(lead)
    if found["space"] and not is_flag:
        return False
    if found["comma"] and not (found["quote"] and (is_flag or _LOOKS_UP.search(before))):
        return False
    name = _kind_of(lead + found["word"], logs_in=bool(_LOGS_IN.search(before)))
    if name is None:
        return False
    value = _value(text, found, found.end() + JUDGED_CHARS)
    if not value:
        return name is _Name.SECRET and len(found["quote"] or "") == 3
    if _PLACEHOLDER.match(value) or _NAMES_A_SECRET.fullmatch(value) or (is_flag and value[0] == "-"):
        return False
    if not found["quote"]:
        is_code = text.startswith(("(", "["), found.end() + len(value)) or _ATTRIBUTE.fullmatch(value)
        is_prose = found["sign"] != "=" and is_word(value) and not (is_flag or found["word"].isupper())
        if is_code or is_prose:
            return False
    return name is _Name.SECRET or _looks_like_a_token(value)


def _kind_of(name: str, *, logs_in: bool) -> _Name | None:
    *earlier, last = (word.lower() for word in _WORD.findall(name))
    if last.endswith(("password", "passwd", "passphrase", "secret", "apikey", "authkey", "authtoken", "accesstoken")):
        return _Name.SECRET
    qualifier = earlier[-1] if earlier else None
    if qualifier in _SECRET_AFTER.get(last, ()) or (logs_in and last in ("key", "token")):
        return _Name.SECRET
    if last == "token" and qualifier not in _OF_A_VOCABULARY:
        return _Name.MAYBE
    if last in ("credential", "credentials", "authorization", "auth", "cookie") or name in ("pwd", "pass"):
        return _Name.MAYBE
    return None


def _looks_like_a_token(value: str) -> bool:
    if not _TOKEN_CHARACTERS.fullmatch(value) or value.startswith(("/", "~/", "./")) or "://" in value:
        return False
    if "_" in value and is_word(value.rstrip(string.digits)):  # a variable
        return False
    has_both = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return has_both or looks_random(value) or (len(value) >= 16 and "_" not in value)
