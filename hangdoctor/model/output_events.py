"""What a job prints itself, apart from the messages of torch and its launchers. Nothing in here is a conclusion."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from hangdoctor.model.diagnosis import Finding
from hangdoctor.model.log_events import LogEvent


@dataclass(frozen=True, slots=True, kw_only=True)
class JobOutput(LogEvent):
    """An ordinary line. It has no rank, and no check blames anyone for it."""

    time_of_day_s: int | None = None  # also where the line has no date


@dataclass(frozen=True, slots=True, kw_only=True)
class ProgressLogged(JobOutput):
    """The last step or progress bar before an error, or before the file's end."""

    advances: bool = False  # it counts on since the error before, where a bar that closes only repeats itself
    full: bool = False  # a bar at its end
    pace_s: int | None = None  # the longest time between two of the last few such lines
    began_s: int | None = None  # the run's first time stamp
    elapsed_s: int | None = None  # the time that a bar shows


@dataclass(frozen=True, slots=True, kw_only=True)
class LastOutput(JobOutput):
    """The last line before an error or the file's end, if it is not one of progress."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointSaved(JobOutput):
    """The job says that it saves a checkpoint, or has done so."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completed(JobOutput):
    """The job says that its training is over."""


class ErrorSource(Enum):
    USAGE = "usage"  # the program refused its command line, or could not be started
    NATIVE = "native"  # C++, a kernel or the dynamic linker
    UNCAUGHT = "uncaught"  # an exception of C++, which aborts its process, or Ray's word that a worker is gone
    NCCL = "nccl"  # a warning of NCCL's
    LOGGER = "logger"  # the job's own log, at the level of an error


@dataclass(frozen=True, slots=True, kw_only=True)
class ErrorLogged(LogEvent):
    """A line that states an error, without an exception. Healthy jobs print these too."""

    source: ErrorSource
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportPrinted(LogEvent):
    """The first finding of a report that hangdoctor printed around the job."""

    finding: Finding


@dataclass(frozen=True, slots=True, kw_only=True)
class RunAnnounced(LogEvent):
    """hangdoctor said where it records the job."""

    folder: str
