"""Sends and receives in the COLL lines do not pair up, or both sides send first."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from hangdoctor.analysis.knowledge.advice import PAIR_MESSAGES, SAME_SIZES, TAKE_TURNS
from hangdoctor.analysis.logs.communicators import joined, lines_lost
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.model.diagnosis import Citation, Finding, Kind, Label
from hangdoctor.model.log_events import Communicator, NcclCall
from hangdoctor.model.ops import RECV, SEND
from hangdoctor.model.ranks import named

Message = tuple[Communicator, NcclCall, int]  # with its line


def find(context: LogContext) -> Iterator[Finding]:
    if lines_lost(context):
        return
    for members in joined(context):
        whole = all(comm.group_rank is not None and comm.messages.total == len(comm.messages.calls) for comm in members)
        if whole and len(members) == members[0].size and any(comm.messages.total for comm in members):
            if finding := _sizes(context, members) or _stuck(context, members):
                yield finding
                return


def _messages(comm: Communicator) -> list[Message]:
    return [(comm, call, line) for call, line in zip(comm.messages.calls, comm.messages.lines, strict=True)]


def _label(message: Message) -> Label:
    comm, call, _ = message
    peer = f"{'to' if call.op == SEND else 'from'} group rank {call.root}"
    return Label(ranks_in([comm]), f"{call.op} {call.dtype}[{call.count}] {peer}", call.op)


def _cited(messages: list[Message]) -> list[Citation]:
    return [Citation(message[0].file, message[2], _label(message).text) for message in messages]


def _pairs(members: list[Communicator]) -> Iterator[tuple[Message | None, Message | None]]:
    queues: dict[tuple[int | None, int | None], tuple[list[Message], list[Message]]] = {}
    for message in (message for comm in members for message in _messages(comm)):
        comm, call, _ = message
        way = (comm.group_rank, call.root) if call.op == SEND else (call.root, comm.group_rank)
        queues.setdefault(way, ([], []))[call.op == RECV].append(message)
    for sends, receives in queues.values():
        yield from zip_longest(sends, receives)


def _sizes(context: LogContext, members: list[Communicator]) -> Finding | None:
    for send, receive in _pairs(members):
        if send and receive and (send[1].count, send[1].dtype) != (receive[1].count, receive[1].dtype):
            message = f"a `send` of {named(ranks_in([send[0]]))} and its `recv` disagree on size or dtype"
            labels = [_label(send), _label(receive)]
            return context.finding(
                Kind.ARGUMENT_MISMATCH, message, SAME_SIZES, on=_cited([send, receive]), calls=labels
            )
    return None


def _stuck(context: LogContext, members: list[Communicator]) -> Finding | None:
    """A small send finishes without its receive, so this takes a timeout in one, and a log without fused calls."""
    waits = {wait.event.rank: wait.op for wait in context.timed_out_calls if wait.op in (SEND, RECV)}
    if not waits or any(len(set(comm.messages.op_counts)) < len(comm.messages.op_counts) for comm in members):
        return None
    heads = _blocked(members)
    if not heads or any(waits.get(comm.rank) not in (None, call.op) for comm, call, _ in heads.values()):
        return None
    labels = [_label(head) for head in heads.values()]
    first = next(iter(heads.values()))
    ranks = named(ranks_in([comm for comm, _, _ in heads.values()]))
    if all(call.root in heads for _, call, _ in heads.values()):
        kind, message, help = Kind.WAIT_CYCLE, f"{ranks} wait for each other, first in `{first[1].op}`", TAKE_TURNS
    else:
        kind, help = Kind.UNMATCHED_P2P, PAIR_MESSAGES
        message = f"no call of the peer matches the `{first[1].op}` of {ranks}"
    return context.finding(
        kind, message, help, on=[*_cited(list(heads.values())[:3]), *context.symptoms[:1]], calls=labels
    )


def _blocked(members: list[Communicator]) -> dict[int | None, Message]:
    """Each rank's first message that cannot pass when no send is buffered."""
    queues = {comm.group_rank: _messages(comm)[::-1] for comm in members}
    awake = list(queues)
    while awake:
        rank = awake.pop()
        call = queues[rank][-1][1] if queues[rank] else None
        theirs = queues.get(call.root) if call and call.root != rank else None
        if call and theirs and theirs[-1][1].root == rank and theirs[-1][1].op != call.op:
            queues[rank].pop()
            theirs.pop()
            awake += [rank, call.root]
    return {rank: queue[-1] for rank, queue in queues.items() if queue}
