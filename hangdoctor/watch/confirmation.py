"""A deadlock between its report and the stop. A proof covers only what we see, so the job gets time to refute it."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.analysis.summary.nodes import has_failed
from hangdoctor.analysis.waits.proof import Proof
from hangdoctor.settings import Settings

PAST_OWN_TIMEOUT_S = 5.0
MOST_FAILED_RECHECKS = 3  # a busy host can miss a round of sampling, and that is no sign of life


def delay_s(proof: Proof, settings: Settings) -> float:
    """From the report to the stop. A timeout that the job may mean to catch gets to fire first."""
    own_s = 0 if proof.own_timeout_s is None else proof.own_timeout_s + PAST_OWN_TIMEOUT_S
    return max(settings.confirmation_s(queued=proof.needs_dumps), own_s)  # only backends that queue have dumps


def notice(proof: Proof, stop_in_s: float) -> str:
    stop = f"will be stopped in {max(stop_in_s, 1):.0f} s if the deadlock still stands"
    if proof.own_timeout_s is None or stop_in_s < proof.own_timeout_s:
        return f"the job {stop}"
    return f"the job's own timeout of {proof.own_timeout_s:g} s may fire first, so it is left running; it {stop}"


@dataclass(slots=True)
class Confirmation:
    proof: Proof
    due_s: float  # by the watcher's clock
    failed_rechecks: int = 0  # how often it could not be proven again, though nobody in it was seen to move

    def is_upheld_by(self, proof: Proof | None) -> bool:
        """More ranks may have run into it since."""
        return proof is not None and self.proof.identity <= proof.identity

    def has_moved(self, replay: Replay) -> bool:
        return any(process.last_id != at for process, at in self._ranks(replay))

    def has_lost_a_rank(self, replay: Replay) -> bool:
        return any(has_failed(process) for process, _ in self._ranks(replay))

    def _ranks(self, replay: Replay) -> list[tuple[Process, int]]:
        return [(replay.processes[name], at) for name, at in self.proof.identity if name in replay.processes]
