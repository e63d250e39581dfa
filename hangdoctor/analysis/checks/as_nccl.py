"""Judges a run that passed, on Gloo or on stand-in GPUs, by NCCL's rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import Check, CheckContext
from hangdoctor.analysis.knowledge.rule import HOST_WAIT, PROGRAM, BlockingCondition, WaitRule
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Group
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
MOST_NAMED = 4


def find_forbidden(context: CheckContext, checks: Sequence[Check]) -> Iterator[Finding]:
    """What NCCL does not allow, whoever waits for whom."""
    if finding := _first(context, checks):
        yield replace(finding, details=(*finding.details, f"on NCCL {OUTCOMES[finding.kind]}, in every release"))


def find_hang(context: CheckContext, checks: Sequence[Check]) -> Iterator[Finding]:
    """The surest hang anywhere in the run. Whatever passes under all rules also passes under those that always hold."""
    found = [hang_under(condition, context, checks) for condition in reversed(BlockingCondition)]
    yield from [finding for finding in found if finding][-1:]


def hang_under(condition: BlockingCondition, context: CheckContext, checks: Sequence[Check]) -> Finding | None:
    for graph in context.playback.stalls(condition):
        graded = CheckContext(context.replay, context.worlds, context.job, graph)
        if finding := _first(graded, checks):
            rules = [f"rule: {rule.text}{' (inferred)' * rule.inferred}" for rule in _broken_rules(graded, condition)]
            outcome = f"on NCCL {WHEN[condition]}, in {_releases(context)}"
            return replace(finding, details=(*finding.details, *rules, outcome))
    return None


def _releases(context: CheckContext) -> str:
    """A rehearsed world may have Gloo for some devices, or NCCL only in its subgroups."""
    memberships = context.worlds[0].memberships[0].process.memberships.values()
    named = (each.rules(device_type).releases for each in memberships for device_type in ("cpu", "cuda"))
    return next(filter(None, named), "every release")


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


def left_on_gloo(prediction: Replay) -> list[Group]:
    """The groups that were not judged. Those of a rehearsed job do not count, since they will really run on Gloo."""
    processes = (process for process in prediction.processes.values() if not process.is_rehearsed)
    memberships = (each for process in processes for each in process.memberships.values())
    return list(dict.fromkeys(each.group for each in memberships if each.stays_gloo and each.group))


def notes(groups: list[Group], hang: Finding | None) -> Iterator[Note]:
    """`hang` is one that would always happen if those groups were not left on Gloo."""
    if hang is not None:
        shown = {label.group for label in hang.calls}
        hanging = [group for group in groups if group.ref in shown and group.world.id == hang.world] or groups
        place = describe.place(hang.calls[0].stack if hang.calls else None)
        yield Note(
            f"left on Gloo, as the job asked, but would always hang on NCCL: {_listed(hanging)}, at {place};"
            " `--as-all-groups` shows why"
        )
        groups = [group for group in groups if group not in hanging]
    if groups:
        yield Note(f"left on Gloo, as the job asked: {_listed(groups)}; `--as-all-groups` judges them too")


def _listed(groups: list[Group]) -> str:
    names = sorted(map(describe.group_text, groups))
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else "")
