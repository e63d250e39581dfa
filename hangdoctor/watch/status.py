"""What a job is doing now, or how it ended. It only reads files, so it never disturbs the job."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from hangdoctor import rundir
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.pace import job_status, node_status, step_time, stragglers
from hangdoctor.errors import EvidenceError
from hangdoctor.model.diagnosis import Ending, Gap, Job, Straggler
from hangdoctor.model.ranks import named
from hangdoctor.model.status import JobState, JobStatus, NodeStatus, RankPhase, RankStatus, SavedStatus, StepTime
from hangdoctor.model.times import length_text, time_of_day
from hangdoctor.rundir import Run
from hangdoctor.sources import saved_status
from hangdoctor.sources.cluster import nodes
from hangdoctor.sources.recording import reader
from hangdoctor.supervisor import liveness
from hangdoctor.supervisor.collector import salvage
from hangdoctor.watch import log_status, run_folders

FRESH_S = 45.0  # a round of sampling can keep a supervisor for a while, and the clocks of hosts differ
# A job has stalled once it has not moved for this many steps, but within these bounds.
STALLED_STEPS, SOONEST_S, LATEST_S = 5, 3.0, 60.0
STEPLESS_S = 10.0
MOVING_S = 2.0


@dataclass(frozen=True, slots=True)
class _NodeView:
    run: Run
    status: NodeStatus
    saved: SavedStatus | None
    job: Job
    alive: bool | None  # None where this host cannot tell
    is_watched: bool  # by a supervisor that keeps `saved` up to date


def find(path: Path | None, folder: Path | None) -> Run:
    """The run at `path` or the newest below it, or else the newest in `folder` or in the default places."""
    if path and not path.exists():  # a name that `hangdoctor runs` has shown
        named_run = (place / path for place in ([folder] if folder else rundir.default_folders()))
        path = next((each for each in named_run if each.exists()), path)
    where = path or folder
    if run := run_folders.newest_run(where):
        return run
    if where and where.exists() and run_folders.newest_first(where):
        raise EvidenceError(f"{where} holds no recording", help="`hangdoctor analyze` reads the folder of an `attach`")
    place = where or rundir.default_folders()[0]
    problem = f"{where} does not exist" if where and not where.exists() else f"there is no run in {place}"
    raise EvidenceError(problem, help="pass the folder that `hangdoctor run` printed, or the `--dir` that it had")


def of(run: Run) -> JobStatus:
    runs = nodes.of_one_job(run)
    views = [_view(each, len(runs)) for each in runs]
    saved = [view.saved for view in views if view.saved]
    leading = max(saved, key=lambda each: (each.leader is None, len(each.nodes)), default=None)
    relayed = {node.run: node for each in saved for node in each.nodes[1:]}
    everyone = list((relayed | {view.status.run: view.status for view in views}).values())
    ranks = [rank for node in everyone for rank in node.ranks]
    steps = [each for node in everyone for each in node.steps]
    pace = (leading and leading.step_time) or step_time.of(steps)
    watching = leading if any(view.is_watched and view.saved is leading for view in views) else None
    idle_s = _idle_s(everyone, watching)
    state = _state(views, ranks, idle_s, pace, watching)
    stands = state is not JobState.PROGRESSING and idle_s >= MOVING_S
    newest = max(ranks, key=lambda rank: rank.active_ns, default=None)
    last = time_of_day(newest.active_ns, newest.utc_offset_s) if newest and newest.active_ns else None
    if newest and watching and watching.waited_s > _idle_s(everyone, None) + MOVING_S:  # only some wait
        last = time_of_day(watching.nodes[0].written_ns - int(watching.waited_s * 1e9), newest.utc_offset_s)
    status = JobStatus(
        state=state,
        folder=str(run.path),
        root=next((node.root for node in everyone if node.root), None),
        ranks_seen=len(ranks),
        ranks_expected=max(node.size for node in everyone) or None,
        hosts=len({rank.host for rank in ranks}),
        idle_s=idle_s if ranks else None,
        last_progress=last,
        step_time=pace,
        places=job_status.places(ranks),
        awaiting=job_status.awaiting(everyone) if stands else (),
        stragglers=(leading.stragglers if leading else ()) or stragglers.worth_telling(stragglers.find(steps)),
        notes=tuple(_notes(views, everyone, leading, state)),
    )
    if state is JobState.ENDED:
        outcome = next(filter(None, (reader.outcome(view.run) for view in views)), None)
        return structs.replace(status, job=nodes.gravest([view.job for view in views]), outcome=outcome)
    if watching and state is JobState.STALLED:
        return structs.replace(status, deadlocked=watching.deadlocked, outcome=watching.reported)
    return status


def while_starting(runs: Sequence[Run]) -> Gap | None:
    """For folders that hold no rank: what to say if the job may yet record some."""
    for run in runs:
        supervisor, supervised = liveness.supervisor_of(run), liveness.is_supervised(run)
        if supervisor is None or supervised is False or reader.job_of(run).ended:
            continue
        saved = saved_status.load(run)
        if supervised or _is_fresh(saved.nodes[0].written_ns if saved else supervisor.alive_ns):
            age = length_text(max(time.time_ns() - supervisor.alive_ns, 0) / 1e9)
            message = f"the job is still starting: it was launched {age} ago, and no rank has made a process group yet"
            return Gap(message, "`hangdoctor status --watch` follows it; `hangdoctor attach PID` shows where it stands")
    return None


def stragglers_of(runs: Sequence[Run], replay: Replay) -> tuple[Straggler, ...]:
    """A supervisor has seen the whole run, and a replay holds only the newest steps."""
    ranks = len(node_status.newest_world(replay))
    for saved in filter(None, map(saved_status.load, runs)):
        if saved.stragglers or sum(len(node.ranks) for node in saved.nodes) >= ranks:
            return saved.stragglers
    if not stragglers.find(node_status.steps_of(replay, log_status.MOST_STEPS, stretches=False)):  # the usual case
        return ()
    return stragglers.worth_telling(stragglers.find(node_status.steps_of(replay, log_status.MOST_STEPS)))


def _is_fresh(written_ns: int) -> bool:
    return abs(time.time_ns() - written_ns) < FRESH_S * 1e9


def _view(run: Run, node_count: int) -> _NodeView:
    saved, job, supervised = saved_status.load(run), reader.job_of(run), liveness.is_supervised(run)
    is_fresh = saved is not None and _is_fresh(saved.nodes[0].written_ns)
    # A signal is noted at once, and the job may outlive it.
    has_ended = job.ended is not None and (job.ended is not Ending.SIGNAL or job.exit_code is not None)
    if saved and (saved.final or (is_fresh and supervised is not False)):
        alive = not (has_ended or saved.final)
        return _NodeView(run, saved.nodes[0], saved, job, alive, is_watched=alive)
    salvage()
    status, supervisor = log_status.of(run, node_count), liveness.supervisor_of(run)
    answers = [
        rank.state in (RankPhase.STARTING, RankPhase.RUNNING)
        and not has_ended
        and liveness.is_alive(rank.host, rank.pid, rank.active_ns, supervisor)
        for rank in status.ranks
    ]
    gone = {rank.rank for rank, answer in zip(status.ranks, answers, strict=True) if answer is False and not has_ended}
    status = structs.replace(status, ranks=tuple(log_status.gone(r) if r.rank in gone else r for r in status.ranks))
    answers += [supervised] if supervisor and (supervised is not None or not answers) else []
    if has_ended or (answers and all(answer is False for answer in answers)):
        return _NodeView(run, status, saved, job, False, is_watched=False)
    return _NodeView(run, status, saved, job, any(answers) or None, is_watched=False)


def _idle_s(everyone: Sequence[NodeStatus], watching: SavedStatus | None) -> float:
    """A node that was moving when it was last seen is taken to move still, for some seconds."""
    now_ns, idle_s = time.time_ns(), []
    for node in (each for each in everyone if each.ranks):
        then_s = max(node.written_ns - max(rank.active_ns for rank in node.ranks), 0) / 1e9
        is_over = all(rank.state in (RankPhase.EXITED, RankPhase.FAILED) for rank in node.ranks)
        age_s = max(now_ns - node.written_ns, 0) / 1e9
        idle_s.append(then_s + age_s if then_s >= 1 or is_over or age_s > FRESH_S else then_s)
    return max(min(idle_s, default=0), watching.waited_s if watching else 0)


def _state(
    views: Sequence[_NodeView],
    ranks: Sequence[RankStatus],
    idle_s: float,
    pace: StepTime | None,
    watching: SavedStatus | None,
) -> JobState:
    if all(view.alive is False for view in views):
        return JobState.ENDED
    is_alive = any(view.alive for view in views)
    if watching and (watching.deadlocked or watching.reported):
        return JobState.STALLED
    live = [rank for rank in ranks if rank.state in (RankPhase.STARTING, RankPhase.RUNNING)]
    if all(rank.state is RankPhase.STARTING for rank in ranks):
        if not is_alive and (not ranks or idle_s > LATEST_S):
            return JobState.UNKNOWN if ranks or liveness.supervisor_of(views[0].run) else JobState.STARTING
        return JobState.STALLED if idle_s > LATEST_S and any(rank.waits for rank in ranks) else JobState.STARTING
    patience_s = min(max(STALLED_STEPS * pace.now_s, SOONEST_S), LATEST_S) if pace else STEPLESS_S
    if idle_s < patience_s:
        return JobState.PROGRESSING
    return JobState.STALLED if is_alive and live and (watching is None or watching.sees_progress) else JobState.UNKNOWN


def _notes(
    views: Sequence[_NodeView], everyone: Sequence[NodeStatus], leading: SavedStatus | None, state: JobState
) -> list[str]:
    notes = [f"node {host} has stopped answering" for host in (leading.lost if leading else ())]
    seen = {rank.rank for node in everyone for rank in node.ranks}
    missing = set(range(max(node.size for node in everyone))) - seen
    if missing and leading and leading.leader:
        notes.append(f"{named(missing)} are on other nodes; `hangdoctor status` on {leading.leader} shows all")
    elif missing:
        notes.append(f"there is no log of {named(missing)}" + (" yet" if state is JobState.STARTING else ""))
    if leading and not leading.sees_progress and state is JobState.UNKNOWN:
        notes.append("the job may be moving unseen: it replays CUDA graphs, or a rank is no longer recorded")
    elif state is JobState.UNKNOWN and not any(view.alive for view in views):
        notes.append("this host cannot tell whether the job is alive; ask the scheduler, or run this on its node")
    if leading is None and len(seen) > log_status.MOST_COMPARED:
        notes.append("no supervisor has compared all these ranks' steps; `hangdoctor analyze` looks for stragglers")
    for view in views[:8]:
        supervisor = liveness.supervisor_of(view.run)
        if supervisor and view.job.ended is None and not view.is_watched and not liveness.is_supervised(view.run):
            with contextlib.suppress(OSError):
                age_s = time.time() - (view.run.path / (saved_status.NAME if view.saved else "")).stat().st_mtime
                notes.append(f"hangdoctor on {supervisor.host} was last heard of {length_text(max(age_s, 0))} ago")
    return notes
