"""What the supervisors of one job tell each other. Whoever reads one of these treats it as untrusted.

Nodes may run different releases, and old digests must open, so a renamed field keeps its old `name` on the wire.
"""

from __future__ import annotations

from enum import Enum

from msgspec import Struct, field

from hangdoctor.model.diagnosis import Diagnosis, Gap, Job
from hangdoctor.model.ranks import named


class Phase(str, Enum):
    RUNNING = "running"
    FAILING = "failing"  # one of its ranks has failed
    FINISHED = "finished"  # all of its ranks have ended


class Action(str, Enum):
    REPORT = "tell"  # the job has stalled, and is left running
    STOP = "stop"
    RESTART = "restart"  # end the ranks, and leave the launcher
    END = "end"  # the ranks have ended by themselves


class Member(Struct, frozen=True):
    """One supervisor and its ranks."""

    name: str  # the members' names sort by their lowest ranks
    host: str
    ranks: tuple[int, ...]
    run: str  # the name of its run folder

    @property
    def lost(self) -> Gap:
        message = f"node {self.host} ({named(self.ranks)}) is lost: it has stopped answering"
        return Gap(message, "look at that node first: its own output, `dmesg`, and the scheduler's log")


class NodeProgress(Struct, frozen=True, kw_only=True):
    """The few numbers on a node's ranks that decide when to sample them, and when a timeout is due."""

    progress: int = 0  # changes whenever communication has moved
    calls: int = 0
    activity: int = field(default=0, name="mark")  # changes whenever a rank has recorded anything
    quiet_s: float = 0  # since `activity` last changed
    stalled_s: float = 0  # the longest that one of its ranks has been waiting in one call
    job_stalled_s: float = 0  # the same, over all nodes that it knows of
    collective_s: float = 0  # the same, in a collective
    all_waiting: bool = False
    has_world: bool = False
    sees_progress: bool = True  # false where silence may be work that we cannot see
    ranks_serial: int = 0  # of the newest `NodeStatus` that it has published


class Request(Struct, frozen=True, kw_only=True):
    """What the leader asks of the others."""

    round: int = 0  # a new number asks for the three things below
    sample: bool = False  # stacks
    thorough: bool = False  # also py-spy's stacks, and the Flight Recorder's dumps
    excerpt: bool = False
    decision: int = field(default=0, name="ruling")  # the number of its newest decision
    go_ahead: int = field(default=0, name="go")  # that number, once the nodes may end their ranks
    finished: tuple[str, ...] = ()  # the nodes whose ranks need not keep the store alive
    members: tuple[Member, ...] = ()
    stalled: bool = False  # ranks wait, and the job has made no progress for some seconds
    deadlocked: bool = False  # it has reported a deadlock, which still stands
    news: str = ""  # the newest lines on a stall, such as when the job will be stopped; every node prints each once


class Status(Struct, frozen=True, kw_only=True):
    """What each supervisor publishes about itself, again and again."""

    member: Member
    heartbeat: int = field(default=0, name="beat")
    phase: Phase = Phase.RUNNING
    left: bool = False  # its supervisor has ended, or has stopped watching
    by_folder: bool = False  # it sees every node in the shared folder, so the store is not needed
    progress: NodeProgress = field(default=NodeProgress(), name="vigour")
    answered: int = 0  # the newest round that it has done
    excerpt_serial: int = field(default=0, name="excerpt")  # of its newest excerpt
    handled: int = field(default=0, name="obeyed")  # the newest decision that it has taken or refused
    request: Request = field(default=Request(), name="order")
    members_serial: int = 0  # of the value that holds `request.members`, if those are too many to stand here


class Decision(Struct, frozen=True, kw_only=True):
    """What the leader has decided to do with the job, and why."""

    number: int
    action: Action
    round: int  # of sampling, on which it rests
    diagnosis: Diagnosis


class LogExcerpt(Struct, frozen=True, kw_only=True):
    """The head and the newest records of one log. Texts are given by their place in `NodeExcerpt.texts`."""

    process: str
    head: tuple[int, ...]
    facts: tuple[int, ...]
    definitions: tuple[tuple[int, int], ...]  # id, text
    base: int  # no event has a lower id
    events: str  # Base64 of the events, byte by byte: all first bytes, then all second bytes
    partial: bool  # there were events before these


class CallChecksum(Struct, frozen=True):
    """All the collectives of one rank on one group, of which an excerpt holds only the newest."""

    sequence: int = field(name="channel")  # the same on every node
    rank: int
    calls: int
    checksum: int


class NodeExcerpt(Struct, frozen=True, kw_only=True):
    """A bounded part of one node's recording, which is enough to tell what its ranks are waiting for."""

    member: Member
    serial: int
    round: int = 0  # of the job's sampling, when it was cut
    final: bool = False  # its ranks had ended, or were being ended
    key: str | None = None  # the same on all nodes of a job, once they have met
    store: str | None = None  # the job's store, as this node's logs name it
    job: Job = Job()
    members: tuple[Member, ...] = ()  # those that the leader knows of
    texts: tuple[str, ...] = ()
    logs: tuple[LogExcerpt, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()
    checksums: tuple[CallChecksum, ...] = field(default=(), name="tallies")  # only in a final one
