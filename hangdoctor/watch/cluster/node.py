"""One node's part in a job that spans several: it finds the others, and publishes its phase and its excerpts."""

from __future__ import annotations

import contextlib
import socket
import time
from dataclasses import replace
from typing import Any

from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Membership, Process
from hangdoctor.analysis.summary import nodes
from hangdoctor.model.cluster import CallChecksum, Decision, Member, NodeExcerpt, NodeProgress, Phase
from hangdoctor.model.diagnosis import Diagnosis, Job
from hangdoctor.model.stacks import package_of
from hangdoctor.rundir import Run
from hangdoctor.sources.cluster import digest, excerpt_cut
from hangdoctor.sources.cluster.nodes import NodeInfo
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.kv_store import TorchKVStore, node_name
from hangdoctor.watch.cluster.peers import Peers, key_of
from hangdoctor.watch.outcome import Listener
from hangdoctor.watch.stall import Cuts

EXCERPT_BYTES = 256 << 10
# How long a world must lack ranks before we look for them on other nodes: once it has started, and before.
STARTED_S, STARTING_S = 0.5, 10.0


class Node:
    def __init__(self, run: Run, run_id: str | None, collector: Collector, listener: Listener, *, alone: bool) -> None:
        self.run, self.run_id, self.collector, self.listener = run, run_id, collector, listener
        self.alone = alone  # there is no other node, whatever the ranks' variables say
        self.peers: Peers | None = None
        self.processes: list[Process] = []
        self.spans_nodes = False  # its newest world has ranks that this run folder does not hold
        self.job = Job()
        self.round = 0  # the newest of the whole job's rounds of sampling
        self.cuts: Cuts = []  # where the logs end, while a stalled job is being ended
        self.phase = Phase.RUNNING
        self.progress = NodeProgress()
        self.stop: Decision | None = None  # the decision to stop that this node has accepted
        self.verdict: Diagnosis | None = None  # on the whole job, whose ranks have all ended
        self.reporter: Member | None = None  # the other node that has printed the newest report
        self._member: Member | None = None
        self._store: str | None = None
        self._tried: set[str] = set()  # the processes for which a store has been tried
        self._tried_too_early = False
        self._incomplete_since_s = 0.0  # since when the world has lacked ranks
        self._serial = 0
        self._offered: object = None
        self._saved: NodeInfo | None = None
        self._forks: list[Process] = []  # of each rank, one child that has used its groups
        self._sources: dict[str, str] = {}
        self._checksums: tuple[CallChecksum, ...] = ()

    def observe(self, replay: Replay) -> None:
        """Call this after each poll."""
        memberships = nodes.newest_launch(replay)
        if not memberships or (world := memberships[0].world) is None:
            self.processes = []
            return
        self.processes = list(dict.fromkeys(membership.process for membership in memberships))
        self._sources = replay.sources
        self._forks = list(
            {parent.process: copy.process for parent, copy in replay.inherited_from(self.processes)}.values()
        )
        self.phase = Phase.FINISHED if self.cuts else nodes.phase(self.processes)
        self._checksums = nodes.checksums(replay, world) if self.phase is Phase.FINISHED else ()
        local = memberships[0].process.env_int("LOCAL_WORLD_SIZE")
        self.spans_nodes = not self.alone and len(world.claims) < world.size and local != world.size
        self._incomplete_since_s = (self._incomplete_since_s or time.monotonic()) if self.spans_nodes else 0
        ranks, started = tuple(sorted(world.claims)), memberships[0].process.started
        name = self.peers.name if self.peers else node_name(ranks[0])
        self._member = Member(name, (started and started.host) or socket.gethostname(), ranks, self.run.path.name)
        store = world.store  # a launcher adds prefixes to a TCP store's address
        self._store = store.partition("/")[0] if store and store.startswith("tcp:") else store
        if self._should_seek(memberships[0]):
            self._seek(memberships[0], self._member)
        if self.peers is not None:
            self.peers.size = world.size
            self.peers.update(member=self._member, phase=self.phase)
            self._save_node_info(self.peers)

    @property
    def has_failed_rank(self) -> bool:
        """Whether a rank has failed with no signal from outside to account for it."""
        return self.job.signalled_ns is None and any(map(nodes.has_failed, self.processes))

    def excerpt(self, most_bytes: int = EXCERPT_BYTES, *, asked: bool = True) -> bytes:
        """Stacks claim that a rank is still where its log ends, so an excerpt that may be read later has none."""
        assert self._member is not None
        self._serial += 1
        blank = NodeExcerpt(
            member=self._member,
            serial=self._serial,
            round=self.round,
            final=self.phase is Phase.FINISHED,
            key=self.peers.key if self.peers else None,
            store=self._store,
            job=self.job,
            members=tuple(self.peers.members) if self.peers else (),
            checksums=self._checksums,
        )
        with self.collector.ranks():
            tails = [
                excerpt_cut.LogTail(folder, [cut for log, cut in self.cuts if log == str(folder)])
                for process in (*self.processes, *self._forks)
                if (folder := self.run.logs / process.name).is_dir()
            ]
        if not (asked or blank.final):
            for tail in tails:
                tail.forget_stacks()
        own = {file: text for file, text in self._sources.items() if package_of(file) is None}
        size = self.peers.size if self.peers else 0
        queuing = [each for each in self.processes if size > excerpt_cut.FULL_UP_TO_RANKS and each.has_queued_backend]
        oldest_open = {each.name: calls[0].id for each in queuing if (calls := completion.open_calls(each))}
        return excerpt_cut.cut(blank, tails, own, most_bytes, excerpt_cut.events_to_send(tails, size, oldest_open))

    def publish(self, *, asked: bool = True, **changes: Any) -> None:
        if self.peers is not None:
            packed = self.excerpt(asked=asked)
            self.peers.update(values={"excerpt": packed}, excerpt_serial=self._serial, **changes)

    def publish_on_exit(self) -> None:
        """Once ranks end, the store may go at any moment, so what they have left is published unasked."""
        state = self.phase, self.job, [(p.name, p.gone, p.exiting is None, p.crash is None) for p in self.processes]
        if self.phase is not Phase.RUNNING and state != self._offered and self.peers and self.processes:
            self._offered = state
            self.publish(asked=False)

    def print_digest(self) -> None:
        if self.spans_nodes and self.processes:
            with contextlib.suppress(OSError):
                for line in digest.lines(self.excerpt(digest.MOST_BYTES)):
                    self.listener.say(line)

    def release_exits(self, replay: Replay) -> None:
        """The last ranks to leave keep their launcher's store alive until the nodes have compared their calls."""
        peers = self.peers
        if peers and peers.client and self.phase is Phase.FINISHED and not self.has_failed_rank:
            request = (peers.leader or peers.status).request
            if peers.seeking or (peers.present and peers.name not in request.finished):
                return
        self.collector.release_exits([process.name for process in replay.processes.values() if process.exiting])

    def close(self) -> None:
        if self.peers is not None:
            self.peers.close()

    def _should_seek(self, membership: Membership) -> bool:
        if not self.spans_nodes or (not self.collector.processes() and self.run_id is None):
            return False
        if self.peers and not self._tried.isdisjoint(process.name for process in self.processes):
            # A store that was not up at the first try is up once the world has started.
            return self._tried_too_early and membership.ready and self.peers.client is None and not self.peers.complete
        if self.run_id is not None or membership.process.env_int("LOCAL_WORLD_SIZE") is not None:
            return True
        return time.monotonic() - self._incomplete_since_s > (STARTED_S if membership.ready else STARTING_S)

    def _seek(self, membership: Membership, member: Member) -> None:
        self.peers = self.peers or Peers(member, self.run.path.parent, self.run_id)
        started, alive = membership.process.started, not membership.process.gone
        if self._store and self._store.startswith("tcp:") and started and started.executable and alive:
            prefix = key_of(self.run_id) if self.run_id else "job"
            with contextlib.suppress(OSError):
                self.peers.connect(TorchKVStore(started.executable, started.torch_path or "", self._store, prefix))
        self._tried, self._tried_too_early = {process.name for process in self.processes}, not membership.ready

    def _save_node_info(self, peers: Peers) -> None:
        earlier = self._saved or NodeInfo()
        runs = tuple(dict.fromkeys([*earlier.runs, *(member.run for member in peers.members)]))
        now = replace(earlier, store=self._store, runs=runs)
        if now != self._saved:
            self._saved = now
            with contextlib.suppress(OSError):
                now.save(self.run)
