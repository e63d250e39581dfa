"""Takes evidence batch by batch, pairs the calls, and forgets those that agree.

How the evidence is cut into batches does not change what is concluded from it, and the cost is linear in the calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.knowledge.backends import BackendRules
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.history import MESSAGE, UNPAIRED, State
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS, PeerQueue, Route, pair_runs
from hangdoctor.analysis.matching.packed_recording import PackedRecording
from hangdoctor.analysis.matching.process import MOST_KEPT
from hangdoctor.analysis.matching.registry import WorldRegistry
from hangdoctor.analysis.matching.worlds import Call, Group, Membership, Process
from hangdoctor.model import creations, facts
from hangdoctor.model.diagnosis import Gap, Job
from hangdoctor.model.evidence import CallFlag, Evidence, Mark, Table, Track
from hangdoctor.model.ops import SEND, Signature
from hangdoctor.settings import Judging


def on_pair_communicator(rules: BackendRules, batched: bool) -> bool:
    return rules.pair_communicators and not batched


class Replay:
    """The state of the whole job, as far as its logs have been read. Live and post-mortem analysis both use it."""

    def __init__(self, judging: Judging | None = None, *, predicting: bool = False, pairs: bool = True) -> None:
        judging = judging or Judging()
        self.judging, self.predicting = judging, predicting
        self.pairs = pairs  # without, each rank is followed, and nothing can be diagnosed
        self.registry = WorldRegistry(judging if predicting else Judging())
        self.processes: dict[str, Process] = {}
        self.sequences: list[CollectiveSequence] = []
        self.peer_queues: dict[tuple[Group, str | None, int, int], PeerQueue] = {}
        self.any_source: dict[tuple[Process, int], Call] = {}  # receives whose sender is not known yet
        self.dropped: dict[tuple[Process, object], Call] = {}  # the first dropped handle of each place
        self.sources: dict[str, str] = {}
        self.gaps: list[Gap] = []
        self.unreadable = False  # some log was passed over as a whole
        self.job: Job | None = None
        self.mismatches = 0  # rises whenever calls may have disagreed
        self.completions = 0  # rises whenever something has completed, or queued calls have paired off
        self.progress = 0  # rises whenever communication may have moved
        self.recording = PackedRecording() if judging.as_nccl and not predicting else None
        self._sequences: dict[tuple[Group, str | None], CollectiveSequence] = {}

    def advance(self, evidence: Evidence) -> None:
        if self.recording is not None:
            self.recording.add(evidence)
        for fact in evidence.facts:
            self._take_fact(fact)
        for track in evidence.tracks:
            self._take_track(self._process(track.process), track)
        self.gaps += [gap for gap in evidence.gaps if gap not in self.gaps]
        self.unreadable |= evidence.unreadable
        self.job = evidence.job or self.job

    def prediction(self, judging: Judging) -> Replay:
        """All calls, paired by NCCL's rules as if none had run yet."""
        assert self.recording is not None
        replay = Replay(judging, predicting=True)
        for evidence in self.recording.evidence():
            replay.advance(evidence)
        return replay

    def sequence(self, group: Group, device_type: str | None) -> CollectiveSequence:
        if (group, device_type) not in self._sequences:
            self._sequences[group, device_type] = CollectiveSequence(len(self.sequences), group, device_type)
            self.sequences.append(self._sequences[group, device_type])
        return self._sequences[group, device_type]

    def peer_queue(self, membership: Membership, signature: Signature, peer: int) -> PeerQueue:
        assert membership.group is not None
        ends = (membership.rank, peer) if signature.op == SEND else (peer, membership.rank)
        key = (membership.group, signature.sequence, *ends)
        return self.peer_queues.get(key) or self.peer_queues.setdefault(key, PeerQueue(membership.group, ends))

    def inherited_from(self, parents: Iterable[Process]) -> Iterator[tuple[Membership, Membership]]:
        """Each Gloo group of theirs that a forked process has used: the parent's membership, and the child's."""
        by_name = {process.name: process for process in parents}
        for copy in (each for world in self.registry.worlds if world.is_inherited for each in world.memberships):
            name, number = copy.opening.inherited or ("", 0)
            if name in by_name and (original := by_name[name].memberships.get(number)):
                yield original, copy

    def _process(self, name: str) -> Process:
        return self.processes.get(name) or self.processes.setdefault(name, Process(name, keeps_all=self.predicting))

    def _moved(self, seen: bool) -> None:
        self.progress, self.completions = self.progress + seen, self.completions + seen

    def _take_fact(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.SourceText):
            self.sources.setdefault(fact.file, fact.text)
            return
        if self.predicting and isinstance(fact, facts.NonMemberCreations):  # any of them may be where a rank would wait
            for each in creations.unfolded(fact):
                self._take_fact(each)
            return
        process = self._process(fact.process)
        if isinstance(fact, (facts.CompletionStatus, facts.Counters)):
            self._moved(process.completions.take(fact))
        elif isinstance(fact, (facts.GroupOpening, facts.GroupOpened, facts.NonMemberCreations, facts.GroupClosed)):
            self.progress += 1
        process.take_fact(fact)
        self.registry.take(process, fact)

    def _take_track(self, process: Process, track: Track) -> None:
        kinds = track.marks["kind"].copy()
        for call in track.marks["call"][kinds == Mark.REJECTED.value].tolist():
            self._withdraw(process.call(call))
        rows = process.take_track(track)
        process.history.take_times(track)
        self.completions += int(np.count_nonzero(kinds == Mark.WAITED.value))
        self._moved(bool((kinds == Mark.SYNCHRONIZED.value).any()))
        self._pair(process, track, rows)
        for call in track.marks["call"][kinds == Mark.DROPPED.value].tolist():
            self._drop(process, call)
        if process.history.overfull and not self.predicting:
            process.history.trim(self._pinned(process))

    def _pair(self, process: Process, track: Track, rows: slice) -> None:
        history, calls = process.history, track.calls
        memberships = [_membership(process, site.signature) for site in track.sites]
        sites = list(zip(memberships, (site.signature for site in track.sites), strict=True))
        sequences = np.array([self._sequence_of(*site) for site in sites], np.int32)
        history["sequence"][rows] = of_call = sequences[calls["site"]]
        process.captures |= bool((calls["flags"] & CallFlag.CAPTURED.value).any())
        accepted = history["state"][rows] & State.REJECTED.value == 0
        queued = np.array([bool(each and each.rules(signature.device_type).queued) for each, signature in sites], bool)
        if len(ids := calls["id"][queued[calls["site"]]]):
            process.completions.newest_queued = int(ids[-1])
        self.progress += len(ids) < len(calls)
        if self.pairs:
            messages = np.flatnonzero(accepted & (of_call == MESSAGE))
            self._pair_collectives(track, memberships, np.where(accepted, of_call, UNPAIRED))
            self._pair_messages(process, track, memberships, messages, rows.start)

    def _sequence_of(self, membership: Membership | None, signature: Signature) -> int:
        if membership is None or membership.group is None:
            return UNPAIRED
        return MESSAGE if signature.is_p2p else self.sequence(membership.group, signature.sequence).number

    def _pair_collectives(self, track: Track, memberships: list[Membership | None], sequences: Table) -> None:
        values = np.zeros((len(memberships), 3), np.int64)
        by_sequence: dict[int, Membership] = {}
        for number, (membership, site) in enumerate(zip(memberships, track.sites, strict=True)):
            signature = site.signature
            if membership is not None and membership.group is not None and not signature.is_p2p:
                size = len(membership.group.members)
                key = agreement.key(agreement.terms(signature, size))
                balance = agreement.balance(signature, membership.group_rank, size)
                values[number] = key, balance, hash((signature.op, signature.reduce_op, site.stack))
                by_sequence[self.sequence(membership.group, signature.sequence).number] = membership
                membership.process.used_communicators.add((membership.group, signature.sequence))
        for number, membership in by_sequence.items():
            calls = track.calls.compress(sequences == number)
            if len(calls):
                keys, balances, kinds = values[calls["site"]].T
                sequence = self.sequences[number]
                # A host whose calls no peer answers makes no progress.
                if membership.rules(sequence.device_type).queued:
                    self._moved(not sequence.lags(int(calls["index"][0]), apart_from=membership.rank))
                self.mismatches += sequence.add(membership.rank, calls["id"], calls["index"], keys, balances, kinds)

    def _pair_messages(
        self, process: Process, track: Track, memberships: list[Membership | None], rows: Table, base: int
    ) -> None:
        if not len(rows) and not self.any_source:
            return
        calls = track.calls.take(rows)
        codes = calls["site"] * 2 + (calls["flags"] & CallFlag.BATCHED.value)
        routes: dict[int, Route] = {}
        for code in dict.fromkeys(codes.tolist()):
            membership = memberships[code // 2]
            assert membership is not None
            routes[code] = self._route(membership, track.sites[code // 2].signature, bool(code % 2))
        fifo_indexes = process.history["fifo_index"][base:]
        if not self.any_source and all(route.peer_queue is not None for route in routes.values()):
            rest, mismatches = pair_runs(routes, codes, calls, fifo_indexes, rows)
            self.mismatches += mismatches
            if not rest.any():
                return
            rows, calls, codes = rows[rest], calls[rest], codes[rest]
        answers = track.marks.compress((track.marks["value"] > 0) & (track.marks["kind"] == Mark.WAITED.value))
        senders = answers[["id", "call", "value"]].tolist()[::-1]
        for row, code, (call, index) in zip(
            rows.tolist(), codes.tolist(), calls[["id", "index"]].tolist(), strict=True
        ):
            while senders and senders[-1][0] < call:
                self._resolve(process, *senders.pop()[1:])
            queue, side, fifo, terms, counted = routes[code]
            if queue is not None:
                self.mismatches += queue.add(side, fifo, (index, call, terms))
                if counted:
                    fifo_indexes[row] = queue.fifo_index(side, fifo, index)
            elif track.sites[code // 2].signature.peer is None and (open_call := process.call(call)):
                self.any_source[process, call] = open_call
        for _, call, sender in reversed(senders):
            self._resolve(process, call, sender)

    def _route(self, membership: Membership, signature: Signature, batched: bool) -> Route:
        assert membership.group is not None
        rules, peer = membership.rules(signature.device_type), membership.group.global_rank(signature.peer)
        queue = None if peer is None else self.peer_queue(membership, signature, peer)
        on_pair = on_pair_communicator(rules, batched)
        if queue is not None:
            communicator = (membership.group, signature.sequence, *(sorted(queue.ends) if on_pair else ()))
            membership.process.used_communicators.update({communicator, (*communicator, queue.ends)})
        side, fifo = SENDS if signature.op == SEND else RECEIVES, signature.tag if rules.tags else on_pair
        self._moved(rules.queued and (queue is None or queue.would_pair(side)))
        terms = hash(agreement.terms(signature, 0)), signature.tag
        return Route(queue, side, fifo, terms, self.predicting or not rules.tags)

    def _resolve(self, process: Process, call_id: int, sender: int) -> None:
        """A receive from any source pairs once its wait has said who sent."""
        if call := self.any_source.pop((process, call_id), None):
            route = self._route(call.membership, replace(call.signature, peer=sender - 1), call.batched)
            if route.peer_queue is not None:
                self.mismatches += route.peer_queue.add(route.side, route.fifo, (0, call_id, route.terms))

    def _withdraw(self, call: Call | None) -> None:
        """Only for a call that was paired before its rejection was known."""
        if call is None or self.any_source.pop((call.process, call.id), None) is not None:
            return
        if call.sequence >= 0:
            self.sequences[call.sequence].withdraw(call.rank, call.index)
        elif call.peer is not None:
            side = SENDS if call.signature.op == SEND else RECEIVES
            self.peer_queue(call.membership, call.signature, call.peer).withdraw(side, call.id, call.index)

    def _drop(self, process: Process, call_id: int) -> None:
        row = process.history.row(call_id)
        if row is not None and len(self.dropped) < MOST_KEPT * len(self.processes):
            key = process, process.history["site"][row].stack
            if key not in self.dropped and (call := process.call_at(row)):
                self.dropped[key] = call

    def _pinned(self, process: Process) -> Iterator[int]:
        yield from (wait.call for wait in (*process.waits.values(), *process.failed_waits))
        yield from (call for fact in process.unordered for call in (fact.call, fact.earlier_call))
        yield from process.polls
        yield from (call for stops in process.streams.newest_stops.values() for call in stops)
        for queue in self.peer_queues.values():
            for side in (SENDS, RECEIVES):
                if queue.process(side) is process:
                    yield from (call for call, _ in zip(queue.unpaired(side), range(MOST_KEPT), strict=False))
        for sequence in self.sequences:
            if process in sequence.group.world.ranks:
                rows = process.history.on(sequence.number)
                positions = [*sequence.mismatch_positions.values(), sequence.reached_by_all + 1]
                wanted = np.isin(process.history["index"][rows], positions)
                yield from process.history["id"][rows[wanted]].tolist()


def _membership(process: Process, signature: Signature) -> Membership | None:
    """None where the group is not known, or another process claimed this rank first."""
    own = process.memberships.get(signature.group)
    return own if own and own.group and own.group.memberships[own.rank] is own else None
