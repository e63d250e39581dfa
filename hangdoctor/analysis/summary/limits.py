"""Finds where a rehearsal met a limit of the stand-in GPUs or of this machine. What follows is no fault of the job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hangdoctor.analysis.checks import call_mismatch, crashes
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import exceptions
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.diagnosis import Ending, Finding, Gap, Job, Kind, Unsupported
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack

MOST_FEATURES = 3
TOO_LARGE = "a model that does not fit in this machine's memory"
NATIVE_CRASH = "native code that crashes without a real GPU"
NOT_INSTALLED = "the GPUs of this Python"
_SHRINK = "make the model narrower or the batch smaller, and keep its depth and the world size"
_FIND_THE_LINE = (
    "rerun with PYTHONFAULTHANDLER=1 to see the line, and switch off the extension or fused kernel that it calls; "
    "if torch itself crashed, please report this"
)
_INSTALL = (
    "the ranks must run Python 3.10 or newer, and must not import torch before hangdoctor's start-up hook has run"
)
_BY_SIGNAL = {"SIGKILL": (TOO_LARGE, _SHRINK), **dict.fromkeys(("SIGSEGV", "SIGABRT"), (NATIVE_CRASH, _FIND_THE_LINE))}
_SIGNAL_OF_CODE = {137: "SIGKILL", 139: "SIGSEGV", 134: "SIGABRT"}
_NO_HOST_MEMORY = re.compile(r"^MemoryError|DefaultCPUAllocator|Cannot allocate memory|DataLoader worker.*: Killed")


@dataclass(frozen=True, slots=True)
class LimitMet:
    process: Process
    time_ns: int
    feature: str  # completes "rehearse cannot stand in for ..."
    help: str
    stack: Stack | None = None
    death: str | None = None  # `was killed by SIGKILL`, where the feature is only inferred from that


def met(replay: Replay, contexts: Sequence[CheckContext]) -> list[LimitMet]:
    """Earliest first."""
    if not replay.judging.rehearsed:
        return []
    stated = [limit for process in replay.processes.values() for limit in _stated(process)]
    deaths = [limit for context in contexts for limit in _deaths(context) if not _has_a_limit(limit.process, stated)]
    return sorted([*stated, *deaths], key=lambda limit: limit.time_ns)


def findings_before(context: CheckContext, limits: Sequence[LimitMet]) -> list[Finding]:
    """What is certain from the records before the first limit: the job's own exception, or calls that disagree."""
    first = limits[0]

    def is_before(process: Process, time_ns: int) -> bool:
        # A death is noted late, so a peer's error may be the first sign of it.
        errors_ns = [error.time_ns for error in process.errors if exceptions.is_of_communication(error)]
        return process.host == first.process.host and time_ns < min([first.time_ns, *errors_ns])

    def failed_first(process: Process) -> bool:
        crash = process.crash
        return crash is not None and is_before(process, crash.time_ns) and not _has_a_limit(process, limits)

    return list(crashes.find_among(context, failed_first)) or [
        each.finding
        for each in call_mismatch.mismatches(context)
        if all(is_before(call.process, call.entered_ns) for call in each.calls)
    ]


def gaps(limits: Sequence[LimitMet]) -> list[Gap]:
    """One for each feature."""
    return [_gap(alike) for alike in group_by(limits, lambda limit: limit.feature).values()][:MOST_FEATURES]


def without_stand_in(replay: Replay) -> list[Gap]:
    bare = [each for each in replay.processes.values() if each.started and not each.observes("stand-in")]
    if not replay.judging.rehearsed or not bare:
        return []
    message = f"no stand-in GPU was installed in {named(_ranks(bare))}, so nothing was rehearsed there"
    return [Gap(message, _INSTALL, Unsupported(NOT_INSTALLED))]


def of_killed_job(replay: Replay, job: Job | None, findings: Sequence[Finding]) -> Gap | None:
    """A rank that is killed before its first group leaves no log, but may leave its signal in the job's exit code."""
    signal = _SIGNAL_OF_CODE.get(job.exit_code or 0) if job and job.ended is Ending.EXITED else None
    if not replay.judging.rehearsed or signal is None or any(each.kind is not Kind.RENDEZVOUS for each in findings):
        return None
    feature, help = _BY_SIGNAL[signal]
    return Gap(f"a process of the job was killed by {signal}, {_guess(feature)}", help, Unsupported(feature))


def _stated(process: Process) -> Iterator[LimitMet]:
    for fact in process.refusals:
        yield LimitMet(process, fact.time_ns, fact.feature, fact.help, fact.stack)
    crash = process.crash
    if crash is None or process.refusals:
        return
    if _NO_HOST_MEMORY.search(f"{crash.type}: {crash.message}"):
        yield LimitMet(process, crash.time_ns, TOO_LARGE, _SHRINK, crash.stack)
    elif exceptions.wants_a_gpu(crash) and not process.observes("stand-in"):
        yield LimitMet(process, crash.time_ns, NOT_INSTALLED, _INSTALL, crash.stack)


def _deaths(context: CheckContext) -> Iterator[LimitMet]:
    for process, signal in crashes.sudden_deaths(context).items():
        assert process.ended is not None
        follows = any(_crashed_before(each, process.ended.time_ns) for each in context.processes)
        if (signal is None or signal in _BY_SIGNAL) and not follows:
            feature, help = _BY_SIGNAL[signal or "SIGKILL"]
            death = f"was killed by {signal}" if signal else "died with no exception"
            yield LimitMet(process, process.ended.time_ns, feature, help, death=death)


def _crashed_before(process: Process, time_ns: int) -> bool:
    crash = process.crash
    return crash is not None and crash.time_ns < time_ns and exceptions.of_recorded(crash) is exceptions.Origin.OWN


def _has_a_limit(process: Process, limits: Sequence[LimitMet]) -> bool:
    return any(limit.process is process for limit in limits)


def _gap(alike: Sequence[LimitMet]) -> Gap:
    first, ranks = alike[0], _ranks([limit.process for limit in alike])
    frame = next(iter(first.stack.user or first.stack.outside_torch), None) if first.stack else None
    if first.death:
        message = f"{doing(ranks, first.death)}, {_guess(first.feature)}"
    else:
        where = [*([f"at {describe.place(first.stack)}"] if frame else []), *([f"on {named(ranks)}"] if ranks else [])]
        message = f"rehearse cannot stand in for {first.feature}" + (f" ({' '.join(where)})" if where else "")
    place = (frame.file, frame.line) if frame else (None, None)
    return Gap(message, first.help, Unsupported(first.feature, *place))


def _guess(feature: str) -> str:
    return f"which in a rehearsal most likely means {feature}"


def _ranks(processes: Sequence[Process]) -> list[int]:
    """A process that has made no group yet has only its launcher's word."""
    ranks = (each.world_memberships[-1].rank if each.world_memberships else each.env_int("RANK") for each in processes)
    return [rank for rank in ranks if rank is not None and rank >= 0]
