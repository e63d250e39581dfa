"""The little that a list of runs needs of a run folder. No call is decoded, and what is damaged is not known."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Job, Kind, Verdict
from hangdoctor.model.stacks import PYTHON, TORCH, Stack
from hangdoctor.probe import wire
from hangdoctor.rundir import Run
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.recording.facts import MALFORMED, FactDecoder
from hangdoctor.sources.recording.frames import FrameFile, NewerFormat

_OF_THE_PROCESS = (b'"started"', b'"exiting"', b'"stopped"', b'"ended"')
_OF_A_GROUP = (b'"opening"', b'"named"')


@dataclass(slots=True)
class LogOutline:
    """What the head of one log says."""

    started: facts.Started | None = None
    script: str | None = None
    world_size: int | None = None
    ended_ns: int | None = None  # when its end was noted, which for a job that was killed can be days later
    last_ns: int = 0  # the last time at which it was alive


@dataclass(frozen=True, slots=True)
class ReportOutline:
    verdict: Verdict
    kind: Kind | None  # of the first finding
    ranks: int | None


def logs(run: Run) -> list[Path]:
    """Oldest first, by the time in their names. Raises OSError if they cannot be listed."""
    try:
        names = os.listdir(run.logs)
    except FileNotFoundError:  # not every way of copying keeps an empty folder
        return []
    return [run.logs / name for name in sorted(names, key=lambda name: (name.rpartition("-")[2], name))]


def of_log(log: Path) -> LogOutline:
    outline, decoder = LogOutline(), FactDecoder(log.name, log)
    for kind, payload in _frames(log / wire.HEAD_NAME):
        wanted = _OF_THE_PROCESS if outline.world_size else _OF_THE_PROCESS + _OF_A_GROUP
        if kind == wire.FACT and any(word in payload for word in wanted):
            with suppress(*MALFORMED):
                _take(outline, decoder.decode(payload, cached=False)[1])
    return outline


def _take(outline: LogOutline, fact: facts.Fact | None) -> None:
    if isinstance(fact, facts.Ended):
        outline.ended_ns = fact.time_ns
    elif fact is not None:
        outline.last_ns = max(outline.last_ns, fact.time_ns)
    if isinstance(fact, facts.Started):
        outline.started = outline.started or fact
    if isinstance(fact, (facts.GroupOpening, facts.GroupNamed)) and fact.size and fact.size > 0:
        outline.world_size = outline.world_size or fact.size
    if isinstance(fact, facts.GroupOpening) and fact.stack:
        outline.script = outline.script or _script(fact.stack)


def _script(stack: Stack) -> str | None:
    """The user's outermost file, or failing that a framework's."""
    frames = stack.user or tuple(frame for frame in stack.frames if frame.package not in (TORCH, PYTHON))
    return frames[-1].file if frames else None


def last_event_ns(log: Path) -> int:
    """The time of its newest event, or 0."""
    for segment in sorted(log.glob(f"*{wire.SEGMENT_SUFFIX}"), reverse=True)[:2]:
        for kind, payload in reversed(_frames(segment)):
            ends = (
                range(len(payload) - wire.EVENT.size, wire.ID.size - 1, -wire.EVENT.size) if kind == wire.EVENTS else ()
            )
            for _, what, _, _, time_ns, *_ in (wire.EVENT.unpack_from(payload, start) for start in ends):
                if what != wire.SIZES:
                    return int(time_ns)
    return 0


def _frames(path: Path) -> list[tuple[int, bytes]]:
    try:
        return FrameFile(path).read() if path.is_file() else []
    except (OSError, NewerFormat):
        return []


def ending(run: Run) -> Job | None:
    """None where no end was saved. Where that file is damaged, `ended` is None."""
    if not run.ending.is_file():
        return None
    try:
        return msgspec.json.decode(run.ending.read_bytes(), type=Job)
    except MALFORMED:
        return Job()


def report(run: Run) -> ReportOutline | None:
    """Of the latest report that its supervisor saved."""
    path = run.path / "report.json"
    if not path.is_file():
        return None
    try:
        raw = json.loads(path.read_bytes())
        kinds = {kind.value: kind for kind in Kind}  # a later release may know more
        kind = kinds.get(raw["findings"][0]["kind"]) if raw["findings"] else None
        ranks = int(raw["ranks"]["expected"] or raw["ranks"]["seen"])
        return ReportOutline(Verdict(raw["verdict"]), kind, ranks if 0 < ranks <= RANKS else None)
    except (OSError, *MALFORMED):
        return None
