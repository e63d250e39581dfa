"""Judges a Gloo run that passed by NCCL's rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import Check, CheckContext
from hangdoctor.analysis.knowledge.rule import HOST_WAIT, PROGRAM, BlockingCondition, WaitRule
from hangdoctor.analysis.matching.recording_prefix import PREDICTED_CALLS
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.waits.solver import WaitStep, binds
from hangdoctor.model.diagnosis import Finding, Kind, Note

WHEN = {
    BlockingCondition.ALWAYS: "it hangs always",
    BlockingCondition.UNBUFFERED: "it hangs once messages outgrow the buffers",
    BlockingCondition.CHANCE: "it hangs by chance",
}
OUTCOMES = {
    Kind.UNSUPPORTED_CALL: "it raises always",
    Kind.TAG_MISMATCH: "it swaps the data always, and hangs if the sizes differ",
    Kind.THREAD_UNSAFE: "it hangs by chance",
}


def find_forbidden(context: CheckContext, checks: Sequence[Check]) -> Iterator[Finding]:
    """What NCCL does not allow, whoever waits for whom."""
    if finding := _first(context, checks):
        yield replace(finding, details=(*finding.details, f"on NCCL {OUTCOMES[finding.kind]}, in every release"))


def find_hang(context: CheckContext, checks: Sequence[Check]) -> Iterator[Finding]:
    """The surest hang first: under the rules that always hold, then also under those that sometimes do."""
    releases = context.worlds[0].memberships[0].rules("cpu").releases
    for condition in BlockingCondition:
        graded = context.with_condition(condition)
        if finding := _first(graded, checks):
            rules = [f"rule: {rule.text}{' (inferred)' * rule.inferred}" for rule in _broken_rules(graded, condition)]
            yield replace(finding, details=(*finding.details, *rules, f"on NCCL {WHEN[condition]}, in {releases}"))
            return


def _first(context: CheckContext, checks: Sequence[Check]) -> Finding | None:
    return next((finding for check in checks for finding in check(context)), None)


def _broken_rules(context: CheckContext, condition: BlockingCondition) -> list[WaitRule]:
    """Those that the first waits rest on: the weakest first, since that one decides how often it hangs."""
    waits = [wait for cycle in context.wait_graph.cycles[:1] for wait in cycle] or context.wait_graph.waits
    stuck, found = context.wait_graph.stuck, {wait.missing.rule: None for wait in waits}
    arrivals = [need for wait in waits if wait.step.sync_point for need, _ in wait.step.sync_point.needs]
    for arrival in (need for need in arrivals if isinstance(need, WaitStep) and need in stuck):
        found.update({why: None for need, why in arrival.needs if need in stuck and binds(why, condition)})
    return sorted((rule for rule in found if rule not in (PROGRAM, HOST_WAIT)), key=lambda rule: -rule.condition)[:2]


def notes(replay: Replay, *, truncated: bool) -> Iterator[Note]:
    memberships = (each for process in replay.processes.values() for each in process.memberships.values())
    if groups := {
        each.group for each in memberships if each.stays_gloo and each.group and not each.process.is_rehearsed
    }:
        names = sorted(describe.group_text(group) for group in groups)
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        yield Note(f"left on Gloo, as the job asked: {', '.join(names[:4])}{more}; `--as-all-groups` judges them too")
    if truncated:
        yield Note(f"only the first {PREDICTED_CALLS} calls of each rank were judged by NCCL's rules")
