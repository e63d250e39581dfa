"""What holds for all lines of one form, worked out once. A line's form is its text with every digit made a zero.

Most lines of a log differ from earlier ones only in their numbers: the time, the rank, a size in a message. No parser
tells one digit from another when it decides whether a line is its own, so that is asked once for each form.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hangdoctor.sources.text import error_lines, job_output, outside, patterns, tracebacks
from hangdoctor.sources.text.job_output import Bearing
from hangdoctor.sources.text.lines import forms_of, lone_body, naming_span
from hangdoctor.sources.text.tracebacks import Part

_LONGEST = 1000  # bytes
_MOST_FORMS = 20_000


@dataclass(frozen=True, slots=True)
class Form:
    plain: bool  # it has one writer, and matters only in a traceback, in a message, or as the job's last output
    naming: slice  # the prefixes that name the writer, without the time stamps around them
    body: slice
    bearing: Bearing
    dated: bool  # it may hold a date and a time
    may_give_reason: bool  # of a failure, without being an exception
    may_be_known: bool  # as a message of its own
    part: Part


NOT_PLAIN = Form(
    False, slice(0), slice(0), Bearing.NONE, dated=True, may_give_reason=True, may_be_known=True, part=Part.OTHER
)


class KnownForms(dict[bytes, Form]):
    """A form is examined when it comes the second time, so that lines which never repeat cost little more."""

    def __init__(self, is_plain: Callable[[str], bool]) -> None:
        self._is_plain = is_plain
        self._seen: set[int] = set()

    def of(self, texts: list[str]) -> list[Form]:
        return list(map(self.__getitem__, forms_of(texts, _LONGEST + 1)))

    def __missing__(self, form: bytes) -> Form:
        if len(self._seen) >= _MOST_FORMS:
            self._seen.clear()
            self.clear()
        if len(form) > _LONGEST or hash(form) not in self._seen:
            self._seen.add(hash(form))
            return NOT_PLAIN
        self[form] = self._examine(form.decode())
        return self[form]

    def _examine(self, text: str) -> Form:
        place = lone_body(text)
        if place is None or not self._is_plain(body := text[place]):
            return NOT_PLAIN
        bearing = job_output.bearing_of(body)
        if bearing is None:
            return NOT_PLAIN
        may_give_reason = error_lines.heeds(body) or outside.heeds(body)
        part = tracebacks.part_of(body)
        if bearing is Bearing.OUTPUT or (part is Part.SOURCE and may_give_reason):
            part = Part.OTHER  # it says more than its part in the traceback
        dated, may_be_known = job_output.may_be_dated(text), patterns.may_be_known(body)
        return Form(True, naming_span(text), place, bearing, dated, may_give_reason, may_be_known, part)
