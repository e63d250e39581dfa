"""Ranks wait for a rank that is alive and sits outside communication."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.findings.health import HealthReview
from hangdoctor.analysis.knowledge import activities, stack_patterns, thread_kinds
from hangdoctor.analysis.knowledge.activities import Activity
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.ranks import doing
from hangdoctor.model.stacks import Stack


def find(context: CheckContext) -> Iterator[Finding]:
    outside = {
        absent.process: waits[0]
        for absent, waits in context.wait_graph.blocking_ranks.items()
        if absent.certain and absent.process and _is_outside(context, absent.process)
        if not (waits[0].missing.any_of and context.wait_graph.cycles)
    }
    if not outside:
        return
    wait = next(iter(outside.values()))
    ranks = wait.world.ranks
    stuck = {each: activity(context, each) for each in outside if each in ranks}
    first, culprits = next(iter(stuck)), [ranks[each] for each in stuck]
    state = stuck[first].text if len(set(stuck.values())) == 1 else "outside communication"
    waiting = context.wait_graph.waiting_with(wait)
    what = describe.title(wait.call) if wait.call else f"`{wait.membership.opening.how}`"
    loading = (each for each in stuck if stuck[each] is Activity.LOADER_WORKER)
    workers = [label for each in loading for label in _loader_workers(each, ranks[each])]
    ended = (each for each in stuck if stuck[each] is Activity.SCRIPT_ENDED)
    lingering = [label for each in ended for label in _threads_at_exit(context, each, ranks[each])]
    sides = [Label((ranks[each],), stuck[each].text, stack=_stack(each)) for each in stuck]
    health = HealthReview({each: ranks[each] for each in stuck})
    yield context.finding(
        Kind.RANK_STUCK,
        Certainty.LIKELY,
        wait.world,
        f"{doing(culprits, 'is')} {state}, while {doing((each.rank for each in waiting), 'waits')} in {what}",
        health.help or stuck[first].help.format(pid=first.started.pid if first.started else "PID"),
        culprits=culprits,
        calls=[*sides, *workers[:2], *labels.of_waits(waiting), *lingering[:2]],
        details=health.details(),
        keeps_help=health.help is not None,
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
    thread = _thread_to_show(process)
    if process.vitals and process.vitals[-1].stopped:
        return Activity.STOPPED
    if process.gone or thread is None:
        return Activity.ENDED_UNSEEN if process.gone else Activity.NO_STACK
    return activity_of_thread(context, process, thread)


def activity_of_thread(context: CheckContext, process: Process, thread: ThreadSample) -> Activity:
    state, kernel_wait = thread_waits.kernel_wait(process, thread.native_id) or ("", "")
    code = labels.line_of(context.sources, thread.stack.frames[0] if thread.stack.frames else None)
    busy = (thread_waits.cpu_share(process, thread.native_id) or 0) > thread_waits.BUSY_SHARE
    found = activities.of_sample(thread, code, state, kernel_wait, busy=busy, on_gpu=bool(process.devices))
    return Activity.STAND_IN_GPU if found is Activity.GPU and process.is_rehearsed else found


def _thread_to_show(process: Process) -> ThreadSample | None:
    return thread_waits.in_debugger(process) or thread_waits.main_thread(process)


def _stack(process: Process) -> Stack | None:
    """Where it stands, or else where it made its last call."""
    where = _thread_to_show(process) or next(iter(process.last_calls(1)), None)
    return where.stack if where else None


def _loader_workers(process: Process, rank: int) -> Iterator[Label]:
    """Those that are in the user's code, and not idle."""
    for pid, stack in process.vitals[-1].children if process.vitals else ():
        if stack.user[:1] == stack.outside_torch[:1] and not stack.passes("multiprocessing/queues.py", "get"):
            yield Label((rank,), f"DataLoader worker, pid {pid}", stack=stack)


def _threads_at_exit(context: CheckContext, process: Process, rank: int) -> Iterator[Label]:
    for thread in thread_kinds.awaited_at_exit(process.samples[-1].threads):
        yield Label((rank,), activity_of_thread(context, process, thread).text, stack=thread.stack, thread=thread.name)
