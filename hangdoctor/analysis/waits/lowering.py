"""Turns each process's unfinished calls into the solver's steps, under the rules of each call's backend.

In a real run, whatever a host thread has passed is done, so only the place where it stands becomes a step. In a
prediction nothing has happened yet, so every place does.

Stand-in GPUs record what each stream and each host waits for. Elsewhere that is inferred from the calls and the stacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hangdoctor.analysis.knowledge import rule, stack_patterns, thread_kinds
from hangdoctor.analysis.knowledge.backends import BackendRules
from hangdoctor.analysis.knowledge.rule import WaitRule
from hangdoctor.analysis.knowledge.thread_kinds import GpuWait
from hangdoctor.analysis.matching import completion, thread_waits
from hangdoctor.analysis.matching.replay import Replay, on_pair_communicator
from hangdoctor.analysis.matching.stream_log import HostStop
from hangdoctor.analysis.matching.thread_waits import HostWait
from hangdoctor.analysis.matching.worlds import Call, Membership, NonMemberRun, Process
from hangdoctor.analysis.waits.process_steps import Need, ProcessSteps
from hangdoctor.analysis.waits.set_up import SetUpLowering
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.analysis.waits.sync_points import SyncPoints, graded
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.ops import BARRIERS
from hangdoctor.model.stacks import Stack

DEFAULT_STREAM = 0


@dataclass(frozen=True, slots=True)
class Lowered:
    """The steps of some processes."""

    sync_points: SyncPoints
    host_waits: dict[Process, list[HostWait]]
    steps: list[WaitStep]


def lower(replay: Replay, processes: Sequence[Process]) -> Lowered:
    sync_points = SyncPoints(replay)
    waits = {process: thread_waits.host_waits(process) for process in processes}
    steps = [step for process in processes for step in ProcessLowering(process, sync_points).whole(waits[process])]
    return Lowered(sync_points, waits, steps + sync_points.close())


class ProcessLowering:
    def __init__(self, process: Process, sync_points: SyncPoints) -> None:
        self.process, self.sync_points = process, sync_points
        self.predicting = sync_points.replay.predicting
        self.steps = ProcessSteps(process, sync_points)
        self._set_up = SetUpLowering(self.steps)
        self._has_streams = process.observes("streams")
        self._stream_waits: dict[int, list[tuple[int, Stack | None]]] = {}
        self._queues: dict[object, WaitStep] = {}
        self._streams: dict[object, WaitStep] = {}
        self._ends: dict[int, WaitStep] = {}

    def whole(self, waits: Sequence[HostWait]) -> list[WaitStep]:
        """`waits` are those in which its threads stand."""
        process = self.process
        if self.predicting:
            calls = process.calls(range(process.history.size))
        else:
            calls = completion.open_calls(process) if process.has_queued_backend else []
        stops = process.streams.stops_between(0, process.last_id + 1)
        creations: list[Membership | NonMemberRun] = [*process.memberships.values(), *process.non_member_runs]
        self.take(creations, calls, [call for call in calls if call.wait_id], stops)
        if self.predicting:
            return self.steps.made
        for wait in waits:
            self._stand(wait)
        sample = process.sample
        for thread in sample.threads if sample and not self._has_streams else ():
            if not any(wait.thread == thread.thread for wait in waits):
                self._wait_for_gpu(thread, calls)
        for call in filter(None, map(process.call, sample.callbacks if sample else ())):
            self._await_callback(call)
        return self.steps.made

    def take(
        self,
        creations: Sequence[Membership | NonMemberRun],
        calls: list[Call],
        waited: list[Call],
        stops: list[HostStop],
    ) -> None:
        """Lower the next things that the process does. `waited` are the calls for which it then begins to wait."""
        self._stream_waits = self.process.streams.waits_of(calls[0].id, calls[-1].id) if calls else {}
        items: list[tuple[int, Membership | NonMemberRun | Call | HostStop | list[Call]]] = []
        items += [(each.opening.at if isinstance(each, Membership) else each.fact.at, each) for each in creations]
        items += [(batch[0].id, batch) for batch in _batches(calls)]
        items += [(call.wait_id, call) for call in waited if call.signature.is_async is not False]
        items += [(stop.id, stop) for stop in stops]
        for _, item in sorted(items, key=lambda pair: pair[0]):
            if isinstance(item, list):
                self._issue(item)
            elif isinstance(item, Call):
                self._wait(item, item.wait_thread, rule.WAITED_STREAM)
            elif isinstance(item, HostStop):
                self._stop(item)
            elif isinstance(item, NonMemberRun):
                self._set_up.get_past(item)
            else:
                self._set_up.create(item)

    def forget_taken(self) -> None:
        self.steps.forget_taken()
        self._ends = {call: end for call, end in self._ends.items() if not end.taken}

    def _issue(self, batch: list[Call]) -> None:
        """On a backend that queues, a call starts after its host, its communicator and its stream have got to it."""
        first, steps = batch[0], self.steps
        rules, signature, thread = first.rules, first.signature, first.thread
        if not rules.queued:
            for call in batch:
                self.sync_points.arrive_for(call, steps.add(call, steps.host(thread)))
                if call.signature.is_async is False or (call.flags & CallFlag.INTERNAL and not call.signature.label):
                    self._wait(call, thread, rule.STREAM)
            return
        queue, device = _communicator(first, rules), ("kernels", signature.device)
        if not rules.tags:
            self._set_up.use(batch, queue)
        start = steps.add(
            first,
            steps.host(thread),
            (self._queues.get(queue) if not rules.tags or not signature.is_p2p else None, graded(rule.QUEUE, rules)),
            (self._streams.get(self._inferred_stream(first)), rule.PROGRAM),
            *(self._recorded_waits(batch, rules) if self._stream_waits else ()),
        )
        if rules.one_kernel and not signature.is_p2p and device in self._queues:
            start.needs.append((self._queues[device], rules.one_kernel))
        finishes = []
        for call in batch:
            self.sync_points.arrive_for(call, start)
            finishes.append(self._run(call, start))
        end = finishes[0] if len(batch) == 1 else steps.add(first, *((step, rule.PROGRAM) for step in finishes))
        for call in batch:
            self._ends[call.id] = end
        self._queues[queue] = end
        if not signature.is_p2p:
            self._queues[device] = end
        if signature.is_async is False or (signature.is_async is None and not self.process.observes("waits")):
            self._wait(first, thread, rule.STREAM if signature.is_async is False else rule.WAITED_STREAM)

    def _recorded_waits(self, batch: list[Call], rules: BackendRules) -> Iterator[Need]:
        """A wait that a line asked for gets a step of its own, by which a finding can show that line."""
        for earlier, stack in (each for call in batch for each in self._stream_waits.get(call.id, ())):
            end = self._ends.get(earlier)
            if end is None or stack is None:
                yield end, graded(rule.STREAM, rules)
                continue
            step = self.steps.add(end.subject, (end, rule.PROGRAM))
            step.stack, step.on_stream = stack, True
            yield step, graded(rule.STREAM_WAIT, rules)

    def _inferred_stream(self, call: Call) -> tuple[object, ...] | None:
        """What a wait for the call is taken to hold back. None where the recording says which calls that is."""
        signature = call.signature
        if not self._has_streams:
            return signature.device, signature.stream
        recorded = call.membership.recorded_rules(signature.device_type)
        if not recorded.queued:
            return signature.device, signature.stream
        # Waits within one communicator are not recorded, and another release may split that communicator up.
        is_split_up = call.rules.pair_communicators and not recorded.pair_communicators
        return (signature.device, signature.stream, call.group) if is_split_up else None

    def _run(self, call: Call, start: WaitStep) -> WaitStep:
        """Unless the call is known to be pending, it waits only where no buffer could have let it finish."""
        if self.predicting or completion.is_pending(call) or not self.process.observes("waits"):
            return self.steps.add(call, (start, rule.PROGRAM), sync_point=self.sync_points.for_call(call))
        step = self.steps.add(call, (start, rule.PROGRAM))
        if sync_point := self.sync_points.for_call(call, least=True):
            step.sync_point = sync_point
            step.needs.append((sync_point, rule.UNCONFIRMED))
        return step

    def _wait(self, call: Call, thread: int, why: WaitRule) -> None:
        rules = call.rules
        if not rules.queued:
            if self.predicting:
                self.steps.block(thread, call, sync_point=self.sync_points.for_call(call))
            return
        end, stream = self._ends.get(call.id), self._inferred_stream(call)
        if stream is not None:
            earlier = self._streams.get(stream), rule.PROGRAM
            end = self._streams[stream] = self.steps.add(call, earlier, (end, graded(why, rules)))
        if not self.predicting:
            return
        reads_objects = stream is not None and stack_patterns.receives_objects(call.stack)
        if call.signature.op in BARRIERS or reads_objects or rules.wait_blocks_host:
            self.steps.block(thread, call, (end, rule.HOST_WAIT))

    def _stop(self, stop: HostStop) -> None:
        if end := self._ends.get(stop.call):
            step = self.steps.block(stop.thread, end.subject, (end, rule.GPU_WAIT))
            step.stack, step.on_gpu = stop.stack, True

    def _stand(self, wait: HostWait) -> None:
        """The step of a thread that was seen waiting for a call."""
        call = wait.call
        if call.rules.queued:
            blocks = call.rules.wait_blocks_host or call.signature.op in BARRIERS or wait.timeout_s is not None
            inside_barrier = call.signature.op in BARRIERS and call.signature.is_async is False
            if call.id not in self._ends or not (call.returned or inside_barrier):
                return
            why = rule.GPU_WAIT if wait.on_gpu else replace(rule.HOST_WAIT, inferred=not blocks)
            step = self.steps.add(call, (self._ends[call.id], graded(why, call.rules)))
        else:
            step = self.steps.add(call, sync_point=self.sync_points.for_call(call))
        step.thread, step.stack, step.unrecorded = wait.thread, wait.stack, wait.unrecorded
        step.failed, step.timeout_s, step.on_gpu = wait.failed, wait.timeout_s, wait.on_gpu

    def _await_callback(self, call: Call) -> None:
        step = self.steps.add(call)
        step.callback = True
        end = self._ends.get(call.id) if call.rules.queued else self.sync_points.for_call(call)
        step.needs += [] if end is None else [(end, rule.PROGRAM)]

    def _wait_for_gpu(self, thread: ThreadSample, calls: list[Call]) -> None:
        """Which stream is current is not recorded, so a read is taken to wait only for the default one."""
        wait, own = thread_kinds.gpu_wait(thread), [call for call in calls if call.thread == thread.thread]
        if wait is None or not own:
            return
        device = own[-1].signature.device
        if wait is GpuWait.DEVICE:
            ends = [self._ends.get(call.id) for call in calls if call.signature.device == device]
        else:
            ends = [self._streams.get((device, DEFAULT_STREAM))]
        step = self.steps.add(own[-1], *((end, graded(rule.GPU_WAIT, own[-1].rules)) for end in dict.fromkeys(ends)))
        step.thread, step.stack, step.on_gpu = thread.thread, thread.stack, True


def _communicator(call: Call, rules: BackendRules) -> tuple[object, ...]:
    on_pair = call.signature.is_p2p and on_pair_communicator(rules, call.batched)
    pair = sorted((call.rank, call.peer)) if on_pair and call.peer is not None else ()
    return call.group, call.signature.sequence, *pair


def _batches(calls: list[Call]) -> Iterator[list[Call]]:
    """The calls of each `batch_isend_irecv` together, and every other call alone."""
    open_batches: dict[int, list[Call]] = {}  # by thread
    for call in calls:
        batch = open_batches.get(call.thread)
        if batch and call.batched and not call.flags & CallFlag.OPENS_BATCH and batch[0].membership is call.membership:
            batch.append(call)
            continue
        if batch:
            yield batch
        open_batches[call.thread] = [call]
    yield from open_batches.values()
