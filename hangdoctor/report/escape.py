"""Keeps text from the job inert: no terminal, XML parser or CI runner acts on what these functions return."""

from __future__ import annotations

import re

# Control characters, line and direction overrides, and what XML or UTF-8 cannot hold.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LINE_BREAK = re.compile(r"\r\n|\n")
# GitHub, Azure and TeamCity obey these anywhere in a line of the log.
RUNNER_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)")


def visible(text: str) -> str:
    """The text with each control character but tab and newline spelt out, such as `\\x1b`."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """The visible text on a single line."""
    first, *rest = _LINE_BREAK.split(text)
    joined = " ".join([first.rstrip(), *filter(None, map(str.strip, rest))])
    return RUNNER_COMMAND.sub(r"##\\", visible(joined).expandtabs(4))


def no_command(line: str) -> str:
    """A finished line of output. GitHub obeys one that starts with `::`, however far it is indented."""
    words = line.lstrip()
    return f"{line[: len(line) - len(words)]}\\{words}" if words.startswith("::") else line
