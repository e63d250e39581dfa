"""A watcher for a job that may span nodes. Alone it is a plain one; with others it either leads or follows."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from hangdoctor.analysis.diagnose import postmortem
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import nodes
from hangdoctor.analysis.waits.progress import Progress
from hangdoctor.model.cluster import Action, Decision, Member, NodeProgress, Phase, Status
from hangdoctor.model.diagnosis import Diagnosis, Ending, Job
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor import launch, ras
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.clock import Ages
from hangdoctor.watch.cluster.leader import OBEY_S, Leader
from hangdoctor.watch.cluster.node import Node
from hangdoctor.watch.cluster.peers import ALERT_S, Peers
from hangdoctor.watch.confirmation import Confirmation
from hangdoctor.watch.outcome import Listener
from hangdoctor.watch.stall import Cuts, StallKeeper
from hangdoctor.watch.watcher import FIRST_LOOK_S, SUSPECT_AFTER_S, Watcher

LOST_AT_THE_END_S = 5.0
LAST_WORDS_S = 10.0  # `run` waits this long for the verdict on the whole job, and `check` for as long as nodes work
GATE_LAST_WORDS_S = 500.0
LEAVE_S = ras.PATIENCE_S + 3


class JobWatcher(Watcher):
    def __init__(self, run: Run, settings: Settings, collector: Collector, listener: Listener) -> None:
        super().__init__(run, settings, collector, listener)
        self.node = Node(run, settings.run_id, collector)
        self.keeper = StallKeeper(collector, self._clock)
        self.reporter: Member | None = None  # the other node that has printed the newest report
        self.restarts = False  # only the ranks are to be stopped, for their launcher will start them again
        collector.holds_exits = True
        self._leader: Leader | None = None
        self._view: Replay | None = None
        self._ordered: Decision | None = None  # to stop
        self._verdict: Diagnosis | None = None  # on the whole job, whose ranks have all ended
        self._quiet, self._own = Ages(self._clock), NodeProgress()
        self._news = ""  # the last that the leading node has given
        self._context: Replay | None = None  # the stall that is being ended, as it was last seen on all nodes

    @property
    def view(self) -> Replay:
        return self._view if self._view is not None and self._leading() else self.replay

    def tick(self) -> Ending | None:
        ended = super().tick() if self._following() is None else self._follow()
        if leader := self._leading():
            self._lead(leader)
        self.node.release_exits(self.replay)
        return ended

    def poll(self, *, last: bool = False) -> None:
        cuts = self.collector.cuts()
        super().poll(last=last)
        self._own = replace(self._own, stalled_s=self.stalled_s, collective_s=self._timeouts.collectives.oldest_s)
        if peers := self.node.peers:
            leader = peers.leader
            others = [leader.progress.job_stalled_s] if leader else [v.stalled_s for v in self._vigours()]
            self.stalled_s = max([self.stalled_s, *others])
            peers.update(calm=True, progress=replace(self._own, job_stalled_s=self.stalled_s))
        self._keep_stall(cuts)
        self.node.offer()
        if self.node.phase is Phase.RUNNING and self._ordered is None:
            self._verdict = self.reporter = self._context = None

    def diagnose(self, job: Job) -> Diagnosis:
        diagnosis, others = super().diagnose(job), self.node.peers.peers if self.node.peers else ()
        if self.view is self.replay:
            return diagnosis
        return replace(diagnosis, calls_seen=self._own.calls + sum(peer.status.progress.calls for peer in others))

    def freeze(self, ended: Ending) -> Diagnosis:
        diagnosis, peers, ordered = super().freeze(ended), self.node.peers, self._ordered
        self.node.job, self.node.cuts = Job(ended), []
        self.keeper.forget()
        self.restarts = ended is Ending.DEADLOCK and not self.settings.gate and nodes.has_restarts_left(self.replay)
        self.print_digest()
        if ordered is not None and peers is not None:
            diagnosis, self.restarts = ordered.diagnosis, ordered.action is Action.RESTART
            peers.update(obeyed=ordered.number)
        elif leader := self._leading():
            leader.rule(Action.RESTART if self.restarts else Action.STOP, diagnosis)
        return diagnosis

    def take_leave(self) -> None:
        """Between a freeze and the first signal. One node asks NCCL, and the others keep their ranks until it has."""
        leader = self._leading()
        if self._ordered is not None:
            self.node.await_go(self._ordered.number, OBEY_S + LEAVE_S)
        elif leader or not self.node.spans_nodes:  # nodes that have not met cannot tell which of them is to ask
            ras.save(launch.family(self.collector.processes()), self.node.run.path)
        if leader:
            leader.let_go()
        self.collector.release_exits(None)

    def begin_attempt(self) -> None:
        """After a freeze: forget the ranks that were stopped."""
        self.replay, self._view, self._ordered = Replay(self.settings.judging), None, None
        self.node.job, self.reporter, self._leader = Job(), None, None
        self.keeper.notes.clear()
        self.restart_timeouts()
        self._end_stall()

    def signalled(self, job: Job) -> None:
        """A signal may be about to end the job, and us with it."""
        self.node.job = job
        self._keep_stall([])
        self.node.offer()
        self.print_digest()

    def conclude(self, job: Job) -> Diagnosis:
        """The last word on a job that has ended."""
        self.node.job = job
        self.collector.settle()
        self.poll()
        if self.node.peers is not None:
            self._last_words(self.node.peers)
        self._view, verdict = None, self._ordered.diagnosis if self._ordered else self._verdict
        self.collector.settle()
        self.poll(last=True)
        if self.confirmation and job.exit_code == 0 and self.confirmation.has_moved(self.replay):
            self._call_off("the deadlock has dissolved, and the job has ended")
        self.keeper.cut(self.replay)
        diagnosis = postmortem.of_recording(self.keeper.rewound(self.node.run, self.replay), job)
        if verdict is not None:
            diagnosis = verdict if self._ordered else nodes.combined(verdict, diagnosis, self.replay)
        if (diagnosis.findings or job.exit_code) and not self.keeper.is_signalled:
            self.print_digest()
        return replace(diagnosis, notes=(*diagnosis.notes, *self.keeper.notes[-1:]))

    def give_up(self) -> None:
        """Neither the other nodes nor this one's ranks must wait for a watcher that has failed."""
        self.node.close()
        self.collector.holds_exits = False
        self.collector.release_exits(None)

    def print_digest(self) -> None:
        with contextlib.suppress(OSError):
            for line in self.node.digest():
                self.listener.say(line)

    def _state(self) -> tuple[bool, bool]:
        """Whether the whole job is stalled, and whether it is deadlocked."""
        if leader := self._following():
            return leader.request.stalled, leader.request.deadlocked
        deadlocked = self.confirmation is not None or self._left_deadlocked
        return deadlocked or self._held_up_s() >= FIRST_LOOK_S - 1, deadlocked

    def _keep_stall(self, cuts: Cuts) -> None:
        stalled, proven = self._state()
        self.keeper.follow(self.replay, stalled=stalled)
        if stalled and self.node.job.ended in (None, Ending.SIGNAL):
            self.keeper.remember(self.replay, cuts, self.stalled_s, proven=proven, whole=not self.node.spans_nodes)
        if self.keeper.cuts and not self.node.cuts and self._leader and self._leader.is_current:
            self._context = self._view
        self.node.cuts = self.keeper.cuts
        self.node.observe(self.replay)

    def _following(self) -> Status | None:
        peers = self.node.peers
        if peers and peers.decision and peers.decision[1].number > peers.status.obeyed:
            return peers.leader or Status(member=peers.decision[0])  # it may have left since
        return peers.leader if peers else None

    def _leading(self) -> Leader | None:
        peers = self.node.peers
        if peers is None or not peers.peers or self._following() is not None:
            return None
        self._leader = self._leader or Leader(self.node, peers, self.settings.judging)
        return self._leader

    def _vigours(self) -> list[NodeProgress]:
        return [peer.status.progress for peer in self.node.peers.present] if self.node.peers else []

    def _follow(self) -> Ending | None:
        self.poll()
        self.restart_timeouts()
        peers, leader = self.node.peers, self._following()
        if peers is None or leader is None:
            return None
        if peers.decision and peers.decision[1].number > peers.status.obeyed:
            return self._obey(peers, *peers.decision)
        request, self.confirmation = leader.request, None
        if request.news != self._news and request.news:
            self.listener.say(request.news[:200])
        self._news = request.news
        if self.node.round < request.round < 1 << 31:
            self.node.round = request.round
            if request.sample:
                self._take_round(request.round, request.thorough)
            if request.excerpt and self.node.processes:
                self.node.publish(answered=request.round)
            peers.update(answered=request.round)
        return None

    def _obey(self, peers: Peers, leader: Member, decision: Decision) -> Ending | None:
        """An order to stop counts only if it rests on what this node has just said, and our own user allows it."""
        job, current = decision.diagnosis.job or Job(), decision.round == self.node.round
        timed = self.settings.timeout_s is not None or self.settings.startup_timeout_s is not None
        allowed = {Ending.DEADLOCK: self.settings.kill_on_deadlock, Ending.TIMEOUT: timed}
        if decision.action in (Action.STOP, Action.RESTART) and current and job.ended and allowed.get(job.ended):
            self._ordered, self.reporter = decision, leader
            return job.ended
        if decision.action is Action.END:
            self._verdict, self.reporter = decision.diagnosis, leader
        elif current:
            self.listener.say(f"the job has stalled; node {leader.host} prints the report")
            self.print_digest()
        peers.update(obeyed=decision.number)
        return None

    def _lead(self, leader: Leader) -> None:
        peers, node = leader.peers, self.node
        for peer in peers.peers:
            member = peer.status.member
            if peers.reaches(member) and peers.is_lost(peer) and not peer.status.left:
                if peer.status.phase is not Phase.FINISHED and self._first_time(member):
                    self.listener.say(member.lost.message)
        done = [p for p in peers.present if p.excerpt and p.excerpt.final and p.status.phase is Phase.FINISHED]
        own = [peers.name] if node.phase is Phase.FINISHED and node.processes else []
        if own and len(done) == len(peers.present) and self._verdict is None and not peers.seeking:
            last = leader.last_view(thorough=self.settings.gate)
            self._view = self._context if self._context and last.gaps else last
            signals = [each.job.signalled_ns for each in leader.excerpts if each.job.signalled_ns]
            self._verdict, self.reporter = self.diagnose(Job(signalled_ns=min(signals, default=None))), None
            leader.rule(Action.END, self._verdict)
        finished = (*own, *(peer.status.member.name for peer in done)) if not peers.seeking else ()
        stalled, deadlocked = self._state()
        leader.request(members=tuple(peers.members), finished=finished, stalled=stalled, deadlocked=deadlocked)

    def _last_words(self, peers: Peers) -> None:
        peers.lost_after_s, began_s = LOST_AT_THE_END_S, time.monotonic()
        patience_s = GATE_LAST_WORDS_S if self.settings.gate and not self.node.job.exit_code else LAST_WORDS_S
        while self._verdict is None and self._ordered is None and (peers.peers or peers.seeking):
            if time.monotonic() - began_s > patience_s or (peers.seeking and time.monotonic() - began_s > 5):
                break
            peers.alert()
            if ended := self.tick():
                diagnosis = self.freeze(ended)
                self.take_leave()
                self._ordered = Decision(number=0, action=Action.STOP, round=0, diagnosis=diagnosis)
            time.sleep(ALERT_S)
        if self._verdict is None and self._ordered is None and (leader := self._leading()):
            leader.patience_s = OBEY_S
            self._sample(1, thorough=True)
            self._verdict = self.diagnose(self.node.job)

    def _progress(self) -> Progress:
        progress = super()._progress()
        live = [process for process in self.replay.processes.values() if not process.gone]
        mark = sum(process.last_id for process in live)
        self._quiet.update([mark])
        self._own = NodeProgress(
            progress=self.replay.progress,
            calls=sum(process.history.total for process in self.replay.processes.values()),
            mark=mark,
            quiet_s=self._quiet.oldest_s,
            all_waiting=len(progress.pending) >= len(live),
            has_world=progress.has_world,
            sees_progress=progress.sees_progress,
        )
        others = self._vigours() if self._leading() else []
        return replace(
            progress,
            progress=(progress.progress, *(each.progress for each in others)),
            has_world=progress.has_world or any(each.has_world for each in others),
            sees_progress=progress.sees_progress and all(each.sees_progress for each in others),
        )

    def _longest_collective_s(self) -> float:
        return max([super()._longest_collective_s(), *(each.collective_s for each in self._vigours())])

    def _suspect(self) -> bool:
        leader, peers = self._leading(), self.node.peers
        if peers is not None and peers.seeking:
            return False
        if leader is not None:
            vigours = [self._own, *self._vigours()]
            if leader.look_is_due(vigours, self.stalled_s):
                leader.ask(self._take_round, sample=False, thorough=False, excerpts=True)
                self._view = leader.view()
            if self._view is None or leader.looked_at != [each.mark for each in vigours]:
                return False
        return super()._suspect()

    def _sample_rounds(self, rounds: int, thorough: bool) -> None:
        leader = self._leading()
        if leader is None:
            return super()._sample_rounds(rounds, thorough)
        for _ in range(rounds - 1):
            leader.ask(self._take_round, sample=True, thorough=False, excerpts=False)
            time.sleep(SUSPECT_AFTER_S / 2)
        judged = thorough or rounds > 1  # a single look only leaves stacks in the logs
        leader.ask(self._take_round, sample=True, thorough=thorough, excerpts=judged)
        self.poll()
        self._view = leader.view() if judged else self._view

    def _confirmed(self, waiting: Confirmation) -> bool:
        return not self.keeper.awaits_watchdog and super()._confirmed(waiting)

    def _warn(self) -> None:
        if self.node.peers is None or not self.node.peers.seeking:
            super()._warn()

    def _tell(self, diagnosis: Diagnosis) -> None:
        self.poll()  # keeps the stall first, since the answer to a report may be a signal
        super()._tell(diagnosis)
        self.print_digest()
        if leader := self._leading():
            leader.request(stalled=True, deadlocked=self._state()[1], news="")
            leader.rule(Action.TELL, diagnosis)

    def _announce(self, news: str) -> None:
        if self.keeper.is_signalled:
            return
        super()._announce(news)
        if leader := self._leading():
            leader.request(news=news)
