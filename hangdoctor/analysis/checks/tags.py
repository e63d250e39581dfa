"""Messages are told apart by their tags, on a backend that ignores tags."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.model.diagnosis import Certainty, Finding, Kind


def find(context: CheckContext) -> Iterator[Finding]:
    for queue in context.peer_queues:
        if swapped := queue.swapped():
            send, receive = swapped[0]
            yield context.finding(
                Kind.TAG_MISMATCH,
                Certainty.PROVEN,
                queue.group.world,
                f"rank {send.rank}'s message with tag {send.signature.tag} lands in rank {receive.rank}'s receive "
                f"for tag {receive.signature.tag}, since {send.rules.name} ignores tags",
                "post the receives in the order of the sends",
                calls=[labels.of_call(call) for pair in swapped[:2] for call in pair],
            )
            return
