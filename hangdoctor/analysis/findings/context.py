"""What a check of a recording looks at: some worlds that share processes, and who in them waits for whom."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.knowledge import frameworks
from hangdoctor.analysis.knowledge.rule import BlockingCondition
from hangdoctor.analysis.matching import completion, rescaling, signatures
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.messages import PeerQueue
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call, Process, World
from hangdoctor.analysis.waits import lowering
from hangdoctor.analysis.waits.proof import find_proof
from hangdoctor.analysis.waits.wait_graph import Wait, WaitGraph
from hangdoctor.analysis.waits.windows import Playback
from hangdoctor.model.diagnosis import Certainty, Edge, Excerpt, Finding, Job, Kind, Label, Place
from hangdoctor.model.grouping import group_by
from hangdoctor.model.stacks import Frame

MOST_EDGES = 24
MOST_STANDING_POSITIONS = 4
_NOT_ABOUT_WAITS = (Kind.ARGUMENT_MISMATCH, Kind.UNSUPPORTED_CALL, Kind.DEVICE_CONFLICT, Kind.DDP_MODEL_MISMATCH)
CUT_LATE_NS = 1_000_000_000  # a log is cut at a stall only once it has been copied, which can be this much later
SIGNAL_SLACK_NS = 300_000_000  # a signal to a whole process group can reach a rank before it reaches us


@dataclass(frozen=True, slots=True, eq=False)
class Disagreement:
    """The calls that ranks made at one position of a group, where they do not fit together."""

    sequence: CollectiveSequence
    position: int
    calls: tuple[Call, ...]

    @property
    def went_through(self) -> bool:
        """Whether only arguments differed, and the backend let that pass."""
        return len({call.signature.op for call in self.calls}) == 1 and all(map(completion.got_past, self.calls))


class CheckContext:
    def __init__(
        self, replay: Replay, worlds: Sequence[World], job: Job | None, graph: WaitGraph | None = None
    ) -> None:
        self.replay, self.worlds, self.job = replay, worlds, job or Job()
        self.processes = list(dict.fromkeys(membership.process for world in worlds for membership in world.memberships))
        self.sources = replay.sources
        self.explained: dict[Disagreement, Finding] = {}  # a cache, since two checks need each
        self._graph = graph

    @cached_property
    def wait_graph(self) -> WaitGraph:
        if self._graph is None and self.replay.predicting:
            return next(self.playback.stalls(BlockingCondition.ALWAYS))
        return self._graph or WaitGraph(lowering.lower(self.replay, self.processes))

    @cached_property
    def playback(self) -> Playback:
        return Playback(self.replay, self.processes)

    @cached_property
    def sequences(self) -> list[CollectiveSequence]:
        return [sequence for sequence in self.replay.sequences if sequence.group.world in self.worlds]

    @property
    def peer_queues(self) -> list[PeerQueue]:
        """Those in which it is known which messages pair."""
        queues = self.replay.peer_queues.values()
        return [queue for queue in queues if queue.group.world in self.worlds and not queue.pairing_unknown]

    @cached_property
    def disagreements(self) -> list[Disagreement]:
        """Earliest first within each sequence."""
        found = []
        for sequence in self.sequences:
            for position in sorted({*sequence.mismatch_positions.values(), *_unsuspected(sequence)}):
                calls = sequence.calls(position)
                if signatures.differing_term(calls):
                    found.append(Disagreement(sequence, position, tuple(calls)))
        return found

    @cached_property
    def certainty(self) -> Certainty:
        """Of a finding that rests on who waits for whom."""
        if self.replay.predicting:
            return Certainty.PREDICTED
        return Certainty.PROVEN if find_proof(self.replay, self.wait_graph) else Certainty.LIKELY

    @cached_property
    def rescaled(self) -> set[Process]:
        return rescaling.ended_by_launcher(self.replay.processes.values())

    @property
    def was_rescaled(self) -> bool:
        """Whether no rank failed. torchrun counts a failure only on its own node, so every rank has to be seen."""
        whole = all(len(world.claims) == world.size for world in self.worlds)
        return whole and self.rescaled.issuperset(self.processes)

    def ended_by_signal(self, process: Process) -> bool:
        """Whether it ended after the job had been asked from outside to end, which is no fault of its own."""
        ends = [fact.time_ns for fact in (process.crash, process.exiting, process.ended) if fact is not None]
        if process.crash is not None and process.crash.type == "KeyboardInterrupt":
            return True
        asked_ns = self.job.signalled_ns
        asked = asked_ns is not None and bool(ends) and min(ends) >= asked_ns - SIGNAL_SLACK_NS
        return asked or process in self.rescaled or self.ended_after_the_stall(process)

    def ended_after_the_stall(self, process: Process) -> bool:
        """Whether a plain SIGTERM ended it after another node had found the job stalled: its launcher's doing."""
        ended = process.ended
        if ended is None or ended.signal != "SIGTERM" or process.crash or process.exiting:
            return False
        cuts_ns = (each.stopped_ns for each in self.processes if each.stopped_ns is not None)
        return any(cut_ns <= ended.time_ns + CUT_LATE_NS for cut_ns in cuts_ns)

    def world_of(self, process: Process) -> World:
        """The world in which somebody waits for it, or else its latest."""
        for absent, waits in self.wait_graph.blocking_ranks.items():
            if absent.process is process:
                return waits[0].world
        return [in_world.world for in_world in process.world_memberships if in_world.world][-1]

    def finding(
        self,
        kind: Kind,
        certainty: Certainty,
        world: World,
        message: str,
        help: str,
        *,
        culprits: Iterable[int] = (),
        calls: Iterable[Label] = (),
        details: Iterable[str | None] = (),
        excerpts: tuple[Excerpt, ...] | None = None,
        hangs: bool = True,
        keeps_help: bool = False,
        parted_in: Frame | None = None,
    ) -> Finding:
        """Adds what every finding has: who waits, the culprits' hosts, source lines, and a framework's own remedy."""
        blamed = tuple(sorted(set(culprits)))
        sides = labels.merged(calls, blamed)
        by_process = self.wait_graph.by_process if hangs else {}
        waits = [wait for process, own in by_process.items() if process in world.ranks for wait in own]
        finding = Finding(
            kind=kind,
            certainty=Certainty.PREDICTED if self.replay.predicting else certainty,
            message=message,
            help=help,
            world=world.id,
            culprits=blamed,
            waiting=tuple(sorted({world.ranks[wait.process] for wait in waits} - set(blamed))),
            places=tuple(place(world, rank) for rank in blamed),
            calls=sides,
            details=tuple(detail for detail in details if detail),
            excerpts=excerpts or labels.excerpts_of(self.sources, sides),
            edges=() if kind in _NOT_ABOUT_WAITS else tuple(_edges([wait for wait in waits if wait.world is world])),
        )
        started = next((process.started for process in world.ranks if process.started), None)
        advised = frameworks.advised(finding, dict(started.packages) if started else {}, parted_in)
        return replace(advised, help=help) if keeps_help else advised


class RemainingRanks(CheckContext):
    """The same job without some processes, as if those made every call that the others wait for."""

    def __init__(self, whole: CheckContext, aside: Collection[Process]) -> None:
        super().__init__(whole.replay, whole.worlds, whole.job)
        self.processes = [process for process in whole.processes if process not in aside]
        self._whole, self._aside = whole, frozenset(aside)

    @cached_property
    def wait_graph(self) -> WaitGraph:
        """A wait that holds only now and then may be one for the ranks that were set aside."""
        return WaitGraph(lowering.lower(self.replay, self.processes), BlockingCondition.ALWAYS, self._aside)

    @cached_property
    def sequences(self) -> list[CollectiveSequence]:
        return [each for each in self._whole.sequences if self._remain(each.group.world, each.group.members)]

    @property
    def peer_queues(self) -> list[PeerQueue]:
        return [queue for queue in self._whole.peer_queues if self._remain(queue.group.world, queue.ends)]

    @cached_property
    def disagreements(self) -> list[Disagreement]:
        return [each for each in self._whole.disagreements if self._aside.isdisjoint(c.process for c in each.calls)]

    def _remain(self, world: World, ranks: Iterable[int]) -> bool:
        return self._aside.isdisjoint(map(world.process, ranks))


Check = Callable[[CheckContext], Iterator[Finding]]


def _unsuspected(sequence: CollectiveSequence) -> Iterator[int]:
    """The positions at which ranks stand in calls that may disagree, although the pairing has kept no suspect there.

    It keeps only the first suspect of each line, which may be one that went through. And it compares the splits of an
    all-to-all only once every member has entered, while Gloo aborts a rank as soon as one peer sends it too much.
    """
    standing = group_by(sequence.reached, sequence.reached.__getitem__)
    furthest = max(standing, default=0)
    for position in {*sorted(standing)[:MOST_STANDING_POSITIONS], min(sequence.reached_by_all + 1, furthest)}:
        call = sequence.call(standing[furthest][0], position) if standing else None
        if call is not None and call.signature.op == "all_to_all" and position > sequence.reached_by_all:
            yield position
        elif sequence.mismatch_positions and len({each.signature.op for each in sequence.calls(position)}) > 1:
            yield position


def place(world: World, rank: int) -> Place:
    process = world.process(rank)
    if process is None or process.started is None:
        return Place(rank)
    gpus = [f"{device} ({uuid})" if uuid else device for device, uuid in process.devices.items()]
    return Place(rank, process.started.host, process.started.pid, gpus[-1] if gpus else None)


def _edges(waits: list[Wait]) -> Iterator[Edge]:
    for alike in list(group_by(waits, lambda wait: (wait.missing, wait.stack)).values())[:MOST_EDGES]:
        wait, missing = alike[0], alike[0].missing
        ranks, on = {each.rank for each in alike}, set(missing.ranks)
        if missing.mismatched:
            on |= {other.rank for other in waits if other.missing is missing} - ranks
        text = describe.call_text(wait.call) if wait.call else describe.creation_text(wait.membership)
        yield Edge(tuple(sorted(ranks)), tuple(sorted(on)), text, wait.stack, missing.rule.text, missing.rule.inferred)
