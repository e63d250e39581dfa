"""The patterns of all messages, and which of them are worth trying on one."""

from __future__ import annotations

from functools import lru_cache

from hangdoctor.sources.text import c10d, launchers, outside, watchdog
from hangdoctor.sources.text.lines import form_of
from hangdoctor.sources.text.message import Pattern

PATTERNS = (*watchdog.PATTERNS, *c10d.PATTERNS, *launchers.PATTERNS, *outside.PATTERNS)
_CUE_FORMS = [(form_of(pattern.squeezed_cue).decode(), pattern) for pattern in PATTERNS]
_LONGEST_REMEMBERED = 2000


def cued(squeezed: str) -> list[Pattern]:
    """The patterns whose cue is in that text, which has no white space."""
    likely = _cued_by_form(form_of(squeezed)) if len(squeezed) <= _LONGEST_REMEMBERED else PATTERNS
    return [pattern for pattern in likely if pattern.squeezed_cue in squeezed] if likely else []


@lru_cache(maxsize=4096)
def _cued_by_form(form: bytes) -> tuple[Pattern, ...]:
    text = form.decode()
    return tuple([pattern for cue, pattern in _CUE_FORMS if cue in text])


def may_be_known(text: str) -> bool:
    """Whether a text of this form can hold a known message, or a damaged one."""
    squeezed = form_of("".join(text.split())).decode()
    return any(cue in squeezed for cue, _ in _CUE_FORMS) or watchdog.looks_like_timeout(squeezed)
