"""The advice for a divergence. Each piece is given only where its premise was seen."""

from __future__ import annotations

from hangdoctor.analysis.divergence.cause import Cause, Reason
from hangdoctor.analysis.divergence.position import Pair
from hangdoctor.analysis.knowledge import purposes
from hangdoctor.analysis.knowledge.advice import EVEN_BATCHES, SAME_CALLS
from hangdoctor.analysis.knowledge.purposes import Purpose
from hangdoctor.analysis.matching.worlds import Call

EVERY_RANK = "make the call on every rank, or drop it"
MEMBERS = "make the call on every member of the group, or use a group of only the ranks that make it"
MODULES = "run the same sharded modules in the same order on every rank: seed what chooses them alike"
CHECK_BRANCH = "check whether the marked branch changes the later calls; if so, let all ranks go the same way there"
FIND_SKIP = "all ranks have made this call before: find what took some round it this time"
TRACE_IT = "rerun with `--trace on` to see the line at which they part"
BY_REASON = {
    Reason.IN_FRAMEWORK: (
        "check that the marked value is the same on every rank; if it comes from a rank's own data, all-reduce it first"
    ),
    Reason.FRAMEWORK_ENDED: (
        "let the framework's loop end alike on every rank: give all the same number of epochs, steps and batches, "
        "and stop early on all or on none"
    ),
    Reason.IF: "let all ranks decide alike: all-reduce the condition first, or make the call on every rank",
    Reason.ARMS: "make the same calls in the same order in both branches, or let all ranks take the same one",
    Reason.BREAK: "share the decision to stop: all-reduce a stop flag, and leave the loop on that",
    Reason.CONTINUE: "skip on every rank or on none: all-reduce the flag, or go on with a zero contribution",
    Reason.RETURN: "return on every rank or on none: all-reduce the condition, or make the call before the `return`",
    Reason.EXCEPT: "let the error end the job, or all-reduce a failure flag and act on it on every rank",
    Reason.DATA_ENDED: EVEN_BATCHES,
    Reason.STEPS_ENDED: "run as many steps on every rank: all-reduce the count or the condition, or use DDP's `Join`",
    Reason.ACCUMULATION_ENDED: "run as many micro-batches on every rank, or all but the last under `no_sync()`",
    Reason.LOOP_ENDED: "loop over the same items in the same order on every rank: agree on them first",
    Reason.SKIPPED_STEP: "let all ranks skip the step together: use `ShardedGradScaler`, or all-reduce `found_inf`",
    Reason.NO_BACKWARD: "run `backward()` on every rank or on none: all-reduce the flag, or back-propagate `loss * 0`",
    Reason.NO_SYNC: "reduce in the same micro-batches on every rank: enter `no_sync()` by a count that all ranks share",
    Reason.CUT_GRAPH: (
        "keep the graph whole on every rank: let the loss depend on the same operations, if only through "
        "`0 * x.sum()`, and put no detached or new tensor in their place"
    ),
    Reason.LEFT_EARLY: (
        "give every rank the same kind of state before that call, such as an empty tensor in place of none: "
        "the library chooses its collectives by what the rank holds"
    ),
    Reason.DECISION: "let all ranks go the same way at the marked line: all-reduce or broadcast its condition",
}
BY_PURPOSE = {
    Purpose.BUFFER_BROADCAST: "call `model.module` for a forward pass on some ranks only, or run it on all",
    Purpose.FULL_TENSOR: "call `full_tensor` on every rank, and only write the file on one",
}
_ABOUT_THE_CALL = (Reason.UNKNOWN, Reason.IF, Reason.ARMS)


def advice(cause: Cause, extra_call: Call | None, *, others_elsewhere: bool, to_trace: str, is_routine: bool) -> str:
    """`is_routine` if the other side has made the extra call before, so that the call is not out of place.

    `to_trace` says how to get the trace that is missing, if one is.
    """
    purpose = purposes.of(extra_call.site) if extra_call else None
    is_out_of_place = cause.reason is Reason.IF or (cause.reason is Reason.RETURN and cause.about_rank)
    if purpose in BY_PURPOSE and (is_out_of_place or (cause.reason in _ABOUT_THE_CALL and not is_routine)):
        return BY_PURPOSE[purpose]
    if cause.reason in _ABOUT_THE_CALL and extra_call is not None:
        is_by_rank = cause.reason is Reason.IF and cause.about_rank
        if purpose in (Purpose.FSDP_GATHER, Purpose.FSDP_GRADIENTS) and not is_by_rank:
            return MODULES
        if is_by_rank:
            return EVERY_RANK
        if others_elsewhere:
            return MEMBERS
    if cause.bound:
        return f"give `{cause.bound}` one value on all ranks: broadcast it, or let all take the same marked branch"
    if cause.reason is Reason.DECISION and cause.mark and not cause.mark.observed:
        return CHECK_BRANCH
    if cause.reason is not Reason.UNKNOWN:
        return BY_REASON[cause.reason]
    general = SAME_CALLS if extra_call is None else FIND_SKIP if is_routine else EVERY_RANK
    return f"{general}; {to_trace}" if to_trace and cause.mark else general


def to_trace(pair: Pair) -> str:
    """Where tracing was on and stood down, the flag would not help."""
    reasons = [tracing.reason for each in pair if (tracing := each.process.traces.tracing) and tracing.reason]
    return f"the line at which they part was not traced: {reasons[0]}" if reasons else TRACE_IT


def outranks_framework(cause: Cause) -> bool:
    """A framework's remedy is about where a call stands. It does not mend a skipped batch or a caught exception."""
    is_about_the_call = cause.reason in (*_ABOUT_THE_CALL, Reason.DATA_ENDED, Reason.DECISION)
    return not is_about_the_call and not (cause.reason is Reason.RETURN and cause.about_rank)
