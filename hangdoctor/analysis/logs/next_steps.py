"""What the text does show when it names no cause, and how to collect the rest."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import CAPTURE
from hangdoctor.analysis.logs.checks import flight_recorder, ras
from hangdoctor.analysis.logs.context import Hearing, Wait
from hangdoctor.analysis.logs.coverage import unheard
from hangdoctor.analysis.logs.rank_state import Stand, stands, who
from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.log_events import Communicator, GroupProgress, Reaped, Said, StacksDumped, Threw, Topic
from hangdoctor.model.ranks import doing, named, spans

_MOST_ALIKE = 3
_PTRACE = (
    'allow ptrace: run `sudo env "PATH=$PATH" hangdoctor attach PID`, set `sysctl kernel.yama.ptrace_scope=0`, '
    "or give the container SYS_PTRACE (`--cap-add SYS_PTRACE`)"
)
_CANCELLED = {"TIMELIMIT": " at its time limit", "PREEMPTION": " for another", "NODEFAILURE": " as a node failed"}
_REMARKS = {
    Topic.HEARTBEAT_LOST: (
        "the NCCL watchdog itself got stuck, so it names no collective",
        "look for a hung CUDA call or a thread that holds the GIL: run `hangdoctor attach PID` while it hangs",
    ),
    Topic.FOLDED: ("Ray folded the lines of several ranks into one, so theirs are lost", "set RAY_DEDUP_LOGS=0"),
    Topic.INTERRUPTED: ("the job was interrupted from outside, and no rank says where it stood", None),
    Topic.HOST_OUT_OF_MEMORY: (
        "a host ran out of memory, but the log does not say whose process was killed",
        "read `dmesg -T` there",
    ),
    Topic.DDP_COUNT: ("DDP's `inconsistent 0 params` usually follows a failed all-gather, not a different model", None),
    Topic.BARRIER_REACHED: (
        "a monitored barrier failed, and only its first rank logs who was missing",
        "add that rank's log",
    ),
    Topic.REMOTE_ERROR: ("NCCL lost a peer, through its exit or through the network", "add the logs of every node"),
    Topic.DAMAGED: ("some lines are cut, wrapped or mixed beyond repair", "pass the file as the job wrote it"),
    Topic.ABORTING: ("a communicator was aborted, but the error before it is not in the log", "pass the whole log"),
}


def gaps(hearing: Hearing) -> list[Gap]:
    known = [
        *flight_recorder.gaps(hearing),
        *_waits(hearing),
        *_signals(hearing),
        *_stands(hearing),
        *ras.gaps(hearing),
        *_starts(hearing),
    ]
    known += _remarks(hearing)
    return known or list(_failures(hearing))


def capture(heard_trouble: bool) -> Gap:
    if heard_trouble:
        return Gap("this evidence does not name a cause", CAPTURE)
    return Gap("the text shows no timeout, crash or failed start, but text cannot show that a run was clean", CAPTURE)


def _at(said: Said) -> str:
    return f"({said.file}:{said.line})" if said.line else f"({said.file})"


def _waits(hearing: Hearing) -> Iterator[Gap]:
    alike: dict[tuple[str, int | None, str], list[Wait]] = {}
    for wait in hearing.waits:
        alike.setdefault((wait.op or "", wait.said.seq, wait.group_text), []).append(wait)
    for (op, seq, group), same in sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_ALIKE]:
        ranks = [rank for wait in same for rank in wait.ranks]
        group_ranks = [wait.said.group_rank for wait in same if wait.said.group_rank is not None]
        subject = named(ranks) if ranks or not group_ranks else f"group rank {spans(group_ranks)}"
        position = f" at call {seq} of {group}" if seq is not None else ""
        yield Gap(f"{subject} timed out in {f'`{op}`' if op else 'an unnamed call'}{position} {_at(same[0].said)}")
    if hearing.waits and hearing.victims and (silent := unheard(hearing)):
        yield Gap(
            f"{doing(silent, 'reports')} no wait: the cause may be there, or only their lines are missing",
            "pass the whole logs of every node",
        )


def _signals(hearing: Hearing) -> Iterator[Gap]:
    for said in [said for said in hearing.of(GroupProgress) if said.signalled_by not in (None, *hearing.victims)][:1]:
        yield Gap(
            f"rank {said.signalled_by} timed out and had the others dump {_at(said)}, but its lines are missing",
            "add its log, and the dumps (`~/.cache/torch/comm_lib_trace_rank_*` or `/tmp/nccl_trace_rank_*`)",
        )


def _stands(hearing: Hearing) -> Iterator[Gap]:
    everyone = [stand for stand in stands(hearing) if isinstance(stand.said, StacksDumped | Threw)]
    if moving := [stand for stand in everyone if stand.moving]:
        message = f"{who(moving)} moved between the samples, so the job is not shown to hang"
        yield Gap(message, "if it makes no progress, sample it for longer: `hangdoctor attach --seconds 60 PID`")
    reasons = [dump.unreadable for dump in hearing.of(StacksDumped) if dump.unreadable]
    if reasons:
        denied = "permission" in reasons[0].lower() or "not permitted" in reasons[0].lower()
        yield Gap(f"py-spy could not read {len(reasons)} of the processes: {reasons[0]}", _PTRACE if denied else None)
    alike: dict[str, list[Stand]] = {}
    for stand in everyone:
        alike.setdefault(_standing(stand), []).append(stand)
    for text, same in sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_ALIKE]:
        yield Gap(f"{who(same)}: {text}")
    if everyone and len(everyone) < (hearing.size or 2):
        yield Gap(
            "the stacks of the other ranks are missing",
            "run `hangdoctor attach PID` on every node, and pass what it saves",
        )


def _standing(stand: Stand) -> str:
    if stand.thread is None:
        state = stand.said.state if isinstance(stand.said, StacksDumped) else None
        return f"no stack, but {state or 'no state either'}"
    frames = stand.thread.stack.outside_torch
    where = f" at {frames[0].file}:{frames[0].line}" if frames else ""
    return (f"in `{stand.text}`" if stand.call else stand.text) + where


def _starts(hearing: Hearing) -> Iterator[Gap]:
    for comm in [
        comm for comm in hearing.of(Communicator) if comm.group_rank is not None and not comm.ready and not comm.closed
    ][:1]:
        started = {other.group_rank for other in hearing.of(Communicator) if other.comm_id == comm.comm_id}
        yield Gap(
            f"a communicator of {comm.size} ranks is never completed; {len(started)} are seen to start it {_at(comm)}",
            "pass the NCCL logs of every node, and check NCCL_SOCKET_IFNAME",
        )


def _remarks(hearing: Hearing) -> Iterator[Gap]:
    for topic, (message, help) in _REMARKS.items():
        if (remarks := hearing.remarks(topic)) and not (topic is Topic.ABORTING and hearing.waits):
            yield Gap(f"{message} {_at(remarks[0])}", help)
    for said in hearing.remarks(Topic.CANCELLED)[:1]:
        why = next((words for reason, words in _CANCELLED.items() if said.values[1].startswith(reason)), "")
        yield Gap(
            f"Slurm ended the job{why} {_at(said)}",
            "if it hung, set the group's `timeout` well below the time limit, so that the ranks report first",
        )


def _failures(hearing: Hearing) -> Iterator[Gap]:
    for said in hearing.of(Reaped)[:1]:
        how = f"died of {said.signal}" if said.signal else f"exited with code {said.code}"
        yield Gap(f"the launcher saw a worker that {how} {_at(said)}, but not why", "pass the workers' own output too")
    for threw in [threw for threw in hearing.of(Threw) if not threw.type.endswith("ChildFailedError")][-1:]:
        yield Gap(f"`{threw.text[:120]}` was printed {_at(threw)}, but nothing shows that it ended a rank by itself")
