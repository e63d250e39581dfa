"""Which timeout applies to a wait, and whether the job chose it, so that it may mean to catch it."""

from __future__ import annotations

from hangdoctor.analysis.graph import Step
from hangdoctor.analysis.process import Call
from hangdoctor.analysis.worlds import Seat

RECENT_CALLS = 64


def of_group(seat: Seat, device_type: str | None) -> float | None:
    """As it was last seen. None where it is not known, and so the backend's default."""
    samples = [sample for sample in seat.process.samples if sample.inside]
    changed = {(group, kind): seconds for group, kind, seconds in samples[-1].timeouts} if samples else {}
    made_with = seat.opening.timeout_s or (seat.opened.timeout_s if seat.opened else None)
    return changed.get((seat.opening.group, device_type or ""), made_with)


def of_call(call: Call) -> float | None:
    return call.signature.timeout_s or of_group(call.seat, call.signature.device_type)


def own_of_call(call: Call, of_wait_s: float | None = None) -> float | None:
    """Any timeout on the wait or the call is the job's own. A group's is, if it is below the backend's default."""
    seconds = of_wait_s or of_call(call)
    if call.signature.op == "monitored_barrier":  # it is made to be caught
        return seconds or call.rules.default_timeout_s
    on_the_call = call.signature.timeout_s not in (None, of_group(call.seat, call.signature.device_type))
    return seconds if of_wait_s or on_the_call or (seconds and seconds < call.rules.default_timeout_s) else None


def own_of_step(step: Step) -> float | None:
    subject = step.subject
    if subject is None or (step.thread is None and step.meeting is None):
        return None
    if isinstance(subject, Call):
        return own_of_call(subject, step.timeout_s) or _of_calls_beside(subject)
    seconds = step.timeout_s or of_group(subject, "cpu")
    return seconds if seconds and seconds < subject.rules("cpu").default_timeout_s else None


def _of_calls_beside(call: Call) -> float | None:
    """On Gloo a timeout closes the group's connections, so that of an open async call ends this wait too."""
    process = call.process
    recent = [] if call.rules.queued else process.calls_before(process.last_id + 1, RECENT_CALLS)
    beside = [each for each in recent if each.seat is call.seat and each.signature.is_async and not each.waited]
    return min(filter(None, map(own_of_call, beside)), default=None)
