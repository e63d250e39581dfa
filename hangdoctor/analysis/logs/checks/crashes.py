"""A rank dies of its own error. What a timeout, a lost peer or the launcher's signal brings about does not count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hangdoctor.analysis.knowledge import advice, exceptions, gpu_memory
from hangdoctor.analysis.knowledge.exceptions import Origin
from hangdoctor.analysis.logs import own_errors, reasons
from hangdoctor.analysis.logs.context import LogContext, first_in_each_file, ranks_in
from hangdoctor.analysis.logs.timeline import lines_between
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import (
    LogEvent,
    MessageKind,
    PrintedException,
    TimedOut,
    WorkerEnded,
    WorkerSignalled,
)
from hangdoctor.model.ranks import doing, spans
from hangdoctor.model.stacks import Stack

_OF_SHARED_CODE = ("ModuleNotFoundError", "ImportError", "SyntaxError", "IndentationError")
_GRACE_S = 15  # torchrun gives a worker 30 s from SIGTERM to SIGKILL
_MOST_KINDS = 16  # of exception
OWN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")


def find(context: LogContext) -> Iterator[Finding]:
    alike: dict[str, list[PrintedException]] = {}
    errors = own_errors.fatal(context)
    deaths = [death for death in _deaths(context) if death.rank not in {error.rank for error in errors} - {None}]
    certain = [error for error in errors if own_errors.origin(error) is Origin.OWN]
    errors = certain if certain or deaths else errors  # a rank's death would explain a lost connection
    for error in errors:
        if error.rank is not None or not any(other.rank is not None for other in (*errors[:64], *deaths[:64])):
            alike.setdefault(reasons.name(error), []).append(error)
    for same in list(alike.values())[:_MOST_KINDS]:
        yield raised(context, same)
    if deaths and (not errors or deaths[0].rank is not None):
        yield _killed(context, deaths)


def _deaths(context: LogContext) -> list[WorkerEnded]:
    signalled = {(event.file, event.process, event.pid) for event in context.events_of(WorkerSignalled)}
    from_outside = context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED)
    if context.messages(MessageKind.HOST_OUT_OF_MEMORY):
        from_outside = []

    def is_cancelled(death: WorkerEnded) -> bool:
        """A scheduler also cancels the rest of a job once a worker has died."""
        return any(not lines_between(death, event) for event in from_outside)

    symptom_at = first_in_each_file(context.events_of(TimedOut))
    deaths = [
        event
        for event in context.events_of(WorkerEnded)
        if event.signal in OWN_SIGNALS
        and (event.file, event.process, event.pid) not in signalled
        and event.rank not in context.victims
        and (event.signal != "SIGKILL" or (event.first and not is_cancelled(event)))
        and event.at < symptom_at.get(event.file, event.at + 1)
    ]
    return sorted(deaths, key=lambda event: event.rank is None)


def raised(
    context: LogContext, errors: list[PrintedException], *, blame: bool = True, on: Sequence[LogEvent] = ()
) -> Finding:
    """Of exceptions of one type. Without `blame` they are not known to have ended their processes."""
    ranks = set(ranks_in(errors))
    printed, count = errors[0], own_errors.copies(context, errors[0])
    errors = [reasons.original(context, errors[0]), *errors[1:]]
    first = errors[0]
    subject = doing(ranks, "dies") if ranks else "a process dies" if count < 2 else "several processes die"
    logged, why = reasons.logged_reason(context, first), reasons.reason(context, first)
    cause, shared = reasons.cause(context, first), gpu_memory.held_by_others(why or first.message)
    everywhere = not shared and _may_be_everywhere(context, ranks, first)
    held = f", as other processes seem to hold {shared[0]:.1f} of its GPU's {shared[1]:.1f} GiB" if shared else ""
    return context.finding(
        Kind.RANK_CRASHED,
        f"{subject} of {reasons.with_reason(context, first)}{held}",
        advice.for_exception(first.type, f"{first.message} {why or ''} {cause.message if cause else ''}"),
        on=[first, *([logged] if logged else errors[1:2]), *context.symptoms[:1], *on],
        proven=blame and bool(ranks) and bool(first.outermost),
        culprits=ranks if blame and not everywhere else (),
        calls=[
            Label(tuple(sorted(ranks)), f"raises {reasons.name(first)}", stack=_stack(context, errors)),
            *context.wait_labels(),
        ],
        details=[
            first.continuation and not why and f"its next lines are `{reasons.shortened(first.continuation)}`",
            cause and cause.message != why and f"it was raised while handling {reasons.headline(cause)}",
            *(f"another dies of {reasons.headline(each)}" for each in _different(errors[1:], printed)),
            f"it is printed {count} times, with no rank" if count > 1 and not ranks else "",
            "" if blame else "the exception was caught and printed, and is the last before the job's end",
            _followers(context, ranks),
            on_one_host(context, errors) if everywhere or not ranks else "",
            _misleading_root(context, ranks),
            "every rank may fail in the same way" if everywhere else "",
        ],
    )


def _followers(context: LogContext, ranks: set[int]) -> str:
    """Those that time out are shown with their calls."""
    lost = set(ranks_in(context.messages(MessageKind.PEER_LOST, MessageKind.REMOTE_ERROR))) - ranks
    return f"{doing(lost, 'fails')} only for the loss of a peer" if lost and ranks else ""


def on_one_host(context: LogContext, errors: Sequence[LogEvent]) -> str:
    """A detail for an error that names no culprit, if only one node of several shows it."""
    ends = [event for event in context.events_of(WorkerEnded) if event.host]
    by_rank = all(error.rank is not None for error in errors)
    hosts = {event.rank if by_rank else event.task: event.host for event in ends}
    writers = {error.rank if by_rank else error.task for error in errors}
    own = {hosts.get(writer) for writer in writers}
    if None in writers or None in own or len(own) != 1 or len(set(hosts.values())) < 2:
        return ""
    tasks = "" if by_rank else f" (task {spans(task or 0 for task in writers)})"
    return f"only {own.pop()}{tasks} shows this error, so compare that node with the others"


def _different(errors: list[PrintedException], first: PrintedException) -> list[PrintedException]:
    others = {own_errors.gist(error): error for error in errors if own_errors.gist(error) != own_errors.gist(first)}
    return [error for error in others.values() if reasons.headline(error) != reasons.headline(first)][:2]


def _may_be_everywhere(context: LogContext, ranks: set[int], error: PrintedException) -> bool:
    """With nobody left waiting, the other ranks may have been stopped on their way to the same line, or be hidden."""
    if context.symptoms or not ranks:
        return False
    shown = context.prefixed_ranks
    failed = {event.rank for event in context.events_of(WorkerEnded) if event.code == 1} - {None}
    are_many = len(ranks) > 1 and 2 * len(ranks) >= (context.size or len(context.ranks))
    is_filtered = bool(failed - shown - ranks) and bool(ranks & shown)  # as by torchrun's `--local-ranks-filter`
    is_one_ranks_log = shown == context.ranks == ranks and not context.events_of(WorkerEnded)
    is_of_code = not exceptions.is_of_its_gpu(error.message)
    return are_many or is_filtered or error.type.endswith(_OF_SHARED_CODE) or (is_one_ranks_log and is_of_code)


def _stack(context: LogContext, errors: list[PrintedException]) -> Stack | None:
    """Tracebacks that were printed into each other still give the stack, if every worker raised the same."""
    first = errors[0]
    whole = next(
        (error.stack for error in errors if error.stack and own_errors.gist(error) == own_errors.gist(first)), None
    )
    mixed = [
        error
        for error in context.events_of(PrintedException)
        if error.mixed_stack and not exceptions.is_of_a_child(error.type)
    ]
    alike = all(own_errors.gist(error) == own_errors.gist(first) for error in mixed)
    return whole or (
        first.mixed_stack if alike and own_errors.copies(context, first) > 1 and not context.symptoms else None
    )


def _killed(context: LogContext, deaths: list[WorkerEnded]) -> Finding:
    first = deaths[0]
    ranks = {event.rank for event in deaths if event.rank is not None and event.signal == first.signal}
    memory: list[LogEvent] = [*context.messages(MessageKind.HOST_OUT_OF_MEMORY)]
    together = _killed_with(context, first)
    worker = "a worker" if first.local_rank is None else f"local rank {first.local_rank}"
    worker += f" on {first.host}" if first.host else ""
    return context.finding(
        Kind.RANK_CRASHED,
        f"{doing(ranks | together, 'dies') if ranks else f'{worker} dies'} of {first.signal}"
        + (": its host ran out of memory" if memory else ""),
        advice.HOST_MEMORY if memory else advice.for_signal(first.signal),
        on=[first, *memory[:1]],
        proven=bool(ranks),
        culprits=() if together - ranks else ranks,
        calls=context.wait_labels(),
        details=["" if ranks else f"{first.launcher} does not say which global rank it was"],
    )


def _killed_with(context: LogContext, first: WorkerEnded) -> set[int]:
    """The ranks that die of SIGKILL so soon after the launcher's SIGTERM that someone else must have sent it."""
    asked = [each.clock_s for each in context.events_of(WorkerSignalled) if each.clock_s is not None]
    if first.signal != "SIGKILL" or not asked:
        return set()
    until_s = min(asked) + _GRACE_S
    killed = (
        each for each in context.events_of(WorkerEnded) if each.signal == "SIGKILL" and each.launcher == "torchrun"
    )
    return set(ranks_in(each for each in killed if each.clock_s and each.clock_s < until_s))


def _misleading_root(context: LogContext, ranks: set[int]) -> str:
    roots = {event.rank for event in context.events_of(WorkerEnded) if event.first and event.rank is not None} - ranks
    return "the launcher's `Root Cause` is only the first process that it saw die" if roots and ranks else ""
