"""Runs a program on streams with unlimited buffers, and leaves the evidence that stand-in GPUs would."""

from collections import Counter, defaultdict
from dataclasses import replace

from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import Mark
from hangdoctor.settings import Judging
from tests.support.histories import OBSERVES, P2P, History, Rank, at_line, replayed
from tests.support.programs import Op

REHEARSE = Judging(as_nccl=True)


def read(line, stream=0):
    """As `.item()`: the host waits for one stream."""
    return Op("read", line=line, stream=stream)


def synchronize(line):
    return Op("synchronize", line=line)


def wait_on(handle, line, stream=0):
    return Op("wait", handle=handle, line=line, stream=stream)


def wait_stream(other, line, stream=0):
    return Op("wait_stream", peer=other, line=line, stream=stream)


def asleep(line):
    return Op("asleep", line=line)


class StreamHistory(History):
    """Each group is one communicator, made with the group. No first connection blocks a host."""

    def __init__(self, program, *, torch="2.13.0", device_id="cuda:0"):
        self.program = program
        self.ranks = [Rank(program, rank, "nccl", torch, device_id) for rank in range(len(program.ranks))]
        self.posted, self.turns = defaultdict(dict), Counter()
        for rank in self.ranks:
            rank.facts[0] = structs.replace(rank.facts[0], observes=(*OBSERVES, "stand-in", "streams"))
            rank.held = defaultdict(dict)  # by stream: the calls that it waits for, with the lines that asked
            rank.open, rank.newest, rank.line = {}, {}, 800
        while sum(self._step(rank) + self._run(rank) for rank in self.ranks):
            pass

    def _step(self, rank):
        ops = self.program.ranks[rank.rank]
        if rank.blocked and any(call is None or call in rank.open for call in rank.blocked):
            return False
        rank.blocked = None
        if rank.position == len(ops):
            return False
        op = ops[rank.position]
        if op.op == "wait":
            rank.mark(Mark.WAITING, rank.handles[op.handle], op.line)
            rank.mark(Mark.WAITED, rank.handles[op.handle])
            rank.held[op.stream][rank.handles[op.handle]] = op.line
        elif op.op == "wait_stream":
            rank.held[op.stream].update(dict.fromkeys(rank.held[op.peer], op.line))
        elif op.op == "asleep":
            rank.blocked, rank.line = [None], op.line
        elif op.op in ("read", "synchronize"):
            rank.blocked = list(rank.held[op.stream] if op.op == "read" else rank.newest.values())
            rank.line = op.line
            for call in rank.blocked:
                rank.mark(Mark.HOST_STOP, call, op.line)
        else:
            self._call(rank, op)
        rank.position += 1
        return True

    def _call(self, rank, op):
        call = rank.handles[op.handle] = rank.call(op)
        earlier = rank.held[op.stream]
        for other, line in earlier.items():
            rank.mark(Mark.AFTER, call, line, call - other)
        ends = (rank.rank, op.peer) if op.op == "send" else (op.peer, rank.rank)
        lane = (op.group, *ends) if op.op in P2P else (op.group,)
        self.turns[lane, rank.rank] += 1
        rank.open[call] = op, (lane, self.turns[lane, rank.rank]), [*earlier, rank.newest.get(op.group)]
        rank.newest[op.group] = call
        if op.handle is None:
            rank.held[op.stream] = {call: None}

    def _run(self, rank):
        moved = False
        for call, (op, sync_point, earlier) in list(rank.open.items()):
            if not any(other in rank.open for other in earlier):
                moved |= rank.rank not in self.posted[sync_point]
                self.posted[sync_point][rank.rank] = op
                if op.op == "send" or self._complete(rank.rank, sync_point, op):
                    del rank.open[call]
                    moved = True
        return moved

    def stalled(self, **main):
        """Each rank says what is pending, and answers three rounds beside a thread of the stand-in."""
        for rank in self.ranks:
            groups = [
                (number, tuple(("pending", call, call) for call, (op, *_) in rank.open.items() if op.group == name))
                for name, number in rank.numbers.items()
            ]
            rank.fact(facts.CompletionStatus, issued=rank.next_id, groups=tuple(groups))
            threads = (
                replace(facts.ThreadSample(0, "MainThread", at_line(rank.line), native_id=1), **main),
                facts.ThreadSample(None, None, replace(at_line(0), frames=())),
            )
            for number in (1, 2, 3):
                rank.fact(facts.Sampled, round=number, threads=threads, inside=True, handled_signals=("SIGTERM",))
                seen = ((1, "S", 1.0, "futex"), (2, "S", 1.0, "epoll"))
                rank.fact(facts.Vitals, round=number, threads=seen, time_ns=number * 10**9)
        return self


def rehearse(program, judging=REHEARSE, **backend):
    """The diagnosis of a job that has ended, or that stands still."""
    history = StreamHistory(program, **backend)
    if history.hangs:
        return recordings.diagnose(replayed(history.stalled().evidence(), judging=judging), Job())
    return recordings.diagnose(replayed(history.finished().evidence(), judging=judging), Job(Ending.EXITED, 0))
