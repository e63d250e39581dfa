"""For each place where ranks must meet, such as a collective: who has come, who is on the way and who has not
called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from hangdoctor.analysis.knowledge import rule
from hangdoctor.analysis.knowledge.backends import BackendRules
from hangdoctor.analysis.knowledge.rule import WaitRule
from hangdoctor.analysis.matching import completion, signatures
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS, PeerQueue
from hangdoctor.analysis.matching.replay import Replay, on_pair_communicator
from hangdoctor.analysis.matching.worlds import Call, Group, Process, World
from hangdoctor.analysis.waits.solver import Absent, WaitStep
from hangdoctor.model.ops import RECV, SEND, numel

Has = Callable[[int], bool | None]  # whether a rank has been there; None if that cannot be told
Position = tuple[object, int]  # what pairs calls in order, and a call's place in that
NOBODY = Absent(None)


def graded(what: WaitRule, rules: BackendRules) -> WaitRule:
    """The rule, marked as inferred if all of that backend's rules are."""
    return replace(what, inferred=True) if rules.inferred and not what.inferred else what


class SyncPoints:
    """Steps first announce where they arrive. `close` then fills in what each sync point needs."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.unread: set[Process] = set()  # those that a prediction has not read to their end
        self.read_up_to: dict[Process, int] = {}
        self.splits_passed: dict[tuple[World | None, int], int] = {}  # by rank, for splits that have no step
        self._arrivals: dict[object, dict[int, WaitStep]] = defaultdict(dict)
        self._calls: dict[tuple[object, int], WaitStep] = {}  # the arrivals of calls, with their ranks
        self._reached: dict[tuple[object, int], int] = {}  # by queue and rank: the position of the newest of those
        self._steps: dict[object, WaitStep] = {}
        self._fills: dict[WaitStep, Callable[[], None]] = {}

    def arrive(self, key: object, rank: int, step: WaitStep) -> None:
        self._arrivals[key].setdefault(rank, step)

    def arrive_for(self, call: Call, step: WaitStep) -> None:
        key, rank = self.key(call), call.rank
        self._calls.setdefault((key, rank), step)
        self._reached[key[0], rank] = max(key[1], self._reached.get((key[0], rank), 0))

    def require(
        self,
        key: object,
        world: World,
        ranks: Iterable[int],
        has: Has,
        why: Callable[[int], WaitRule],
        call: Call | None = None,
    ) -> WaitStep:
        """A step that is taken once those ranks have arrived at the key, for that call if it is one."""
        sync_point = WaitStep()

        def fill() -> None:
            needs = sync_point.needs = [need for need in sync_point.needs if need[0] is NOBODY]
            for rank in ranks:
                if arrival := self._arrivals[key].get(rank) if call is None else self._calls.get((key, rank)):
                    needs.append((arrival, why(rank)))
                elif not (been := has(rank)):
                    never_comes = call is not None and call.rules.queued and _will_never_call(call.group, rank)
                    needs.append((Absent(rank, world.process(rank), been is not None, never_comes), why(rank)))
                elif world.process(rank) in self.unread and not (call and self._has_passed(call, rank)):
                    needs.append((Absent(rank, world.process(rank), certain=False, unread=True), why(rank)))

        self._fills[sync_point] = fill
        return sync_point

    def _has_passed(self, call: Call, rank: int) -> bool:
        queue, position = self.key(call)
        return self._reached.get((queue, rank), 0) >= position

    def cached(self, name: object, make: Callable[[], WaitStep]) -> WaitStep:
        """One step for all who need the same, which keeps the graph linear in the ranks."""
        if name not in self._steps:
            self._steps[name] = make()
        return self._steps[name]

    def require_cached(self, key: object, world: World, ranks: Sequence[int], has: Has, why: WaitRule) -> WaitStep:
        """As `require`, where all who wait at the key for those ranks need the same."""
        return self.cached((key, tuple(ranks[:2])), lambda: self.require(key, world, ranks, has, lambda _: why))

    def close(self) -> list[WaitStep]:
        """A prediction does this again whenever it has read more."""
        for fill in self._fills.values():
            fill()
        return list(self._fills)

    def forget_taken(self) -> None:
        self._calls = {key: step for key, step in self._calls.items() if not step.taken}
        self._steps = {name: step for name, step in self._steps.items() if not step.taken}
        self._fills = {step: fill for step, fill in self._fills.items() if not step.taken}

    def key(self, call: Call) -> Position:
        if call.sequence >= 0:
            return call.sequence, call.index
        on_pair = on_pair_communicator(call.rules, call.batched)
        fifo = call.signature.tag if call.rules.tags else on_pair
        return ((self._peer_queue(call), fifo), call.fifo_index) if call.fifo_index else (call.process, call.id)

    def for_call(self, call: Call, *, least: bool = False) -> WaitStep | None:
        """What a call needs of other ranks in order to complete. With `least`, only what it needs in every case."""
        if call.sequence >= 0:
            return self._collective(call, self.replay.sequences[call.sequence], least)
        if least and call.signature.op == SEND:
            return None
        if not call.signature.is_p2p or call.group.memberships[call.rank] is not call.membership:
            return None
        if (call.process, call.id) in self.replay.any_source:
            return self._any_source(call)
        return None if call.peer is None else self._message(call, call.peer)

    def _collective(self, call: Call, sequence: CollectiveSequence, least: bool) -> WaitStep | None:
        signature, rules, group = call.signature, call.rules, call.group
        position = call.index
        empty = signature.inputs is not None and not numel(signature.inputs) and not numel(signature.outputs)
        if rules.queued and empty and not signature.op.endswith("barrier") and signature.op != "all_to_all":
            return None  # NCCL drops a collective of no elements
        certain = rules.needs(
            signature.op, call.membership.group_rank, signature.root, len(group.members), numel(signature.inputs)
        )
        sources = None if certain is None else frozenset(group.members[member] for member in certain)

        others = rule.BUFFERED_COLLECTIVE if rules.queued else rule.ANY_MEMBER

        def why(rank: int) -> WaitRule:
            if sources is None:
                return graded(rule.COLLECTIVE, rules)
            return graded(rule.ROOT if rank in sources else others, rules)

        def make() -> WaitStep:
            # A rank that is seen to wait may be held up by any member, whatever the least that it needs.
            only_sources = sources is not None and (least or (self.replay.predicting and not rules.queued))
            ranks = sorted(sources or ()) if only_sources else group.members
            sync_point = self.require(
                self.key(call), group.world, ranks, lambda r: reached(sequence, r, position), why, call
            )
            if not least and sequence.mismatch_positions and position >= min(sequence.mismatch_positions.values()):
                calls = sequence.calls(position)
                term = signatures.differing_term(calls)
                if term and not rules.queued and term in ("op", "root") and signatures.never_completes(calls):
                    sync_point.needs.append((NOBODY, rule.MISMATCH))
                elif term and rules.queued and _hangs_on_every_member(calls):
                    sync_point.needs.append((NOBODY, graded(rule.MISMATCH, rules)))
                elif term and (rules.queued or not self.replay.predicting):
                    sync_point.needs.append((NOBODY, rule.UNDEFINED))
            return sync_point

        return self.cached((self.key(call), sources, least), make)

    def _message(self, call: Call, peer: int) -> WaitStep:
        sends, rules, queue = call.signature.op == SEND, call.rules, self._peer_queue(call)
        why = graded((rule.BUFFERED_SEND if rules.queued else rule.SEND) if sends else rule.RECEIVE, rules)

        def has(_: int) -> bool | None:
            if (call.process, call.id) not in self.unpaired or (sends and self._listening(call)):
                return True
            return False if _knows_peer_queue(queue, RECEIVES if sends else SENDS, call) else None

        ranks = [peer] if peer != call.rank else []
        sync_point = self.require(self.key(call), call.group.world, ranks, has, lambda _: why, call)
        if _gets_another_size(call, queue):
            sync_point.needs.append((NOBODY, rule.MISMATCH))
        return sync_point

    def _any_source(self, call: Call) -> WaitStep:
        others = [rank for rank in call.group.members if rank != call.rank]
        coming = any(
            sent.group is call.group and sent.peer == call.rank and sent.signature.tag == call.signature.tag
            for sent in self.unpaired.values()
            if sent.signature.op == SEND
        )

        def has(rank: int) -> bool | None:
            process = call.group.world.process(rank)
            return None if process is None or process.lost_before or call.process.lost_before else False

        ranks = [] if coming else others
        sync_point = self.require(self.key(call), call.group.world, ranks, has, lambda _: rule.RECEIVE)
        sync_point.any_of = True
        return sync_point

    def _listening(self, send: Call) -> bool:
        return any(
            other.group is send.group and other.rank == send.peer and other.signature.tag == send.signature.tag
            for other in self.replay.any_source.values()
        )

    def _peer_queue(self, call: Call) -> PeerQueue:
        assert call.peer is not None
        return self.replay.peer_queue(call.membership, call.signature, call.peer)

    @cached_property
    def unpaired(self) -> dict[tuple[Process, int], Call]:
        return {
            (process, call_id): call
            for queue in list(self.replay.peer_queues.values())
            for side in (SENDS, RECEIVES)
            if (process := queue.process(side))
            for call_id, _ in zip(queue.unpaired(side), range(4096), strict=False)
            if (call := process.call(call_id))
        }


def _hangs_on_every_member(calls: list[Call]) -> bool:
    """In a rehearsal it is known to hang on those that wait in it, even if another's part has gone into a buffer."""
    everyone = len(calls) == len(calls[0].group.members)
    pending = (any if calls[0].process.is_rehearsed else all)(map(completion.is_pending, calls))
    return everyone and pending and signatures.differ_on_the_wire(calls)


def _gets_another_size(call: Call, queue: PeerQueue) -> bool:
    """Whether it is a pending receive that does not fit its send. Only of a rehearsal is it known that this hangs."""
    sends = (sent for sent, received in queue.disagreements.values() if received.id == call.id)
    is_waiting = call.process.is_rehearsed and call.signature.op == RECV and completion.is_pending(call)
    return is_waiting and any(signatures.bits_of(sent) != signatures.bits_of(call) for sent in sends)


def _will_never_call(group: Group, rank: int) -> bool:
    """A rank that has destroyed the group and goes on with other work does not count: it may be saving the model."""
    membership = group.memberships.get(rank)
    if membership is None or membership.process.crash is not None or membership.process.failed_waits:
        return False
    if (exiting := membership.process.exiting) is not None:
        return membership.process.gone and not exiting.code  # until then an `atexit` handler may make the call
    closing = (each for each in (membership, membership.world_membership) if each and each.closing)
    return any(not each.closed and not each.closed_in_error for each in closing)


def reached(sequence: CollectiveSequence, rank: int, position: int) -> bool | None:
    """Whether the rank has made its call at that position. None where a lost part of its log may hold it."""
    if sequence.reached.get(rank, 0) >= position:
        return True
    process = sequence.group.world.process(rank)
    if process is None:
        return None
    if not process.lost_before or sequence.reached_at.get(rank, 0) >= process.lost_before:
        return False
    count = _own_count(process, sequence.group, sequence.device_type, None, None)
    return None if count is None else count >= position


def _knows_peer_queue(queue: PeerQueue, side: int, call: Call) -> bool:
    """Whether that side of the queue can have no message that we have not seen."""
    process = queue.process(side)
    if process is None or not process.observes("p2p"):
        return False
    if not process.lost_before or queue.reached_at[side] >= process.lost_before:
        return True
    op, peer = SEND if side == SENDS else RECV, call.membership.group_rank
    return _own_count(process, queue.group, call.signature.sequence, op, peer) == queue.reached[side]


def _own_count(process: Process, group: Group, device_type: str | None, op: str | None, peer: int | None) -> int | None:
    """After a loss in its log, only the counts in its last sample tell how far it is on a sequence unused since."""
    sample, membership = process.sample, group.memberships.get(group.world.ranks[process])
    if sample is None or sample.positions is None or membership is None or membership.closing:
        return None
    wanted = (membership.opening.group, device_type, op, peer)
    return next((position[4] for position in sample.positions if position[:4] == wanted), 0)
