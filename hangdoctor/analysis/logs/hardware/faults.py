"""Findings from a node's events that are the job's and fit the time of its failure.

Such a finding takes the place of those that it explains. It is not made where the job failed for another reason.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

from hangdoctor.analysis.knowledge import advice, xids
from hangdoctor.analysis.knowledge.xids import XidClass
from hangdoctor.analysis.logs.context import MOST_CITATIONS
from hangdoctor.analysis.logs.hardware import phrases
from hangdoctor.analysis.logs.hardware.jobs import JobProcess, PlacedJob
from hangdoctor.analysis.logs.hardware.joins import Joined
from hangdoctor.analysis.logs.hardware.timing import Timing, lead_text
from hangdoctor.model.diagnosis import MOST_CALLS, Certainty, Finding, Kind, Place
from hangdoctor.model.grouping import group_by
from hangdoctor.model.hardware_events import AdapterFailed, GpuQueried, GpuSign, MemoryKill, XidLogged, bus_text
from hangdoctor.model.ranks import named

_WAITS = (Kind.MISSING_CALL, Kind.RANK_STUCK, Kind.TRANSPORT)
_MOST_HOSTS = 8


class NodeFault(IntEnum):
    """A cause stands before what it can bring about: a GPU or a process that is gone breaks links too."""

    GPU = auto()
    MEMORY = auto()
    CONTAINED = auto()
    FIRMWARE = auto()
    LINK = auto()
    NETWORK = auto()


_OF_XIDS = {XidClass.HARDWARE: NodeFault.GPU, XidClass.FIRMWARE: NodeFault.FIRMWARE, XidClass.LINK: NodeFault.LINK}
_BETWEEN_RANKS = (NodeFault.LINK, NodeFault.NETWORK)


def fault_of(joined: Joined) -> NodeFault | None:
    """What it would amount to, if it were the job's and fitted its time."""
    event = joined.event
    if isinstance(event, XidLogged):
        xid_class = xids.meaning(event)[0]
        # The peers of a rank that has died get Xid 94 too, so the process must itself have seen an ECC error.
        if xid_class is XidClass.CONTAINED and joined.process and xids.is_of_memory(joined.process.error or ""):
            return NodeFault.CONTAINED
        return _OF_XIDS.get(xid_class)
    return {MemoryKill: NodeFault.MEMORY, AdapterFailed: NodeFault.NETWORK}.get(type(event))


def explained(job: PlacedJob, joins: Sequence[Joined]) -> tuple[list[Finding], list[Joined]]:
    """The job's findings in the light of its nodes' events, and the events that they now rest on."""
    findings = job.findings
    firm = group_by((each for each in joins if job.failed and each.ours and each.fits), fault_of)
    for fault in NodeFault:
        causes = sorted(firm.get(fault, []), key=lambda each: -(each.lead_s or 0))
        replaced = [finding for finding in findings if causes and _follows(finding, fault, causes, job)]
        if replaced or (causes and not findings and fault is not NodeFault.NETWORK):
            by_host = [causes] if fault in _BETWEEN_RANKS else [*group_by(causes, lambda each: each.host).values()]
            made = [_finding(job, fault, some, replaced) for some in by_host[:_MOST_HOSTS]]
            return [*made, *(finding for finding in findings if finding not in replaced)], causes
    supported = [_supported(finding, joins) for finding in findings]
    return [finding for finding, _ in supported], [each for _, some in supported for each in some]


def _processes(causes: Sequence[Joined]) -> dict[int, tuple[JobProcess, Joined]]:
    """By rank, with the first event of each."""
    users = [(each.process, each) for each in reversed(causes) if each.process]
    return {process.rank: (process, each) for process, each in users if process.rank is not None}


def _follows(finding: Finding, fault: NodeFault, causes: Sequence[Joined], job: PlacedJob) -> bool:
    """Whether the finding may be a mere consequence of these events."""
    struck = _processes(causes).keys()
    if finding.kind is Kind.RANK_CRASHED and fault is not NodeFault.NETWORK:
        users = {cause.process for cause in causes}
        return all(_died_of(each, fault, each in users) for each in _dead(finding, job))
    if fault in _BETWEEN_RANKS:
        return finding.kind is Kind.TRANSPORT
    unsure = finding.certainty is Certainty.LIKELY and (bool(struck) or not finding.culprits)
    return finding.kind in (*_WAITS, Kind.RANK_EXITED) and (unsure or not struck.isdisjoint(finding.culprits))


def _dead(finding: Finding, job: PlacedJob) -> list[JobProcess]:
    """A crash has no culprits where all ranks died alike, or where the dead one's rank is not known."""
    by_rank = {each.rank: each for each in job.processes}
    named_ones = [by_rank.get(rank) or JobProcess(rank) for rank in finding.culprits]
    return named_ones or [each for each in job.processes if each.error is not None or each.killed]


def _died_of(process: JobProcess, fault: NodeFault, struck: bool) -> bool:
    if fault is NodeFault.MEMORY:
        return struck or (process.rank is None and process.killed)
    if process.error is None:
        return struck
    return xids.may_be_of_hardware(process.error) if struck else xids.points_at_hardware(process.error)


def _finding(job: PlacedJob, fault: NodeFault, causes: Sequence[Joined], replaced: Sequence[Finding]) -> Finding:
    first, struck = causes[0], {} if fault in _BETWEEN_RANKS else _processes(causes)
    if fault is NodeFault.MEMORY and len(struck) > 1:  # the first kill ends the job
        struck = {rank: pair for rank, pair in struck.items() if pair[1].lead_s == first.lead_s} or struck
    same = [each for each in replaced if not struck.keys().isdisjoint(each.culprits)]
    before = next(iter([*same, *replaced]), None)
    crashed = fault is NodeFault.MEMORY or any(each.kind is Kind.RANK_CRASHED for each in replaced)
    certain = first.by_pid or (first.process is not None and _knows_its_gpu(first.process) and _agrees(first))
    proven = certain and any(each.kind is Kind.RANK_CRASHED and each.certainty is Certainty.PROVEN for each in same)
    waiting = {*job.waiting, *(rank for each in replaced for rank in each.waiting)}
    kept = before if before and (same or not before.culprits) else None
    cited = [*(each.event.citation for each in causes[:2]), *(before.citations if before else ())]
    details = [
        f"that was {lead_text(first.lead_s)}" if first.timing is Timing.FITS and first.lead_s is not None else "",
        "the line is dated by its pid, and not by its time" if first.timing is not Timing.FITS else "",
        "nothing shows which rank was struck" if not struck and fault not in _BETWEEN_RANKS else "",
        *(f"in the job: {each.message}" for each in (same or replaced)[:2]),
        f"this is {job.name}" if job.name else "",
    ]
    return Finding(
        kind=Kind.TRANSPORT if fault in _BETWEEN_RANKS else Kind.RANK_CRASHED if crashed else Kind.RANK_STUCK,
        certainty=Certainty.PROVEN if proven else Certainty.LIKELY,
        message=_message(causes, sorted(struck)),
        help=_help(fault, causes),
        world=job.world,
        culprits=tuple(sorted(struck)),
        waiting=tuple(sorted(waiting - struck.keys())),
        places=tuple(_place(rank, *struck[rank]) for rank in sorted(struck)),
        calls=kept.calls if kept else job.waits[:MOST_CALLS],
        details=tuple(filter(None, details)),
        citations=tuple(dict.fromkeys(cited))[:MOST_CITATIONS],
    )


def _knows_its_gpu(process: JobProcess) -> bool:
    return process.bus is not None or process.uuid is not None


def _place(rank: int, process: JobProcess, joined: Joined) -> Place:
    bus = joined.event.bus if joined.event.bus is not None else process.bus
    return Place(rank, process.host or joined.host, process.pid, None if bus is None else bus_text(bus))


def _message(causes: Sequence[Joined], ranks: Sequence[int]) -> str:
    first = causes[0]
    if isinstance(first.event, MemoryKill):
        own = first.process is not None and first.process.pid == first.event.pid
        victim = "a process of the job" if not ranks else named(ranks) if own else f"a worker of {named(ranks)}"
        return f"the out-of-memory killer{phrases.on_host(first)} killed {victim} (pid {first.event.pid})"
    others = len({(each.host, each.event.bus) for each in causes}) - 1
    more = f"; so {'does 1 more device' if others == 1 else f'do {others} more devices'}" if others else ""
    users = [first.process.rank] if ranks and first.process and first.process.rank is not None else []
    return phrases.statement(first, f", that of {named(users)}," if users else "") + more


def _help(fault: NodeFault, causes: Sequence[Joined]) -> str:
    event, hosts = causes[0].event, sorted({each.host for each in causes if each.host})
    node = hosts[0] if hosts else "that node"
    if isinstance(event, MemoryKill):
        more = "raise the job's memory limit" if event.by_cgroup else "run fewer ranks on a node"
        return f"{more}, or use less host memory: fewer DataLoader workers, less prefetching, smaller caches"
    if fault is NodeFault.NETWORK:
        return advice.CHECK_ADAPTER.format(node=node)
    if fault is NodeFault.LINK and len(hosts) > 1:
        return advice.CHECK_NVLINK_FABRIC
    if fault is NodeFault.CONTAINED:
        return "restart the job: the GPU has contained the error; if it recurs there, have that GPU checked"
    if fault is NodeFault.FIRMWARE:
        return advice.RESET_GPU.format(node=node)
    return advice.DRAIN_NODE.format(node=node)


def _supported(finding: Finding, joins: Sequence[Joined]) -> tuple[Finding, list[Joined]]:
    """An event that nothing dates decides nothing, but is told where it agrees with a rank's own error."""
    agreeing = [
        each
        for each in joins
        if each.process and each.process.rank in finding.culprits and each.timing is Timing.UNDATED and _agrees(each)
    ]
    if not agreeing or finding.kind is not Kind.RANK_CRASHED:
        return finding, []
    places = {rank: _place(rank, *pair) for rank, pair in _processes(agreeing).items()}
    told = (f"{phrases.statement(each)}, though nothing shows since when" for each in agreeing[:2])
    supported = replace(
        finding,
        help=advice.FAILED_GPU,
        places=tuple(places.get(place.rank, place) for place in finding.places),
        details=(*finding.details, *told),
        citations=(*finding.citations[: MOST_CITATIONS - 1], agreeing[0].event.citation),
    )
    return supported, agreeing


def _agrees(joined: Joined) -> bool:
    error = joined.process and joined.process.error or ""
    if isinstance(joined.event, GpuQueried):
        of_memory = joined.event.sign not in (None, GpuSign.ONCE_UNCORRECTABLE) and xids.is_of_memory(error)
        return of_memory or (joined.event.sign is GpuSign.LOST and xids.points_at_own_gpu(error))
    return fault_of(joined) in (NodeFault.GPU, NodeFault.CONTAINED) and xids.points_at_own_gpu(error)
