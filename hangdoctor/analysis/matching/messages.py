"""Pairs sends with receives, first in first out, and keeps only what is unpaired or disagrees."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from hangdoctor.analysis.matching.signatures import terms_of
from hangdoctor.analysis.matching.worlds import Call, Group, Process
from hangdoctor.model.evidence import Table

SENDS, RECEIVES = 0, 1
MOST_UNPAIRED = 200_000
MOST_DISAGREEMENTS = 8
Entry = tuple[int, int, int]  # index (0 for a receive from any source), id, `agreement.terms_key`
_terms = itemgetter(2)


@dataclass(eq=False, slots=True)
class PeerQueue:
    """The messages of one group from one rank to another."""

    group: Group
    ends: tuple[int, int]  # global ranks: sender, receiver
    # A FIFO holds what can pair: one per tag, or per communicator where tags are ignored.
    fifos: dict[object, tuple[deque[Entry], deque[Entry]]] = field(default_factory=dict)
    reached: list[int] = field(default_factory=lambda: [0, 0])
    reached_at: list[int] = field(default_factory=lambda: [0, 0])
    first_fifo: object = None
    has_several_fifos: bool = False  # it has had more than one FIFO, or a receive from any source
    gapped: bool = False  # messages were lost from a log
    pairing_abandoned: bool = False  # too many are unpaired, or one was withdrawn after it had paired
    fifo_indexes: dict[tuple[object, int], int] = field(default_factory=dict)
    disagreements: dict[object, tuple[Call, Call]] = field(default_factory=dict)

    @property
    def pairing_unknown(self) -> bool:
        """After a loss, messages pair by their numbers. With several FIFOs those say nothing, so nothing is known."""
        return self.pairing_abandoned or (self.gapped and self.has_several_fifos)

    def add(self, side: int, fifo: object, entry: Entry) -> int:
        """Returns how many new disagreements the message makes."""
        index = entry[0]
        if not self.reached_at[SENDS] and not self.reached_at[RECEIVES]:
            self.first_fifo = fifo
        self.has_several_fifos |= fifo != self.first_fifo or not index
        self.reached_at[side] = entry[1]
        if index:
            self.gapped |= index > self.reached[side] + 1
            self.reached[side] = index
        if self.pairing_unknown:
            self.fifos.clear()
            return 0
        queues = self.fifos.get(fifo) or self.fifos.setdefault(fifo, (deque(), deque()))
        other = queues[1 - side]
        if self.gapped:
            while other and other[0][0] < index:
                other.popleft()
            if other[0][0] > index if other else index <= self.reached[1 - side]:
                return 0  # its partner was lost
        if not other:
            queues[side].append(entry)
            self.pairing_abandoned |= len(queues[side]) > MOST_UNPAIRED or len(self.fifos) > MOST_UNPAIRED
            return 0
        partner = other.popleft()
        if not other and self.has_several_fifos:
            del self.fifos[fifo]
        if partner[2] == entry[2]:
            return 0
        return self._disagree(side, entry, partner)

    def would_pair(self, side: int) -> bool:
        """Whether that side's next message has been answered already, or we cannot see its peer."""
        return self.reached[1 - side] > self.reached[side] or self.has_several_fifos or self.process(1 - side) is None

    def follows(self, side: int, fifo: object, indexes: list[int]) -> bool:
        """Whether messages with those numbers simply carry on in the only FIFO that there has been."""
        in_fifo = fifo == self.first_fifo or self.reached_at == [0, 0]
        start = self.reached[side] + 1
        plain = in_fifo and not (self.has_several_fifos or self.gapped or self.pairing_abandoned)
        return plain and indexes == list(range(start, start + len(indexes)))

    def add_run(self, side: int, fifo: object, entries: list[Entry]) -> int:
        """As `add` for each of them, but many times as fast. Only for messages of which `follows` holds."""
        self.first_fifo, (self.reached[side], self.reached_at[side], _) = fifo, entries[-1]
        queues = self.fifos.get(fifo) or self.fifos.setdefault(fifo, (deque(), deque()))
        other = queues[1 - side]
        if len(other) <= len(entries):
            partners = list(other)
            other.clear()
        else:
            partners = [other.popleft() for _ in entries]
        queues[side].extend(entries[len(partners) :])
        self.pairing_abandoned |= len(queues[side]) > MOST_UNPAIRED
        if not partners or list(map(_terms, partners)) == list(map(_terms, entries[: len(partners)])):
            return 0
        pairs = zip(entries, partners, strict=False)
        return sum(self._disagree(side, entry, partner) for entry, partner in pairs if entry[2] != partner[2])

    def fifo_index(self, side: int, fifo: object, index: int, added: int = 1) -> int:
        """The position in its FIFO of the last message that was just added. Only for backends with few FIFOs."""
        self.fifo_indexes[fifo, side] = self.fifo_indexes.get((fifo, side), 0) + added
        return index if self.gapped else self.fifo_indexes[fifo, side]

    def withdraw(self, side: int, call: int, index: int) -> None:
        if self.reached[side] == index:
            self.reached[side] -= 1
        for fifo, queues in self.fifos.items():
            if queues[side] and queues[side][-1][1] == call:
                queues[side].pop()
                if (fifo, side) in self.fifo_indexes:
                    self.fifo_indexes[fifo, side] -= 1
                return
        self.pairing_abandoned = True
        self.disagreements = {k: pair for k, pair in self.disagreements.items() if pair[side].id != call}

    def swapped(self) -> list[tuple[Call, Call]]:
        """The pairs that tags would have paired otherwise, on a backend that ignores them."""
        crossed = [pair for pair in self.disagreements.values() if pair[0].signature.tag != pair[1].signature.tag]
        sent = {send.signature.tag for send, _ in crossed}
        return crossed if any(receive.signature.tag in sent for _, receive in crossed) else []

    def process(self, side: int) -> Process | None:
        return self.group.world.process(self.ends[side])

    def unpaired(self, side: int) -> Iterator[int]:
        """The ids of that side's calls that nothing has answered."""
        for queues in () if self.pairing_unknown else self.fifos.values():
            yield from (entry[1] for entry in queues[side] if not self.gapped or entry[0] > self.reached[1 - side])

    def _disagree(self, side: int, entry: Entry, partner: Entry) -> int:
        if len(self.disagreements) >= MOST_DISAGREEMENTS:
            return 0
        send, receive = (entry, partner) if side == SENDS else (partner, entry)
        sender, receiver = self.process(SENDS), self.process(RECEIVES)
        sent, received = sender and sender.call(send[1]), receiver and receiver.call(receive[1])
        if not sent or not received:
            return 0
        before, tags = len(self.disagreements), (sent.signature.tag, received.signature.tag)
        kind = sent.stack, received.stack, tags if tags[0] != tags[1] else None, terms_of(sent) == terms_of(received)
        self.disagreements.setdefault(kind, (sent, received))
        return len(self.disagreements) - before


class Route(NamedTuple):
    """Where the messages of one site go."""

    peer_queue: PeerQueue | None  # None while the peer is not known
    side: int
    fifo: object
    counted: bool  # its FIFO indexes are needed


def pair_runs(
    routes: dict[int, Route], codes: Table, entries: Table, fifo_indexes: Table, rows: Table
) -> tuple[Table, int]:
    """Pair the plain runs among one process's messages. Returns a mask of the others, and the new disagreements.

    `entries` has a row for each field of `Entry`.
    """
    by_peer_queue: dict[PeerQueue | None, list[int]] = {}
    for code, route in routes.items():
        by_peer_queue.setdefault(route.peer_queue, []).append(code)
    rest, mismatches = np.ones(len(codes), bool), 0
    for queue, own in by_peer_queue.items():
        _, side, fifo, counted = routes[own[0]]
        if queue is None or any((routes[code].side, routes[code].fifo) != (side, fifo) for code in own):
            continue
        chosen = (codes == own[0] if len(own) == 1 else np.isin(codes, own)).nonzero()[0]
        indexes, ids, keys = entries.take(chosen, axis=1).tolist()
        if queue.follows(side, fifo, indexes):
            mismatches += queue.add_run(side, fifo, list(zip(indexes, ids, keys, strict=True)))
            rest[chosen] = False
            if counted:
                last = queue.fifo_index(side, fifo, indexes[-1], len(chosen))
                fifo_indexes[rows[chosen]] = np.arange(last + 1 - len(chosen), last + 1)
    return rest, mismatches
