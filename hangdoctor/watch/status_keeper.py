"""Keeps a job's status in its run folder, so that `hangdoctor status` need neither read the logs nor ask the job."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from msgspec import structs

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.pace import node_status, step_time, stragglers
from hangdoctor.model.diagnosis import Straggler
from hangdoctor.model.status import NodeStatus, RankSteps, SavedStatus, StepTime
from hangdoctor.rundir import Run
from hangdoctor.sources import saved_status
from hangdoctor.sources.cluster import codec
from hangdoctor.watch.cluster.peers import Peers

SHARED_STEPS = 64  # of each rank, between nodes
OWN_STEPS = 256
STANDING_S = 1.0
CPU_SHARE = 0.005  # for each of the three tasks below
NODES_PER_S = 8  # that publish their status, in the whole job


class _Schedule:
    """A task runs every `shortest_s`, or as much more rarely as keeps it to its share of a core."""

    def __init__(self, shortest_s: float) -> None:
        self.shortest_s, self.due_s = shortest_s, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_s

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        self.due_s = time.monotonic() + max(self.shortest_s, (time.thread_time() - began_s) / CPU_SHARE)


class StatusKeeper:
    """A failure in here ends the status and the search for stragglers, and never the watch for hangs."""

    def __init__(self, run: Run, say: Callable[[str], None]) -> None:
        self.run, self.say, self._has_failed = run, say, False
        self.serial = 0  # of the status that this node has published
        self._steps: tuple[RankSteps, ...] = ()
        self._stragglers: list[Straggler] = []
        self._step_time: StepTime | None = None
        self._looks = 0
        self._own = NodeStatus(run=run.path.name, written_ns=0)
        self._measured: object = None  # the state of the logs when the steps were measured
        self._judged: object = None
        self._placed: object = None
        self._published: object = None
        self._publish_at_s = 0.0
        self._measuring, self._judging, self._saving = _Schedule(2), _Schedule(1), _Schedule(1)

    @property
    def stragglers(self) -> tuple[Straggler, ...]:
        return stragglers.worth_telling(self._stragglers)

    def look(self, replay: Replay, peers: Peers | None, *, at_once: bool = False) -> None:
        """Measures this node's steps, and on the leader compares those of all."""
        self._attempt(lambda: self._look(replay, peers, at_once))

    def save(self, replay: Replay, peers: Peers | None, quiet_s: float, known: SavedStatus, *, at_once: bool) -> None:
        """`known` has the fields that only the watcher knows."""
        self._attempt(lambda: self._save(replay, peers, quiet_s, known, at_once))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            if not self._has_failed:
                action()
        except Exception as error:
            self._has_failed = True
            self.say(f"hangdoctor no longer times the job's steps, and still watches it: {error!r}; please report this")

    def _look(self, replay: Replay, peers: Peers | None, at_once: bool) -> None:
        state = [(each.name, each.last_id, each.exiting is None) for each in replay.processes.values()]
        if state != self._measured and (at_once or self._measuring.is_due):
            with self._measuring.running():
                self._measured = state
                self._steps = node_status.steps_of(replay, SHARED_STEPS if peers else OWN_STEPS)
        others = _others(peers)
        state_of_all = self._measured, [each.written_ns for each in others]
        if state_of_all != self._judged and (at_once or self._judging.is_due):
            with self._judging.running():
                self._judged = state_of_all
                self._judge([*self._steps, *(each for node in others for each in node.steps)])

    def _save(self, replay: Replay, peers: Peers | None, quiet_s: float, known: SavedStatus, at_once: bool) -> None:
        state = [(each.last_id, each.gone, each.sample is None) for each in replay.processes.values()]
        placed = state, quiet_s >= STANDING_S
        has_stopped = placed[1] and placed != self._placed
        if not (at_once or has_stopped or self._saving.is_due):
            return
        if has_stopped:  # this is the costly kind, and is done once
            self._own, self._placed = node_status.of(replay, self._own.run, 0, with_channels=True), placed
        with self._saving.running():
            if placed != self._placed:
                self._own, self._placed = node_status.of(replay, self._own.run, 0, with_channels=False), placed
            own = structs.replace(self._own, written_ns=time.time_ns())
            nodes = (own, *(structs.replace(each, steps=()) for each in _others(peers)))
            saved = structs.replace(known, nodes=nodes, step_time=self._step_time, stragglers=self.stragglers)
            with contextlib.suppress(OSError):
                saved_status.save(self.run, saved)
        if peers and peers.leader and (at_once or time.monotonic() >= self._publish_at_s):
            self._publish(peers, own)

    def _judge(self, everyone: list[RankSteps]) -> None:
        self._step_time = step_time.of(everyone, self._step_time)
        self._looks += 1
        found = stragglers.find(everyone, steps_seen=self._looks * len(everyone))
        if everyone:
            self._stragglers = stragglers.continued(self._stragglers, found)

    def _publish(self, peers: Peers, own: NodeStatus) -> None:
        if (state := (self._placed, self._measured)) != self._published:
            self._published, self.serial = state, self.serial + 1
            self._publish_at_s = time.monotonic() + max(2, len(peers.members) / NODES_PER_S)
            peers.update(calm=True, values={"ranks": codec.pack(structs.replace(own, steps=self._steps))})


def _others(peers: Peers | None) -> list[NodeStatus]:
    return [peer.ranks for peer in peers.peers if peer.ranks] if peers and not peers.leader else []
