"""Takes rounds of stacks from the live ranks and writes them into their logs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from hangdoctor.probe import spool
from hangdoctor.supervisor import discovery, procfs, pyspy
from hangdoctor.supervisor.collector import Collector, Rank

ANSWER_S = 1.0
ANSWER_PER_RANK_S = 0.03  # hundreds of rehearsed ranks look for a request less often, and answer one after another
MOST_WORKERS = 4


def take(collector: Collector, round: int, thorough: bool, unclear: Collection[str]) -> None:
    """One round. Ranks answer from inside, which needs no ptrace and pauses nothing.

    A thorough round turns py-spy on those that cannot (stopped, or holding the GIL) and on their DataLoader
    workers, and has the Flight Recorder's dumps saved. Any round turns py-spy on the ranks named in `unclear`.
    The GPUs' health is read in quick rounds too, since NCCL's watchdog may end the job before a thorough one.
    """
    with collector.ranks() as ranks:
        for rank in ranks:
            rank.copier.ring.ask(round + (spool.WITH_DUMPS if thorough else 0))
    chosen = [rank for rank in ranks if thorough or rank.name in unclear]
    health = collector.health.read({rank.name: rank.process.pid for rank in ranks if rank.process}, thorough=thorough)
    silent = [rank for rank in _await_answers(collector, round) if rank in chosen]
    with ThreadPoolExecutor(4) as pool:
        outside = dict(zip(silent, pool.map(_from_outside, silent), strict=True))
        workers = dict(zip(chosen, pool.map(_workers, chosen), strict=True))
    with collector.ranks() as ranks:
        for rank in ranks:
            if (sample := outside.get(rank)) and rank.copier.answered != round:
                rank.copier.note({"type": "sample", "round": round, **sample})
            if rank.process and (vitals := _vitals(rank.process)):
                rank.copier.note({"type": "vitals", "round": round, "children": workers.get(rank, []), **vitals})
            if rank.name in health:
                rank.copier.note({"type": "health", "round": round, **health[rank.name]})


def _await_answers(collector: Collector, round: int) -> list[Rank]:
    """Returns the ranks that have given none."""
    patience_s = max(ANSWER_S, ANSWER_PER_RANK_S * len(collector.processes()))
    deadline = time.monotonic() + patience_s
    while True:
        time.sleep(patience_s / 20)
        with collector.ranks() as ranks:
            silent = [rank for rank in ranks if rank.copier.answered != round]
            busy = any(rank.copier.ring.answering for rank in ranks)
        if not (silent or busy) or time.monotonic() > deadline:
            return silent


def _from_outside(rank: Rank) -> dict[str, Any] | None:
    run_folder = os.path.dirname(os.path.dirname(rank.copier.ring.log))  # where our probe's own threads start
    threads: list[dict[str, Any]] = [
        {"name": thread.get("thread_name"), "native_id": thread.get("os_thread_id"), "stack": stack}
        for thread in _dump(rank.process)
        if (stack := pyspy.frames(thread)) and not stack[-1][0].startswith(run_folder)
    ]
    keep = sorted({frame[0] for thread in threads for frame in thread["stack"] if "/lib/python" not in frame[0]})
    return {"threads": threads, "keep": keep} if threads else None


def _dump(process: psutil.Process | None) -> list[dict[str, Any]]:
    with contextlib.suppress(pyspy.NoStacks):
        return pyspy.dump(process.pid) if process and process.is_running() else []
    return []


def _workers(rank: Rank) -> list[Any]:
    try:
        children = discovery.possible_workers(rank.process) if rank.process else []
        named = [child for child in children if child.name() == discovery.WORKER_NAME]
    except psutil.Error:
        return []
    stacks = [(child.pid, pyspy.frames(thread)) for child in named[:MOST_WORKERS] for thread in _dump(child)]
    return [[pid, stack] for pid, stack in stacks if any(frame[2] == "_worker_loop" for frame in stack)]


def _vitals(process: psutil.Process) -> dict[str, Any] | None:
    try:
        vitals = {
            "stopped": process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
            "threads": [state for thread in process.threads() if (state := _thread(process.pid, thread))],
        }
    except psutil.Error:
        return None
    with contextlib.suppress(OSError):
        vitals["terminal"] = os.readlink(f"/proc/{process.pid}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    return vitals


def _thread(pid: int, thread: Any) -> list[Any] | None:
    state, wait = procfs.thread_state(pid, thread.id)
    return [thread.id, state, round(thread.user_time + thread.system_time, 2), wait] if state else None
