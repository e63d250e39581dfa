"""What the text does show when it names no cause, and how to collect the rest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from hangdoctor.analysis.knowledge import exceptions
from hangdoctor.analysis.knowledge.advice import CAPTURE, FIND_LINE
from hangdoctor.analysis.logs import reasons, timeout_gaps
from hangdoctor.analysis.logs.checks import flight_recorder, own_report, ras
from hangdoctor.analysis.logs.context import LogContext, cited
from hangdoctor.analysis.logs.observations import LogEnding
from hangdoctor.analysis.logs.pauses import LastActivity
from hangdoctor.analysis.logs.rank_state import RankState, states, who, worker_gaps
from hangdoctor.analysis.logs.timeline import lines_between, went_on
from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import (
    Communicator,
    MessageKind,
    PrintedException,
    StacksDumped,
    WorkerEnded,
)
from hangdoctor.model.output_events import ErrorLogged, ErrorSource

_MOST_ALIKE = 3
_PTRACE = (
    'allow ptrace: run `sudo env "PATH=$PATH" hangdoctor attach PID`, set `sysctl kernel.yama.ptrace_scope=0`, '
    "or give the container SYS_PTRACE (`--cap-add SYS_PTRACE`)"
)
_AFTER_A_STOP = {
    "TIMELIMIT": "ask for more time, or resume from the last checkpoint",
    "PREEMPTION": "resume from the last checkpoint",
    "NODEFAILURE": "resume from the last checkpoint, without the node that `sacct -o NodeList,FailedNode` names",
    "SIGHUP": "start it in `tmux` or with `setsid`: torchrun catches SIGHUP even under `nohup`",
}
_BEFORE_THE_LIMIT = f"{FIND_LINE}, and keep the group's `timeout` well below the time limit, so that ranks report first"
_KNOWN = {
    MessageKind.HEARTBEAT_LOST: (
        "the NCCL watchdog itself got stuck, so it names no collective",
        "look for a hung CUDA call or a thread that holds the GIL: run `hangdoctor attach PID` while it hangs",
    ),
    MessageKind.FOLDED: ("Ray folded the lines of several ranks into one, so theirs are lost", "set RAY_DEDUP_LOGS=0"),
    MessageKind.HOST_OUT_OF_MEMORY: (
        "a host ran out of memory, but the log does not say whose process was killed",
        "read `dmesg -T` there",
    ),
    MessageKind.DDP_COUNT: (
        "DDP's `inconsistent 0 params` usually follows a failed all-gather, not a different model",
        None,
    ),
    MessageKind.BARRIER_REACHED: (
        "a monitored barrier failed, and only its first rank logs who was missing",
        "add that rank's log",
    ),
    MessageKind.REMOTE_ERROR: (
        "NCCL lost a peer, through its exit or through the network",
        "add the logs of every node",
    ),
    MessageKind.DAMAGED: ("some lines are cut, wrapped or mixed beyond repair", "pass the file as the job wrote it"),
    MessageKind.ABORTING: (
        "a communicator was aborted, but the error before it is not in the log",
        "pass the whole log",
    ),
}


def gaps(context: LogContext, end: LogEnding | None) -> list[Gap]:
    known = [
        *flight_recorder.gaps(context),
        *timeout_gaps.gaps(context),
        *_rank_states(context),
        *ras.gaps(context),
        *_starts(context),
    ]
    known += _known_messages(context)
    return [*known, *_refused_commands(context), *_printed_errors(context, end, only_uncaught=bool(known))]


def last_step(context: LogContext, end: LogEnding | None) -> Gap:
    """What to do next, by how the job ended. `end` is None for evidence other than a console."""
    if end and end.activity is LastActivity.TRAINING:
        return Gap("nothing points to a hang", _AFTER_A_STOP.get(end.stopped_by or ""))
    if folder := own_report.recording_folder(context):
        return Gap("hangdoctor recorded this job, which shows more than its log", f"run `hangdoctor analyze {folder}`")
    if end and end.activity is LastActivity.COMPLETED:
        check = "to see that too, put `hangdoctor check` before the launch command"
        return Gap("nothing points to a fault, but a log cannot show that the ranks agreed", check)
    if end is None or context.timed_out_calls or context.messages(MessageKind.HEARTBEAT_LOST):
        return Gap("this evidence does not name a cause", CAPTURE)
    if end.activity is LastActivity.SILENT:
        return Gap(
            "unless its output was still in a buffer, it had hung; but no rank says where it stood", _BEFORE_THE_LIMIT
        )
    if end.stopped_by is not None:
        help = _AFTER_A_STOP.get(end.stopped_by)
        next_time = "to tell next time, put `hangdoctor run` before the launch command"
        return Gap("nothing shows a hang, but nothing rules one out", f"{help}; {next_time}" if help else next_time)
    if end.event is None:
        help = "if it hangs, run `hangdoctor attach PID`; if it is gone, add its standard error, or ask `sacct -j JOB`"
        return Gap("the job may have finished, may still run, or was killed without a word", help)
    if isinstance(end.event, WorkerEnded):
        help = "pass the workers' own output too; torchrun's `--tee 3` and `PYTHONFAULTHANDLER=1` keep more of it"
        return Gap("no error in the log is known to be that worker's", help)
    return Gap("the first error may be another process's", f"add the logs of every node, or {FIND_LINE}")


def _rank_states(context: LogContext) -> Iterator[Gap]:
    everyone = [state for state in states(context) if isinstance(state.event, StacksDumped | PrintedException)]
    if moving := [state for state in everyone if state.moving]:
        message = f"{who(moving)} moved between the samples, so the job is not shown to hang"
        yield Gap(message, "if it makes no progress, sample it for longer: `hangdoctor attach --seconds 60 PID`")
    unreadable = [dump.unreadable for dump in context.events_of(StacksDumped) if dump.unreadable]
    if unreadable:
        denied = "permission" in unreadable[0].lower() or "not permitted" in unreadable[0].lower()
        yield Gap(
            f"py-spy could not read {len(unreadable)} of the processes: {unreadable[0]}", _PTRACE if denied else None
        )
    for text, same in sorted(group_by(everyone, _standing).items(), key=lambda item: len(item[1]))[:_MOST_ALIKE]:
        yield Gap(f"{who(same)}: {text}")
    yield from islice(worker_gaps(everyone), _MOST_ALIKE)
    if everyone and len(everyone) < (context.size or 2):
        yield Gap(
            "the stacks of the other ranks are missing",
            "run `hangdoctor attach PID` on every node, and pass what it saves",
        )


def _standing(state: RankState) -> str:
    if state.thread is None:
        os_state = state.event.state if isinstance(state.event, StacksDumped) else None
        return f"no stack, but {os_state or 'no state either'}"
    frames = state.thread.stack.outside_torch
    where = f" at {frames[0].file}:{frames[0].line}" if frames else ""
    return (f"in `{state.text}`" if state.call else state.text) + where


def _starts(context: LogContext) -> Iterator[Gap]:
    begun = (comm for comm in context.events_of(Communicator) if comm.group_rank is not None)
    if comm := next((comm for comm in begun if not comm.ready and not comm.closed), None):
        started = {other.group_rank for other in context.events_of(Communicator) if other.comm_id == comm.comm_id}
        yield Gap(
            f"a communicator of {comm.size} ranks is never completed; "
            f"{len(started)} are seen to start it {cited(comm)}",
            "pass the NCCL logs of every node, and check NCCL_SOCKET_IFNAME",
        )


def _known_messages(context: LogContext) -> Iterator[Gap]:
    for message_kind, (message, help) in _KNOWN.items():
        messages = context.messages(message_kind)
        if messages and not (message_kind is MessageKind.ABORTING and context.timed_out_calls):
            yield Gap(f"{message} {cited(messages[0])}", help)


def _refused_commands(context: LogContext) -> Iterator[Gap]:
    if refused := [event for event in context.events_of(ErrorLogged) if event.source is ErrorSource.USAGE]:
        told = f"`{reasons.brief(refused[-1].reason)}` {cited(refused[-1])}"
        yield Gap(f"a command was refused with {told}; that may have been an earlier run, or another program")


def _printed_errors(context: LogContext, end: LogEnding | None, *, only_uncaught: bool) -> Iterator[Gap]:
    errors = [error for error in context.events_of(PrintedException) if not exceptions.is_passed_on(error.type)]
    errors = [error for error in errors if error.type != "KeyboardInterrupt"]
    errors = [error for error in errors if not only_uncaught or (error.outermost and not error.ignored)]
    if end and end.event and end.activity is not LastActivity.COMPLETED:  # what follows the end comes of it
        errors = [error for error in errors if lines_between(end.event, error) is None]
    if errors and (errors[-1].outermost or not went_on(context, errors[-1])):
        told = f"{reasons.with_reason(context, errors[-1])} was printed {cited(errors[-1])}"
        ignored = "but Python ignored it, as it does in finalisers and exit handlers"
        yield Gap(f"{told}, {ignored if errors[-1].ignored else 'but nothing shows that it ended a rank by itself'}")
