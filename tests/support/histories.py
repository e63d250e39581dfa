"""Turns a program into the evidence that running it would leave. It shares no code with the matcher."""

from collections import Counter
from dataclasses import replace

import numpy as np

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.waits import lowering
from hangdoctor.analysis.waits.wait_graph import WaitGraph
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import CALL, MARK, CallFlag, Evidence, Mark, Site, Track
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import Frame, Stack

OBSERVES = ("groups", "exit", "calls", "p2p", "waits", "handles")
P2P = ("send", "recv")


def at_line(line):
    return Stack((Frame("/job/main.py", line, "<module>"),))


class Rank:
    """One rank's log as it grows."""

    def __init__(self, program, rank, backend, torch, device_id):
        self.program, self.rank, self.name = program, rank, f"rank{rank}"
        self.device = "cpu" if backend == "gloo" else "cuda:0"
        self.facts, self.events, self.next_id = [], [], 1
        self.position, self.blocked, self.handles, self.counts = 0, None, {}, Counter()
        self.numbers = {name: number for number, name in enumerate(["world", *program.groups])}
        self.fact(facts.Started, host="node", pid=100 + rank, torch=torch, observes=OBSERVES)
        backends = ((self.device.partition(":")[0], backend, None),)
        for name, number in self.numbers.items():
            members = tuple(program.members(name))
            world = {"store": "tcp:node:1", "rank": rank, "size": len(members), "device_id": device_id}
            subgroup = {"how": "new_group", "world": 0, "ranks": members}
            how = subgroup if number else {"how": "init_process_group", **world}
            self.fact(facts.GroupOpening, group=number, stack=at_line(1 + number), **how)
            self.fact(facts.GroupNamed, group=number, name=str(number))
            self.fact(facts.GroupOpened, group=number, backends=backends if rank in members else ())

    def fact(self, kind, **fields):
        self.facts.append(kind(process=self.name, at=self.take_id(), **fields))

    def take_id(self):
        self.next_id += 1
        return self.next_id - 1

    def mark(self, kind, call, line=None, value=0):
        self.events.append((self.take_id(), kind, call, line, value))

    def call(self, op):
        members, ops = self.program.members(op.group), self.program.ranks[self.rank]
        peer = None if op.peer is None else members.index(op.peer)
        channel = (op.group, op.op, op.peer) if op.op in P2P else op.group
        self.counts[channel] += 1
        shapes = None if op.op == "barrier" else ((op.size,),)
        signature = Signature(
            op.op,
            self.numbers[op.group],
            dtype=shapes and op.dtype,
            device=self.device,
            stream=None if self.device == "cpu" else op.stream,
            is_async=op.handle is not None,
            **{"outputs" if op.op == "scatter" else "inputs": shapes},
            **({"peer": peer, "tag": op.tag} if op.op in P2P else {"root": peer}),
        )
        opens = op.batch and not (self.position and ops[self.position - 1].batch)
        flags = op.batch * CallFlag.BATCHED | opens * CallFlag.OPENS_BATCH
        call = self.take_id()
        site = Site(signature, at_line(op.line or 10 + self.position))
        self.events.append((call, site, self.counts[channel], flags))
        self.mark(Mark.RETURNED, call)
        return call

    def track(self, low=0, high=float("inf"), after_loss=False):
        events = [event for event in self.events if low <= event[0] < high]
        calls = [event for event in events if isinstance(event[1], Site)]
        sites = list(dict.fromkeys(event[1] for event in calls))
        rows = [(call, sites.index(site), index, 0, flags, call) for call, site, index, flags in calls]
        others = [event for event in events if not isinstance(event[1], Site)]
        used = list(dict.fromkeys(line for *_, line, _ in others if line))
        marks = [(*event, 0, used.index(line) if line else -1, value) for *event, line, value in others]
        tables = np.array(rows, CALL), np.array(marks, MARK)
        return Track(self.name, tuple(sites), *tables, tuple(map(at_line, used)), after_loss=after_loss)


class History:
    """Runs a program until nothing moves. With `blocking` off, no wait holds a host up, as on NCCL."""

    def __init__(self, program, *, backend="gloo", torch="2.13.0", device_id=None, blocking=None):
        self.program, self.blocking = program, backend == "gloo" if blocking is None else blocking
        self.ranks = [Rank(program, rank, backend, torch, device_id) for rank in range(len(program.ranks))]
        self.posted, self.turns = {}, Counter()
        while sum(self._step(rank) for rank in self.ranks):
            pass

    @property
    def hangs(self):
        return any(rank.blocked for rank in self.ranks)

    def _step(self, rank):
        ops = self.program.ranks[rank.rank]
        if rank.blocked:
            if self.blocking and not self._complete(rank.rank, *rank.blocked[1:]):
                return False
            rank.mark(Mark.WAITED, rank.blocked[0])
            rank.blocked = None
            return True
        if rank.position == len(ops):
            return False
        op = ops[rank.position]
        if op.op == "wait":
            rank.blocked = rank.handles[op.handle]
        else:
            ends = (rank.rank, op.peer) if op.op == "send" else (op.peer, rank.rank)
            lane = (op.group, *ends, op.tag) if op.op in P2P else (op.group,)
            self.turns[lane, rank.rank] += 1
            sync_point = lane, self.turns[lane, rank.rank]
            self.posted.setdefault(sync_point, {})[rank.rank] = op
            rank.handles[op.handle] = rank.call(op), sync_point, op
            rank.blocked = None if op.handle else rank.handles[None]
        if rank.blocked:
            rank.mark(Mark.WAITING, rank.blocked[0])
        rank.position += 1
        return True

    def _complete(self, rank, sync_point, op):
        present = self.posted[sync_point]
        if op.op in P2P:
            return op.peer in present
        agree = len({(each.op, each.peer, each.size) for each in present.values()}) == 1
        return agree and len(present) == len(self.program.members(op.group))

    def finished(self):
        """Ranks that came to their end exit, and the others are stopped where they stand."""
        for rank in self.ranks:
            if not rank.blocked:
                rank.fact(facts.GroupClosing, group=0, stack=at_line(999))
                rank.fact(facts.GroupClosed, group=0)
                rank.fact(facts.Exiting)
            rank.fact(facts.Stopped if rank.blocked else facts.Ended)
        return self

    def sampled(self, method=None, kernel_wait="futex"):
        """Every rank answers three rounds, with its one thread where it stands."""
        for number in (1, 2, 3):
            for rank in self.ranks:
                thread = facts.ThreadSample(0, "MainThread", at_line(800), native_id=1, method=method)
                rank.fact(facts.Sampled, round=number, threads=(thread,), inside=True)
                threads = ((1, "S", 1.0, kernel_wait), (2, "S", 1.0, "epoll"))
                rank.fact(facts.Vitals, round=number, threads=threads, time_ns=number * 10**9)
        return self

    def queues(self, **completed):
        """The Flight Recorder shows that many calls of each group as completed, on every rank."""
        for rank in self.ranks:
            groups = []
            for group, count in completed.items():
                calls = [event for event in rank.events if isinstance(event[1], Site)]
                times = [call for call, site, *_ in calls if site.signature.group == rank.numbers[group]][count:]
                groups.append((rank.numbers[group], (("pending", times[0], times[-1]),) if times else ()))
            rank.fact(facts.CompletionStatus, issued=rank.next_id, groups=tuple(groups))
        return self

    def counters(self, **completed):
        """As `queues`, in the counters that older recordings have."""
        for rank in self.ranks:
            for group, count in completed.items():
                if rank.rank in self.program.members(group):
                    enqueued = sum(op.group == group and op.op != "wait" for op in self.program.ranks[rank.rank])
                    rank.fact(facts.Counters, group=rank.numbers[group], enqueued=enqueued, completed=count)
        return self

    def evidence(self, without=()):
        ranks = [rank for rank in self.ranks if rank.rank not in without]
        return Evidence(tuple(fact for rank in ranks for fact in rank.facts), tuple(rank.track() for rank in ranks))

    def pieces(self, rng):
        """The same evidence, cut at random and in a random order of ranks."""
        queues = []
        for rank in self.ranks:
            cuts = sorted({0, rank.next_id, *(rng.randrange(rank.next_id) for _ in range(rng.randint(0, 12)))})
            queues.append([rank.track(low, high) for low, high in zip(cuts, cuts[1:], strict=False)])
        yield replace(self.evidence(), tracks=())
        while queues := [queue for queue in queues if queue]:
            yield Evidence(tracks=(rng.choice(queues).pop(0),))


def replayed(*pieces, judging=None, predicting=False):
    replay = Replay(judging, predicting=predicting)
    for evidence in pieces:
        replay.advance(evidence)
    return replay


def diagnose(program, judging=None, **backend):
    history = History(program, **backend).finished()
    job = Job(Ending.TIMEOUT) if history.hangs else Job(Ending.EXITED, 0)
    return recordings.diagnose(replayed(history.evidence(), judging=judging), job)


def replay_says_it_hangs(program):
    """The replay's own answer under Gloo's rules, from all of a program's calls and with no word of what completed."""
    replay = replayed(History(program, blocking=False).finished().evidence(), predicting=True)
    graph = WaitGraph(lowering.lower(replay, list(replay.processes.values())))
    return any(step.thread is not None for step in graph.stuck)


def kinds(diagnosis):
    return [finding.kind.value for finding in diagnosis.findings]


def blamed(diagnosis):
    return sorted({rank for finding in diagnosis.findings for rank in finding.culprits})


def lines(finding):
    return {frame.line for label in finding.calls if label.stack for frame in label.stack.frames}
