"""What can end a rank's wait, or act in its place, although no other rank does anything.

Each of these rules out a proof. The assumptions that remain are listed in docs/deadlock-proof.md.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.user_code import handlers
from hangdoctor.analysis.waits import timeouts
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.model.facts import Sampled
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True)
class Wakeup:
    reason: str  # for a report
    stack: Stack | None = None  # of the wait or the call that it concerns


def find(process: Process, waits: Sequence[WaitStep], sources: Mapping[str, str]) -> Wakeup | None:
    """`waits` are the steps in which its threads stand."""
    return next(_all(process, waits, sources), None)


def _all(process: Process, waits: Sequence[WaitStep], sources: Mapping[str, str]) -> Iterator[Wakeup]:
    for step in waits:
        seconds = timeouts.own_of_step(step) if _raises_at_timeout(step) else None
        if seconds and is_caught(step, sources):
            yield Wakeup(f"a timeout of {seconds:g} s, which its code catches", step.place)
        elif seconds and _is_on_a_helper(process, step):
            yield Wakeup(f"a timeout of {seconds:g} s, which would end only a helper thread", step.place)
    sample = process.sample
    if sample is None:
        return
    if sample.serves_rpc:
        yield Wakeup("its RPC agent, which runs whatever another process asks for")
    for call in map(process.call, sample.callbacks):
        if call is None:
            yield Wakeup("a callback on a future that has not completed")
        elif call.signature.timeout_s and timeouts.own_of_call(call):
            yield Wakeup(f"a callback, which runs at its call's timeout of {call.signature.timeout_s:g} s", call.stack)
    yield from _signals(process, sample, sources)
    if any(thread_kinds.is_passive(thread) and thread.stack.user for thread in sample.threads):
        for thread in filter(thread_kinds.is_draining_a_queue, sample.threads):
            yield Wakeup(f"thread `{thread.name}`, which is still working off a queue")


def is_caught(wait: WaitStep, sources: Mapping[str, str]) -> bool:
    """Whether its thread would go on if the wait failed."""
    return handlers.catches_failed_call(sources, wait.place)


def _is_on_a_helper(process: Process, wait: WaitStep) -> bool:
    """A thread without a name is autograd's, which hands its errors on to the one that called `backward`."""
    sampled = process.sample.threads if process.sample else ()
    return any(thread.thread == wait.thread and thread.name not in (None, "MainThread") for thread in sampled)


def _raises_at_timeout(step: WaitStep) -> bool:
    """Elsewhere on a backend that queues, a watchdog ends the process instead."""
    call = step.subject
    return not isinstance(call, Call) or call.rules.wait_blocks_host or not call.returned or step.timeout_s is not None


def _signals(process: Process, sample: Sampled, sources: Mapping[str, str]) -> Iterator[Wakeup]:
    """Handlers run only on the main thread. It leaves a wait of `threading` for them, and no wait of torch's."""
    main = thread_waits.main_thread(process)
    if main is None or not thread_kinds.is_passive(main):
        return
    if sample.handled_signals:
        yield Wakeup(f"its handler for {' or '.join(sample.handled_signals)}, which the main thread would run")
    if handlers.catches_ctrl_c(sources, main.stack):
        yield Wakeup("Ctrl-C, which its main thread catches")
