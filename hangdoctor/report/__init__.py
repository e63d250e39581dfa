"""Turns a diagnosis into a report. A new format is one module and one line in `FORMATS`."""

from __future__ import annotations

from collections.abc import Callable

from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.report import html, json, junit, terminal

# What is written to a file. "text" leaves nothing out; `terminal.text` is the one screen.
FORMATS: dict[str, Callable[[Diagnosis], str]] = {
    "text": terminal.whole_text,
    "json": json.text,
    "junit": junit.text,
    "html": html.text,
}
