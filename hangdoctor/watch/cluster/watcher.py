"""The watcher of a job that we have launched, which may span nodes. It picks its role anew whenever it needs one.

What differs between the roles is in `SingleNodeRole`, `Leader` and `Follower`. What is here happens on every node:
it publishes its progress, keeps a stall from being wiped out by the job's end, and carries out a stop.
"""

from __future__ import annotations

import time
from dataclasses import replace

from msgspec import structs

from hangdoctor.analysis.diagnose import postmortem
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import nodes
from hangdoctor.model.cluster import Action, Decision, NodeProgress, Phase
from hangdoctor.model.diagnosis import Diagnosis, Ending, Job, Note, Verdict
from hangdoctor.model.status import SavedStatus
from hangdoctor.report import wording
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor import launch, ras
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.clock import Ages
from hangdoctor.watch.cluster.follower import Follower
from hangdoctor.watch.cluster.leader import HANDLE_S, Leader
from hangdoctor.watch.cluster.node import Node
from hangdoctor.watch.cluster.peers import ALERT_S, Peers
from hangdoctor.watch.confirmation import Confirmation
from hangdoctor.watch.outcome import Listener, ResumeListener
from hangdoctor.watch.resumption import ReportedStall
from hangdoctor.watch.stall import Cuts, StallCheckpoint
from hangdoctor.watch.status_keeper import StatusKeeper
from hangdoctor.watch.watcher import SUSPECT_AFTER_S, SingleNodeRole, Watcher

LOST_AT_THE_END_S = 5.0
VERDICT_S = 10.0  # `run` waits this long for the verdict on the whole job, and `check` much longer
GATE_VERDICT_S = 500.0
MOST_STALL_NOTES = 3
EXPECTING_S = 5.0  # for this long into a stall, the nodes are likely to have something to tell each other
RAS_S = ras.PATIENCE_S + 3


class JobWatcher(Watcher):
    def __init__(self, run: Run, settings: Settings, collector: Collector, listener: Listener) -> None:
        super().__init__(run, settings, collector, listener)
        alone = bool(settings.rehearsal and settings.rehearsal.ranks)  # all the nodes that its ranks see are here
        self.node = Node(run, settings.run_id, collector, listener, alone=alone)
        self.checkpoint = StallCheckpoint(collector, self._clock)
        self.restarts = False  # only the ranks are to be stopped, for their launcher will start them again
        collector.holds_exits = not alone
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._quiet = Ages(self._clock)
        self._keeper, self._phase = StatusKeeper(run, listener.say), self.node.phase
        self._reported: ReportedStall | None = None
        self._resumed: list[Note] = []  # one for each reported stall that has passed

    @property
    def role(self) -> SingleNodeRole:
        """It changes as nodes show up, leave and are lost."""
        peers = self.node.peers
        if peers and (peers.new_decision or peers.leader):
            self._follower = self._follower or Follower(self, self.node, peers)
            return self._follower
        if peers and peers.peers:
            self._leader = self._leader or Leader(self, self.node, peers)
            return self._leader
        return super().role

    @property
    def is_seeking_nodes(self) -> bool:
        return self.node.peers is not None and self.node.peers.seeking

    def tick(self) -> Ending | None:
        """Call this after each `pause_s`. It returns why the job must be stopped, if it must."""
        ended = self.role.tick()
        if not ended and self._reported and not self._is_ending() and self._reported.is_over:
            self._give_all_clear()
        if isinstance(role := self.role, Leader):
            role.coordinate()
        self.node.release_exits(self.replay)
        return ended

    def poll(self, *, last: bool = False) -> None:
        cuts = self.collector.cuts()
        super().poll(last=last)
        self._share_progress()
        self._keep_stall(cuts)
        self._keep_status()
        self.node.publish_on_exit()
        if self.node.phase is Phase.RUNNING and self.node.stop is None:
            self.node.verdict = self.node.reporter = None
            if self._leader:
                self._leader.stalled_view = None

    def final_diagnosis(self, ended: Ending) -> Diagnosis:
        diagnosis, peers, stop = super().final_diagnosis(ended), self.node.peers, self.node.stop
        self.node.job, self.node.cuts = Job(ended), []
        self.checkpoint.forget()
        self.restarts = ended is Ending.DEADLOCK and not self.settings.gate and nodes.has_restarts_left(self.replay)
        self.node.print_digest()
        if stop and peers:
            diagnosis, self.restarts = stop.diagnosis, stop.action is Action.RESTART
            peers.update(handled=stop.number)
        elif isinstance(role := self.role, Leader):
            role.decide(Action.RESTART if self.restarts else Action.STOP, diagnosis)
        return diagnosis

    def prepare_to_signal(self) -> None:
        """After a freeze. One node saves NCCL's RAS report, and the others keep their ranks alive until it has."""
        role, peers, stop = self.role, self.node.peers, self.node.stop
        if stop and peers:
            peers.wait_until(lambda: peers.may_act_on(stop), HANDLE_S + RAS_S)
        elif isinstance(role, Leader) or not self.node.spans_nodes:  # nodes that have not met cannot choose one to ask
            ras.save(launch.family(self.collector.processes()), self.node.run.path)
        if isinstance(role, Leader):
            role.request(go_ahead=role.peers.status.request.decision)
        self.collector.release_exits(None)

    def begin_attempt(self) -> None:
        """After a freeze: forget the ranks that were stopped."""
        self.replay, self._leader = Replay(self.settings.judging), None
        self.node.job, self.node.stop, self.node.reporter = Job(), None, None
        self.checkpoint.notes.clear()
        self._reported = None
        self.timeouts.restart()
        self._end_stall()

    def signalled(self, job: Job) -> None:
        """A signal may be about to end the job, and us with it."""
        self.node.job = job
        self._keep_stall([])
        self.node.publish_on_exit()
        self.node.print_digest()

    def conclude(self, job: Job) -> Diagnosis:
        """The final diagnosis of a job that has ended."""
        self.node.job = job
        self.collector.settle()
        self.poll()
        if self.node.peers is not None:
            self._await_verdict(self.node.peers)
        self._leader, verdict = None, self.node.verdict
        self.collector.settle()
        self.poll(last=True)
        if self.confirmation and job.exit_code == 0 and self.confirmation.has_moved(self.replay):
            self._call_off("the deadlock has dissolved, and the job has ended")
        self.checkpoint.cut(self.replay)
        if job.exit_code == 0 and not (job.signalled_ns or self.checkpoint.notes or self.node.stop):
            self._give_all_clear()
        diagnosis = postmortem.of_recording(self.checkpoint.truncated_replay(self.node.run, self.replay), job)
        if self.node.stop:
            diagnosis = self.node.stop.diagnosis
        elif verdict:
            diagnosis = nodes.combined(verdict, diagnosis, self.replay)
        if (diagnosis.findings or job.exit_code) and not self.checkpoint.is_signalled:
            self.node.print_digest()
        of_stall = [] if diagnosis.verdict is Verdict.CLEAN else self.checkpoint.notes[-1:]
        diagnosis = diagnosis if self.node.reporter else self.with_stragglers(diagnosis)
        return replace(diagnosis, notes=(*diagnosis.notes, *of_stall, *self._resumed[-MOST_STALL_NOTES:]))

    def with_stragglers(self, diagnosis: Diagnosis) -> Diagnosis:
        self._keeper.look(self.replay, self.node.peers, at_once=True)
        return replace(diagnosis, stragglers=self._keeper.stragglers)

    def save_last_status(self) -> None:
        self._keep_status(final=True)

    def give_up(self) -> None:
        """Neither the other nodes nor this one's ranks must wait for a watcher that has failed."""
        self.node.close()
        self.collector.holds_exits = False
        self.collector.release_exits(None)

    def _share_progress(self) -> None:
        """From here on, `stalled_s` is that of the whole job."""
        live = [process for process in self.replay.processes.values() if not process.gone]
        activity = sum(process.last_id for process in live)
        self._quiet.update([activity])
        self.node.progress = NodeProgress(
            progress=self.replay.progress,
            calls=sum(process.history.total for process in self.replay.processes.values()),
            activity=activity,
            quiet_s=self._quiet.oldest_s,
            stalled_s=self.stalled_s,
            collective_s=self.timeouts.collectives.oldest_s,
            all_waiting=len(self.progress.pending) >= len(live),
            has_world=self.progress.has_world,
            sees_progress=self.progress.sees_progress,
            ranks_serial=self._keeper.serial,
        )
        if peers := self.node.peers:
            leader = peers.leader
            others = [leader.progress.job_stalled_s] if leader else [p.status.progress.stalled_s for p in peers.present]
            self.stalled_s = max([self.stalled_s, *others])
            peers.update(calm=True, progress=structs.replace(self.node.progress, job_stalled_s=self.stalled_s))
            if live and self.node.progress.all_waiting and SUSPECT_AFTER_S < self._quiet.oldest_s < EXPECTING_S:
                peers.poll_faster()

    def _keep_status(self, *, final: bool = False) -> None:
        """A node's last steps go out with the news that its ranks have ended."""
        peers, report = self.node.peers, self._reported and self._reported.report
        at_once, self._phase = final or self.node.phase is not self._phase, self.node.phase
        self._keeper.look(self.replay, peers, at_once=at_once)
        lost = [peer for peer in peers.peers if peers.is_lost(peer) and not peer.status.left] if peers else []
        leader = peers and peers.leader
        known = SavedStatus(
            final=final,
            waited_s=self.no_progress_s,
            deadlocked=self.role.stall_state()[1],
            reported=": ".join(wording.headline(report)) if report else None,
            sees_progress=self.progress.sees_progress,
            leader=leader.member.host if leader else None,
            lost=() if leader or final else tuple(peer.status.member.host for peer in lost),
        )
        self._keeper.save(self.replay, peers, max(self._quiet.oldest_s, self.no_progress_s), known, at_once=at_once)
        if peers:
            peers.update(calm=True, progress=structs.replace(peers.status.progress, ranks_serial=self._keeper.serial))

    def _is_ending(self) -> bool:
        """Whether ranks that move may only be on their way out."""
        peers, checkpoint = self.node.peers, self.checkpoint
        failing = peers is not None and any(each.phase is Phase.FAILING for each in peers.statuses)
        return failing or bool(self.confirmation or checkpoint.cuts) or checkpoint.awaits_watchdog

    def _give_all_clear(self) -> None:
        if self._reported is not None:
            (news, report), self._reported = self._reported.all_clear(), None
            self._resumed += report.notes
            self._end_stall()
            self._announce(news)
            if isinstance(self.listener, ResumeListener):
                self.listener.resumed(report)

    def _keep_stall(self, cuts: Cuts) -> None:
        stalled, proven = self.role.stall_state()
        self.checkpoint.follow(self.replay, stalled=stalled)
        if stalled and self.node.job.ended in (None, Ending.SIGNAL):
            self.checkpoint.remember(self.replay, cuts, self.stalled_s, proven=proven, whole=not self.node.spans_nodes)
        if self.checkpoint.cuts and not self.node.cuts and self._leader:
            self._leader.remember_stall()
        self.node.cuts = self.checkpoint.cuts
        self.node.observe(self.replay)

    def _await_verdict(self, peers: Peers) -> None:
        """This node's ranks have ended. It keeps its role until there is a verdict on the whole job, or time is up."""
        node, began_s = self.node, time.monotonic()
        peers.lost_after_s = LOST_AT_THE_END_S
        patience_s = GATE_VERDICT_S if self.settings.gate and not node.job.exit_code else VERDICT_S
        while node.verdict is None and node.stop is None and (peers.peers or peers.seeking):
            waited_s = time.monotonic() - began_s
            if waited_s > patience_s or (peers.seeking and waited_s > 5):
                break
            peers.poll_faster()
            if ended := self.tick():
                diagnosis = self.final_diagnosis(ended)
                self.prepare_to_signal()
                node.stop = Decision(number=0, action=Action.STOP, round=0, diagnosis=diagnosis)
            time.sleep(ALERT_S)
        if node.verdict is None and node.stop is None and isinstance(role := self.role, Leader):
            role.patience_s = HANDLE_S
            self._sample(1, thorough=True)
            node.verdict = self.role.diagnose(node.job)

    def _confirmed(self, waiting: Confirmation) -> bool:
        return not self.checkpoint.awaits_watchdog and super()._confirmed(waiting)

    def _report_stall(self, diagnosis: Diagnosis) -> None:
        self.poll()  # keeps the stall first, since the answer to a report may be a signal
        diagnosis = self.with_stragglers(diagnosis)
        self._reported = ReportedStall(self, diagnosis)
        self._keep_status()
        super()._report_stall(diagnosis)
        self.node.print_digest()
        if isinstance(role := self.role, Leader):
            role.request(stalled=True, deadlocked=role.stall_state()[1], news="")
            role.decide(Action.REPORT, diagnosis)

    def _announce(self, news: str) -> None:
        if self.checkpoint.is_signalled:
            return
        super()._announce(news)
        if isinstance(role := self.role, Leader):
            earlier = role.peers.status.request.news.splitlines()[-2:]  # a follower may not have read them yet
            role.request(news="\n".join([*earlier, news]))
