"""Which timeout applies to a wait, whether the job chose it, and whether it has fired and been caught."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.process import OpenWait
from hangdoctor.analysis.matching.worlds import Call, Membership
from hangdoctor.analysis.waits.solver import WaitStep

RECENT_CALLS = 64
_TIMED_OUT = re.compile("Timed out waiting|Application timeout caused")


def of_group(membership: Membership, device_type: str | None) -> float | None:
    """As it was last seen. None where it is not known, and so the backend's default."""
    samples = [sample for sample in membership.process.samples if sample.inside]
    for group, kind, seconds in samples[-1].timeouts if samples else ():
        if (group, kind) == (membership.opening.group, device_type or ""):
            return seconds
    return membership.opening.timeout_s or (membership.opened.timeout_s if membership.opened else None)


def of_call(call: Call) -> float | None:
    return call.signature.timeout_s or of_group(call.membership, call.signature.device_type)


def own_of_call(call: Call, of_wait_s: float | None = None) -> float | None:
    """Any timeout on the wait or the call is the job's own. A group's is, if it is below the backend's default."""
    seconds = of_wait_s or of_call(call)
    if call.signature.op == "monitored_barrier":  # it is made to be caught
        return seconds or call.rules.default_timeout_s
    on_the_call = call.signature.timeout_s not in (None, of_group(call.membership, call.signature.device_type))
    return seconds if of_wait_s or on_the_call or (seconds and seconds < call.rules.default_timeout_s) else None


def own_of_step(step: WaitStep) -> float | None:
    subject = step.subject
    if subject is None or (step.thread is None and step.sync_point is None and not step.callback):
        return None
    if isinstance(subject, Call):
        return own_of_call(subject, step.timeout_s) or _of_calls_beside(subject)
    seconds = step.timeout_s or of_group(subject, "cpu")
    return seconds if seconds and seconds < subject.rules("cpu").default_timeout_s else None


def were_given_up(calls: Sequence[Call | None]) -> bool:
    """Whether the job set one of these calls a timeout, caught the failure of each, and went on to end well."""
    timed = False
    for call in calls:
        if call is None or call.process.crash or not call.process.exiting or call.process.exiting.code:
            return False
        failure = _failure_of(call)
        left_to_a_future = call.state & State.FUTURE_TAKEN and call.signature.timeout_s and not call.waited
        if failure is None and not left_to_a_future:
            return False
        errors = (error.message for error in call.process.errors if error.call == call.id)
        timed |= bool(own_of_call(call, failure.timeout_s if failure else None)) or any(map(_TIMED_OUT.search, errors))
    return timed


def _failure_of(call: Call) -> OpenWait | None:
    """The failed wait for it. On Gloo a timeout ends the group, so a later wait on that group may be what fails."""
    waits = [(wait, call.process.call(wait.call)) for wait in call.process.failed_waits if wait.call >= call.id]
    beside = (wait for wait, other in waits if other and other.membership is call.membership and not call.rules.queued)
    return next((wait for wait, _ in waits if wait.call == call.id), None) or next(beside, None)


def _of_calls_beside(call: Call) -> float | None:
    """On Gloo a timeout closes the group's connections, so that of an open async call ends this wait too."""
    process = call.process
    recent = [] if call.rules.queued else process.last_calls(RECENT_CALLS)
    in_group = (each for each in recent if each.membership is call.membership)
    beside = [each for each in in_group if each.signature.is_async and not each.waited]
    return min(filter(None, map(own_of_call, beside)), default=None)
