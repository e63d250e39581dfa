"""Several threads of one process fail inside calls at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from hangdoctor.analysis.knowledge.stack_patterns import call_in, family
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Threw, Topic
from hangdoctor.model.ranks import named

_HELP = "make all calls from one thread, fix their order with a queue, or give the helper threads a Gloo group"


def find(hearing: Hearing) -> Iterator[Finding]:
    if raced := hearing.remarks(Topic.THREADS_RACED):
        ranks = {remark.rank for remark in raced if remark.rank is not None}
        message = f"threads of {named(ranks)} race to launch NCCL on one GPU"
        yield hearing.finding(Kind.THREAD_UNSAFE, message, _HELP, on=raced, proven=True, culprits=ranks)
        return
    failed: dict[Hashable, dict[str, Threw]] = {}
    for threw in hearing.of(Threw):
        # A timeout or a lost peer ends every thread that waits, without a race.
        if threw.thread_name and not threw.known and call_in(threw.stack) and threw.rank not in hearing.victims:
            failed.setdefault((threw.file, threw.process, threw.rank), {})[threw.thread_name] = threw
    errors = [threw for threads in failed.values() if len(threads) > 1 for threw in threads.values()]
    if not errors:
        return
    ranks = {threw.rank for threw in errors if threw.rank is not None}
    calls = [(threw, call_in(threw.stack) or "") for threw in errors]
    yield hearing.finding(
        Kind.THREAD_UNSAFE,
        f"{len(errors)} threads of {named(ranks)} fail inside concurrent `{calls[0][1]}` calls",
        _HELP,
        on=errors,
        culprits=ranks,
        calls=[
            Label(
                () if threw.rank is None else (threw.rank,),
                call,
                family(call),
                stack=threw.stack,
                thread=threw.thread_name,
            )
            for threw, call in calls
        ],
    )
