"""Watches the ranks that record into one run folder, and says when they have to be stopped. It stops nothing."""

from __future__ import annotations

import time
from dataclasses import replace

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import endings
from hangdoctor.analysis.waits.progress import measure_progress, paused_ranks
from hangdoctor.analysis.waits.proof import Proof, find_proof, may_be_deadlocked
from hangdoctor.model.cluster import NodeProgress
from hangdoctor.model.diagnosis import Diagnosis, Ending, Finding, Job
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.facts import RecordingEnded
from hangdoctor.model.ranks import doing
from hangdoctor.model.times import clock_text
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.sources.recording.reader import RunReader
from hangdoctor.supervisor import sampler
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch import confirmation
from hangdoctor.watch.clock import Ages, Clock, SlowExit, Timeouts
from hangdoctor.watch.confirmation import MOST_FAILED_RECHECKS, Confirmation
from hangdoctor.watch.outcome import Listener
from hangdoctor.watch.unsupervised import UnsupervisedRanks

TICK_S = 0.2
CALM_TICK_S = 0.6  # a tick's cost hardly depends on how many calls it reads
SUSPECT_AFTER_S = 0.5
BETWEEN_ROUNDS_S = 0.4
BETWEEN_PROOFS_S = 1.5
FIRST_STACKS_S = 3.0
LATECOMERS_S = 10.0  # a deadlock of some ranks waits this long for the others: with them, the culprit is clearer


class SingleNodeRole:
    """The role of a supervisor that knows of no other. `Leader` and `Follower` override what differs for them."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    @property
    def view(self) -> Replay:
        """What is known of the whole job."""
        return self.watcher.replay

    def other_nodes(self) -> list[NodeProgress]:
        """Those whose progress counts for the timeouts."""
        return []

    def tick(self) -> Ending | None:
        return self.watcher.judge()

    def stall_state(self) -> tuple[bool, bool]:
        """Whether the whole job is stalled, and whether it is deadlocked."""
        deadlocked = self.watcher.confirmation is not None or self.watcher.left_deadlocked
        return deadlocked or self.watcher.no_progress_s >= FIRST_STACKS_S - 1, deadlocked

    def may_be_deadlocked(self) -> bool:
        return may_be_deadlocked(self.view)

    def sample(self, rounds: int, thorough: bool) -> None:
        for remaining in reversed(range(rounds)):
            self.watcher.take_round(self.watcher.rounds_taken + 1, thorough and not remaining)
            time.sleep(BETWEEN_ROUNDS_S if remaining else 0)

    def diagnose(self, job: Job, *, interim: bool = False) -> Diagnosis:
        return recordings.diagnose(self.view, job, interim=interim)


class Watcher:
    def __init__(self, run: Run, settings: Settings, collector: Collector, listener: Listener) -> None:
        self.settings, self.collector, self.listener = settings, collector, listener
        self.replay = Replay(settings.judging)
        self.stalled_s = 0.0  # how long some rank has been waiting in one call
        self.progress = measure_progress(self.replay)
        self.rounds_taken = 0
        self.stalls = 0  # counts up each time that a stall is over
        self.confirmation: Confirmation | None = None  # of a deadlock that has been reported
        self._reader, self._clock = RunReader(run), Clock()
        self.timeouts, self._pending = Timeouts(), Ages(self._clock)
        self._slow_exit, self._sampled_s = SlowExit(self._clock), 0.0
        self._unsupervised = UnsupervisedRanks(run, collector, self.poll)
        self._told: set[object] = set()
        self._mismatches, self._report_at_s = 0, float("inf")
        self._end_stall()

    @property
    def role(self) -> SingleNodeRole:
        return SingleNodeRole(self)

    @property
    def is_seeking_nodes(self) -> bool:
        """While more nodes may show up, no deadlock is looked for and no warning is given."""
        return False

    @property
    def pause_s(self) -> float:
        ending = any(process.exiting and not process.gone for process in self.replay.processes.values())
        return TICK_S if self.stalled_s or ending or not self.replay.processes else CALM_TICK_S

    @property
    def no_progress_s(self) -> float:
        """A thread that listens for a message may wait for days in a job that moves, so the shorter time counts."""
        return min(self.stalled_s, self.timeouts.without_progress_s(self.role.other_nodes()))

    def judge(self) -> Ending | None:
        """Call this after each `pause_s`. It returns why the job must be stopped, if it must."""
        self.poll()
        if self.confirmation is not None:
            if self._confirmed(self.confirmation):
                return Ending.DEADLOCK
        elif self.stalled_s < SUSPECT_AFTER_S:
            self._end_stall()
        elif self._is_worth_a_look():
            if self._deadlocked():
                return Ending.DEADLOCK
            self._leave_stacks()
        if not self.settings.gate and self.confirmation is None:
            self._warn()
            self._warn_of_exit()
            self._report_wrong_results()
        return self._timed_out()

    def poll(self, *, last: bool = False) -> None:
        for evidence in self._reader.poll(last=last):
            self.replay.advance(evidence)
        for process, reason in list(self.collector.errors.items()):
            if self.first_time(process):
                self.replay.advance(Evidence(facts=(RecordingEnded(process=process, reason=reason),)))
                if self.first_time(reason):
                    self.listener.say(f"{reason}; the job runs on, unrecorded")
        self._watch_gpus()
        self._clock.advance()
        self.progress = measure_progress(self.replay)
        self.timeouts.update(self.progress, self.role.other_nodes(), self.settings)
        self._pending.update(self.progress.pending)
        self.stalled_s = self._pending.oldest_s

    def take_round(self, number: int, thorough: bool) -> None:
        """Writes stacks of this run folder's ranks into their logs."""
        self.rounds_taken += 1
        with self._unsupervised.round(self.replay, number, thorough):
            sampler.take(self.collector, number, thorough, endings.need_outside_stacks(self.replay))
        self.poll()

    def final_diagnosis(self, ended: Ending) -> Diagnosis:
        """The final diagnosis of a job that is about to be stopped. What follows in the logs will not count."""
        self.collector.note_all({"type": "stopped"})
        self._unsupervised.stop(self.replay)
        self.poll(last=True)
        return self.with_stragglers(self.role.diagnose(Job(ended)))

    def with_stragglers(self, diagnosis: Diagnosis) -> Diagnosis:
        """Only a job that we have launched has its steps timed."""
        return diagnosis

    def first_time(self, key: object) -> bool:
        new = key not in self._told
        self._told.add(key)
        return new

    def has_reported(self, diagnosis: Diagnosis) -> bool:
        return self._told >= set(map(_place_of, diagnosis.findings))

    def _watch_gpus(self) -> None:
        """Only this node's: the run folder may also hold ranks of nodes with no supervisor."""
        known = self.replay.processes
        self.collector.health.watch({name: known[name].gpu_uuids for name in self.collector.names() if name in known})

    def _is_worth_a_look(self) -> bool:
        return True

    def _end_stall(self) -> None:
        self.stalls += 1
        self._stacks_at_s, self._warn_at_s = FIRST_STACKS_S, self.settings.warn_after_s
        self._prove_at_s, self.left_deadlocked = 0.0, False
        self.confirmation = None

    def _report_stall(self, diagnosis: Diagnosis) -> None:
        self._told.update(map(_place_of, diagnosis.findings))
        self.listener.report(diagnosis, stall=True)

    def _announce(self, news: str) -> None:
        """Says when a deadlocked job will be stopped, or why it will not."""
        self.listener.say(news)

    def _sample(self, rounds: int, *, thorough: bool = False) -> None:
        self.role.sample(rounds, thorough)
        self._sampled_s = self._clock.now_s
        if (paused := paused_ranks(self.role.view)) and self.first_time(("paused", self.stalls)):
            self.listener.say(f"{doing(paused, 'is paused')} in a debugger; timeouts are held")

    def _leave_stacks(self) -> None:
        """Leaves stacks in the logs, for a job that may be ended before it is warned of."""
        if self.stalled_s >= self._stacks_at_s:
            self._stacks_at_s *= 2
        elif not FIRST_STACKS_S <= self.timeouts.silence.oldest_s < self._clock.now_s - self._sampled_s:
            return  # unless the job has moved since the last stacks and stopped again, while one older wait goes on
        unclear = endings.need_outside_stacks(self.replay)
        self._sample(1)
        if endings.need_outside_stacks(self.replay) - unclear:  # the next round turns py-spy on these
            self._sample(1)

    def _deadlocked(self) -> bool:
        """Whether to stop the job at once. A deadlock that must first stand a while is reported instead."""
        if self._clock.now_s < self._prove_at_s:
            return False
        if self.is_seeking_nodes or not self.role.may_be_deadlocked():
            self._prove_at_s = self._clock.now_s + SUSPECT_AFTER_S
            return False
        self._sample(3)
        proof = find_proof(self.role.view)
        self._prove_at_s = self._clock.now_s + min(BETWEEN_PROOFS_S + self.stalled_s / 60, 30)
        if proof is None or not (proof.covers_all_ranks or self.stalled_s > LATECOMERS_S):
            return False
        if not self.settings.kill_on_deadlock:
            self._leave_for_a_debugger(proof)
            return False
        if proof.needs_dumps:
            self._sample(1, thorough=True)
            if (proof := find_proof(self.role.view)) is None:
                return False
        delay_s = confirmation.delay_s(proof, self.settings)
        if delay_s:
            self.confirmation = Confirmation(proof, self._clock.now_s + delay_s)
            self._report_stall(replace(self.role.diagnose(Job()), deadlocked=True))
            idle_s = self.timeouts.without_progress_s(self.role.other_nodes())
            left_s = (self.settings.timeout_s or float("inf")) - idle_s
            self._announce(confirmation.notice(proof, min(delay_s, left_s)))
        return not delay_s

    def _leave_for_a_debugger(self, proof: Proof) -> None:
        if self.first_time(proof.identity):
            self._warn_at_s, self.left_deadlocked = None, True
            self._report_stall(self.role.diagnose(Job()))
            self.listener.say("the deadlocked job is left running for a debugger")
        self._prove_at_s += 10

    def _confirmed(self, waiting: Confirmation) -> bool:
        """The ranks are not sampled until the stop is due, and then the deadlock must be proven once more."""

        def has_moved() -> bool:
            return self.stalled_s < SUSPECT_AFTER_S or any(map(waiting.has_moved, (self.replay, self.role.view)))

        if self._clock.now_s >= waiting.due_s and not has_moved():
            self._sample(3, thorough=waiting.proof.needs_dumps)
            if waiting.is_upheld_by(find_proof(self.role.view)):
                return True
            waiting.failed_rechecks, waiting.due_s = waiting.failed_rechecks + 1, self._clock.now_s + BETWEEN_PROOFS_S
        if waiting.has_lost_a_rank(self.replay) or waiting.has_lost_a_rank(self.role.view):
            self._call_off("a rank of the deadlock has ended, so hangdoctor does not stop the job")
        elif has_moved():
            self._call_off("the deadlock has dissolved; the job is left running")
        elif waiting.failed_rechecks >= MOST_FAILED_RECHECKS:
            self._call_off("the deadlock can no longer be proven; the job is left running", same_stall=True)
        return False

    def _call_off(self, why: str, *, same_stall: bool = False) -> None:
        self.confirmation = None
        if not same_stall:
            self._end_stall()
        self._announce(why)

    def _warn(self) -> None:
        no_progress_s = self.no_progress_s
        if self.is_seeking_nodes or self._warn_at_s is None or no_progress_s < self._warn_at_s:
            return
        self._warn_at_s, stalls = self._warn_at_s * 2 + no_progress_s, self.stalls
        self._sample(2, thorough=True)
        if self.stalled_s >= SUSPECT_AFTER_S and stalls == self.stalls and not paused_ranks(self.role.view):
            if recordings.anybody_waits(self.role.view):
                self._warn_with(self.role.diagnose(Job(), interim=True), f"waiting for {no_progress_s:.0f} s")

    def _warn_with(self, diagnosis: Diagnosis, doing_what: str) -> None:
        since = f", since {clock_text(diagnosis.stall.began)}" if diagnosis.stall else ""
        self.listener.say(f"ranks have been {doing_what}{since}; the job is left running")
        self._report_stall(diagnosis)

    def _warn_of_exit(self) -> None:
        if (lingered_s := self._slow_exit.due_s(self.progress, self.settings.warn_after_s)) is not None:
            self._sample(3)
            diagnosis = self.role.diagnose(Job(), interim=True)
            if endings.explains_slow_exit(diagnosis) and not self.has_reported(diagnosis):
                self._warn_with(diagnosis, f"about to exit for {lingered_s:.0f} s")

    def _report_wrong_results(self) -> None:
        """A call may yet be rejected, or turn out to hang, so a mismatch is reported only once it has stood a while."""
        count = self.replay.mismatches
        if count != self._mismatches:
            self._mismatches, self._report_at_s = count, min(self._report_at_s, self._clock.now_s + 1)
        if self._clock.now_s < self._report_at_s or (self._prove_at_s and self.stalled_s < FIRST_STACKS_S + 2):
            return
        self._report_at_s = float("inf")
        diagnosis = recordings.mismatches(self.replay)
        new = tuple(finding for finding in diagnosis.findings if self.first_time(_place_of(finding)))
        if new:
            self.listener.report(Diagnosis(verdict=diagnosis.verdict, findings=new, root=diagnosis.root), stall=False)

    def _timed_out(self) -> Ending | None:
        if self.timeouts.overdue(self.settings, self.role.other_nodes()) is None:
            return None
        self._sample(3, thorough=True)
        if paused_ranks(self.role.view):
            self.timeouts.restart()
            return None
        if (gap := self.timeouts.overdue(self.settings, self.role.other_nodes())) is None:
            return None
        if self.confirmation is not None and self.confirmation.is_upheld_by(find_proof(self.role.view)):
            return Ending.DEADLOCK
        self.role.view.advance(Evidence(gaps=(gap,)))
        return Ending.TIMEOUT


def _place_of(finding: Finding) -> object:
    return finding.kind, frozenset(label.stack for label in finding.calls)
