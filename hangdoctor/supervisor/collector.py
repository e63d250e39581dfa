"""Copies the spools of this node's ranks to the run folder, on a thread of its own, and notes each rank's end."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from hangdoctor.probe import copier, spool, wire
from hangdoctor.probe.copier import Copier
from hangdoctor.probe.writer import LogWriter
from hangdoctor.supervisor import exit_status
from hangdoctor.supervisor.health.monitor import HealthMonitor

PERIOD_S = 0.25  # the fastest loop of calls needs about twice as long to fill a spool's ring buffer
BUSY_PERIOD_S = 0.1
STARTING_PERIOD_S = 0.02  # only a rank that was seen alive has an exit status, and one may die in its first step
STARTING_S = 3  # for this long after one rank has appeared, more are expected
LONGEST_PERIOD_S = 1.0
DYING_S = 0.5


@dataclass(slots=True, eq=False)
class Rank:
    """A recorded process that is alive."""

    copier: Copier
    process: psutil.Process | None
    pidfd: int | None
    dying_since: float | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.copier.ring.log)


class Collector:
    """A context manager. When it ends, ranks that still live carry on copying by themselves."""

    def __init__(self) -> None:
        import fcntl

        salvage()
        self.folder = tempfile.mkdtemp(dir=spool.root())
        self.errors: dict[str, str] = {}  # by process: why its log stopped
        self.copied = 0  # rises whenever records have been copied
        self.holds_exits = False  # a rank of a job on several nodes waits at its exit for `release_exits`
        self.period_per_rank_s = 0.0  # above 0 for ranks that share their cores, and so write slowly
        self.health = HealthMonitor()  # idle until it is told of a GPU
        self._ranks: dict[str, Rank] = {}
        self._adopted_at = 0.0
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._selector = selectors.DefaultSelector()
        self._wake_pipe = os.pipe()  # wakes the thread when it is time to end
        self._selector.register(self._wake_pipe[0], selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="hangdoctor-collector", daemon=True)
        lock = os.path.join(self.folder, spool.SUPERVISOR_LOCK)
        self._alive = os.open(lock + ".new", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._alive, fcntl.LOCK_EX)
        os.rename(lock + ".new", lock)

    def __enter__(self) -> Collector:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.health.close()
        os.close(self._wake_pipe[1])
        self._thread.join(timeout=2)  # it may be caught in a disk that has stalled
        survivors = [rank for rank in list(self._ranks.values()) if rank.process and rank.process.is_running()]
        if not self._thread.is_alive():
            for rank in list(self._ranks.values()):
                self._release(rank, remove=False)
            self._selector.close()
            os.close(self._wake_pipe[0])
        os.close(self._alive)
        if not survivors and (self._thread.is_alive() or not copier.spools_in(self.folder)):
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def ranks(self) -> Iterator[list[Rank]]:
        """The live ranks, with all that they have written copied. Their copiers may be used inside the block."""
        with self._lock:
            self._collect()
            yield list(self._ranks.values())

    def processes(self) -> list[psutil.Process]:
        """The live ranks' processes. This never waits for the disk."""
        return [rank.process for rank in list(self._ranks.values()) if rank.process]

    def names(self) -> list[str]:
        """Of the live ranks' logs. This never waits for the disk."""
        return [rank.name for rank in list(self._ranks.values())]

    def settle(self) -> None:
        """Copy everything, and give ranks that are in the middle of dying the moment that they need."""
        while True:
            with self.ranks() as ranks:
                if not any(rank.dying_since for rank in ranks):
                    return
            time.sleep(0.02)

    def note_all(self, fact: dict[str, Any]) -> None:
        with self.ranks() as ranks:
            for rank in ranks:
                rank.copier.note(fact, permanent=True)

    def release_exits(self, names: Collection[str] | None) -> None:
        """Lets those processes, or all, finish their exit."""
        with self._lock:
            for rank in self._ranks.values():
                if names is None or rank.name in names:
                    rank.copier.ring.release_exit()

    def cuts(self) -> list[tuple[str, dict[str, Any]]]:
        """Each live log's folder, and the fact that would end it where it stands now. This never waits."""
        copiers = [rank.copier for rank in list(self._ranks.values())]
        now = {"type": "stopped", "time_ns": time.time_ns()}
        return [(each.ring.log, {**now, "at": each.ring.cursor, "upto": each.last_event}) for each in copiers]

    def write_cuts(self, cuts: list[tuple[str, dict[str, Any]]]) -> None:
        with self._lock:
            for folder, fact in cuts:
                with contextlib.closing(LogWriter(folder)) as writer:
                    writer.permanent(wire.encode(fact), always=True)

    def _run(self) -> None:
        while not self._closing.is_set():
            with self._lock:
                before = {rank: rank.copier.ring.cursor for rank in self._ranks.values()}
                self._collect()
                busy = any(rank.copier.ring.cursor - cursor > spool.SLOTS // 32 for rank, cursor in before.items())
                starting = not self._ranks or time.monotonic() - self._adopted_at < STARTING_S
            # A death wakes us at once: the order of deaths shows who failed first, and only a zombie has a status.
            period_s = STARTING_PERIOD_S if starting else BUSY_PERIOD_S if busy else PERIOD_S
            self._selector.select(max(period_s, 0 if busy else self._least_period_s()))

    def _least_period_s(self) -> float:
        return min(len(self._ranks) * self.period_per_rank_s, LONGEST_PERIOD_S)

    def _collect(self) -> None:
        for path in copier.spools_in(self.folder):
            if path not in self._ranks and (taken := Copier.take(path)):
                self._ranks[path] = self._adopt(taken)
                self._adopted_at = time.monotonic()
        ended = [(rank, ending) for rank in self._ranks.values() if (ending := self._ending(rank))]
        for rank, ending in ended:
            rank.copier.copy(writer_gone=True)
            rank.copier.note(ending, permanent=True)
            self.copied += 1
        for rank in self._ranks.values():
            cursor = rank.copier.ring.cursor
            rank.copier.copy()
            self.copied += rank.copier.ring.cursor != cursor
            if rank.copier.error:
                self.errors[rank.name] = rank.copier.error
        for rank, _ in ended:
            self._release(rank, remove=True)

    def _adopt(self, taken: Copier) -> Rank:
        if not self.holds_exits:
            taken.ring.release_exit()
        pid = exit_status.writer_pid(taken.fd, taken.ring.pid)
        try:
            process = None if pid is None else psutil.Process(pid)
        except psutil.Error:
            process = None
        pidfd = exit_status.watch(pid)
        if pidfd is not None:
            self._selector.register(pidfd, selectors.EVENT_READ)
        return Rank(taken, process, pidfd)

    def _ending(self, rank: Rank) -> dict[str, Any] | None:
        if not rank.copier.writer_gone():
            return None
        rank.dying_since = rank.dying_since or time.time()
        pid = rank.process.pid if rank.process else None
        ending = exit_status.ending(pid, rank.pidfd)
        if not ending and exit_status.runs_another_program(pid, rank.copier.path):
            ending = {"code": 0, "replaced": True}
        if not ending and rank.process and rank.process.is_running() and time.time() - rank.dying_since < DYING_S:
            return None
        return {"type": "ended", "time_ns": int(rank.dying_since * 1e9), **ending}

    def _release(self, rank: Rank, *, remove: bool) -> None:
        del self._ranks[rank.copier.path]
        rank.copier.release(remove=remove)
        if rank.pidfd is not None:
            self._selector.unregister(rank.pidfd)
            os.close(rank.pidfd)


def salvage() -> None:
    """Finish the logs that were left in spools when a whole job, its supervisor included, was killed."""
    if os.name == "posix":
        with contextlib.suppress(OSError, ImportError):
            copier.salvage(spool.root())
