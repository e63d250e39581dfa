"""Which ranks a log is known to cover, so that their silence means something."""

from __future__ import annotations

from hangdoctor.analysis.logs import counters
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import MessageKind, TimedOut, WorkerEnded

TIME_TO_REPORT_S = 3
_FEWEST_NEIGHBOURS = 3


def covered(context: LogContext) -> set[int]:
    """Ranks whose end a launcher accounts for."""
    ranks = {event.rank for event in context.events_of(WorkerEnded) if event.rank is not None}
    ranks.update(rank for node in context.nodes for rank in node.ranks)
    if context.size == sum(len(node.pids) for node in context.nodes):
        ranks.update(range(context.size))
    if context.size and (context.events_of(WorkerEnded) or context.messages(MessageKind.CANCELLED)):
        ranks |= context.ranks  # they printed something earlier, and the log goes on to the job's end
    return ranks


def present(context: LogContext) -> set[int]:
    """Ranks whose lines would be in the log: those that are covered, and those that show it in another way."""
    answered = set(counters.answers(context)) if goes_on_s(context) >= TIME_TO_REPORT_S else set()
    return covered(context) | answered | _beside_aborted(context)


def goes_on_s(context: LogContext) -> int:
    """For how long the lines of the ranks that timed out go on after the first timeout. Each has its own clock."""
    clocks = group_by((each for each in context.symptoms if each.clock_s is not None), lambda each: each.rank)
    times = ([each.clock_s or 0 for each in same] for rank, same in clocks.items() if rank is not None)
    return max((max(own) - min(own) for own in times), default=0)


def _beside_aborted(context: LogContext) -> set[int]:
    """Rank 0, where one console holds the last words of rank 1 and its neighbours, and no launcher ends anyone.

    No node has only one rank where another has several.
    """
    waits = [wait.event for wait in context.timed_out_calls]
    last_words = {(each.file, each.group_rank, each.seq) for each in context.events_of(TimedOut) if each.echo}
    aborted = all((each.file, each.group_rank, each.seq) in last_words for each in waits)
    neighbours = {each.rank for each in waits if each.file == waits[0].file} >= set(range(1, _FEWEST_NEIGHBOURS + 1))
    return {0} if aborted and neighbours and not context.events_of(WorkerEnded) else set()


def aborted_unheard(context: LogContext) -> set[int]:
    """Ranks that die as a watchdog ends them, although no line of theirs says so."""
    aborted = {event.rank for event in context.events_of(WorkerEnded) if event.signal == "SIGABRT"}
    return {rank for rank in aborted if rank is not None} - context.victims


def may_be_filtered(context: LogContext, silent: set[int]) -> bool:
    """Whether torchrun's `--local-ranks-filter` may hide them: they are many, and not one line is theirs.

    It shows in the prefixes of `--tee`, or in that only the others answer the signal to dump.
    """
    answered = counters.answers(context).keys()
    heard = context.prefixed_ranks.union(answered)
    by_tee = any(wait.event.local_rank is not None for wait in context.timed_out_calls)
    return len(silent) >= len(context.victims.union(answered)) and not silent & heard and (by_tee or bool(answered))


def without_symptoms(context: LogContext) -> set[int]:
    """Ranks that exist, and of which no wait is known."""
    known = max(context.ranks | covered(context), default=-1) + 1
    size = context.size or max(known, sum(len(node.pids) for node in context.nodes if len(context.nodes) == 1))
    return set(range(size)) - context.victims - counters.also_waiting(context)
