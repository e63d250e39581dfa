"""Takes evidence batch by batch, pairs the calls, and forgets those that agree.

How the evidence is cut into batches does not change what is concluded from it, and the cost is linear in the calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.knowledge.backends import BackendRules
from hangdoctor.analysis.matching import call_terms
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.history import MESSAGE, UNPAIRED, State
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS, PeerQueue, Route, pair_runs
from hangdoctor.analysis.matching.packed_recording import PackedRecording
from hangdoctor.analysis.matching.process import MOST_KEPT, MarkKinds
from hangdoctor.analysis.matching.registry import WorldRegistry
from hangdoctor.analysis.matching.worlds import Call, Group, Membership, Process
from hangdoctor.model import creations, facts
from hangdoctor.model.diagnosis import Gap, Job
from hangdoctor.model.evidence import CallFlag, Evidence, Mark, Table, Track
from hangdoctor.model.ops import SEND, Signature
from hangdoctor.settings import Judging

_BATCHED, _CAPTURED = CallFlag.BATCHED.value, CallFlag.CAPTURED.value


class _PairingPlace(NamedTuple):
    """Where a process's calls on one group and device are paired."""

    membership: Membership | None  # None where the group is not known, or another process claimed this rank first
    sequence: int  # as the column of that name
    queued: bool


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
        kinds = MarkKinds(track)
        for _, _, call, *_ in kinds.of(Mark.REJECTED):
            self._withdraw(process.call(call))
        rows = process.take_track(track, kinds)
        self.completions += kinds.counts[Mark.WAITED]
        self._moved(bool(kinds.counts[Mark.SYNCHRONIZED]))
        self._pair(process, track, rows, has_rejected=bool(kinds.counts[Mark.REJECTED]))
        for _, _, call, *_ in kinds.of(Mark.DROPPED):
            self._drop(process, call)
        if process.history.overfull and not self.predicting:
            process.trim(self._pinned(process))

    def _pair(self, process: Process, track: Track, rows: slice, *, has_rejected: bool) -> None:
        history, known = process.history, dict[object, _PairingPlace]()
        places = []
        for site in track.sites:
            signature = site.signature
            key = signature.group, signature.device, signature.counts_as, signature.is_p2p
            places.append(known.get(key) or known.setdefault(key, self._pairing_place(process, signature)))
        of_call, ids, indexes = track.calls["site"].astype(np.intp), history["id"][rows], history["index"][rows]
        history["sequence"][rows] = sequences = np.array([each.sequence for each in places], np.int32)[of_call]
        process.captures |= bool(np.count_nonzero(history["flags"][rows] & _CAPTURED))
        queued = np.array([each.queued for each in places], bool)[of_call].nonzero()[0]
        if len(queued):
            process.completions.newest_queued = int(ids[queued[-1]])
        self.progress += len(queued) < len(ids)
        if not self.pairs:
            return
        if has_rejected:
            sequences[history["state"][rows] & State.REJECTED.value != 0] = UNPAIRED
        memberships = [each.membership for each in places]
        terms = call_terms.of(track, of_call, memberships)
        for membership, number, is_queued in {each.sequence: each for each in known.values()}.values():
            if membership is None or number < 0:
                continue
            sequence, chosen = self.sequences[number], (sequences == number).nonzero()[0]
            process.used_communicators.add((membership.group, sequence.device_type))
            if len(chosen):
                if is_queued:  # a host whose calls no peer answers makes no progress
                    self._moved(not sequence.lags(int(indexes[chosen[0]]), apart_from=membership.rank))
                own = terms.take(chosen, axis=1)
                self.mismatches += sequence.add(membership.rank, int(ids[chosen[-1]]), indexes[chosen], own)
        messages = (sequences == MESSAGE).nonzero()[0]
        if len(messages) or self.any_source:
            entries = np.array((indexes[messages], ids[messages], terms[call_terms.KEY][messages]))
            codes = of_call[messages] * 2 + (history["flags"][rows][messages] & _BATCHED)
            self._pair_messages(process, track, memberships, messages + rows.start, codes, entries)

    def _pairing_place(self, process: Process, signature: Signature) -> _PairingPlace:
        own = process.memberships.get(signature.group)
        if own is None or own.group is None or own.group.memberships[own.rank] is not own:
            return _PairingPlace(None, UNPAIRED, False)
        number = MESSAGE if signature.is_p2p else self.sequence(own.group, signature.sequence).number
        return _PairingPlace(own, number, own.rules(signature.device_type).queued)

    def _pair_messages(
        self,
        process: Process,
        track: Track,
        memberships: list[Membership | None],
        rows: Table,
        codes: Table,
        entries: Table,
    ) -> None:
        """A message's code is twice its site, plus 1 in a batch. `entries` are as `pair_runs` takes them."""
        routes: dict[int, Route] = {}
        for code in dict.fromkeys(codes.tolist()):
            membership = memberships[code // 2]
            assert membership is not None
            routes[code] = self._route(membership, track.sites[code // 2].signature, bool(code % 2))
        fifo_indexes = process.history["fifo_index"] if any(route.counted for route in routes.values()) else rows[:0]
        if not self.any_source and all(route.peer_queue is not None for route in routes.values()):
            rest, mismatches = pair_runs(routes, codes, entries, fifo_indexes, rows)
            self.mismatches += mismatches
            if not np.count_nonzero(rest):
                return
            rows, entries, codes = rows[rest], entries[:, rest], codes[rest]
        answers = track.marks.compress((track.marks["value"] > 0) & (track.marks["kind"] == Mark.WAITED.value))
        senders = answers[["id", "call", "value"]].tolist()[::-1]
        for row, code, index, call, key in zip(rows.tolist(), codes.tolist(), *entries.tolist(), strict=True):
            while senders and senders[-1][0] < call:
                self._resolve(process, *senders.pop()[1:])
            queue, side, fifo, counted = routes[code]
            if queue is not None:
                self.mismatches += queue.add(side, fifo, (index, call, key))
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
        return Route(queue, side, fifo, self.predicting or not rules.tags)

    def _resolve(self, process: Process, call_id: int, sender: int) -> None:
        """A receive from any source pairs once its wait has said who sent."""
        if call := self.any_source.pop((process, call_id), None):
            route = self._route(call.membership, replace(call.signature, peer=sender - 1), call.batched)
            if route.peer_queue is not None:
                self.mismatches += route.peer_queue.add(
                    route.side, route.fifo, (0, call_id, agreement.terms_key(call.signature, 0))
                )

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
            key = process, process.history.site_table[process.history["site"][row]].stack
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
