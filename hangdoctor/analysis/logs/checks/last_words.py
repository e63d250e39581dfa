"""A job ends with no exception that is surely a rank's own, but what it printed last gives the reason."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangdoctor.analysis.knowledge import advice
from hangdoctor.analysis.knowledge.stack_patterns import call_in
from hangdoctor.analysis.logs import own_errors, reasons
from hangdoctor.analysis.logs.checks import crashes
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.analysis.logs.coverage import without_symptoms
from hangdoctor.analysis.logs.timeline import is_near_the_end, lines_between, shortly_before, went_on
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import LogEvent, MessageKind, PrintedException, TimedOut, WorkerEnded
from hangdoctor.model.output_events import ErrorLogged, ErrorSource
from hangdoctor.model.ranks import doing

_OF_THE_NETWORK = re.compile(r"(?i)socket|network|\bNET\b|ibv_|\bIB\b|bootstrap|interface|\bOFI\b")
_LAUNCHER = re.compile(r"\btorchrun |torch\.distributed\.(?:run|launch) |accelerate launch |\bdeepspeed ")
_PLUGIN = "check NCCL_NET and NCCL_NET_PLUGIN, and that the plugin's library is on every node"
_NCCL_ADVICE = (
    ("/dev/shm", advice.SHARED_MEMORY),
    ("shared memory", advice.SHARED_MEMORY),
    ("version mismatch", "reboot the node, or reload its NVIDIA driver: the driver's library was updated under it"),
    ("ibv_reg_mr", "raise the limit on locked memory (`ulimit -l unlimited`), in the container and on the node"),
    ("NET plugin", _PLUGIN),
    ("Error: network ", _PLUGIN),
)
_WITH_DEBUG = "rerun with NCCL_DEBUG=INFO, and read the first `NCCL WARN` of these ranks"
_LAST_LINES = 100
_CLOSING_LINES = 8  # that a script may print after a failure that no launcher reports
# By how many lines an error may precede the end that it explains.
_HOW_NEAR_AN_EXIT = {ErrorSource.USAGE: 400, ErrorSource.UNCAUGHT: 200, ErrorSource.NATIVE: 200, ErrorSource.LOGGER: 12}
_HOW_NEAR_THE_LOGS_END = {ErrorSource.USAGE: _CLOSING_LINES, ErrorSource.UNCAUGHT: 200}
_TRACEBACK_LINES = 400
_MOST_ERRORS = 256


def find_nccl_error(context: LogContext) -> Iterator[Finding]:
    """NCCL refuses a call and says why. The fault is in the setting, so no rank is singled out."""
    timeouts = context.events_of(TimedOut)
    errors = [
        error
        for error in context.events_of(PrintedException)[:_MOST_ERRORS]
        if "NCCL" in error.message and not error.known and not error.ignored
        if not any(lines_between(timeout, error) for timeout in timeouts[:64]) and not went_on(context, error)
    ]
    told = [(error, why) for error in errors if (why := reasons.reason(context, error))]
    if not told or context.messages(MessageKind.PORT_TAKEN):  # the ranks may have joined another job's store
        return
    first, why = told[0]
    ranks, call = ranks_in(error for error, _ in told), call_in(first.stack)
    of_network = bool(_OF_THE_NETWORK.search(why))
    general = f"check NCCL_SOCKET_IFNAME and NCCL_IB_HCA; {_WITH_DEBUG}" if of_network else _WITH_DEBUG
    logged = reasons.logged_reason(context, first)
    yield context.finding(
        Kind.TRANSPORT if of_network else Kind.RANK_CRASHED,
        f"NCCL fails{f' in `{call}`' if call else ''}: `{reasons.brief(why)}`",
        next((help for words, help in _NCCL_ADVICE if words in why), general),
        on=[logged, first] if logged else [first],
        calls=[Label(ranks, f"raises {reasons.name(first)}", stack=first.stack)],
        details=[
            "a peer that died looks the same, so read its log first" if "onnect" in why else "",
            crashes.on_one_host(context, [error for error, _ in told]),
        ],
    )


def find_killed(context: LogContext) -> Iterator[Finding]:
    """The scheduler or the shell saw a process die, and no launcher says which."""
    outside = context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED)
    at_a_limit = any(each.values[1] for each in context.messages(MessageKind.CANCELLED))  # or a pre-emption
    # Slurm reports a lack of memory only when the step ends, which may be after the other ranks' timeouts.
    memory = [] if at_a_limit else context.messages(MessageKind.HOST_OUT_OF_MEMORY)
    other_causes = [*outside, *context.events_of(TimedOut)[:64]]
    deaths = [
        event
        for event in context.messages(MessageKind.SHELL_SAW_SIGNAL)
        if event.values[0] in crashes.OWN_SIGNALS and not went_on(context, event)
        if not any(lines_between(each, event) for each in other_causes)
    ]
    unknown = ["the log does not say which rank it was"]
    if memory:
        message = "a process of the job is killed: its host ran out of memory"
        silent = without_symptoms(context) if context.timed_out_calls and context.victims else set()
        yield context.finding(
            Kind.RANK_CRASHED,
            message,
            advice.HOST_MEMORY,
            on=[*memory[:1], *deaths, *context.symptoms[:1]],
            calls=context.wait_labels(),
            details=[*unknown, f"{doing(silent, 'is')} silent while the others time out" if silent else ""],
        )
    elif deaths and deaths[0].values[0] == "SIGKILL" and _LAUNCHER.search(deaths[0].values[1]):
        help = "find out who sent it: `kill -9`, a limit of the scheduler, or the out-of-memory killer (see `dmesg`)"
        yield context.finding(Kind.RANK_CRASHED, "the launcher itself dies of SIGKILL", help, on=deaths[:1])
    elif deaths:
        signal = deaths[0].values[0]
        usually = ", most often from the kernel when memory runs out" if signal == "SIGKILL" else ""
        message = f"a process of the job dies of {signal}{usually}"
        yield context.finding(Kind.RANK_CRASHED, message, advice.for_signal(signal), on=deaths[:1], details=unknown)


def find_reason_of_exit(context: LogContext) -> Iterator[Finding]:
    """A worker exits with an error code, or the log ends, right after an error was printed."""
    if context.timed_out_calls:
        return
    outside = context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED)
    ends = [*context.events_of(WorkerEnded), *context.messages(MessageKind.SHELL_SAW_SIGNAL)]
    end = min(ends, key=lambda event: event.line or 0, default=None)
    if any(end is None or each.file != end.file or lines_between(each, end) for each in outside):
        return
    launchers_lines, traceback_lines = (_LAST_LINES, _TRACEBACK_LINES) if end else (_CLOSING_LINES, _CLOSING_LINES)
    if failed := [
        error for error in own_errors.of_launchers(context) if _is_last(context, error, end, launchers_lines)
    ]:
        message = f"the launcher fails with {reasons.headline(failed[0])}"
        yield context.finding(
            Kind.RANK_CRASHED, message, "correct the launch command or its configuration", on=failed[:1]
        )
        return
    caught = [error for error in own_errors.caught(context) if _is_last(context, error, end, traceback_lines)]
    if caught:
        same = [error for error in caught if error.type == caught[-1].type]
        yield crashes.raised(context, same, blame=False, on=[end] if end else [])
        return
    for source, most_lines in (_HOW_NEAR_AN_EXIT if end else _HOW_NEAR_THE_LOGS_END).items():
        if source is ErrorSource.UNCAUGHT and context.messages(MessageKind.STORE_LOST, MessageKind.PEER_LOST):
            continue  # it follows from another process's end
        logged = [each for each in context.events_of(ErrorLogged) if each.source is source][-_MOST_ERRORS:]
        if told := [each for each in logged if _is_last(context, each, end, most_lines)]:
            yield _logged(context, told, end)
            return


def _is_last(context: LogContext, event: LogEvent, end: LogEvent | None, most_lines: int) -> bool:
    if went_on(context, event):
        return False
    if end is not None and end.file == event.file:
        return bool(shortly_before([event], end, most_lines))
    return is_near_the_end(context, event, min(most_lines, _LAST_LINES) if end else most_lines)


def _logged(context: LogContext, told: list[ErrorLogged], end: LogEvent | None) -> Finding:
    first = told[0]
    if isinstance(end, WorkerEnded):
        how = f"dies of {end.signal}" if end.signal else f"exits with code {end.code}"
    else:
        how = "ends"
    if first.source is ErrorSource.USAGE:
        message, help = f"the program {how} at its start", "correct the command line, which every rank shares"
    else:
        ranks = ranks_in(each for each in told if each.reason == first.reason)
        message = (
            doing(ranks, how) if ranks and isinstance(end, WorkerEnded) and end.rank in ranks else f"a worker {how}"
        )
        help = advice.for_exception("", first.reason)
    return context.finding(
        Kind.RANK_CRASHED,
        f"{message}, after `{reasons.brief(first.reason)}`",
        help,
        on=[first, end] if end else [first],
    )
