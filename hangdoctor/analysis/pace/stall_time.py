"""When a recorded job stopped moving. Each figure comes from the clock of one host."""

from __future__ import annotations

from dataclasses import replace

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.diagnosis import Certainty, Diagnosis, StallTime, Verdict
from hangdoctor.model.times import time_of_day

SHORTEST_S = 0.4


def added_to(diagnosis: Diagnosis, replay: Replay) -> Diagnosis:
    """It began when the first of the waiting ranks stopped, or else when the last of all ranks did."""
    finding = diagnosis.findings[0] if diagnosis.findings else None
    worlds = [world for world in replay.registry.worlds if finding is None or world.id == finding.world]
    if diagnosis.verdict is Verdict.CLEAN or not worlds or (finding and finding.certainty is Certainty.PREDICTED):
        return diagnosis
    ranks = worlds[-1].ranks
    standing = [process for process in ranks if process.active_ns and _stood_s(process) >= SHORTEST_S]
    waiting_ranks = set(finding.waiting if finding else ())
    if waiting := [process for process in standing if ranks[process] in waiting_ranks]:
        chosen = max(waiting, key=_stood_s)
    elif standing and all(process.gone or process in standing for process in ranks):
        chosen = min(standing, key=_stood_s)
    else:
        return diagnosis
    began = time_of_day(chosen.active_ns, chosen.utc_offset_s)
    return replace(diagnosis, stall=StallTime(began, _stood_s(chosen)))


def _stood_s(process: Process) -> float:
    """For how long it was seen not to communicate: until its newest stacks, its stop, or the failure of a wait."""
    errors = (error for error in process.errors if error.call is not None)
    seen = [fact.time_ns for fact in (*process.samples, *process.vitals, *errors)]
    stopped_ns = 0 if process.finished else process.stopped_ns or 0
    return (max(*seen, stopped_ns, 0) - process.active_ns) / 1e9
