"""Nodes of one job may run different releases, and old digests must open, so no name that is sent may change.

To rename a field, give it its old name: `field(name="old")`. A new field or value is added here.
"""

import dataclasses
import typing
from enum import EnumMeta

import msgspec

from hangdoctor.model.cluster import Decision, NodeExcerpt, Status
from hangdoctor.model.status import NodeStatus

SENT = {
    "status": "answered beat by_folder excerpt left member members_serial obeyed order phase vigour",
    "status.member": "host name ranks run",
    "status.order": "deadlocked excerpt finished go members news round ruling sample stalled thorough",
    "status.phase": "failing finished running",
    "status.vigour": (
        "all_waiting calls collective_s has_world job_stalled_s mark progress quiet_s ranks_serial "
        "sees_progress stalled_s"
    ),
    "excerpt": "final job key logs member members round serial sources store tallies texts",
    "excerpt.job": "ended exit_code signalled_ns",
    "excerpt.job.ended": "deadlock exited signal timeout",
    "excerpt.logs": "base definitions events facts head partial process",
    "excerpt.tallies": "calls channel checksum rank",
    "ruling": "action diagnosis number round",
    "ruling.action": "end restart stop tell",
    "ruling.diagnosis": (
        "calls_seen coverage deadlocked findings gaps job lanes notes observations ranks_expected "
        "ranks_seen root sources stacks stall stragglers verdict"
    ),
    "ruling.diagnosis.coverage": "lines never_ran steps",
    "ruling.diagnosis.coverage.never_ran": "file line text",
    "ruling.diagnosis.findings": (
        "calls certainty citations culprits details edges excerpts help kind message places premise waiting world"
    ),
    "ruling.diagnosis.findings.calls": "before group index op ranks stack text thread",
    "ruling.diagnosis.findings.calls.group": "name ranks role",
    "ruling.diagnosis.findings.calls.stack": "frames handling",
    "ruling.diagnosis.findings.calls.stack.frames": "file function line package",
    "ruling.diagnosis.findings.certainty": "likely predicted proven",
    "ruling.diagnosis.findings.citations": "file line text",
    "ruling.diagnosis.findings.edges": "inferred on ranks rule stack text",
    "ruling.diagnosis.findings.excerpts": "file line lines observed",
    "ruling.diagnosis.findings.kind": (
        "argument-mismatch ddp-model-mismatch ddp-unused-parameters device-conflict group-creation-mismatch "
        "group-mismatch missing-call op-mismatch rank-crashed rank-exited rank-stuck rendezvous tag-mismatch "
        "thread-unsafe transport uneven-inputs unmatched-p2p unsupported-call unwaited-work wait-cycle"
    ),
    "ruling.diagnosis.findings.places": "gpu host pid rank",
    "ruling.diagnosis.findings.premise": "accident rank step",
    "ruling.diagnosis.findings.world": "attempt index",
    "ruling.diagnosis.gaps": "help message unsupported",
    "ruling.diagnosis.gaps.unsupported": "feature file line",
    "ruling.diagnosis.lanes": "calls ranks",
    "ruling.diagnosis.lanes.calls": "divergent group index op stack state text",
    "ruling.diagnosis.notes": "accepted message",
    "ruling.diagnosis.observations": "citation message",
    "ruling.diagnosis.stacks": "ranks stack state thread",
    "ruling.diagnosis.stall": "began lasted_s resumed",
    "ruling.diagnosis.stragglers": "between between_share delay_s hosts plot ranks share since until",
    "ruling.diagnosis.stragglers.plot": "at_s own_s peers_s",
    "ruling.diagnosis.verdict": "clean fault inconclusive",
    "ranks": "members ranks root run size steps written_ns",
    "ranks.ranks": "active_ns channels host pid rank state utc_offset_s waits where",
    "ranks.ranks.channels": "key reached waits_at",
    "ranks.ranks.state": "exited failed running starting",
    "ranks.steps": (
        "anchor began_ns gpu_bound host message_peers positions rank sites step_s stretches utc_offset_s with_host_s "
        "work_s"
    ),
    "ranks.steps.stretches": "after before key seconds with_host",
}


def names_sent(kind, path, seen):
    """The keys of each class inside `kind`, or the values of each enum, by the path at which it is first met."""
    for argument in typing.get_args(kind):
        yield from names_sent(argument, path, seen)
    if isinstance(kind, EnumMeta) and kind not in seen:
        seen.add(kind)
        yield path, {member.value for member in kind}
    elif (dataclasses.is_dataclass(kind) or isinstance(kind, type(msgspec.Struct))) and kind not in seen:
        seen.add(kind)
        hints = typing.get_type_hints(kind)
        sent = dict(zip(getattr(kind, "__struct_encode_fields__", hints), hints.values(), strict=True))
        yield path, set(sent)
        for name, hint in sorted(sent.items()):
            yield from names_sent(hint, f"{path}.{name}", seen)


def sent_today():
    seen = set()
    packets = {"status": Status, "excerpt": NodeExcerpt, "ruling": Decision, "ranks": NodeStatus}
    return {path: names for name, kind in packets.items() for path, names in names_sent(kind, name, seen)}


def test_every_name_that_is_sent_stays_the_same():
    assert sent_today() == {path: set(names.split()) for path, names in SENT.items()}
