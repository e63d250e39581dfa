"""All ranks agree and have entered the call, and still it does not complete. No code is to blame."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext, place
from hangdoctor.analysis.findings.health import HealthReview
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Gap, Kind
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ranks import named


def find(context: CheckContext) -> Iterator[Finding]:
    calls = _entered_by_all(context)
    if not calls or calls[0].process.is_rehearsed:
        return
    first = calls[0]
    places = [place(first.group.world, rank) for rank in sorted({call.rank for call in calls})]
    hosts = sorted({each.host for each in places if each.host})
    gpus = [f"rank {each.rank} {each.gpu}" for each in places if each.gpu]
    backend = "run with `NCCL_DEBUG=INFO`, ask `ncclras`, " if first.rules.queued else ""
    health = HealthReview(first.group.world.ranks, calls)
    if health.help:
        yield context.finding(
            Kind.TRANSPORT,
            Certainty.LIKELY,
            first.group.world,
            health.causes[0].text,
            health.help,
            culprits=health.culprits,
            calls=[labels.of_call(call) for call in calls],
            details=[*health.details(skip=1), f"in the job: {_message(calls)}"],
            keeps_help=True,
        )
        return
    yield context.finding(
        Kind.TRANSPORT,
        Certainty.LIKELY,
        first.group.world,
        _message(calls),
        f"look at the network and the devices, not the code: {backend}check these hosts' `dmesg` and links",
        calls=[labels.of_call(call) for call in calls],
        details=[
            f"hosts: {describe.listed(hosts)}" if hosts else None,
            f"GPUs: {describe.listed(gpus, 4)}" if gpus else None,
            *health.details(),
            health.all_clear(),
            "a GPU may also still be busy with an earlier kernel" if first.rules.queued else None,
        ],
    )


def gaps(context: CheckContext) -> Iterator[Gap]:
    """A rehearsal has no network and no GPU that could fail, so there the same evidence shows no fault of the job."""
    if any(process.is_rehearsed for process in context.processes) and (calls := _entered_by_all(context)):
        yield Gap(
            f"{_message(calls)} in the rehearsal ({describe.place(calls[0].stack)})",
            "if the work before it is only slow on a CPU, raise `--timeout` or shrink the model; otherwise it is a"
            " fault of the stand-in GPUs, so please report it",
        )


def _message(calls: list[Call]) -> str:
    ranks = named(call.rank for call in calls)
    return f"{ranks} agree on {describe.title(calls[0])} and have all entered it, yet it does not complete"


def _entered_by_all(context: CheckContext) -> list[Call]:
    """The calls of a collective or a message that lacks nobody and has not completed."""
    disagree = not all(each.went_through for each in context.disagreements)
    if context.wait_graph.waits or disagree or any(map(context.ended_by_signal, context.processes)):
        return []
    oldest = group_by(_oldest_unfinished(context), lambda c: (c.sequence, c.index) if c.sequence >= 0 else c.group)
    for calls in oldest.values():
        first, ranks = calls[0], {call.rank for call in calls}
        if ranks >= (set(first.group.members) if first.sequence >= 0 else {first.rank, first.peer}):
            return calls
    return []


def _oldest_unfinished(context: CheckContext) -> Iterator[Call]:
    seen = set()
    for step in context.wait_graph.steps:
        call = step.subject
        if not isinstance(call, Call) or step.sync_point is None or not call.process.log_is_complete:
            continue
        process = call.process
        # Any call is pending for a moment. Stacks are taken only once a rank has stood still.
        stood = bool(process.samples) and process.samples[-1].at > process.last_id
        standing = step.thread is not None and not step.unrecorded and (process.sample is not None or step.failed)
        pending = stood and completion.is_pending(call)
        if (pending or standing or not process.observes("waits")) and process not in seen:
            seen.add(process)
            yield call
