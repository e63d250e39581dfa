"""Explains the place at which ranks went different ways: who differs, and because of which statement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangdoctor.analysis.divergence import remedies
from hangdoctor.analysis.divergence.align import find_shift
from hangdoctor.analysis.divergence.cause import JUMPED, LOOP_ENDS, UNEVEN, Cause, Reason, excerpts_of
from hangdoctor.analysis.divergence.comparison import Comparison
from hangdoctor.analysis.divergence.culprits import find_culprits
from hangdoctor.analysis.divergence.position import RankPosition, Side, pair_of, sides_of
from hangdoctor.analysis.findings import arguments, describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import frameworks, purposes
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Frame


def explain(
    context: CheckContext,
    sequence: CollectiveSequence,
    position: int,
    others: list[RankPosition],
    certainty: Certainty,
    *,
    with_traces: bool = True,
) -> Finding:
    """The finding for a position at which calls disagree, or to which `others` never came."""
    sides = sides_of([*map(RankPosition.of, sequence.calls(position)), *others], sequence, by_site=False)
    comparison = Comparison(context.sources, sequence, pair_of(sides), with_traces=with_traces)
    if cause := comparison.traced:
        first = cause.extra_call.index if cause.extra_call else position
        earlier = _sides_at(sequence, first, sides) if first < position else None
        late = f"later calls pair up wrongly, unnoticed until call {position}{'' if earlier else ', shown above'}"
        point = DivergencePoint(context, comparison, first, earlier or sides, cause)
        return point.finding(certainty, late if first < position else "")
    late, shift = "", find_shift(sequence, position)
    if shift is not None and shift.position < position:
        late = f"from here on the calls pair off by {shift.calls}, unnoticed until call {position}"
        position = shift.position
        sides = sides_of([*map(RankPosition.of, sequence.calls(position))], sequence, by_site=True)
        comparison = Comparison(context.sources, sequence, pair_of(sides), with_traces=with_traces)
    pair = comparison.pair
    makers = [n for n, each in enumerate(pair) if each.is_on(sequence)]
    if all(side[0].is_on(sequence) for side in sides):
        makers = [n for n, each in enumerate(pair) if shift and each.rank in shift.extra]
    cause = comparison.inferred(makers[0] if len(makers) == 1 else None)
    if cause.maker is None and cause.reason is not Reason.ARMS:
        cause = replace(cause, maker=_maker_by_history(pair[0].call, pair[1].call))
    return DivergencePoint(context, comparison, position, sides, cause).finding(certainty, late)


def _sides_at(sequence: CollectiveSequence, position: int, sides: list[Side]) -> list[Side] | None:
    """The same ranks at an earlier position, if their calls there show the difference."""
    earlier = [
        [RankPosition.of(call) for each in side if (call := sequence.call(each.rank, position))] for side in sides
    ]
    return earlier if all(earlier) and len({each.stack for each in pair_of(earlier)}) > 1 else None


def _maker_by_history(first: Call | None, second: Call | None) -> int | None:
    """A call that only one side has ever made is the extra one, if the other side's call is one that both make."""
    if not (first and second) or first.stack is None or second.stack is None or first.stack == second.stack:
        return None
    if (first.signature.op, first.signature.label) == (second.signature.op, second.signature.label):
        return None
    known = [call_key(first.site) in second.process.counts, call_key(second.site) in first.process.counts]
    return known.index(False) if known[0] != known[1] else None


class DivergencePoint:
    """The sides at one position of a group. The cause is about the two largest."""

    def __init__(
        self, context: CheckContext, comparison: Comparison, position: int, sides: list[Side], cause: Cause
    ) -> None:
        self.context, self.comparison, self.sides, self.cause = context, comparison, sides, cause
        self.sequence = sequence = comparison.sequence
        self.where = f"call {position} of {describe.group_text(sequence.group)}"
        self.pair = (sides[0], sides[min(1, len(sides) - 1)])
        self.all_here = all(side[0].is_on(sequence) for side in sides)
        self.calls = [each.call for side in sides for each in side if each.call]
        self.extra_call = None if cause.maker is None else cause.extra_call or self.pair[cause.maker][0].call

    def finding(self, certainty: Certainty, late: str) -> Finding:
        cause, calls = self.cause, self.calls
        culprits = find_culprits(self.sequence, self.sides, cause, self.extra_call)
        marked = excerpts_of(self.context.sources, cause)
        is_one_call = len({(call.signature.op, purposes.text(call.site)) for call in calls}) == 1
        if self.all_here and is_one_call and cause.maker is None and not late:
            finding = arguments.collective(self.context, calls, self.where, culprits)
            excerpts = (*finding.excerpts, *(marked if cause.reason is not Reason.UNKNOWN else ()))
            details = (*finding.details, *(cause.details if excerpts != finding.excerpts else ()))
            return replace(finding, excerpts=excerpts, details=details)
        kind, message = self._different_calls() if self.extra_call is None else self._extra_call(culprits)
        if self.all_here and not late and all(frameworks.gathers_parameters(call.stack) for call in calls):
            kind, message = Kind.ARGUMENT_MISMATCH, f"ranks gather different modules at {self.where}"
        handling = next((call.stack.handling for call in calls if call.stack and call.stack.handling), None)
        shown, extra = labels.merged(self._labels(), culprits), [self.extra_call] if self.extra_call else []
        lines_of_calls = labels.excerpts_of(self.context.sources, [*map(labels.of_call, extra), *shown])
        return self.context.finding(
            kind,
            certainty,
            self.sequence.group.world,
            message,
            self._advice(),
            culprits=culprits,
            calls=shown,
            details=[
                *cause.details,
                late,
                handling and f"one side made its call while handling {describe.first_line(handling).rstrip(': ')}",
            ],
            excerpts=marked or tuple(replace(each, observed=False) for each in lines_of_calls),
            keeps_help=remedies.outranks_framework(cause),
            parted_in=self._frame_of_cause(),
        )

    def _frame_of_cause(self) -> Frame | None:
        """Of the extra call's stack, the frame whose function holds the marked line."""
        mark, stack = self.cause.mark, self.extra_call.stack if self.extra_call else None
        if mark is None or not mark.observed or stack is None:
            return None
        return next((each for each in stack.user if each.file == mark.file and each.line in mark.lines), None)

    def _advice(self) -> str:
        extra = self.extra_call
        return remedies.advice(
            self.cause,
            extra,
            others_elsewhere=any(not side[0].is_on(self.sequence) and side[0].call for side in self.sides),
            to_trace=remedies.to_trace(pair_of(self.sides)) if self.comparison.paths is None else "",
            is_routine=extra is not None and all(call_key(extra.site) in side[0].process.counts for side in self.pair),
        )

    def _different_calls(self) -> tuple[Kind, str]:
        parts = [f"{doing((s.rank for s in side), 'calls')} {_title(side)}" for side in self.sides[:3][::-1]]
        return Kind.OP_MISMATCH, f"{', '.join(parts)} at {self.where}"

    def _extra_call(self, culprits: Sequence[int]) -> tuple[Kind, str]:
        maker, reason = self.cause.maker, self.cause.reason
        assert maker is not None and self.extra_call is not None
        making, skipping = ([each.rank for each in self.pair[side]] for side in (maker, 1 - maker))
        call = f"{describe.title(self.extra_call)} at {self.where}"
        if reason in (*UNEVEN, Reason.BREAK, Reason.FRAMEWORK_ENDED):
            verb = "runs out of data" if reason is Reason.DATA_ENDED else "leaves the loop"
            message = f"{doing(skipping, verb)}, while {doing(making, 'calls')} {call}"
            return Kind.UNEVEN_INPUTS if reason in UNEVEN else Kind.MISSING_CALL, message
        if self.cause.is_old:
            return Kind.MISSING_CALL, f"{doing(skipping, 'has')} skipped earlier calls, which shows at {self.where}"
        if reason is Reason.CUT_GRAPH:
            return Kind.MISSING_CALL, f"the backward pass of {named(skipping)} lacks {call}"
        if set(culprits) & set(skipping) or (reason in (*JUMPED, *LOOP_ENDS) and not culprits):
            return Kind.MISSING_CALL, f"{doing(skipping, 'skips')} {call}"
        return Kind.MISSING_CALL, f"only {doing(making, 'calls')} {call}"

    def _labels(self) -> list[Label]:
        found, seen = [], set()
        several = any(call.group is not self.sequence.group for call in self.calls)
        maker = None if self.cause.maker is None else self.pair[self.cause.maker]
        for each in (each for side in sorted(self.sides, key=lambda s: (len(s), s is not maker)) for each in side):
            if each.call is None:
                found.append(Label((each.rank,), "has finished", stack=each.stack))
                continue
            label = labels.of_call(each.call, with_group=several)
            found.append(labels.with_past(label, each.call) if self.all_here and label.stack not in seen else label)
            seen.add(label.stack)
        return found


def _title(side: Side) -> str:
    return describe.title(side[0].call) if side[0].call else "nothing"
