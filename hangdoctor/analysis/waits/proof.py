"""Decides whether a job can never move again. This is the only ground on which one is stopped unasked.

A rank counts as stuck only if it has answered three rounds of sampling without doing anything, and each of its threads
is in a wait that cannot end, or can only be woken by another of them. Whatever is unknown counts as able to move,
and so does a rank for which `wakeups` finds another way out. docs/deadlock-proof.md lists all assumptions.

On a backend that queues, only calls that are known to be pending count. Where those can never complete whatever the
hosts do, as in a mismatch, it is enough that the hosts stand still and are not seen to do anything else.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.knowledge.rule import BlockingCondition
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.waits import lowering, timeouts, wakeups
from hangdoctor.analysis.waits.solver import Absent, WaitStep, unfinished
from hangdoctor.analysis.waits.wait_graph import WaitGraph
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.grouping import group_by

ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Proof:
    identity: frozenset[tuple[str, int]]  # equal for as long as nobody in it has moved
    covers_all_ranks: bool  # every live rank is in it
    own_timeout_s: float | None  # the shortest timeout in it that the job has set, and that a library may catch
    needs_dumps: bool


def may_be_deadlocked(replay: Replay) -> bool:
    """Whether stacks are worth taking: it would be a deadlock if no other thread could act."""
    wait_graph = _wait_graph(replay)
    stuck = _deadlocked(wait_graph, lambda process, steps: bool(steps))
    return any(step.process and step.sync_point in stuck for step in stuck)


def find_proof(replay: Replay, wait_graph: WaitGraph | None = None) -> Proof | None:
    wait_graph = wait_graph or _wait_graph(replay)
    rounds = max(([sample.round for sample in each.samples] for each in wait_graph.processes), default=[])
    stuck = _deadlocked(wait_graph, lambda process, steps: _cannot_act(process, steps, rounds, replay.sources))
    waits = [step for step in stuck if step.sync_point in stuck and step.process is not None]
    inside = {step.process for step in stuck if step.process}
    steps, sources = group_by(wait_graph.steps, lambda step: step.process), replay.sources
    if not waits or not all(_stands_still(each, steps[each], stuck, rounds, sources) for each in _on_devices(stuck)):
        return None
    live = [process for process in wait_graph.processes if not process.gone and process.exiting is None]
    worlds = {membership.world for process in inside for membership in process.memberships.values() if membership.world}
    own_timeouts_s = filter(None, (timeouts.own_of_step(step) for step in stuck if _may_time_out(step)))
    return Proof(
        identity=frozenset((process.name, process.last_id) for process in inside),
        covers_all_ranks=all(each in inside or not any(each in world.ranks for world in worlds) for each in live),
        own_timeout_s=min(own_timeouts_s, default=None),
        needs_dumps=any(isinstance(step.subject, Call) and step.subject.rules.queued for step in waits),
    )


def _may_time_out(step: WaitStep) -> bool:
    """Stand-in GPUs have no watchdog, so there a timeout fires only in a wait that blocks the host."""
    call = step.subject
    if isinstance(call, Call) and call.process.is_rehearsed:
        return call.rules.wait_blocks_host or step.timeout_s is not None
    return step.process is not None


def _wait_graph(replay: Replay) -> WaitGraph:
    doubtful = (world for world in replay.registry.worlds if world.is_ambiguous or world.is_inherited)
    unsure = {process for world in doubtful for process in world.ranks}
    live = [each for each in replay.processes.values() if not each.gone and each not in unsure]
    return WaitGraph(lowering.lower(replay, live))


def _deadlocked(wait_graph: WaitGraph, cannot_act: Callable[[Process, list[WaitStep]], bool]) -> set[WaitStep]:
    """Frees, round by round, every process with a thread that may get on, and returns the steps that remain."""
    standing: dict[Process, list[WaitStep]] = {process: [] for process in wait_graph.processes}
    for step in wait_graph.steps:
        if step.process is not None and step.thread is not None:
            standing[step.process].append(step)
    held = {
        process
        for process, steps in standing.items()
        if not process.gone and process.recording_ended is None and not any(step.failed for step in steps)
        if cannot_act(process, steps)
    }
    callbacks = [step for step in wait_graph.steps if step.callback]
    replay = wait_graph.replay
    caught = [step for each in held for step in standing[each] if _is_caught_collective(step, replay.sources)]
    everyone = replay.processes.values()
    anyone_gone = any(process.gone and _shares_a_world(process, held) for process in everyone)

    def may_come(absent: Absent) -> bool:
        # A mismatch never completes, but it ends in an error once a member of it has died.
        if absent.rank is None:
            return anyone_gone
        return not absent.certain or not (absent.never_comes or absent.process in held)

    while True:
        stuck = unfinished(wait_graph.steps, may_come, BlockingCondition.ALWAYS, trust_inferred=False)
        freed = {process for process in held if not _all_threads_stuck(standing[process], stuck)}
        freed |= {step.process for step in callbacks if step.process in held and step not in stuck}
        freed |= _exposed_to_errors(caught, held)
        if not freed:
            return {step for step in stuck if step.process is None or step.process in held or _is_on_device(step)}
        held -= freed


def _is_caught_collective(step: WaitStep, sources: Mapping[str, str]) -> bool:
    call = step.subject
    return isinstance(call, Call) and call.sequence >= 0 and not call.rules.queued and wakeups.is_caught(step, sources)


def _exposed_to_errors(caught: list[WaitStep], held: set[Process]) -> set[Process]:
    """On Gloo any member that is free can make a collective fail, by its own timeout or by leaving the group."""
    calls = [step.subject for step in caught if isinstance(step.subject, Call) and step.process in held]
    groups = {call.group for call in calls}
    open_groups = {group for group in groups if any(group.world.process(rank) not in held for rank in group.members)}
    return {call.process for call in calls if call.group in open_groups}


def _shares_a_world(process: Process, held: set[Process]) -> bool:
    worlds = [in_world.world for in_world in process.world_memberships if in_world.world and not in_world.closed]
    return any(other in world.ranks for world in worlds for other in held)


def _all_threads_stuck(steps: list[WaitStep], stuck: set[WaitStep]) -> bool:
    return {step.thread for step in steps} == {step.thread for step in steps if step in stuck}


def _answered(process: Process, rounds: list[int]) -> bool:
    samples = list(process.samples)
    fresh = all(sample.inside and sample.at > process.last_id for sample in samples)
    in_every_round = len(rounds) >= ROUNDS and [sample.round for sample in samples] == rounds
    return fresh and in_every_round and not process.recording_ended


def _on_devices(stuck: set[WaitStep]) -> set[Process]:
    return {step.process for step in stuck if step.process and step.sync_point in stuck and _is_on_device(step)}


def _stands_still(
    process: Process, own: list[WaitStep], stuck: set[WaitStep], rounds: list[int], sources: Mapping[str, str]
) -> bool:
    """For a process whose GPU is stuck whatever its host does: whether the host has come to a halt behind it."""
    calls = [step.subject for step in own if step in stuck and isinstance(step.subject, Call)]
    held_up = any(step.on_gpu for step in own if step in stuck) or any(call.is_awaited for call in calls)
    if process.sample is None or not held_up:
        return False
    unmarked = () if process.observes("streams") else process.sample.threads
    behind = [each.thread for each in unmarked if thread_waits.may_wait_for_gpu(process, each)]
    callers = {call.thread for call in calls} | {each.thread for each in process.sample.threads if _is_main(each)}
    waiting = [step for step in own if step.thread is not None]
    guessed = [WaitStep(process, thread=thread, on_gpu=True) for thread in behind if thread in callers - {None}]
    return _cannot_act(process, [*waiting, *guessed], rounds, sources)


def _is_main(thread: ThreadSample) -> bool:
    return thread.name == "MainThread"


def _cannot_act(process: Process, steps: list[WaitStep], rounds: list[int], sources: Mapping[str, str]) -> bool:
    """Whether each of its threads stands in one of those steps, or sleeps until another of its threads wakes it."""
    if not steps or not _answered(process, rounds) or thread_waits.in_debugger(process):
        return False
    if wakeups.find(process, steps, sources) is not None:
        return False
    own = [[thread for thread in sample.threads if not thread_kinds.is_service(thread)] for sample in process.samples]
    if any(set(earlier) != set(own[-1]) for earlier in own):
        return False
    waiting = {step.thread for step in steps}
    # Where a thread can be released without any new call, the backend must be seen to have nothing in hand.
    steps = [step for step in steps if not _is_queued(step)]  # a thread that waits for a GPU spins
    needs_idle_backend = any(step.unrecorded or _is_rooted(step) for step in steps)
    for thread in own[-1]:
        if thread.thread in waiting:
            unrecorded = any(step.unrecorded and step.thread == thread.thread for step in steps)
            if unrecorded and not thread_waits.stays_asleep(process, thread):
                return False
        elif not thread_kinds.is_passive(thread) or not thread_waits.stays_asleep(process, thread):
            return False
        else:
            needs_idle_backend |= bool(thread.stack.user)
    return not needs_idle_backend or thread_waits.natives_are_idle(process)


def _is_rooted(step: WaitStep) -> bool:
    call = step.subject
    return isinstance(call, Call) and not call.rules.queued and call.signature.root is not None


def _is_on_device(step: WaitStep) -> bool:
    return _is_queued(step) and step.thread is None


def _is_queued(step: WaitStep) -> bool:
    return isinstance(step.subject, Call) and step.subject.rules.queued
