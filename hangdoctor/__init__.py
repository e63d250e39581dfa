"""Find the call, the rank and the line behind a hung torch.distributed job.

The names below are loaded on first use, so that the command line and the pytest plugin start quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hangdoctor.version import __version__

if TYPE_CHECKING:
    from hangdoctor.api import analyze, render, run
    from hangdoctor.errors import HangdoctorError
    from hangdoctor.model.diagnosis import Diagnosis, Finding
    from hangdoctor.settings import Judging, Settings
    from hangdoctor.watch.job import Outcome

_HOMES = {
    "analyze": "api",
    "render": "api",
    "run": "api",
    "HangdoctorError": "errors",
    "Diagnosis": "model.diagnosis",
    "Finding": "model.diagnosis",
    "Judging": "settings",
    "Settings": "settings",
    "Outcome": "watch.job",
}
__all__ = [
    "Diagnosis",
    "Finding",
    "HangdoctorError",
    "Judging",
    "Outcome",
    "Settings",
    "__version__",
    "analyze",
    "render",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hangdoctor' has no attribute {name!r}")
    return getattr(import_module(f"hangdoctor.{_HOMES[name]}"), name)
