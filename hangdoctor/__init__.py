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
    from hangdoctor.model.diagnosis import Certainty, Diagnosis, Ending, Finding, Kind, Verdict
    from hangdoctor.report.json import schema
    from hangdoctor.settings import Acceptance, Judging, Settings
    from hangdoctor.watch.outcome import Outcome

_HOMES = {
    "analyze": "api",
    "load_settings": "api",
    "render": "api",
    "run": "api",
    "HangdoctorError": "errors",
    "Certainty": "model.diagnosis",
    "Diagnosis": "model.diagnosis",
    "Ending": "model.diagnosis",
    "Finding": "model.diagnosis",
    "Kind": "model.diagnosis",
    "Verdict": "model.diagnosis",
    "schema": "report.json",
    "Acceptance": "settings",
    "Judging": "settings",
    "Settings": "settings",
    "Outcome": "watch.outcome",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'hangdoctor' has no attribute {name!r}")
    return getattr(import_module(f"hangdoctor.{_HOMES[name]}"), name)
