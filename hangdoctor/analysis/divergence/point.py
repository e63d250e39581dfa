"""Explains the place at which ranks went different ways: who differs, in which step, and because of which statement."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from hangdoctor.analysis.divergence import training_steps
from hangdoctor.analysis.divergence.align import Shift, find_shift
from hangdoctor.analysis.findings import arguments, describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import agreement, frameworks, purposes
from hangdoctor.analysis.knowledge.advice import EVEN_BATCHES, SAME_CALLS
from hangdoctor.analysis.knowledge.purposes import Purpose
from hangdoctor.analysis.matching import signatures
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.user_code.branches import Branch, find_branch
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack

HELP = {
    "rank": "make the call on every rank, or drop it",
    "if": "let all ranks decide alike: all-reduce the condition first, or make the call on every rank",
    "arms": "make the same calls in the same order in both branches",
    "loop": EVEN_BATCHES,
    "break": "share the decision to stop: all-reduce a stop flag, and leave the loop on that",
    "continue": "skip on every rank or on none: all-reduce the flag, or go on with a zero contribution",
    "return": "return on every rank or on none, or make the call before the `return`",
    "except": "let the error end the job, or all-reduce a failure flag and skip the step on every rank",
    "members": "make the call on every member of the group, or use a group of only the ranks that make it",
    "modules": "run the same sharded modules in the same order on every rank: seed what chooses them alike",
    "order": SAME_CALLS,
}
PURPOSE_HELP = {
    Purpose.BUFFER_BROADCAST: "call `model.module` for a forward pass on some ranks only, or run it on all",
    Purpose.FULL_TENSOR: "call `full_tensor` on every rank, and only write the file on one",
}


@dataclass(frozen=True, slots=True, eq=False)
class RankPosition:
    """Where one rank is at the divergence: in a call, or gone."""

    process: Process
    rank: int
    call: Call | None
    stack: Stack | None
    at: int

    @staticmethod
    def of(call: Call) -> RankPosition:
        return RankPosition(call.process, call.rank, call, call.stack, call.id)


Side = list[RankPosition]


def explain(
    context: CheckContext, sequence: CollectiveSequence, position: int, others: list[RankPosition], certainty: Certainty
) -> Finding:
    """The finding for a position at which calls disagree, or to which `others` never came."""
    shift = find_shift(sequence, position)
    if shift is not None and shift.position < position:
        positions = [RankPosition.of(call) for call in sequence.calls(shift.position)]
        point = DivergencePoint(context, sequence, shift.position, _sides(positions, sequence, by_site=True), shift)
        late = f"from here on the calls pair off by {shift.calls}, unnoticed until call {position}"
        return point.finding(certainty, late)
    positions = [*(RankPosition.of(call) for call in sequence.calls(position)), *others]
    sides = _sides(positions, sequence, by_site=False)
    return DivergencePoint(context, sequence, position, sides, shift).finding(certainty)


def _sides(positions: Sequence[RankPosition], sequence: CollectiveSequence, *, by_site: bool) -> list[Side]:
    """Largest first."""

    def side_of(position: RankPosition) -> Hashable:
        if position.call is None or position.call.sequence != sequence.number:
            return None
        return call_key(position.call.site) if by_site else signatures.terms_of(position.call)

    return sorted(group_by(positions, side_of).values(), key=lambda side: (-len(side), side[0].rank))


class DivergencePoint:
    """The sides at one position of a group. Of the two largest, `maker` is the one that made an extra call, if any."""

    def __init__(
        self, context: CheckContext, sequence: CollectiveSequence, position: int, sides: list[Side], shift: Shift | None
    ) -> None:
        self.context, self.sequence, self.position, self.sides = context, sequence, position, sides
        self.where = f"call {position} of {describe.group_text(sequence.group)}"
        self.pair = pair = (sides[0], sides[min(1, len(sides) - 1)])
        self.all_here = all(self._is_here(side) for side in sides)
        known = [n for n, side in enumerate(pair) if shift and side[0].rank in shift.extra]
        known = known if self.all_here else [n for n, side in enumerate(pair) if self._is_here(side)]
        maker = known[0] if len(known) == 1 else None
        first, second = (side[0].stack for side in pair)
        self.one_place = first is None or second is None or first == second
        self.branch: Branch | None = None
        if first is not None and second is not None and first != second:
            self.branch = find_branch(context.sources, (first, second), self._common_past(), maker)
        if self.branch is not None and self.branch.kind != "arms":
            maker = self.branch.maker
        self.maker = maker if maker is not None or self.one_place else self._maker_by_history()

    def _is_here(self, side: Side) -> bool:
        return side[0].call is not None and side[0].call.sequence == self.sequence.number

    def _calls_elsewhere(self) -> list[Call]:
        return [each.call for side in self.sides if not self._is_here(side) for each in side if each.call]

    def _common_past(self) -> Stack | None:
        first = self.pair[0][0]
        earlier = first.process.calls_before(first.at, 1, first.call.thread if first.call else None)
        return earlier[0].stack if earlier else None

    def _maker_by_history(self) -> int | None:
        """A call that only one side has ever made is the extra one, if the other side's call is one that both make."""
        first, second = (side[0].call for side in self.pair)
        if not (first and second) or (self.branch and self.branch.kind == "arms"):
            return None
        if self._same_op() and first.signature.label == second.signature.label:
            return None
        known = [call_key(first.site) in second.process.counts, call_key(second.site) in first.process.counts]
        return known.index(False) if known[0] != known[1] else None

    def _same_op(self) -> bool:
        return len({each.call and each.call.signature.op for side in self.sides for each in side}) == 1

    def finding(self, certainty: Certainty, late: str | None = None) -> Finding:
        calls = [each.call for side in self.sides for each in side if each.call]
        culprits = self._culprits()
        one_purpose = len({purposes.text(call.site) for call in calls}) == 1
        if self.all_here and self._same_op() and self.maker is None and not late and one_purpose:
            return arguments.collective(self.context, calls, self.where + self._step(), culprits)
        kind, message, advice = self._different_calls() if self.maker is None else self._extra_call(culprits)
        if self.all_here and not late and all(frameworks.gathers_parameters(call.stack) for call in calls):
            kind, message = Kind.ARGUMENT_MISMATCH, f"ranks gather different modules at {self.where}{self._step()}"
        branch, handling = self.branch, next((c.stack.handling for c in calls if c.stack and c.stack.handling), None)
        return self.context.finding(
            kind,
            certainty,
            self.sequence.group.world,
            message,
            advice,
            culprits=culprits,
            calls=self._labels(),
            details=[late, handling and f"one side made its call while handling {describe.first_line(handling)}"],
            excerpts=labels.excerpt(self.context.sources, branch.file, branch.lines, branch.line) if branch else None,
        )

    def _culprits(self) -> Sequence[int]:
        ranks = [[each.rank for each in side] for side in self.sides]
        branch, made_by_most, away = self.branch, self._made_by_most(), self._calls_elsewhere()
        kind = branch.kind if branch else None
        # In a cycle of waits, those who are in the collective may be the only ones who did right.
        in_doubt = branch is None or (not branch.singles_out and any(call.signature.is_p2p for call in away))
        if away and in_doubt and not made_by_most:
            return []
        # The extra call is no fault if most of the job makes it, or if an exception kept the others from it.
        skippers_at_fault = made_by_most or kind == "except"
        if minority := agreement.minority(ranks, len(self.sequence.group.members)):
            most_have_left = self.pair[0][0].call is None and kind != "if"  # as when their data ran out first
            return [] if self.maker == 1 and (skippers_at_fault or most_have_left) else minority
        if self.maker is None or len(ranks) != 2:
            return []
        if skippers_at_fault:
            return ranks[1 - self.maker]
        return ranks[self.maker] if branch and kind == "if" and branch.singles_out else []

    def _made_by_most(self) -> bool:
        """Whether most ranks of the world make the extra call too, in their own groups."""
        call = None if self.maker is None else self.pair[self.maker][0].call
        if call is None:
            return False
        mark, world = call_key(call.site), self.sequence.group.world
        count = training_steps.made(call.process, mark, call.id + 1)
        makers = [rank for process, rank in world.ranks.items() if count and process.counts[mark] >= count]
        return len(makers) > world.size / 2 and any(rank not in self.sequence.group.members for rank in makers)

    def _different_calls(self) -> tuple[Kind, str, str]:
        parts = [f"{doing((s.rank for s in side), 'calls')} {_title(side)}" for side in self.sides[:3][::-1]]
        advice = HELP["arms" if self.branch else "order"]
        return Kind.OP_MISMATCH, f"{', '.join(parts)} at {self.where}{self._step()}", advice

    def _extra_call(self, culprits: Sequence[int]) -> tuple[Kind, str, str]:
        assert self.maker is not None
        makers, skippers = self.pair[self.maker], self.pair[1 - self.maker]
        making, skipping = [each.rank for each in makers], [each.rank for each in skippers]
        branch, call = self.branch, makers[0].call
        cause = "order" if branch is None else "rank" if branch.about_rank and branch.kind == "if" else branch.kind
        advice = self._advice(cause, call)
        if cause in ("loop", "break") and (counts := self._step_counts(makers[0], skippers[0])):
            verb = "left the loop after" if cause == "break" else "made"
            others = f"{doing(making, 'is')} in step {counts[0]}"
            message = f"{named(skipping)} {verb} {describe.counted(counts[1], 'step')}, while {others}"
            return Kind.UNEVEN_INPUTS if cause == "loop" else Kind.MISSING_CALL, message, advice
        jumped = cause in ("except", "continue", "return", "loop", "break")
        if set(culprits) & set(skipping) or (jumped and not culprits):
            message = f"{doing(skipping, 'skips')} {_title(makers)} at {self.where}{self._step()}"
        else:
            message = f"only {doing(making, 'calls')} {_title(makers)} at {self.where}{self._step()}"
        return Kind.UNEVEN_INPUTS if cause == "loop" else Kind.MISSING_CALL, message, advice

    def _advice(self, cause: str, call: Call | None) -> str:
        purpose = purposes.of(call.site) if call else None
        if purpose in PURPOSE_HELP:
            return PURPOSE_HELP[purpose]
        if purpose in (Purpose.FSDP_GATHER, Purpose.FSDP_GRADIENTS) and cause in ("order", "if"):
            return HELP["modules"]
        if cause in ("order", "if", "arms") and self._calls_elsewhere():
            return HELP["members"]
        return HELP["rank" if cause == "order" else cause]

    def _step_counts(self, going_on: RankPosition, done: RankPosition) -> tuple[int, int] | None:
        mark = training_steps.anchor(going_on.process, going_on.at + 1)
        theirs = mark and training_steps.made(done.process, mark, done.at)
        return (theirs + 1, theirs) if theirs else None

    def _step(self) -> str:
        first = self.pair[self.maker or 0][0]
        mark = training_steps.anchor(first.process, first.at + 1)
        count = mark and training_steps.made(first.process, mark, first.at + 1)
        return f", in step {count}" if count else ""

    def _labels(self) -> list[Label]:
        found, seen = [], set()
        several = any(s.call and s.call.group is not self.sequence.group for side in self.sides for s in side)
        for each in (each for side in sorted(self.sides, key=len) for each in side):
            if each.call is None:
                found.append(Label((each.rank,), "has finished", stack=each.stack))
                continue
            label = labels.of_call(each.call, with_group=several)
            found.append(labels.with_past(label, each.call) if self.all_here and label.stack not in seen else label)
            seen.add(label.stack)
        return found


def _title(side: Side) -> str:
    return describe.title(side[0].call) if side[0].call else "nothing"
