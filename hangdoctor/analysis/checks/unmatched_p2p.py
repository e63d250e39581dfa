"""A send or a receive has no partner."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge.advice import PAIR_MESSAGES
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.ops import SEND

SCHEDULE_HELP = "run as many schedule steps on every stage: give all stages equally many batches"


def near_misses(context: CheckContext, call: Call) -> Iterator[Call]:
    """The peer's unanswered messages that would have been this one's partner, but for their tag, group or batch."""
    for other in context.wait_graph.sync_points.unpaired.values():
        if other.signature.op != call.signature.op and other.group.world is call.group.world:
            if other.peer == call.rank and call.peer in (other.rank, None):
                yield other


def finding(context: CheckContext, call: Call, certainty: Certainty) -> Finding:
    miss = next(near_misses(context, call), None)
    if miss is not None:
        send, receive = (call, miss) if call.signature.op == SEND else (miss, call)
        return _near_miss(context, send, receive, certainty)
    world, sends = call.group.world, call.signature.op == SEND
    peers = [call.peer] if call.peer is not None else [rank for rank in call.group.members if rank != call.rank]
    if call.peer is None:
        in_group = (queue for queue in context.replay.peer_queues.values() if queue.group is call.group)
        total = describe.counted(
            sum(queue.reached[SENDS] for queue in in_group if queue.ends[1] == call.rank), "message"
        )
        message = f"rank {call.rank} waits for a message from any rank, and has had all {total} that were sent to it"
    else:
        queue = context.replay.peer_queue(call.membership, call.signature, call.peer)
        answered = queue.reached[RECEIVES if sends else SENDS]
        verb, direction, theirs = ("send", "to", "received") if sends else ("receive", "from", "sent")
        message = f"rank {call.rank} waits to {verb} message {call.index} {direction} rank {call.peer}"
        message += f", which has {theirs} {answered}"
    elsewhere: list[Label] = []
    for rank in peers:
        process = world.process(rank)
        waits = context.wait_graph.by_process.get(process) if process else None
        if waits:
            elsewhere.append(labels.of_subject(waits[0].subject))
        elif process is not None:
            closings = [own.closing.stack for own in process.memberships.values() if own.closing and own.world is world]
            elsewhere.append(Label((rank,), "has finished", stack=closings[-1] if closings else None))
    return context.finding(
        Kind.UNMATCHED_P2P,
        certainty,
        world,
        message,
        SCHEDULE_HELP if call.stack and call.stack.passes("distributed/pipelining/schedules.py") else PAIR_MESSAGES,
        calls=[labels.of_call(call), *elsewhere],
    )


def _near_miss(context: CheckContext, send: Call, receive: Call, certainty: Certainty) -> Finding:
    sender, receiver = f"rank {send.rank} sends", f"rank {receive.rank} receives"
    if send.group is not receive.group:
        kind, advice = Kind.GROUP_MISMATCH, "pass the same `group=` on both sides"
        groups = [describe.group_text(call.group) for call in (send, receive)]
        message = f"{sender} on {groups[0]}, and {receiver} on {groups[1]}"
    elif send.rules.tags:
        kind, advice = Kind.TAG_MISMATCH, "use the same tags, and receive in the order of the sends"
        message = f"{sender} tag {send.signature.tag}, while rank {receive.rank} waits for tag {receive.signature.tag}"
    else:
        kind, advice = Kind.UNMATCHED_P2P, "use `batch_isend_irecv` on both sides or on neither"
        how = ["in a batch" if call.batched else "without a batch" for call in (send, receive)]
        message = f"{sender} {how[0]} and {receiver} {how[1]}, so the two use different communicators and never meet"
    calls = [labels.of_call(call, with_group=kind == Kind.GROUP_MISMATCH) for call in (send, receive)]
    return context.finding(kind, certainty, send.group.world, message, advice, calls=calls)
