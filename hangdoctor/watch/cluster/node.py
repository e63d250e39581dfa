"""One node's part in a job that spans several: it finds the others, says how its ranks do, and cuts its excerpts."""

from __future__ import annotations

import contextlib
import socket
import time
from dataclasses import replace
from typing import Any

from hangdoctor.analysis.matching.process import Process
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Seat
from hangdoctor.analysis.summary import nodes
from hangdoctor.model.cluster import Excerpt, Member, Phase, Tally
from hangdoctor.model.diagnosis import Job
from hangdoctor.model.stacks import package_of
from hangdoctor.rundir import Run
from hangdoctor.sources.cluster import digest, excerpt_cut
from hangdoctor.sources.cluster.nodes import Membership
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.kv_store import StoreBoard, node_name
from hangdoctor.watch.cluster.peers import ALERT_S, Exchange, key_of
from hangdoctor.watch.stall import Cuts

EXCERPT_BYTES = 256 << 10
# How long a world must lack ranks before we look for them on other nodes: once it has started, and before.
STARTED_S, STARTING_S = 0.5, 10.0


class Node:
    def __init__(self, run: Run, run_id: str | None, collector: Collector) -> None:
        self.run, self.run_id, self.collector = run, run_id, collector
        self.exchange: Exchange | None = None
        self.processes: list[Process] = []
        self.spans_nodes = False  # its newest world has ranks that this run folder does not hold
        self.job = Job()
        self.round = 0
        self.cuts: Cuts = []  # where the logs end, while a stalled job is being ended
        self.phase = Phase.RUNNING
        self._member: Member | None = None
        self._store: str | None = None
        self._sought: set[str] = set()  # the processes for which a store has been tried
        self._too_early = False
        self._lacking_s = 0.0
        self._serial = 0
        self._offered: object = None
        self._saved: Membership | None = None
        self._sources: dict[str, str] = {}
        self._tallies: tuple[Tally, ...] = ()

    def observe(self, replay: Replay) -> None:
        """Call this after each poll."""
        seats = nodes.newest_launch(replay)
        if not seats or (world := seats[0].world) is None:
            self.processes = []
            return
        self.processes, self._sources = list(dict.fromkeys(seat.process for seat in seats)), replay.sources
        self.phase = Phase.FINISHED if self.cuts else nodes.phase(self.processes)
        self._tallies = nodes.tallies(replay, world) if self.phase is Phase.FINISHED else ()
        local = nodes.variable(seats[0].process, "LOCAL_WORLD_SIZE")
        self.spans_nodes = len(world.claims) < world.size != local
        self._lacking_s = (self._lacking_s or time.monotonic()) if self.spans_nodes else 0
        ranks, started = tuple(sorted(world.claims)), seats[0].process.started
        name = self.exchange.name if self.exchange else node_name(ranks[0])
        self._member = Member(name, (started and started.host) or socket.gethostname(), ranks, self.run.path.name)
        self._store = _address(world.store)
        if self._should_seek(seats[0]):
            self._seek(seats[0], self._member)
        if self.exchange is not None:
            self.exchange.size = world.size
            self.exchange.update(member=self._member, phase=self.phase)
            self._save_membership(self.exchange)

    @property
    def tripped(self) -> bool:
        """Whether a rank has failed with no signal from outside to account for it."""
        return self.job.signalled_ns is None and any(map(nodes.has_failed, self.processes))

    def excerpt(self, most_bytes: int = EXCERPT_BYTES, *, asked: bool = True) -> bytes:
        """Stacks say that a rank still stands where its log ends, so they go only into an excerpt that is used now."""
        assert self._member is not None
        self._serial += 1
        blank = Excerpt(
            member=self._member,
            serial=self._serial,
            round=self.round,
            final=self.phase is Phase.FINISHED,
            key=self.exchange.key if self.exchange else None,
            store=self._store,
            job=self.job,
            members=tuple(self.exchange.members) if self.exchange else (),
            tallies=self._tallies,
        )
        with self.collector.ranks():
            folders = [self.run.logs / process.name for process in self.processes]
            tails = [
                excerpt_cut.Tail(f, [cut for log, cut in self.cuts if log == str(f)]) for f in folders if f.is_dir()
            ]
        for tail in () if asked or blank.final else tails:
            tail.forget_stacks()
        own = {file: text for file, text in self._sources.items() if package_of(file) is None}
        return excerpt_cut.cut(blank, tails, own, most_bytes)

    def publish(self, *, asked: bool = True, **changes: Any) -> None:
        if self.exchange is not None:
            packed = self.excerpt(asked=asked)
            self.exchange.update(values={"excerpt": packed}, excerpt=self._serial, **changes)

    def offer(self) -> None:
        """Once ranks end, the store may go at any moment, so what they have left is published unasked."""
        state = self.phase, self.job, [(p.name, p.gone, p.exiting is None, p.crash is None) for p in self.processes]
        if self.phase is not Phase.RUNNING and state != self._offered and self.exchange and self.processes:
            self._offered = state
            self.publish(asked=False)

    def digest(self) -> list[str]:
        return digest.lines(self.excerpt(digest.MOST_BYTES)) if self.spans_nodes and self.processes else []

    def release_exits(self, replay: Replay) -> None:
        """The last ranks to leave keep their launcher's store alive until the nodes have compared their calls."""
        exchange = self.exchange
        if exchange and exchange.needs_store and self.phase is Phase.FINISHED and not self.tripped:
            order = (exchange.leader or exchange.status).order
            if exchange.seeking or (exchange.present and exchange.name not in order.finished):
                return
        self.collector.release_exits([process.name for process in replay.processes.values() if process.exiting])

    def await_go(self, ruling: int, patience_s: float) -> None:
        """Until the leading node lets the others act on that ruling."""
        exchange, deadline = self.exchange, time.monotonic() + patience_s
        while exchange and (leader := exchange.leader) and leader.order.go < ruling and time.monotonic() < deadline:
            exchange.alert()
            time.sleep(ALERT_S / 2)

    def close(self) -> None:
        if self.exchange is not None:
            self.exchange.close()

    def _should_seek(self, seat: Seat) -> bool:
        if not self.spans_nodes or (not self.collector.processes() and self.run_id is None):
            return False
        if self.exchange and not self._sought.isdisjoint(process.name for process in self.processes):
            # A store that was not up at the first try is up once the world has started.
            return self._too_early and seat.ready and self.exchange.client is None and not self.exchange.complete
        if self.run_id is not None or nodes.variable(seat.process, "LOCAL_WORLD_SIZE") is not None:
            return True
        return time.monotonic() - self._lacking_s > (STARTED_S if seat.ready else STARTING_S)

    def _seek(self, seat: Seat, member: Member) -> None:
        self.exchange = self.exchange or Exchange(member, self.run.path.parent, self.run_id)
        started, alive = seat.process.started, not seat.process.gone
        if self._store and self._store.startswith("tcp:") and started and started.executable and alive:
            prefix = key_of(self.run_id) if self.run_id else "job"
            with contextlib.suppress(OSError):
                self.exchange.connect(StoreBoard(started.executable, started.torch_path or "", self._store, prefix))
        self._sought, self._too_early = {process.name for process in self.processes}, not seat.ready

    def _save_membership(self, exchange: Exchange) -> None:
        earlier = self._saved or Membership()
        runs = tuple(dict.fromkeys([*earlier.runs, *(member.run for member in exchange.members)]))
        now = replace(earlier, store=self._store, runs=runs)
        if now != self._saved:
            self._saved = now
            with contextlib.suppress(OSError):
                now.save(self.run)


def _address(store: str | None) -> str | None:
    """Without the prefixes that a launcher puts on it."""
    return store.partition("/")[0] if store and store.startswith("tcp:") else store
