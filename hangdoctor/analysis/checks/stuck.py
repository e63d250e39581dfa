"""Ranks wait for a rank that is alive and sits outside communication."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import stack_patterns, thread_kinds
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.ranks import doing
from hangdoctor.model.stacks import Stack

SLOW_HELP = "if it is only slow, let it finish or raise the timeout; otherwise look at the line where it stands"


@dataclass(frozen=True, slots=True)
class Activity:
    text: str
    help: str
    stack: Stack | None = None


def find(context: CheckContext) -> Iterator[Finding]:
    outside = {
        absent.process: waits[0]
        for absent, waits in context.wait_graph.outside.items()
        if absent.certain and absent.process and _is_outside(context, absent.process)
        if not (waits[0].missing.any_of and context.wait_graph.cycles)
    }
    if not outside:
        return
    wait = next(iter(outside.values()))
    stuck = {wait.world.ranks[each]: activity(context, each) for each in outside if each in wait.world.ranks}
    first = next(iter(stuck.values()))
    state = first.text if len({each.text for each in stuck.values()}) == 1 else "outside communication"
    waiting = context.wait_graph.waiting_with(wait)
    what = describe.title(wait.call) if wait.call else f"`{wait.membership.opening.how}`"
    workers = [
        Label((wait.world.ranks[process],), f"DataLoader worker, pid {pid}", stack=stack)
        for process in outside
        if process.vitals and process in wait.world.ranks and "DataLoader" in stuck[wait.world.ranks[process]].text
        for pid, stack in process.vitals[-1].children
        if stack.user[:1] == stack.outside_torch[:1] and not stack.passes("multiprocessing/queues.py", "get")
    ]
    yield context.finding(
        Kind.RANK_STUCK,
        Certainty.LIKELY,
        wait.world,
        f"{doing(stuck, 'is')} {state}, while {doing((w.rank for w in waiting), 'waits')} in {what}",
        first.help,
        culprits=stuck,
        calls=[
            *(Label((rank,), each.text, stack=each.stack) for rank, each in stuck.items()),
            *workers[:2],
            *labels.of_waits(waiting),
        ],
    )


def _is_outside(context: CheckContext, process: Process) -> bool:
    """Alive, and known not to be in a call: not even one that its log has lost, or that we cannot see."""
    dead = process.gone and not context.ended_after_the_stall(process)
    if not process.log_is_complete or dead or process.crash is not None or unseen_library(process):
        return False
    main = thread_waits.main_thread(process)
    waiting = {*process.waits, *(wait.thread for wait in context.wait_graph.host_waits[process])}
    if main is None or main.thread is None:
        return not waiting and not process.lost_before and process.observes("waits")
    in_torch = main.stack.passes(stack_patterns.C10D) or main.stack.passes("autograd/graph.py")
    return main.thread not in waiting and not (process.lost_before and in_torch)


def unseen_library(process: Process) -> str | None:
    threads = process.sample.threads if process.sample else ()
    return next(filter(None, (stack_patterns.unrecorded_library(thread.stack) for thread in threads)), None)


def activity(context: CheckContext, process: Process) -> Activity:
    """What its main thread is doing, from the last rounds of sampling."""
    main = thread_waits.in_debugger(process) or thread_waits.main_thread(process)
    last = process.last_calls(1)
    stack = main.stack if main else last[0].stack if last else None
    if process.vitals and process.vitals[-1].stopped:
        pid = process.started.pid if process.started else "PID"
        return Activity(
            "stopped by a signal", f"resume it with `kill -CONT {pid}`, and find out what stopped it", stack
        )
    if process.gone:
        advice = "its node took no stacks before SIGTERM; give all nodes one shared `--dir`, and run it again"
        return Activity("outside communication", advice, stack)
    if main is None or stack is None:
        advice = "allow ptrace so that py-spy can show where it is; the line shown is its last call"
        return Activity("silent and gives no stack", advice, stack)
    if thread_waits.in_debugger(process):
        return Activity("paused at a breakpoint", "remove the breakpoint, or run the job on a terminal", stack)
    if stack_patterns.waits_for_loader_worker(stack):
        return Activity(
            "waiting for a DataLoader worker", "look at what the worker does, or try `num_workers=0`", stack
        )
    if process.devices and thread_kinds.gpu_wait(main):
        advice = "no call holds it up, so a kernel is slow or never ends: see `nvidia-smi` and `dmesg` on its host"
        return Activity("waiting for the GPU", advice, stack)
    state, kernel = thread_waits.kernel_wait(process, main.native_id) or ("", "")
    line = labels.line_of(context.sources, stack.frames[0] if stack.frames else None)
    if re.search(r"\binput\(|stdin|getpass", line) or "tty_read" in kernel:
        return Activity("waiting for input", "answer the prompt by a flag or a variable: nobody can type here", stack)
    if (thread_waits.cpu_share(process, main.native_id) or 0) > thread_waits.BUSY_SHARE or state == "R":
        return Activity(
            "spinning", "if it is only slow, raise the timeout; otherwise see why this loop never ends", stack
        )
    if state == "D":
        return Activity("waiting for a disk", "check the file system that this line uses", stack)
    if "sleep" in kernel or re.search(r"\bsleep\(", line):
        return Activity("asleep", SLOW_HELP, stack)
    if main.untimed or re.search(r"lock|acquire", line, re.IGNORECASE) or "futex" in kernel:
        return Activity("waiting on a lock", "find the thread or process that should release or notify it", stack)
    return Activity(
        "waiting on a pipe or socket" if re.search("pipe|sk_wait|poll|select|unix", kernel) else "asleep",
        SLOW_HELP,
        stack,
    )
