"""The supervisor with the lowest ranks. It judges the job from excerpts of all nodes, and decides for them all."""

from __future__ import annotations

import contextlib
import gc
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.waits.proof import ROUNDS
from hangdoctor.model.cluster import Action, Decision, Member, NodeExcerpt, NodeProgress, Phase
from hangdoctor.model.diagnosis import Diagnosis, Gap, Job
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.ranks import named
from hangdoctor.sources.cluster import codec, excerpt, nodes
from hangdoctor.watch.cluster.node import Node
from hangdoctor.watch.cluster.peers import Peer, Peers
from hangdoctor.watch.watcher import LATECOMERS_S, SUSPECT_AFTER_S, SingleNodeRole, Watcher

FIRST_ROUND = 1 << 24  # above any that a node counts by itself
ANSWER_S = 15.0
HANDLE_S = 4.0  # for the followers to handle a decision
FIRST_QUIET_S, LONGEST_QUIET_S = 1.0, 20.0
MANY_NODES = 64  # with more, a view costs more time than the rounds of stacks that it might spare


class Leader(SingleNodeRole):
    def __init__(self, watcher: Watcher, node: Node, peers: Peers) -> None:
        self.watcher, self.node, self.peers = watcher, node, peers
        self.patience_s = ANSWER_S  # for the answers to a round
        self.stalled_view: Replay | None = None  # the stall that is being ended, as it was last seen on all nodes
        self._view: Replay | None = None
        self._excerpts: list[NodeExcerpt] = []  # of which the view was made
        self._sampled_view: tuple[int, object] = (0, None)  # the view's round, and `_movement` at that time
        self._calls_viewed: list[int] = []
        self._activity_viewed: list[int] = []
        self._viewed_s, self._quiet_enough_s = 0.0, FIRST_QUIET_S

    @property
    def view(self) -> Replay:
        return self._view or self.watcher.replay

    def other_nodes(self) -> list[NodeProgress]:
        return [peer.status.progress for peer in self.peers.present]

    def may_be_deadlocked(self) -> bool:
        """Excerpts cost the store something, so they are asked for only when all is quiet, and ever more rarely."""
        everyone, stalled_s = [self.node.progress, *self.other_nodes()], self.watcher.stalled_s
        activity = [each.activity for each in everyone]
        if activity != self._activity_viewed:
            quiet = all(each.all_waiting and each.quiet_s >= self._quiet_enough_s for each in everyone)
            overdue = min(stalled_s, time.monotonic() - self._viewed_s) > max(LATECOMERS_S, stalled_s / 4)
            if not (quiet or overdue):
                return False
            self._activity_viewed, self._viewed_s = activity, time.monotonic()
            self._quiet_enough_s = min(self._quiet_enough_s * 1.5, LONGEST_QUIET_S)
            if len(everyone) > MANY_NODES:
                return True
            self._ask(sample=False, thorough=False, excerpts=True)
            self._view = self._new_view()
        return super().may_be_deadlocked()

    def sample(self, rounds: int, thorough: bool) -> None:
        for _ in range(rounds - 1):
            self._ask(sample=True, thorough=False, excerpts=False)
            time.sleep(SUSPECT_AFTER_S / 2)
        judged = thorough or rounds > 1  # a single round only leaves stacks in the logs
        follows_view = rounds == 1 and len(self.peers.present) > MANY_NODES and self._sampled_view[0] == self.node.round
        self._ask(sample=True, thorough=thorough, excerpts=judged and not follows_view)
        self.watcher.poll()
        if judged and follows_view:  # it only adds dumps, so the view holds unless some node has moved
            if self._sampled_view[1] != self._movement():
                self.sample(ROUNDS, thorough)
        elif judged:
            self._view = None
            self._sampled_view, self._view = (self.node.round, self._movement()), self._new_view()

    def diagnose(self, job: Job, *, interim: bool = False) -> Diagnosis:
        diagnosis = super().diagnose(job, interim=interim)
        if self._view is None:
            return diagnosis
        others = sum(peer.status.progress.calls for peer in self.peers.peers)
        return replace(diagnosis, calls_seen=self.node.progress.calls + others)

    def coordinate(self) -> None:
        """After each tick: names lost nodes, gives the verdict once all ranks have ended, and tells the others."""
        peers, node = self.peers, self.node
        for peer in peers.peers:
            member, is_done = peer.status.member, peer.status.left or peer.status.phase is Phase.FINISHED
            if peers.reaches(member) and peers.is_lost(peer) and not is_done and self.watcher.first_time(member):
                self.watcher.listener.say(member.lost.message)
        done = [p for p in peers.present if p.excerpt and p.excerpt.final and p.status.phase is Phase.FINISHED]
        own = [peers.name] if node.phase is Phase.FINISHED and node.processes else []
        if own and len(done) == len(peers.present) and node.verdict is None and not peers.seeking:
            last = self._last_view()
            self._view = self.stalled_view if self.stalled_view and last.gaps else last
            signals = [each.job.signalled_ns for each in self._excerpts if each.job.signalled_ns]
            verdict = self.diagnose(Job(signalled_ns=min(signals, default=None)))
            node.verdict, node.reporter = self.watcher.with_stragglers(verdict), None
            self.decide(Action.END, node.verdict)
        finished = (*own, *(peer.status.member.name for peer in done)) if not peers.seeking else ()
        stalled, deadlocked = self.stall_state()
        self.request(members=tuple(peers.members), finished=finished, stalled=stalled, deadlocked=deadlocked)

    def remember_stall(self) -> None:
        """The stalled job has begun to end. The view still shows the stall if no node has made a call since."""
        if self._calls_viewed == self._calls():
            self.stalled_view = self._view

    def request(self, **changes: Any) -> None:
        self.peers.update(request=structs.replace(self.peers.status.request, **changes))

    def decide(self, action: Action, diagnosis: Diagnosis) -> None:
        """Returns when the others have handled the decision, or have had their time."""
        number = max(status.handled for status in self.peers.statuses) + 1
        brief = replace(diagnosis, sources=(), lanes=())
        packed = codec.pack(Decision(number=number, action=action, round=self.node.round, diagnosis=brief))
        request = structs.replace(self.peers.status.request, decision=number)
        self.peers.update(values={"ruling": packed}, request=request, handled=number)
        self.peers.wait_until(lambda: all(peer.status.handled == number for peer in self.peers.present), HANDLE_S)
        if action in (Action.STOP, Action.END):  # beside logs that go on, an excerpt would soon be a stale view
            self._keep_excerpts()

    def _ask(self, *, sample: bool, thorough: bool, excerpts: bool) -> None:
        """One round. It ends on every node that answers before the next one begins on any."""
        number = max(FIRST_ROUND, self.node.round, *(each.answered % (1 << 31) for each in self.peers.statuses)) + 1
        self.request(round=number, sample=sample, thorough=thorough, excerpt=excerpts)
        self.node.round = number
        if sample:
            self.watcher.take_round(number, thorough)

        def answered(peer: Peer) -> bool:
            delivered = not excerpts or (peer.excerpt is not None and peer.excerpt.round == number)
            return peer.status.answered == number and delivered

        self.peers.wait_until(lambda: all(map(answered, self.peers.present)), self.patience_s)

    def _new_view(self, *, asked: bool = True) -> Replay:
        """All nodes' newest calls. An excerpt counts only if it is of this round, or its ranks fail or have ended."""
        own = codec.unpack(NodeExcerpt, self.node.excerpt()) if self.node.processes else None
        self._excerpts = [own] if own else []
        for peer in self.peers.peers:
            if peer.excerpt is not None and peer.excerpt.serial == peer.status.excerpt_serial:
                if (asked and peer.excerpt.round == self.node.round) or peer.status.phase is not Phase.RUNNING:
                    self._excerpts.append(peer.excerpt)
        replay, self._calls_viewed = Replay(self.watcher.settings.judging), self._calls()
        with _without_collections() if len(self._excerpts) > MANY_NODES else contextlib.nullcontext():
            for evidence in excerpt.read(self._excerpts):
                replay.advance(evidence)
        heard = {self.peers.name, *(each.member.name for each in self._excerpts)}
        silent = [member for member in self.peers.members if member.name not in heard]
        replay.advance(Evidence(gaps=tuple(map(self._gap, silent))))
        return replay

    def _last_view(self) -> Replay:
        """Of ranks that have ended. Where older calls matter, whole logs are read if the shared folder has them."""
        view, gate = self._new_view(asked=False), self.watcher.settings.gate
        wants_all = gate or (not view.mismatches and bool(excerpt.older_disagreements(self._excerpts)))
        if wants_all and self.peers.status.by_folder and any(each.lost_before for each in view.processes.values()):
            whole = Replay(view.judging)
            for evidence in nodes.read(nodes.of_one_job(self.node.run)):
                whole.advance(replace(evidence, job=None))
            if view.processes.keys() <= {name for name, each in whole.processes.items() if each.exiting or each.gone}:
                return whole
        return view

    def _movement(self) -> object:
        """Changes when a rank records anything or a call completes, and when a node misses a round."""
        statuses = [peer.status for peer in self.peers.peers]
        own = self.node.progress.activity, self.node.progress.progress, self.node.phase
        others = [(each.progress.activity, each.progress.progress, each.phase) for each in statuses]
        return own, others, [each.answered == self.node.round for each in statuses]

    def _calls(self) -> list[int]:
        return [status.progress.calls for status in self.peers.statuses]

    def _gap(self, member: Member) -> Gap:
        """Once the store has ended, a node that was running is called lost only if our own ranks have failed."""
        last = next((p.status for p in self.peers.peers if p.status.member == member), None)
        was_well = last is not None and last.phase is Phase.RUNNING and not last.left
        if self.peers.reaches(member) or (was_well and self.node.has_failed_rank):
            return member.lost
        message = f"node {member.host} ({named(member.ranks)}) could not be asked: the job's store has ended"
        return Gap(message, "give all nodes one shared `--dir`, or pass their output or run folders to `analyze`")

    def _keep_excerpts(self) -> None:
        """With these, this node's folder alone covers the whole job."""
        with contextlib.suppress(OSError):
            folder = self.node.run.path / nodes.EXCERPTS
            shutil.rmtree(folder, ignore_errors=True)  # those of an earlier round must not be mixed with these
            folder.mkdir(0o700)
            for number, each in enumerate(self._excerpts):
                (folder / str(number)).write_bytes(codec.pack(each))


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """For making millions of objects that all stay in use until the next time, when they are collected at once."""
    was_enabled = gc.isenabled()
    gc.unfreeze()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
