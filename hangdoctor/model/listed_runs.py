"""The rows of `hangdoctor runs`. `None` means not known."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from pathlib import Path

from hangdoctor.model.diagnosis import Job, Kind, Verdict


class ListedState(str, Enum):
    STARTING = "starting"  # its supervisor is alive, and no rank has made a group yet
    RUNNING = "running"  # its processes are alive, whether or not they make progress
    ENDED = "ended"
    ATTACHED = "attached"  # the folder of an `attach`, which does not see the job's end
    UNKNOWN = "unknown"


class Caveat(str, Enum):
    """Why a run's outcome is not known, or will not be."""

    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    SUPERVISOR_GONE = "supervisor-gone"
    UNWATCHED = "unwatched"  # as under `hangdoctor env`
    OUT_OF_SIGHT = "out-of-sight"  # its processes are on another host, or in another container
    NO_RANKS = "no-ranks"


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedRun:
    folders: tuple[Path, ...]  # one for each node, newest first
    state: ListedState
    started: datetime | None = None
    script: str | None = None
    ranks: int | None = None  # the size of its world
    length_s: float | None = None
    ran_longer: bool = False  # its end was not seen, so `length_s` reaches only to its last record
    job: Job | None = None  # how it ended
    verdict: Verdict | None = None
    kind: Kind | None = None  # of the first finding
    stall_reported: bool = False  # it has no final report, but one of a stall, which may have passed
    rehearsed: bool = False
    caveat: Caveat | None = None
