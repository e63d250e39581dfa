"""What one process's log says, brought up to date as the log is read. It knows nothing of other processes."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.matching.completion_reports import CompletionReports
from hangdoctor.analysis.matching.history import History
from hangdoctor.analysis.matching.stream_log import StreamLog
from hangdoctor.analysis.matching.trace_log import TraceLog
from hangdoctor.model import facts
from hangdoctor.model.evidence import Mark, Site, Table, Track
from hangdoctor.model.stacks import Stack

MOST_KEPT = 64  # of each kind of rare thing
MOST_SITES = 20_000
# Plain integers, since numpy is many times slower with enums.
_DROPPED, _COMPLETED = Mark.DROPPED.value, Mark.COMPLETED.value
_WAITING, _WAIT_FAILED = Mark.WAITING.value, Mark.WAIT_FAILED.value
CallKey = tuple[str, str | None, Stack | None]


def call_key(site: Site) -> CallKey:
    """What makes two calls the same call of the program, whatever their sizes."""
    return site.signature.op, site.signature.label, site.stack


@dataclass(frozen=True, slots=True)
class OpenWait:
    id: int
    call: int
    stack: Stack | None
    timeout_s: float | None
    failed: bool = False


class MarkKinds:
    """A track's marks by their kinds, of which it mostly has only two or three."""

    def __init__(self, track: Track) -> None:
        self._marks, self.of_each = track.marks, track.marks["kind"].copy()
        self.counts: list[int] = np.bincount(self.of_each, minlength=32).tolist()

    def of(self, *kinds: Mark) -> list[tuple[int, ...]]:
        if not any(self.counts[kind] for kind in kinds):
            return []
        return list(self._marks[np.isin(self.of_each, [kind.value for kind in kinds])].tolist())


class ProcessLog:
    def __init__(self, name: str, *, keeps_all: bool = False) -> None:
        self.name = name
        self.history = History()
        self.traces = TraceLog(keeps_all=keeps_all)
        self.streams = StreamLog(keeps_all=keeps_all)
        self.started: facts.Started | None = None
        self.script_ended: facts.ScriptEnded | None = None
        self.exiting: facts.Exiting | None = None
        self.ended: facts.Ended | None = None
        self.stopped = False
        self.stopped_ns: int | None = None  # when its log was ended, at a stop or a stall
        self.finished = False  # it was stopped because it had taken the steps of a rehearsal
        self.steps: facts.StepsTaken | None = None
        self.held_at = 0  # the id at which it began to wait for the others to take theirs
        self.chances: list[facts.Chance] = []
        self.provoked: facts.Provoked | None = None
        self.recording_ended: facts.RecordingEnded | None = None
        self.crash: facts.Raised | None = None
        self.errors: deque[facts.Raised] = deque(maxlen=MOST_KEPT)  # of calls, waits and helper threads
        self.samples: deque[facts.Sampled] = deque(maxlen=3)
        self.vitals: deque[facts.Vitals] = deque(maxlen=3)
        self.health: facts.HealthRead | None = None
        self.models: deque[facts.ModelWrapped] = deque(maxlen=8)
        self.unfinished_reduction: facts.ReductionUnfinished | None = None
        self.unordered: list[facts.Unordered] = []
        self.refusals: list[facts.FeatureRefused] = []
        self.completions = CompletionReports()
        self.devices: dict[str, str | None] = {}
        self.thread_names: dict[int, str] = {}
        self.keys_set: deque[str] = deque(maxlen=MOST_KEPT)
        self.store_waits: dict[int, tuple[facts.StoreUsed, facts.StoreUsed | None]] = {}  # by thread: wait, failure
        self.waits: dict[int, OpenWait] = {}  # by thread
        self.failed_waits: list[OpenWait] = []
        self.polls: dict[int, tuple[int, Stack | None]] = {}  # by call: how often it was noted, and where
        self.newest: dict[int, int] = {}  # by thread: its newest call or mark
        self.newest_fact: dict[int, int] = {}  # by thread: the newest fact that shows it to have moved
        self.last_id = 0  # of anything that it did
        self.lost_before = 0  # some calls below this id are missing
        self._counts: Counter[CallKey] = Counter()
        self._counted = 0  # the rows of the history that are in `_counts`
        self.used_communicators: set[tuple[object, ...]] = set()  # communicators and connections
        self.captures = False

    def observes(self, what: str) -> bool:
        return self.started is not None and what in self.started.observes

    @property
    def is_rehearsed(self) -> bool:
        """Whether it ran on stand-in GPUs, with no network."""
        return self.observes("stand-in")

    def env_int(self, name: str) -> int | None:
        """The value of an environment variable at its start, if that is a whole number."""
        text = dict(self.started.env).get(name, "") if self.started else ""
        return int(text) if text.isascii() and text.isdigit() else None

    @property
    def host(self) -> str | None:
        return self.started.host if self.started else None

    @property
    def gpu_uuids(self) -> list[str]:
        """Of the real GPUs that its calls have used."""
        return [uuid for uuid in self.devices.values() if uuid and not self.is_rehearsed]

    @property
    def gone(self) -> bool:
        return self.ended is not None

    @property
    def sample(self) -> facts.Sampled | None:
        """Its stacks, if it has done nothing since they were taken."""
        return self.samples[-1] if self.samples and self.samples[-1].at > self.last_id and not self.gone else None

    @property
    def log_is_complete(self) -> bool:
        """Whether its log is known to reach to where it stands, so that a call that is not there was not made."""
        if self.recording_ended is not None or not self.observes("calls"):
            return False
        looked_at = bool(self.vitals) and self.vitals[-1].at > self.last_id
        return self.gone or self.stopped or self.exiting is not None or self.sample is not None or looked_at

    @property
    def is_cut_short(self) -> bool:
        """Whether it might have made more calls, had it been left to run or to be recorded."""
        by_itself = self.exiting is not None or (self.ended is not None and self.ended.code == 0)
        return not by_itself or self.crash is not None or not self.log_is_complete

    @property
    def counts(self) -> Counter[CallKey]:
        """How often it has made each call, those that the history has dropped included."""
        history = self.history
        if self._counted < history.size and len(self._counts) < MOST_SITES:
            for site, count in zip(
                history.site_table, np.bincount(history["site"][self._counted :]).tolist(), strict=False
            ):
                if count:
                    self._counts[call_key(site)] += count
        self._counted = history.size
        return self._counts

    def trim(self, pinned: Iterable[int]) -> None:
        self._counts = self.counts
        self.history.trim(pinned)
        self._counted = self.history.size

    def take_track(self, track: Track, kinds: MarkKinds) -> slice:
        if track.after_loss:
            ids = [int(table["id"][0]) for table in (track.calls, track.marks) if len(table)]
            self.lost_before = min(ids, default=self.last_id + 1)
            self.waits.clear()
        rows = self.history.extend(track)
        self.history.mark(track, kinds.of_each)
        self.traces.take_track(track)
        if self.observes("streams"):
            self.history.mark_outwaited(self.streams.take_track(track))
        self.completions.snapshots.clear()
        self._follow_threads(track, kinds)
        return rows

    def _follow_threads(self, track: Track, by_kind: MarkKinds) -> None:
        calls, marks, kinds = track.calls, track.marks, by_kind.of_each
        for rare in by_kind.of(Mark.POLLED, Mark.WAIT_FAILED):
            self._rare_mark(track, rare)
        for _, _, call, _, _, index in by_kind.of(Mark.SYNCHRONIZED):
            self.completions.synchronized[f"cuda:{index}"] = call
        own = (kinds != _DROPPED) & (kinds != _COMPLETED)
        about_waits = (kinds >= _WAITING) & (kinds <= _WAIT_FAILED)
        of_calls, of_marks = calls["thread"].copy(), marks["thread"].copy()
        threads = np.concatenate((of_calls, of_marks))
        for thread in np.unique(threads).tolist() if threads.any() else [0]:
            mine = of_marks == thread
            call, mark, wait = _last(of_calls == thread), _last(mine & own), _last(mine & about_waits)
            if call < 0 and mark < 0:
                continue
            self.newest[thread] = int(max(calls["id"][call] if call >= 0 else 0, marks["id"][mark] if mark >= 0 else 0))
            self.last_id = max(self.last_id, self.newest[thread])
            if wait >= 0 and kinds[wait] == _WAITING:
                self.waits[thread] = _open_wait(track, marks[wait].tolist())
            elif wait >= 0 or call >= 0:
                self.waits.pop(thread, None)

    def _rare_mark(self, track: Track, mark: tuple[int, ...]) -> None:
        mark_id, kind, call, thread, stack, value = mark
        if kind == Mark.POLLED:
            count = self.polls.pop(call, (0, None))[0] + 1
            if not value:
                self.polls[call] = count, track.stacks[stack] if stack >= 0 else None
            if len(self.polls) > MOST_KEPT:
                del self.polls[next(iter(self.polls))]
        elif len(self.failed_waits) < MOST_KEPT:
            marks = track.marks
            began = marks[(marks["kind"] == Mark.WAITING) & (marks["call"] == call) & (marks["id"] < mark_id)]
            wait = _open_wait(track, began[-1].tolist()) if len(began) else self.waits.get(thread)
            stack_, timeout_s = (wait.stack, wait.timeout_s) if wait and wait.call == call else (None, None)
            self.failed_waits.append(OpenWait(mark_id, call, stack_, timeout_s, failed=True))

    def take_fact(self, fact: facts.Fact) -> None:
        if isinstance(fact, _OWN_DOINGS):
            self.last_id = max(self.last_id, fact.at)
        if isinstance(fact, _SIGNS_OF_MOVING):
            self.newest_fact[fact.thread] = max(self.newest_fact.get(fact.thread, 0), fact.at)
        if not isinstance(fact, _OF_GROUPS):
            self._keep(fact)

    def _keep(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Started():
                self.started = fact
            case facts.ScriptEnded():
                self.script_ended = fact
            case facts.Exiting():
                self.exiting = fact
            case facts.Ended():
                self.ended = self.ended or fact
            case facts.Stopped():
                self.stopped, self.stopped_ns, self.finished = True, fact.time_ns, fact.finished
            case facts.StepsTaken():
                self.steps = fact if self.steps is None or fact.count >= self.steps.count else self.steps
                self.held_at = fact.at if fact.held else self.held_at
            case facts.Chance():
                self.chances.append(fact)
            case facts.Provoked():
                self.provoked = fact
            case facts.RecordingEnded():
                self.recording_ended = self.recording_ended or fact
            case facts.Raised(ends="process"):
                self.crash = fact
            case facts.Raised():
                self.errors.append(fact)
            case facts.Sampled():
                self.samples.append(_without_stand_in(fact) if self.is_rehearsed else fact)
            case facts.Vitals():
                self.vitals.append(fact)
            case facts.HealthRead():
                self.health = fact
            case facts.ModelWrapped():
                self.models.append(fact)
            case facts.ReductionUnfinished():
                self.unfinished_reduction = fact
            case facts.Unordered():
                self.unordered.append(fact)
            case facts.FeatureRefused() if len(self.refusals) < MOST_KEPT:
                self.refusals.append(fact)
            case facts.DeviceUsed():
                self.devices[fact.device] = fact.uuid
            case facts.ThreadNamed():
                self.thread_names[fact.thread] = fact.name
            case facts.Tracing() | facts.Untraced() | facts.PointsCounted():
                self.traces.take_fact(fact)
            case facts.StoreUsed():
                self._take_store(fact)

    def _take_store(self, fact: facts.StoreUsed) -> None:
        if fact.action == "set":
            self.keys_set.extend(fact.keys)
        elif fact.action == "wait":
            self.store_waits[fact.thread] = fact, None
        elif fact.action == "failed" and fact.thread in self.store_waits:
            self.store_waits[fact.thread] = self.store_waits[fact.thread][0], fact
        else:
            self.store_waits.pop(fact.thread, None)


_OWN_DOINGS = (
    facts.GroupOpening,
    facts.GroupOpened,
    facts.NonMemberCreations,
    facts.GroupClosing,
    facts.GroupClosed,
    facts.StoreUsed,
)
_SIGNS_OF_MOVING = (*_OWN_DOINGS, facts.Exiting, facts.Raised)
_OF_GROUPS = (facts.GroupOpening, facts.GroupNamed, facts.GroupOpened, facts.NonMemberCreations)


def _without_stand_in(sample: facts.Sampled) -> facts.Sampled:
    """Its threads play the GPU and NCCL, which have no Python on them in a real run."""
    return replace(sample, threads=tuple(each for each in sample.threads if not thread_kinds.is_anonymous(each)))


def _last(mask: Table) -> int:
    return mask.tobytes().rfind(1)


def _open_wait(track: Track, mark: tuple[int, ...]) -> OpenWait:
    mark_id, _, call, _, stack, timeout_ms = mark
    return OpenWait(mark_id, call, track.stacks[stack] if stack >= 0 else None, timeout_ms / 1000 or None)
