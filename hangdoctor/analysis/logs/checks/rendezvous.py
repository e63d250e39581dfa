"""A world, a group or a communicator never comes together. A wait that ends is harmless."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hangdoctor.analysis.knowledge.advice import SAME_GROUPS, WHERE_IT_IS
from hangdoctor.analysis.knowledge.stack_patterns import call_in
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.analysis.logs.own_errors import follows_failed_start
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import KnownMessage, LogEvent, MessageKind, PrintedException, TextRead, WorkerSignalled
from hangdoctor.model.ranks import doing, named

_START_ALL = "check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size"
_ENDLESS = 5  # times that a wait is logged before the log ends
_LAST_LINES = 10
_AGENT = "elastic/agent/server/api.py"
_TIMED_OUT = re.compile(r"Timeout|[Tt]imed out")
_START_FAILED = re.compile(rf"{_TIMED_OUT.pattern}|already in use|Connection refused")


def find(context: LogContext) -> Iterator[Finding]:
    if context.timed_out_calls:
        return  # the world had come together
    for check in (_port, _address, _barrier, _count, _communicator, _other):
        if (finding := check(context)) and not _follows_a_stop(context, finding):
            yield finding
            return


def _follows_a_stop(context: LogContext, finding: Finding) -> bool:
    """A signal from outside breaks off every wait, with the words of a timeout."""
    stops = context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED)
    signs = [*stops, *context.events_of(WorkerSignalled)] if stops else []
    return all(
        any(sign.file == cited.file and (sign.line or 0) < (cited.line or 0) for sign in signs)
        for cited in finding.citations
    )


def _finding(
    context: LogContext, message: str, help: str, on: Sequence[LogEvent], kind: Kind = Kind.RENDEZVOUS, detail: str = ""
) -> Finding:
    ranks = ranks_in(on)
    stack = next((each.stack for each in on if each.stack), None)
    calls = [Label(ranks, call_in(stack) or "waits", stack=stack)] if stack else []
    return context.finding(kind, message, help, on=on, calls=calls, details=[detail])


def _unended(context: LogContext, messages: list[KnownMessage]) -> list[KnownMessage]:
    """The wait, if it is logged again and again until the log or the job ends."""
    if not messages or max(Counter((event.rank, event.values) for event in messages).values()) < _ENDLESS:
        return []
    last = messages[-1]
    ends = [*context.events_of(TextRead), *context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED)]
    passed = any(
        event.file == last.file and (event.line or 0) > (last.line or 0)
        for event in context.messages(MessageKind.STORE_BARRIER_PASSED)
    )
    at_end = any(end.file == last.file and 0 <= (end.line or 0) - (last.line or 0) <= _LAST_LINES for end in ends)
    return [last] if at_end and not passed else []


def _port(context: LogContext) -> Finding | None:
    swallowed = any(follows_failed_start(context, error) for error in context.events_of(PrintedException))
    fatal = [
        each for each in context.messages(MessageKind.PORT_TAKEN) if swallowed or "Error" in each.text or each.stack
    ]
    if not fatal:
        return None
    help = "choose a free MASTER_PORT, or end the earlier job that still holds this one"
    port = next((f"port {each.values[0]}" for each in fatal if each.values[0]), "its port")
    return _finding(context, f"the store cannot listen on {port}: it is in use", help, fatal)


def _address(context: LogContext) -> Finding | None:
    unresolved = context.messages(MessageKind.NAME_UNRESOLVED)
    retried = unresolved or context.messages(MessageKind.CONNECT_RETRIED)
    failed = context.messages(MessageKind.CONNECT_FAILED) or _unended(context, retried)
    raised = any(each.stack or "Error" in each.text for each in failed)
    if not failed or (not raised and _went_on(context, failed[-1])):
        return None
    host, port = failed[0].values
    if names := [each for each in unresolved if each.values[0] == host]:
        help = "make MASTER_ADDR a name that every node resolves (on Kubernetes, through a headless service)"
        return _finding(context, f"the name {host} of the store's host never resolves", help, [names[-1], *failed])
    help = "check that the first node started, that MASTER_ADDR is its address, and that the port is open"
    return _finding(context, f"a rank cannot connect to the store at {host}:{port}", help, failed)


def _went_on(context: LogContext, message: KnownMessage) -> bool:
    reads = context.events_of(TextRead)
    return any(read.file == message.file and (read.line or 0) > (message.line or 0) + 100 for read in reads)


def _barrier(context: LogContext) -> Finding | None:
    waiting = context.messages(MessageKind.STORE_BARRIER_WAITING)
    failed = context.messages(MessageKind.STORE_BARRIER_FAILED) or _unended(context, waiting)
    if not failed:
        return None
    _, key, size, arrived = failed[0].values
    if int(arrived) > int(size):
        help = "give each job its own MASTER_PORT or `--rdzv-id`, and end what is left of earlier attempts"
        return _finding(context, f"{arrived} processes arrive in a world of {size} ranks", help, failed)
    if key in ("0", "1"):
        message = f"only {arrived} of {size} ranks reach `init_process_group`"
        return _finding(context, message, _START_ALL, failed, detail=_unheard([*failed, *waiting], int(size)))
    message = f"only {arrived} of {size} ranks reach group creation {key}"
    return _finding(context, message, SAME_GROUPS, failed, Kind.GROUP_CREATION_MISMATCH)


def _unheard(waits: Sequence[KnownMessage], size: int) -> str:
    """The ranks that do not say that they wait, if most do. Some of them may have come, and lost only their lines."""
    heard = set(ranks_in(waits))
    absent = set(range(size)) - heard if 2 * len(heard) > size else set()
    return f"{doing(absent, 'reports')} no wait, so look there first" if absent else ""


def _count(context: LogContext) -> Finding | None:
    if not (messages := context.messages(MessageKind.JOINED_TOO_FEW)):
        return None
    joined, expected = messages[0].values
    by_launcher = any(each.stack and each.stack.passes("static_tcp_rendezvous.py") for each in messages)
    return _finding(
        context,
        f"only {joined} of {expected} {'nodes' if by_launcher else 'clients'} join the store",
        _START_ALL,
        messages,
    )


def _communicator(context: LogContext) -> Finding | None:
    if not (messages := context.messages(MessageKind.ID_AWAITED)):
        return None
    waiting = set(ranks_in(messages))
    ended = context.messages(MessageKind.STORE_LOST, MessageKind.PEER_LOST)
    timed_out = context.messages(MessageKind.STORE_KEY_AWAITED)
    if ended and not timed_out:
        return None
    in_world = messages[0].values[1] == "0" and any(event.values[0].startswith("/default_pg/0/") for event in timed_out)
    first = named([0]) if in_world else "the communicator's first rank"
    who = doing(waiting, "waits") if waiting else f"group {doing({int(each.values[0]) for each in messages}, 'waits')}"
    message = f"{who} for the NCCL id that {first} publishes at its first call on the group"
    detail = f"{first} never makes that call; it may itself be waiting elsewhere"
    return _finding(context, message, WHERE_IT_IS, messages, Kind.MISSING_CALL, detail)


def _other(context: LogContext) -> Finding | None:
    if messages := context.messages(MessageKind.MESH_FAILED):
        help = "set GLOO_SOCKET_IFNAME to an interface that all nodes reach, and check that no rank died at start-up"
        return _finding(context, "the ranks of a Gloo group cannot connect to each other", help, messages)
    if messages := context.messages(MessageKind.STORE_KEY_AWAITED):
        creating = any(call_in(each.stack) == "new_group" for each in messages)
        message = f"nobody sets the store key `{messages[0].values[0]}` that a rank waits for"
        if creating:
            return _finding(context, message + " in `new_group`", SAME_GROUPS, messages, Kind.GROUP_CREATION_MISMATCH)
        return _finding(context, message, _START_ALL, messages)
    if messages := context.messages(MessageKind.RENDEZVOUS_FAILED):
        return _finding(context, "too few nodes join the launcher's rendezvous", _START_ALL, messages)
    for error in context.events_of(PrintedException):  # old releases say no more than `Socket Timeout`
        if error.stack and error.stack.passes(_AGENT, "_rendezvous") and _TIMED_OUT.search(error.message):
            message = "the launcher times out in its rendezvous with the other nodes, before it starts a worker"
            return context.finding(Kind.RENDEZVOUS, message, _START_ALL, on=[error])
        starting = call_in(error.stack) == "init_process_group" or (error.stack and error.stack.passes("rendezvous.py"))
        if starting and error.outermost is not False and _START_FAILED.search(error.message):
            return _finding(context, f"the job's start fails: {error.message[:120]}", _START_ALL, [error])
    return None
