"""A supervisor that another one leads. It judges nothing: it answers rounds of sampling, and takes decisions."""

from __future__ import annotations

from hangdoctor.model.cluster import Action, Decision, Member, Request
from hangdoctor.model.diagnosis import Ending
from hangdoctor.model.times import clock_text
from hangdoctor.watch.cluster.node import Node
from hangdoctor.watch.cluster.peers import Peers
from hangdoctor.watch.watcher import SingleNodeRole, Watcher


class Follower(SingleNodeRole):
    def __init__(self, watcher: Watcher, node: Node, peers: Peers) -> None:
        self.watcher, self.node, self.peers = watcher, node, peers
        self._news = ""  # the last that the leader has given

    def tick(self) -> Ending | None:
        self.watcher.poll()
        self.watcher.timeouts.restart()  # the leader keeps them for the whole job
        if decided := self.peers.new_decision:
            return self._handle(*decided)
        if leader := self.peers.leader:
            self.watcher.confirmation = None  # left over if this node has led before
            self._answer(leader.request)
        return None

    def stall_state(self) -> tuple[bool, bool]:
        leader = self.peers.leader
        return (leader.request.stalled, leader.request.deadlocked) if leader else (False, False)

    def _answer(self, request: Request) -> None:
        for line in request.news.splitlines()[-3:]:
            if line not in self._news.splitlines():
                self.watcher.listener.say(line[:200])
        self._news = request.news
        if self.node.round < request.round < 1 << 31:
            self.node.round = request.round
            if request.sample:
                self.watcher.take_round(request.round, request.thorough)
            if request.excerpt and self.node.processes:
                self.node.publish(answered=request.round)
            self.peers.update(answered=request.round)

    def _handle(self, leader: Member, decision: Decision) -> Ending | None:
        """A stop counts only if it rests on the round that this node has just answered, and our options allow it."""
        settings, job = self.watcher.settings, decision.diagnosis.job
        is_current = decision.round == self.node.round
        has_timeout = settings.timeout_s is not None or settings.startup_timeout_s is not None
        allowed = {Ending.DEADLOCK: settings.kill_on_deadlock, Ending.TIMEOUT: has_timeout}
        is_stop = decision.action in (Action.STOP, Action.RESTART)
        if is_stop and is_current and job and job.ended and allowed.get(job.ended):
            self.node.stop, self.node.reporter = decision, leader
            return job.ended  # the leader is told only once the logs are frozen
        if decision.action is Action.END:
            self.node.verdict, self.node.reporter = decision.diagnosis, leader
        elif is_current:
            since = f" since {clock_text(decision.diagnosis.stall.began)}" if decision.diagnosis.stall else ""
            self.watcher.listener.say(f"the job has stalled{since}; node {leader.host} prints the report")
            self.node.print_digest()
        self.peers.update(handled=decision.number)
        return None
