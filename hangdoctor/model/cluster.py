"""What the supervisors of one job tell each other. Whoever reads one of these treats it as untrusted."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from hangdoctor.model.diagnosis import Diagnosis, Gap, Job
from hangdoctor.model.ranks import named


class Phase(str, Enum):
    RUNNING = "running"
    FAILING = "failing"  # one of its ranks has failed
    FINISHED = "finished"  # all of its ranks have ended


class Action(str, Enum):
    TELL = "tell"  # the job has stalled, and is left running
    STOP = "stop"
    RESTART = "restart"  # end the ranks, and leave the launcher
    END = "end"  # the ranks have ended by themselves


@dataclass(frozen=True, slots=True)
class Member:
    """One supervisor and its ranks."""

    name: str  # the members' names sort by their lowest ranks
    host: str
    ranks: tuple[int, ...]
    run: str  # the name of its run folder

    @property
    def lost(self) -> Gap:
        message = f"node {self.host} ({named(self.ranks)}) is lost: it has stopped answering"
        return Gap(message, "look at that node first: its own output, `dmesg`, and the scheduler's log")


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeProgress:
    """A node's progress, in the few numbers from which the leader decides when to take stacks and excerpts."""

    progress: int = 0
    calls: int = 0
    mark: int = 0  # changes whenever a rank has done something
    quiet_s: float = 0  # since `mark` last changed
    stalled_s: float = 0
    job_stalled_s: float = 0  # on any node that it knows of
    collective_s: float = 0
    all_waiting: bool = False
    has_world: bool = False
    sees_progress: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What the leading supervisor asks of the others."""

    round: int = 0
    sample: bool = False
    thorough: bool = False
    excerpt: bool = False
    decision: int = field(default=0, metadata={"wire": "ruling"})  # the number of its newest `Decision`
    go: int = 0  # that number, once the nodes may end their ranks for it
    finished: tuple[str, ...] = ()  # the nodes whose ranks need not keep the store alive
    members: tuple[Member, ...] = ()
    stalled: bool = False  # ranks wait, and the job has made no progress for some seconds
    deadlocked: bool = False  # it has reported a deadlock, which still stands
    news: str = ""  # of that deadlock, for every node to print


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """What each supervisor publishes about itself, again and again."""

    member: Member
    beat: int = 0  # a heartbeat: it rises while the supervisor lives
    phase: Phase = Phase.RUNNING
    left: bool = False
    by_folder: bool = False  # it sees every node in the shared folder, so the store is not needed
    progress: NodeProgress = field(default=NodeProgress(), metadata={"wire": "vigour"})
    answered: int = 0  # the newest round of sampling that it has done
    excerpt: int = 0  # the serial number of its newest excerpt
    obeyed: int = 0  # the number of the newest `Decision` that it has acted on
    request: Request = field(default=Request(), metadata={"wire": "order"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """What the leader has decided to do with the job, and why."""

    number: int
    action: Action
    round: int  # of sampling, on which it rests
    diagnosis: Diagnosis


@dataclass(frozen=True, slots=True, kw_only=True)
class LogExcerpt:
    """The head and the newest records of one log. Texts are given by their place in `NodeExcerpt.texts`."""

    process: str
    head: tuple[int, ...]
    facts: tuple[int, ...]
    definitions: tuple[tuple[int, int], ...]  # id, text
    base: int  # no event has a lower id
    events: str  # Base64 of the events, byte by byte: all first bytes, then all second bytes
    partial: bool  # there were events before these


@dataclass(frozen=True, slots=True)
class CallChecksum:
    """All the collectives of one rank on one group, of which an excerpt holds only the newest."""

    channel: int  # the same on every node
    rank: int
    calls: int
    checksum: int


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeExcerpt:
    """A bounded part of one node's recording, which is enough to tell what its ranks are waiting for."""

    member: Member
    serial: int
    round: int = 0  # of the job's sampling, when it was cut
    final: bool = False  # its ranks had ended, or were being ended
    key: str | None = None  # the same on all nodes of a job, once they have met
    store: str | None = None  # the job's store, as this node's logs name it
    job: Job = Job()
    members: tuple[Member, ...] = ()  # those that the leading node knows of
    texts: tuple[str, ...] = ()
    logs: tuple[LogExcerpt, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()
    checksums: tuple[CallChecksum, ...] = field(default=(), metadata={"wire": "tallies"})  # only in a final one
