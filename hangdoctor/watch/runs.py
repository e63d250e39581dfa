"""Lists past and present runs without replaying their calls. Where this host cannot tell a state, it is unknown."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import cache
from pathlib import Path

from hangdoctor import rundir
from hangdoctor.model.diagnosis import Ending, Job, Verdict
from hangdoctor.model.listed_runs import Caveat, ListedRun, ListedState
from hangdoctor.rundir import Run
from hangdoctor.sources.cluster.nodes import node_info
from hangdoctor.sources.recording import outline
from hangdoctor.supervisor import liveness
from hangdoctor.watch import attached_runs, run_folders
from hangdoctor.watch.run_folders import LONG_AGO

_SAMPLED_LOGS = 3  # the newest ones; a run may have thousands
_FILE_TIME_SLACK_S = 60
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LATEST_NS = 2**63
_ALIVE = (ListedState.RUNNING, ListedState.STARTING)
_STOPPED_BY_US = (Ending.DEADLOCK, Ending.TIMEOUT)


def list_runs(folder: Path | None) -> list[ListedRun]:
    """Those under `folder`, or else in the default folders, newest first. The nodes of one job are one run."""
    jobs = [_of_nodes([_of_folder(path) for path in nodes]) for nodes in _by_job(run_folders.newest_first(folder))]
    return sorted(jobs, key=lambda run: run.started or LONG_AGO, reverse=True)


def _by_job(folders: Sequence[Path]) -> list[list[Path]]:
    """A node names the folders of the nodes that it has met, or else its job's id. A copy of a folder is no node."""
    joined: dict[str, str] = {}

    def job_of(name: str) -> str:
        while (other := joined.setdefault(name, name)) != name:
            joined[name], name = joined[other], other
        return name

    keys = []
    for path in folders:
        info = node_info(Run(path))
        names = [f"id {info.run_id}"] if info.run_id else info.runs if path.name in info.runs else ()
        own, *others = names or [f"path {path}"]
        for other in others:
            joined[job_of(other)] = job_of(own)
        keys.append(own)
    jobs: dict[str, dict[str, Path]] = {}
    for path, key in zip(folders, keys, strict=True):
        jobs.setdefault(job_of(key), {}).setdefault(path.name, path)
    return [list(nodes.values()) for nodes in jobs.values()]


def _of_folder(path: Path) -> ListedRun:
    unknown = ListedRun(folders=(path,), state=ListedState.UNKNOWN, started=run_folders.made(path))
    try:
        if rundir.is_run(path):
            return _RunFolder(Run(path)).listed(unknown)
        return attached_runs.listed(unknown) or replace(unknown, caveat=Caveat.DAMAGED)
    except OSError:
        return replace(unknown, caveat=Caveat.UNREADABLE)


class _RunFolder:
    def __init__(self, run: Run) -> None:
        self.run = run
        # In this order: a supervisor saves the job's end before it exits.
        self.supervisor, self.supervised = liveness.supervisor_of(run), liveness.is_supervised(run)
        self.job = outline.ending(run)
        self.logs = outline.logs(run)
        self.head = cache(outline.of_log)
        self.sampled = list(dict.fromkeys([*self.logs[:1], *self.logs[-_SAMPLED_LOGS:]]))

    def listed(self, row: ListedRun) -> ListedRun:
        state, caveat = self._state()
        heads, report = [self.head(log) for log in self.sampled], outline.report(self.run)
        job = self.job if state is ListedState.ENDED else None
        final = report if job else None
        started = self._started() or row.started
        end, ran_longer = self._end(state)
        sizes = [report and report.ranks, *(head.world_size for head in heads)]
        return replace(
            row,
            state=state,
            caveat=caveat,
            started=started,
            script=next((head.script for head in heads if head.script), None),
            ranks=max((size for size in sizes if size), default=None),
            length_s=(end - started).total_seconds() if started and end and end >= started else None,
            ran_longer=ran_longer,
            job=job,
            verdict=final.verdict if final else None,
            kind=final.kind if final else None,
            stall_reported=report is not None and self.job is None,
            rehearsed=self.run.rehearsal.exists(),
        )

    def _state(self) -> tuple[ListedState, Caveat | None]:
        if self.job and self.job.ended is None:
            return ListedState.UNKNOWN, Caveat.DAMAGED
        only_signalled = self.job and self.job.ended is Ending.SIGNAL and self.job.exit_code is None
        if self.job and not (only_signalled and self.supervised):  # it may still be saving a checkpoint
            return ListedState.ENDED, None
        if self.supervised:
            return ListedState.RUNNING if self.logs else ListedState.STARTING, None
        alive = self._has_live_ranks()
        if self.supervisor and self.supervised is None:  # it may yet start them again
            return (ListedState.RUNNING, None) if alive else (ListedState.UNKNOWN, Caveat.OUT_OF_SIGHT)
        unwatched = Caveat.SUPERVISOR_GONE if self.supervisor else Caveat.UNWATCHED
        if not self.logs:
            return ListedState.UNKNOWN, unwatched if self.supervisor else Caveat.NO_RANKS
        if alive is None:
            is_damaged = not any(self.head(log).started for log in self.sampled)
            return ListedState.UNKNOWN, Caveat.DAMAGED if is_damaged else Caveat.OUT_OF_SIGHT
        return ListedState.RUNNING if alive else ListedState.ENDED, unwatched

    def _has_live_ranks(self) -> bool | None:
        answer: bool | None = False
        for head in map(self.head, reversed(self.logs)):
            if head.ended_ns is None:
                rank = head.started
                alive = liveness.is_alive(rank.host, rank.pid, rank.time_ns, self.supervisor) if rank else None
                if alive:
                    return True
                answer = None if alive is None else answer
        return answer

    def _started(self) -> datetime | None:
        """`hangdoctor env` may have made the folder hours before the job left its queue."""
        first = self.head(self.logs[0]).started if self.logs else None
        by_rank, by_name = _moment(first.time_ns) if first else None, rundir.time_in_name(self.run.path)
        if self.supervisor:
            return by_name or _moment(self.supervisor.alive_ns)
        return (by_name or by_rank) if self.job else (by_rank or by_name)

    def _end(self, state: ListedState) -> tuple[datetime | None, bool]:
        """Its end or the present, and whether it may have run for longer."""
        if state in _ALIVE:
            return _moment(time.time_ns()), False
        heads = [self.head(log) for log in self.sampled]
        if self.job and self._has_its_file_times():
            was_killed = self.job.ended is Ending.SIGNAL and self.job.exit_code is None
            return _moment(self.run.ending.stat().st_mtime_ns), was_killed
        if self.job and self.job.ended is not Ending.SIGNAL and any(head.ended_ns for head in heads):
            return _moment(max(head.ended_ns or 0 for head in heads)), False
        times_ns = [*(head.last_ns for head in heads), *map(outline.last_event_ns, self.sampled)]
        return _moment(max(times_ns, default=0)), True

    def _has_its_file_times(self) -> bool:
        """A copy most often has those of the copying."""
        made, marker = rundir.time_in_name(self.run.path), self.run.path / rundir.MARKER
        return bool(made and marker.exists() and abs(marker.stat().st_mtime - made.timestamp()) < _FILE_TIME_SLACK_S)


def _moment(time_ns: int) -> datetime | None:
    return _EPOCH + timedelta(microseconds=time_ns // 1000) if 0 < time_ns < _LATEST_NS else None


def _of_nodes(nodes: Sequence[ListedRun]) -> ListedRun:
    lead = min(nodes, key=_precedence)
    started = min((node.started for node in nodes if node.started), default=None)
    ends = [node.started + timedelta(seconds=node.length_s) for node in nodes if node.started and node.length_s]
    ended = [node for node in nodes if node.job and lead.job]
    judged = max(ended, key=lambda node: (node.verdict is Verdict.FAULT, node.verdict is not None), default=lead)
    return replace(
        lead,
        folders=tuple(path for node in nodes for path in node.folders),
        started=started,
        script=next((node.script for node in nodes if node.script), None),
        ranks=max((node.ranks for node in nodes if node.ranks), default=None),
        length_s=(max(ends) - started).total_seconds() if started and ends else None,
        verdict=judged.verdict if judged.verdict is Verdict.FAULT else lead.verdict or judged.verdict,
        kind=judged.kind,
        stall_reported=lead.job is None and any(node.stall_reported for node in nodes),
    )


def _precedence(node: ListedRun) -> tuple[bool, ...]:
    """Which node speaks for its job. We stop a job on all its nodes, while any other end may be one node's alone."""
    job = node.job or Job()
    reasons = (
        node.state is ListedState.RUNNING,
        node.state is ListedState.STARTING,
        job.ended in _STOPPED_BY_US,
        node.state is ListedState.UNKNOWN,
        job.ended is Ending.SIGNAL,
        bool(job.exit_code),
        node.job is None,
    )
    return tuple(not reason for reason in reasons)
