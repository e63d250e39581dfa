"""Ranks share a GPU or change theirs, or ask for something that the backend cannot do."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge.advice import OWN_GPU
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model.diagnosis import Certainty, Finding, Kind
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ops import BARRIERS, RECV
from hangdoctor.model.ranks import doing, named


def find(context: CheckContext) -> Iterator[Finding]:
    firsts = [call for process in context.processes for call in _first_of_each_kind(process)]
    yield from _unsupported(context, firsts)
    firsts = [call for call in firsts if call.signature.op not in BARRIERS]  # the backend chooses a barrier's GPU
    changed: list[Finding] = []
    if any(process.crash or not process.exiting for process in context.processes):
        changed += _changed(context, [call for call in firsts if call.rules.one_kernel and call.sequence >= 0])
    if changed:  # the rank whose GPU another has changed to is not at fault
        firsts = [calls[0] for calls in group_by(firsts, lambda call: (call.process, call.sequence)).values()]
    yield from _shared(context, [call for call in firsts if not call.rules.shares_gpus and len(call.group.members) > 1])
    yield from changed


def _first_of_each_kind(process: Process) -> list[Call]:
    """Its first call on each group and device. Rejected calls count, since the refusal is the fault."""
    if not process.has_queued_backend:
        return []
    rows = process.history.first_of_each_site(slice(None)).tolist()
    firsts: dict[object, Call] = {}
    for call in (call for row in rows if (call := process.call_at(row))):
        signature = call.signature
        any_source = signature.op == RECV and signature.peer is None
        firsts.setdefault((signature.group, signature.device, any_source, signature.op in BARRIERS), call)
    return list(firsts.values())


def _unsupported(context: CheckContext, calls: list[Call]) -> Iterator[Finding]:
    def refused(call: Call) -> bool:
        crash = call.process.crash
        return crash is not None and call.id == call.process.history["id"][-1]

    any_source = [c for c in calls if c.signature.op == RECV and c.signature.peer is None and not c.rules.any_source]
    any_source = [call for call in any_source if context.replay.predicting or refused(call)]
    on_cpu = [call for call in calls if call.signature.device == "cpu" and not call.rules.cpu_tensors and refused(call)]
    cases = (
        (any_source, "receives", "from any source", "name the sender with `src=`, or use a Gloo group for this"),
        (on_cpu, "passes", "a CPU tensor", 'move it to the GPU, or start with `backend="cpu:gloo,cuda:nccl"`'),
    )
    for found, verb, what, advice in cases:
        if found:
            world, ranks = found[0].group.world, {call.rank for call in found}
            yield context.finding(
                Kind.UNSUPPORTED_CALL,
                Certainty.PROVEN,
                world,
                f"{doing(ranks, verb)} {what}, which {found[0].rules.name} cannot take",
                advice,
                culprits=ranks if len(ranks) < world.size else (),
                calls=[labels.of_call(call) for call in found],
            )


def _shared(context: CheckContext, calls: list[Call]) -> Iterator[Finding]:
    users: dict[object, dict[int, Call]] = {}
    for call in calls:
        started, uuid = call.process.started, call.process.devices.get(call.signature.device or "")
        if started is not None and uuid is not None and "NCCL_HOSTID" not in dict(started.env):
            users.setdefault((call.group, started.host, uuid), {}).setdefault(call.rank, call)
    if sharing := next((list(each.values()) for each in users.values() if len(each) > 1), None):
        call = sharing[0]
        gpu = f"{call.process.devices[call.signature.device or '']} of {call.process.host}"
        yield context.finding(
            Kind.DEVICE_CONFLICT,
            Certainty.PROVEN,
            call.group.world,
            f"{named(each.rank for each in sharing)} of {describe.group_text(call.group)} all use the GPU {gpu}",
            OWN_GPU,
            calls=[labels.of_call(each) for each in sharing],
        )


def _changed(context: CheckContext, calls: list[Call]) -> Iterator[Finding]:
    """Each device has a communicator of its own, so a change is a fault unless all members make it together."""
    first: dict[object, Call] = {}
    changes: dict[tuple[int, int], list[Call]] = {}
    for call in calls:
        if first.setdefault((call.process, call.sequence), call).signature.device != call.signature.device:
            changes.setdefault((call.sequence, call.index), []).append(call)
    for (sequence, index), changed in changes.items():
        if len(changed) < len(context.replay.sequences[sequence].calls(index)):
            call = changed[0]
            devices = f"{first[call.process, sequence].signature.device} to {call.signature.device}"
            yield context.finding(
                Kind.DEVICE_CONFLICT,
                Certainty.PROVEN,
                call.group.world,
                f"{doing((c.rank for c in changed), 'changes')} from {devices} in {describe.group_text(call.group)}",
                "keep each rank's tensors on its own device for every call",
                culprits=[each.rank for each in changed],
                calls=[labels.of_call(each) for each in changed],
            )
            return
