"""Turns a diagnosis into a report. Each format is one module, listed in `FORMATS`.

`FORMATS` masks credentials. Whoever calls one of the modules directly passes it what an `Audience` is shown.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from hangdoctor.model.diagnosis import Diagnosis


def _format(module: str, function: str = "text") -> Callable[[Diagnosis], str]:
    """Imported on first use: a job that is about to start must not wait for it."""

    def render(diagnosis: Diagnosis) -> str:
        from hangdoctor.report.masking import masked

        return str(getattr(import_module(f"{__name__}.{module}"), function)(masked(diagnosis)))

    return render


# What is written to a file. "text" leaves nothing out; `terminal.text` is the one screen.
FORMATS: dict[str, Callable[[Diagnosis], str]] = {
    "text": _format("terminal", "whole_text"),
    "json": _format("json"),
    "junit": _format("junit"),
    "html": _format("html"),
}
