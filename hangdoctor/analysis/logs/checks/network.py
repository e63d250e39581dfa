"""NCCL reports that the network failed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import NETWORK
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import TimedOut, Topic

_MEANINGS = {"InfiniBand status 12": " (retries exceeded)", "InfiniBand status 5": " (flushed after another error)"}


def find(hearing: Hearing) -> Iterator[Finding]:
    # Once a rank has timed out and aborted, its peers' connections to it fail as well.
    aborted = {said.file: said.at for said in reversed(hearing.of(TimedOut))}
    remarks = [said for said in hearing.remarks(Topic.LINK_FAILED) if said.at < aborted.get(said.file, said.at + 1)]
    if not remarks:
        return
    peers = [peer for peer, _ in Counter(remark.values[0] for remark in remarks).most_common() if peer]
    what = remarks[0].values[1]
    yield hearing.finding(
        Kind.TRANSPORT,
        f"traffic with {', '.join(peers[:4]) or 'a peer'} fails: {what}{_MEANINGS.get(what, '')}",
        NETWORK
        if what.startswith("InfiniBand")
        else "set NCCL_SOCKET_IFNAME to an interface that all nodes reach, and check firewalls",
        on=remarks,
        calls=hearing.wait_labels(),
        details=["a peer that died looks the same, so read that host's log first"],
    )
