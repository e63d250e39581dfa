"""Messages are told apart by their tags, on a backend that ignores tags."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import labels
from hangdoctor.analysis.findings.context import Scene
from hangdoctor.model.diagnosis import Certainty, Finding, Kind


def find(scene: Scene) -> Iterator[Finding]:
    for link in scene.replay.links.values():
        if link.group.world in scene.worlds and not link.blind and (swapped := link.swapped()):
            send, receive = swapped[0]
            yield scene.finding(
                Kind.TAG_MISMATCH,
                Certainty.PROVEN,
                link.group.world,
                f"rank {send.rank}'s message with tag {send.signature.tag} lands in rank {receive.rank}'s receive "
                f"for tag {receive.signature.tag}, since {send.rules.name} ignores tags",
                "post the receives in the order of the sends",
                calls=[labels.of_call(call) for pair in swapped[:2] for call in pair],
            )
            return
