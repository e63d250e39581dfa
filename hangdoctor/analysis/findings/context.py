"""What a check looks at: worlds that share processes, where their ranks stand, and a way to state a finding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.knowledge import frameworks
from hangdoctor.analysis.knowledge.rule import Strength
from hangdoctor.analysis.matching import rescaling, signatures
from hangdoctor.analysis.matching.collectives import Channel
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call, Process, World
from hangdoctor.analysis.waits.proof import find_proof
from hangdoctor.analysis.waits.wait_graph import Wait, WaitGraph
from hangdoctor.model.diagnosis import Certainty, Edge, Excerpt, Finding, Job, Kind, Label, Place

MOST_EDGES = 24
_NOT_ABOUT_WAITS = (Kind.ARGUMENT_MISMATCH, Kind.UNSUPPORTED_CALL, Kind.DEVICE_CONFLICT, Kind.DDP_MODEL_MISMATCH)
CUT_LATE_NS = 1_000_000_000  # a stall still seems to stand until the error that ended it has been copied
SIGNAL_SLACK_NS = 300_000_000  # a signal to a whole process group can reach a rank before it reaches us


@dataclass(frozen=True, slots=True, eq=False)
class Disagreement:
    channel: Channel
    position: int
    calls: tuple[Call, ...]
    term: str


class CheckContext:
    def __init__(self, replay: Replay, worlds: Sequence[World], job: Job | None) -> None:
        self.replay, self.worlds, self.job = replay, worlds, job or Job()
        self.processes = list(dict.fromkeys(membership.process for world in worlds for membership in world.memberships))
        self.sources = replay.sources
        self.explained: dict[Disagreement, Finding] = {}  # two checks need each

    @cached_property
    def wait_graph(self) -> WaitGraph:
        return WaitGraph(
            self.replay, self.processes, Strength.ALWAYS if self.replay.predicting else Strength.UNBUFFERED
        )

    @cached_property
    def channels(self) -> list[Channel]:
        return [channel for channel in self.replay.channels if channel.group.world in self.worlds]

    @cached_property
    def disagreements(self) -> list[Disagreement]:
        """Earliest first within each channel."""
        found = []
        for channel in self.channels:
            for position in sorted(set(channel.suspects.values())):
                calls = channel.calls(position)
                if term := signatures.differing_term(calls):
                    found.append(Disagreement(channel, position, tuple(calls), term))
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

    def ended_by_signal(self, process: Process) -> bool:
        """Whether it ended after the job had been asked from outside to end, which is no fault of its own."""
        ends = [fact.time_ns for fact in (process.crash, process.exiting, process.ended) if fact is not None]
        if process.crash is not None and process.crash.type == "KeyboardInterrupt":
            return True
        asked_ns = self.job.signalled_ns
        asked = asked_ns is not None and bool(ends) and min(ends) >= asked_ns - SIGNAL_SLACK_NS
        return asked or process in self.rescaled or self.ended_after_the_stall(process)

    def ended_after_the_stall(self, process: Process) -> bool:
        """Whether it got SIGTERM, and no more, when a node that it had not met already knew the job to be stalled."""
        ended = process.ended
        if ended is None or ended.signal != "SIGTERM" or process.crash or process.exiting:
            return False
        cuts_ns = (each.stopped_ns for each in self.processes if each.stopped_ns is not None)
        return any(cut_ns <= ended.time_ns + CUT_LATE_NS for cut_ns in cuts_ns)

    def world_of(self, process: Process) -> World:
        """The world in which it is best known: the one in which somebody waits for it, or else its latest."""
        waits = (
            wait for absent, waits in self.wait_graph.outside.items() if absent.process is process for wait in waits
        )
        own = [
            membership.world
            for membership in process.memberships.values()
            if membership.home is None and membership.world
        ]
        return next((wait.world for wait in waits), own[-1])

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
    ) -> Finding:
        blamed = tuple(sorted(set(culprits)))
        sides = labels.merged(calls, blamed)
        waits = (
            [w for ws in self.wait_graph.by_process.values() for w in ws if w.process in world.ranks] if hangs else []
        )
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
            edges=_edges([wait for wait in waits if wait.world is world and kind not in _NOT_ABOUT_WAITS]),
        )
        started = next((process.started for process in world.ranks if process.started), None)
        return frameworks.advised(finding, dict(started.packages) if started else {})


def place(world: World, rank: int) -> Place:
    process = world.process(rank)
    if process is None or process.started is None:
        return Place(rank)
    gpus = [f"{device} ({uuid})" if uuid else device for device, uuid in process.devices.items()]
    return Place(rank, process.started.host, process.started.pid, gpus[-1] if gpus else None)


def _edges(waits: list[Wait]) -> tuple[Edge, ...]:
    alike: dict[object, list[Wait]] = {}
    for wait in waits:
        alike.setdefault((wait.missing, wait.stack), []).append(wait)
    edges = []
    for group in list(alike.values())[:MOST_EDGES]:
        wait = group[0]
        ranks = tuple(sorted({each.membership.rank for each in group}))
        on = {absent.rank for absent in wait.missing.on if absent.rank is not None}
        if wait.missing.mismatched:
            on |= {other.membership.rank for other in waits if other.missing is wait.missing} - set(ranks)
        text = describe.describe(wait.call) if wait.call else describe.creation_text(wait.membership)
        edges.append(
            Edge(ranks, tuple(sorted(on)), text, wait.stack, wait.missing.rule.text, wait.missing.rule.inferred)
        )
    return tuple(edges)
