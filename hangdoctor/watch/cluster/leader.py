"""What the leading supervisor does for the whole job: it surveys the nodes, and hands them its rulings."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model.cluster import Action, Decision, Member, NodeExcerpt, NodeProgress, Phase, Status
from hangdoctor.model.diagnosis import Diagnosis, Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.ranks import named
from hangdoctor.settings import Judging
from hangdoctor.sources.cluster import codec, excerpt, nodes
from hangdoctor.watch.cluster.node import Node
from hangdoctor.watch.cluster.peers import ALERT_S, Peer, Peers
from hangdoctor.watch.watcher import STRAGGLERS_S

FIRST_ROUND = 1 << 24  # above any that a node counts by itself
ANSWER_S = 15.0
OBEY_S = 4.0
FIRST_QUIET_S, LONGEST_QUIET_S = 1.0, 20.0


class Leader:
    def __init__(self, node: Node, peers: Peers, judging: Judging) -> None:
        self.node, self.peers, self.judging = node, peers, judging
        self.patience_s = ANSWER_S
        self.excerpts: list[NodeExcerpt] = []
        self.looked_at: list[int] = []  # the nodes' marks, when a look was last due
        self._looked_s, self._quiet_enough_s = 0.0, FIRST_QUIET_S
        self._calls_viewed: list[int] = []

    @property
    def is_current(self) -> bool:
        """Whether no node has reported a call since the last view."""
        return self._calls_viewed == self._calls()

    def look_is_due(self, vigours: list[NodeProgress], stalled_s: float) -> bool:
        """Excerpts cost the store something, so they are asked for only when all is quiet, and ever more rarely."""
        marks = [each.mark for each in vigours]
        quiet = all(each.all_waiting and each.quiet_s >= self._quiet_enough_s for each in vigours)
        overdue = min(stalled_s, time.monotonic() - self._looked_s) > max(STRAGGLERS_S, stalled_s / 4)
        if marks == self.looked_at or not (quiet or overdue):
            return False
        self.looked_at, self._looked_s = marks, time.monotonic()
        self._quiet_enough_s = min(self._quiet_enough_s * 1.5, LONGEST_QUIET_S)
        return True

    def request(self, **changes: Any) -> None:
        self.peers.update(request=replace(self.peers.status.request, **changes))

    def ask(self, own_part: Callable[[int, bool], None], *, sample: bool, thorough: bool, excerpts: bool) -> None:
        """One round. It ends on every node that answers before the next one begins on any."""
        statuses = [self.peers.status, *(peer.status for peer in self.peers.peers)]
        number = max(FIRST_ROUND, self.node.round, *(status.answered % (1 << 31) for status in statuses)) + 1
        self.request(round=number, sample=sample, thorough=thorough, excerpt=excerpts)
        self.node.round = number
        if sample:
            own_part(number, thorough)

        def answered(peer: Peer) -> bool:
            delivered = not excerpts or (peer.excerpt is not None and peer.excerpt.round == number)
            return peer.status.answered == number and delivered

        self._await(answered, self.patience_s)

    def view(self, *, asked: bool = True) -> Replay:
        """All nodes' newest calls. An excerpt counts only if it is of this round, or its ranks no longer run well."""
        own = codec.unpack(NodeExcerpt, self.node.excerpt()) if self.node.processes else None
        self.excerpts = [own] if own else []
        for peer in self.peers.peers:
            if peer.excerpt is not None and peer.excerpt.serial == peer.status.excerpt:
                if (asked and peer.excerpt.round == self.node.round) or peer.status.phase is not Phase.RUNNING:
                    self.excerpts.append(peer.excerpt)
        replay, self._calls_viewed = Replay(self.judging), self._calls()
        for evidence in excerpt.read(self.excerpts):
            replay.advance(evidence)
        heard = {self.peers.name, *(each.member.name for each in self.excerpts)}
        silent = [member for member in self.peers.members if member.name not in heard]
        replay.advance(Evidence(gaps=tuple(map(self._gap, silent))))
        return replay

    def last_view(self, *, thorough: bool) -> Replay:
        """Of ranks that have ended. A thorough one has all their calls, if the shared folder shows every log's end."""
        view = self.view(asked=False)
        thorough = thorough or (not view.mismatches and bool(excerpt.older_disagreements(self.excerpts)))
        if thorough and self.peers.status.by_folder and any(each.lost_before for each in view.processes.values()):
            whole = Replay(self.judging)
            for evidence in nodes.read(nodes.of_one_job(self.node.run)):
                whole.advance(replace(evidence, job=None))
            if view.processes.keys() <= {name for name, each in whole.processes.items() if each.exiting or each.gone}:
                return whole
        return view

    def rule(self, action: Action, diagnosis: Diagnosis) -> None:
        """Returns when the others have taken it, or have had their time."""
        number = max([self.peers.status.obeyed, *(peer.status.obeyed for peer in self.peers.peers)]) + 1
        brief = replace(diagnosis, sources=(), lanes=())
        packed = codec.pack(Decision(number=number, action=action, round=self.node.round, diagnosis=brief))
        request = replace(self.peers.status.request, decision=number)
        self.peers.update(values={"ruling": packed}, request=request, obeyed=number)
        self._await(lambda peer: peer.status.obeyed == number, OBEY_S)
        if action in (Action.STOP, Action.END):  # beside logs that go on, an excerpt would soon be a stale view
            self._keep_excerpts()

    def let_go(self) -> None:
        """After a ruling to stop: the nodes may now end their ranks."""
        self.request(go=self.peers.status.request.decision)

    def _calls(self) -> list[int]:
        return [status.progress.calls for status in (self.peers.status, *(p.status for p in self.peers.peers))]

    def _await(self, done: Callable[[Peer], bool], patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not all(map(done, self.peers.present)) and time.monotonic() < deadline:
            self.peers.alert()
            time.sleep(ALERT_S / 2)

    def _gap(self, member: Member) -> Gap:
        """When the store goes, a node that was well is suspect only if our own ranks have failed."""
        last: Status | None = next((p.status for p in self.peers.peers if p.status.member == member), None)
        was_well = last is not None and last.phase is Phase.RUNNING and not last.left
        if self.peers.reaches(member) or (was_well and self.node.tripped):
            return member.lost
        message = f"node {member.host} ({named(member.ranks)}) could not be asked: the job's store has ended"
        return Gap(message, "give all nodes one shared `--dir`, or pass their output or run folders to `analyze`")

    def _keep_excerpts(self) -> None:
        """With these, this node's folder alone covers the whole job."""
        with contextlib.suppress(OSError):
            folder = self.node.run.path / nodes.EXCERPTS
            shutil.rmtree(folder, ignore_errors=True)  # those of an earlier round must not meet these
            folder.mkdir(0o700)
            for number, each in enumerate(self.excerpts):
                (folder / str(number)).write_bytes(codec.pack(each))
