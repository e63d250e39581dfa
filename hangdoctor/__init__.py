"""Find the call, the rank and the line behind a hung torch.distributed job.

The names below are loaded on first use, so that the command line and the pytest plugin start quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hangdoctor.version import __version__

if TYPE_CHECKING:
    from hangdoctor.api import analyze, load_settings, render, run
    from hangdoctor.errors import HangdoctorError
    from hangdoctor.model.diagnosis import Certainty, Diagnosis, Ending, Finding, Kind, Premise, Verdict
    from hangdoctor.report.json import schema
    from hangdoctor.settings import Acceptance, Judging, Rehearsal, Settings
    from hangdoctor.watch.outcome import Outcome

_NAMES_BY_MODULE = {
    "api": ("analyze", "load_settings", "render", "run"),
    "errors": ("HangdoctorError",),
    "model.diagnosis": ("Certainty", "Diagnosis", "Ending", "Finding", "Kind", "Premise", "Verdict"),
    "report.json": ("schema",),
    "settings": ("Acceptance", "Judging", "Rehearsal", "Settings"),
    "watch.outcome": ("Outcome",),
}

__all__ = [
    "Acceptance",
    "Certainty",
    "Diagnosis",
    "Ending",
    "Finding",
    "HangdoctorError",
    "Judging",
    "Kind",
    "Outcome",
    "Premise",
    "Rehearsal",
    "Settings",
    "Verdict",
    "__version__",
    "analyze",
    "load_settings",
    "render",
    "run",
    "schema",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"hangdoctor.{module}"), name)
    raise AttributeError(f"module 'hangdoctor' has no attribute {name!r}")
