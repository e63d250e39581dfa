"""Compares two ranks at a divergence. What was recorded comes before what the source suggests."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from hangdoctor.analysis.divergence import decisions, library_cause, source_cause, training_cause
from hangdoctor.analysis.divergence.cause import LOOP_ENDS, Cause, Reason
from hangdoctor.analysis.divergence.position import Pair, RankPosition
from hangdoctor.analysis.divergence.traced_cause import TracedPaths
from hangdoctor.analysis.divergence.window import windows_of
from hangdoctor.analysis.matching.collectives import CollectiveSequence


class Comparison:
    def __init__(
        self, sources: Mapping[str, str], sequence: CollectiveSequence, pair: Pair, *, with_traces: bool = True
    ) -> None:
        self.sources, self.sequence, self.pair = sources, sequence, pair
        self.windows = windows_of(sequence, pair) if with_traces else None
        has_lines = self.windows is not None and all(window.has_lines for window in self.windows)
        self.paths = TracedPaths(sources, self.windows) if self.windows and has_lines else None

    @cached_property
    def traced(self) -> Cause | None:
        """The statement at which one rank's trace took it round a call, or to one more."""
        try:
            cause = self.paths.cause() if self.paths else None
        except RecursionError:  # of a job that recurses as deeply
            self.paths = cause = None
        if cause and cause.reason is Reason.ARMS and not all(each.is_on(self.sequence) for each in self.pair):
            return None  # the stacks show as much, and also which of the two calls is on the group
        if cause is None:
            return self._earlier_step()
        if self.paths and cause.reason in LOOP_ENDS:
            return decisions.behind_loop(self.sources, self.paths.windows, self.paths.is_traced, cause)
        story = self._story if cause.reason in (Reason.IF, Reason.ARMS) else None
        if story and story.reason is Reason.NO_SYNC:
            return replace(cause, reason=story.reason, details=(*cause.details, *story.details))
        return cause

    def _earlier_step(self) -> Cause | None:
        """A step of training that lacked a call on one rank, whose next step's call then took its place."""
        found = self.paths.first_unmatched() if self.paths else None
        if found is None:
            return None
        maker, extra_call = found
        first, second = (self.sequence.call(each.rank, extra_call.index) for each in self.pair)
        if first is None or second is None or first.stack != second.stack:
            return None  # calls from different lines show the shift by themselves
        then = Comparison(self.sources, self.sequence, (RankPosition.of(first), RankPosition.of(second)))
        if then._story is None or then._story.maker != maker:
            return None
        return replace(then.inferred(maker), extra_call=extra_call)

    @cached_property
    def decision(self) -> Cause | None:
        windows = self.paths and windows_of(self.sequence, self.pair, decisions.COMPARED_CALLS)
        return decisions.find(self.sources, windows, self.paths.is_traced) if self.paths and windows else None

    @cached_property
    def _story(self) -> Cause | None:
        return training_cause.find(self.sources, self.windows) if self.windows else None

    def inferred(self, maker: int | None) -> Cause:
        """Where no traced statement holds the calls. `maker` is the side known to have made the extra one."""
        cleared = self.paths.cleared if self.paths else set()
        read = source_cause.find(self.sources, self.pair, maker, self.windows, cleared)
        if read.reason is Reason.ARMS and any(each.call and each.call.signature.is_p2p for each in self.pair):
            read = Cause(maker=maker)  # the stages of a pipeline rightly take different branches
        story = self._story or library_cause.left_early(self.sources, self.pair, self.windows if self.paths else None)
        is_counted = story is not None and story.reason in (Reason.SKIPPED_STEP, Reason.NO_BACKWARD, Reason.NO_SYNC)
        if read.reason is not Reason.UNKNOWN and read.mark:
            if story and story.mark and story.reason is Reason.DATA_ENDED and read.reason in LOOP_ENDS:
                return story
            if not is_counted or (read.about_rank and story and story.reason is not Reason.NO_SYNC):
                return read
            read = replace(read, mark=replace(read.mark, observed=False))
        if story and story.mark and story.mark.observed:
            return story
        ended = None if read.mark else library_cause.loop_ended(self.pair)
        read = replace(read, maker=ended.maker) if ended else read
        if decision := self.decision:
            cause = story or replace(decision, maker=read.maker, details=())
            return replace(cause, mark=decision.mark, details=(*cause.details, *decision.details))
        if story and not story.mark and read.mark and read.maker == story.maker:
            return replace(story, mark=read.mark, details=(*story.details, *read.details))
        inside = None if read.mark else library_cause.parted_inside(self.sources, self.pair, read.maker)
        return story or (inside if inside and inside.mark else ended) or inside or read
