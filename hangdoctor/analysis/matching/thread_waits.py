"""Which call each thread of a process waits for, and what the operating system saw the thread do."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hangdoctor.analysis.knowledge import purposes, stack_patterns, thread_kinds
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.stacks import PYTHON, TORCH, Stack

MOST_HIDDEN_CALLS = 512
BUSY_SHARE = 0.1
# Kernel functions in which no thread waits for a GPU. One that does spins, or sleeps in `poll` or on a futex, whose
# function newer kernels name `futex_do_wait`.
_OTHER_KERNEL_WAITS = re.compile(
    "sleep|pause|pipe|skb?_wait|wait_woken|accept|select|unix|tty|^do_wait|ep_poll|epoll|locks_"
)


@dataclass(frozen=True, slots=True)
class HostWait:
    thread: int
    call: Call
    stack: Stack | None
    timeout_s: float | None = None
    unrecorded: bool = False
    failed: bool = False
    on_gpu: bool = False  # the line reads a tensor or synchronises, and the call is in the way


def host_waits(process: Process) -> list[HostWait]:
    """The calls for which its threads wait, or waited where its log ends."""
    waits = []
    for thread, wait in process.waits.items():
        if call := process.call(wait.call):
            waits.append(HostWait(thread, call, wait.stack or call.stack, wait.timeout_s))
    for wait in process.failed_waits:
        call = process.call(wait.call)
        if call and not completion.is_done(call) and not _recovered(process, call, wait.id):
            waits.append(HostWait(call.wait_thread, call, wait.stack or call.stack, wait.timeout_s, failed=True))
    waits += host_stops(process)
    for thread in process.newest.keys() - {wait.thread for wait in waits}:
        waits += [wait for wait in _unrecorded(process, thread) if not _would_have_left_a_mark(wait)]
    return waits


def host_stops(process: Process) -> list[HostWait]:
    """The recorded stops that nothing shows to be over. A stop has no closing mark."""
    waits = []
    for thread, stops in process.streams.newest_stops.items():
        stack = _stack_of(process, thread)
        for stop in stops.values():
            seen_elsewhere = stack is not None and stop.stack is not None and stack.user[:1] != stop.stack.user[:1]
            call = None if seen_elsewhere or process.newest_fact.get(thread, 0) > stop.id else process.call(stop.call)
            if call and not completion.is_done(call):
                waits.append(HostWait(thread, call, stop.stack, on_gpu=True))
    return waits


def _would_have_left_a_mark(wait: HostWait) -> bool:
    rules = wait.call.rules
    return wait.unrecorded and rules.queued and not rules.wait_blocks_host and wait.call.process.observes("streams")


def _recovered(process: Process, call: Call, failed_at: int) -> bool:
    return bool((process.history.waited_after(failed_at) & (process.history["thread"] == call.thread)).any())


def _unrecorded(process: Process, thread: int) -> list[HostWait]:
    """Waits that leave no mark: inside a call that has not returned, or in torch's C++."""
    last = process.last_calls(1, thread)
    if not last:
        return []
    stack, crash = _stack_of(process, thread), process.crash
    if not last[0].returned and not last[0].state & State.COMPLETED:
        seen_elsewhere = stack is not None and last[0].stack is not None and stack.user[:1] != last[0].stack.user[:1]
        return [] if seen_elsewhere else [HostWait(thread, last[0], last[0].stack)]
    if crash is not None and crash.thread == thread:
        stack = crash.stack
    elif stack is None and (process.sample or process.exiting or not _is_unwatched(last[0])):
        return []
    stack = stack or last[0].stack
    if stack is None or not stack.frames or stack.frames[0].package != TORCH:
        return []
    calls = process.last_calls(MOST_HIDDEN_CALLS, thread)
    under = [call for call in calls if _is_unwatched(call) and call.stack and _lies_under(call.stack, stack)]
    return [HostWait(thread, call, stack, unrecorded=True, failed=crash is not None) for call in _last_step(under)]


def _is_unwatched(call: Call) -> bool:
    return call.wait_is_unobservable and not call.state & State.WAITING


def _lies_under(call: Stack, thread: Stack) -> bool:
    """Whether the call was made while the thread was where it is. A traceback may lack the outermost frames."""
    top = thread.frames[0]
    if top not in call.frames:
        return False
    rest = call.frames[call.frames.index(top) :]
    return rest[: len(thread.frames)] == thread.frames


def _last_step(calls: list[Call]) -> list[Call]:
    starts = [number for number, call in enumerate(calls) if call.signature.label == purposes.FIRST_BUCKET]
    return calls[starts[-1] :] if starts else calls[-32:]


def _stack_of(process: Process, thread: int) -> Stack | None:
    sample = process.sample
    if sample is None:
        return None
    name = process.thread_names.get(thread)
    own = (each for each in sample.threads if (each.thread == thread if sample.inside else each.name == name))
    return next((each.stack for each in own), None)


def main_thread(process: Process) -> ThreadSample | None:
    """Where it stood in the last round, unless it has moved since. Other threads may have."""
    if not process.samples or process.gone:
        return None
    last = process.samples[-1]
    main = next((each for each in last.threads if each.name == "MainThread"), last.threads[0] if last.threads else None)
    if process.sample is not None or main is None:
        return main
    made = [*(each.opening for each in process.memberships.values()), *(run.fact for run in process.non_member_runs)]
    own = [fact.at for fact in made if fact.thread == main.thread]
    unmoved = main.thread is not None and max([process.newest.get(main.thread, 0), *own]) < last.at
    return main if unmoved and process.stopped and not process.lost_before else None


def in_debugger(process: Process) -> ThreadSample | None:
    threads = process.sample.threads if process.sample else ()
    own = (thread for thread in threads if thread.stack.user)
    return next((t for t in own if stack_patterns.in_debugger(t.stack)), None)


def may_wait_for_gpu(process: Process, thread: ThreadSample) -> bool:
    """Almost any line can, through a copy or a full launch queue. False where it is seen to do something else."""
    if thread_kinds.gpu_wait(thread) is not None:
        return True
    top = thread.stack.frames[0] if thread.stack.frames else None
    if top is None or top.package == PYTHON or thread.stack.passes(stack_patterns.DATA_LOADER):
        return False
    seen = [each for vitals in process.vitals for each in vitals.threads if each[0] == thread.native_id]
    return not all(state in "DT" or _OTHER_KERNEL_WAITS.search(wait) for _, state, _, wait in seen)


def cpu_share(process: Process, native_id: int | None) -> float | None:
    """How much of a core a thread has used over the last rounds of sampling."""
    if len(process.vitals) < 2:
        return None
    first, last = process.vitals[0], process.vitals[-1]
    before, after = ({each[0]: each[2] for each in vitals.threads} for vitals in (first, last))
    if native_id not in before or native_id not in after or last.time_ns <= first.time_ns:
        return None
    return (after[native_id] - before[native_id]) / ((last.time_ns - first.time_ns) / 1e9)


def kernel_wait(process: Process, native_id: int | None) -> tuple[str, str] | None:
    """The thread's state letter, and the kernel function in which it sleeps."""
    threads = process.vitals[-1].threads if process.vitals else ()
    return next(((state, wait) for thread, state, _, wait in threads if thread == native_id), None)


def stays_asleep(process: Process, thread: ThreadSample) -> bool:
    """Whether it slept on a lock through every round, as it does in a wait of torch's C++."""
    seen = [each for vitals in process.vitals for each in vitals.threads if each[0] == thread.native_id]
    on_lock = all(state == "S" and (not wait or "futex" in wait) for _, state, _, wait in seen)
    return len(seen) >= 3 and on_lock and seen[0][2] == seen[-1][2]


def natives_are_idle(process: Process) -> bool:
    """Whether no thread without Python on it, such as a backend's, is at work."""
    python = {thread.native_id for thread in process.samples[-1].threads} if process.samples else set()
    natives = [each[0] for each in (process.vitals[-1].threads if process.vitals else ()) if each[0] not in python]
    return bool(natives) and all((cpu_share(process, native) or 0) < BUSY_SHARE for native in natives)
