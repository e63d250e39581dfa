"""Several threads of one process fail inside calls at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from hangdoctor.analysis.knowledge import advice
from hangdoctor.analysis.knowledge.stack_patterns import call_in, family
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import MessageKind, PrintedException
from hangdoctor.model.ranks import named


def find(context: LogContext) -> Iterator[Finding]:
    if raced := context.messages(MessageKind.THREADS_RACED):
        ranks = set(ranks_in(raced))
        message = f"threads of {named(ranks)} race to launch NCCL on one GPU"
        yield context.finding(Kind.THREAD_UNSAFE, message, advice.for_threads(), on=raced, proven=True, culprits=ranks)
        return
    failed: dict[Hashable, dict[str, PrintedException]] = {}
    for error in context.events_of(PrintedException):
        # A timeout or a lost peer ends every thread that waits, without a race.
        if error.thread_name and not error.known and call_in(error.stack) and error.rank not in context.victims:
            failed.setdefault((error.file, error.process, error.rank), {})[error.thread_name] = error
    errors = [error for threads in failed.values() if len(threads) > 1 for error in threads.values()]
    if not errors:
        return
    ranks = set(ranks_in(errors))
    calls = [(error, call_in(error.stack) or "") for error in errors]
    yield context.finding(
        Kind.THREAD_UNSAFE,
        f"{len(errors)} threads of {named(ranks)} fail inside concurrent `{calls[0][1]}` calls",
        advice.for_threads(),
        on=errors,
        culprits=ranks,
        calls=[
            Label(ranks_in([error]), call, family(call), stack=error.stack, thread=error.thread_name)
            for error, call in calls
        ],
    )
