"""Where each process stands, from its last stack dump or from the traceback of its wait."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Label, ThreadStack
from hangdoctor.model.log_events import DumpedThread, Said, StacksDumped, Threw, TimedOut
from hangdoctor.model.ranks import named


@dataclass(frozen=True, slots=True)
class Stand:
    said: Said
    thread: DumpedThread | None  # the one in a call, else the main one; None where stacks could not be read
    call: str | None = None
    hidden_wait: bool = False
    moving: bool = False
    stopped: bool = False

    @property
    def text(self) -> str:
        if self.stopped or self.thread is None:
            return "stopped by a signal" if self.stopped else "its stack could not be read"
        if self.call:
            return self.call + "".join(_argument(name, value) for name, value in self.thread.arguments)
        if self.hidden_wait:
            in_backward = self.thread.stack.passes("torch/autograd/__init__.py", "backward")
            return "backward, which may wait for gradients" if in_backward else "in no call, but may wait for one"
        return stack_patterns.activity(self.thread.stack) or self.thread.state or "in no call"


def _argument(name: str, value: str) -> str:
    if name == "group":
        return " on the default group" if value == "None" else "" if "<" in value else f" on {value}"
    return "" if value == "None" or (name, value) == ("tag", "0") else f", {name}={value}"


def stands(hearing: Hearing) -> list[Stand]:
    dumps: dict[Hashable, list[StacksDumped]] = {}
    for dump in hearing.of(StacksDumped):
        known = dump.rank if dump.rank is not None else (dump.host, dump.pid) if dump.pid else (dump.file, dump.at)
        if not any(
            thread.main and thread.stack.passes("_utils/worker.py") for thread in dump.threads
        ):  # a DataLoader's
            dumps.setdefault(known, []).append(dump)
    found: dict[Hashable, Stand] = {key: _dumped(history) for key, history in dumps.items()}
    failures = [said for said in hearing.symptoms if not isinstance(said, TimedOut) or said.backend == "gloo"]
    interrupts = [threw for threw in hearing.of(Threw) if threw.type == "KeyboardInterrupt"]
    for said in (*failures, *interrupts):
        if said.stack and said.rank is not None and said.rank not in found:
            source = said.source if isinstance(said, Threw) else None
            call = stack_patterns.call_in(said.stack)
            hidden = not isinstance(said, Threw) or stack_patterns.waits_unseen(said.stack, source, True)
            found[said.rank] = Stand(
                said, DumpedThread(None, said.stack, True, source=source), call, hidden and not call
            )
    return list(found.values())


def _dumped(history: list[StacksDumped]) -> Stand:
    dump = history[-1]
    thread = _telling(dump)
    earlier = _telling(history[-2]) if len(history) > 1 else None
    moved = earlier is not None and thread is not None and earlier.stack != thread.stack
    call = stack_patterns.call_in(thread.stack) if thread else None
    hidden = thread is not None and not call and stack_patterns.waits_unseen(thread.stack, thread.source, dump.uses_gpu)
    # A loop can stand in one call at every sample. On the CPU a thread that waits sleeps until its call completes.
    passed = (
        dump.woke and dump.uses_gpu is False and (hidden or (call is not None and call not in stack_patterns.SET_UP))
    )
    moving = passed or (moved if dump.changed is None else dump.changed)
    return Stand(dump, thread, call, hidden, moving, dump.state == "stopped")


def _telling(dump: StacksDumped) -> DumpedThread | None:
    """The collective can be in autograd's unnamed thread while the main one only waits in `backward`."""
    ranked = sorted(dump.threads, key=lambda thread: (not stack_patterns.call_in(thread.stack), not thread.main))
    return ranked[0] if ranked else None


def ranks_at(some: Iterable[Stand]) -> tuple[int, ...]:
    return tuple(sorted(stand.said.rank for stand in some if stand.said.rank is not None))


def who(some: list[Stand]) -> str:
    """Ranks where they are known, else pids."""
    if all(stand.said.rank is not None for stand in some):
        return named(ranks_at(some))
    pids = [str(stand.said.pid) for stand in some if stand.said.pid]
    return (
        f"pid {', '.join(pids[:4])}" if len(pids) == len(some) <= 4 else f"{len(some)} process{'es' * (len(some) > 1)}"
    )


def labels(some: Iterable[Stand]) -> list[Label]:
    """Equal stacks merged, the rarest first."""
    alike: dict[Hashable, list[Stand]] = {}
    for stand in some:
        alike.setdefault((stand.text, stand.thread and stand.thread.stack), []).append(stand)
    return [
        Label(
            ranks_at(same),
            same[0].text + ("" if ranks_at(same) else f" ({who(same)})"),
            stack_patterns.family(same[0].call) if same[0].call else None,
            stack=same[0].thread.stack if same[0].thread else None,
        )
        for same in sorted(alike.values(), key=len)
    ]


def thread_stacks(hearing: Hearing) -> list[ThreadStack]:
    last = {(dump.rank, dump.pid, dump.file): dump for dump in hearing.of(StacksDumped) if dump.rank is not None}
    alike: dict[tuple[str | None, str | None, object], tuple[DumpedThread, set[int]]] = {}
    for dump in last.values():
        for thread in dump.threads:
            name = "MainThread" if thread.main else thread.name or "an unnamed thread"
            alike.setdefault((name, thread.state, thread.stack), (thread, set()))[1].add(dump.rank or 0)
    return [ThreadStack(tuple(sorted(ranks)), name, state, t.stack) for (name, state, _), (t, ranks) in alike.items()]
