"""Turns each process's unfinished calls into the solver's steps, under the rules of each call's backend.

In a real run, whatever a host thread has passed is done, so only the place where it stands becomes a step. In a
prediction nothing has happened yet, so every place does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hangdoctor.analysis.knowledge import rule, stack_patterns, thread_kinds
from hangdoctor.analysis.knowledge.rule import WaitRule
from hangdoctor.analysis.knowledge.thread_kinds import GpuWait
from hangdoctor.analysis.matching import completion, thread_waits
from hangdoctor.analysis.matching.replay import Replay, on_pair_communicator
from hangdoctor.analysis.matching.thread_waits import HostWait
from hangdoctor.analysis.matching.worlds import Call, Membership, Process
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.analysis.waits.sync_points import SyncPoints, graded
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.ops import BARRIERS, SEND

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
    steps = [step for process in processes for step in _ProcessLowering(process, sync_points, waits[process]).lower()]
    return Lowered(sync_points, waits, steps + sync_points.close())


class _ProcessLowering:
    def __init__(self, process: Process, sync_points: SyncPoints, waits: Sequence[HostWait]) -> None:
        self.process, self.sync_points, self.waits = process, sync_points, waits
        self.predicting = sync_points.replay.predicting
        self.steps: list[WaitStep] = []
        self._hosts: dict[int, WaitStep] = {}
        self._queues: dict[object, WaitStep] = {}
        self._streams: dict[object, WaitStep] = {}
        self._ends: dict[int, WaitStep] = {}
        self._used: set[object] = set()
        self._splits: dict[Membership, int] = {}

    def lower(self) -> list[WaitStep]:
        calls = self._open_calls()
        items: list[tuple[int, Membership | Call | list[Call]]] = []  # creations, waits and batches, with their ids
        items += [(each.opening.at, each) for each in self.process.memberships.values()]
        items += [(batch[0].id, batch) for batch in _batches(calls)]
        items += [(call.wait_id, call) for call in calls if call.wait_id and call.signature.is_async is not False]
        for _, item in sorted(items, key=lambda pair: pair[0]):
            if isinstance(item, Membership):
                self._create(item)
            elif isinstance(item, Call):
                self._wait(item, item.wait_thread, rule.WAITED_STREAM)
            else:
                self._issue(item)
        for wait in () if self.predicting else self.waits:
            self._stand(wait)
        sample = None if self.predicting else self.process.sample
        for thread in sample.threads if sample else ():
            self._wait_for_gpu(thread, calls)
        for call in filter(None, map(self.process.call, sample.callbacks if sample else ())):
            self._await_callback(call)
        return self.steps

    def _open_calls(self) -> list[Call]:
        process = self.process
        if self.predicting:
            return process.calls(range(process.history.size))
        return completion.open_calls(process) if process.has_queued_backend else []

    def _step(
        self, subject: Call | Membership, *needs: tuple[WaitStep | None, WaitRule], sync_point: WaitStep | None = None
    ) -> WaitStep:
        step = WaitStep(
            self.process, subject, [(need, why) for need, why in needs if need is not None], sync_point=sync_point
        )
        if sync_point is not None:
            step.needs.append((sync_point, rule.PROGRAM))
        self.steps.append(step)
        return step

    def _block(
        self,
        thread: int,
        subject: Call | Membership,
        *needs: tuple[WaitStep | None, WaitRule],
        sync_point: WaitStep | None,
    ) -> WaitStep:
        """A step in which a host thread waits, and which all its later steps follow."""
        step = self._step(subject, (self._hosts.get(thread), rule.PROGRAM), *needs, sync_point=sync_point)
        step.thread, self._hosts[thread] = thread, step
        return step

    def _arrive(self, key: object, rank: int, thread: int, subject: Call | Membership) -> None:
        self.sync_points.arrive(key, rank, self._step(subject, (self._hosts.get(thread), rule.PROGRAM)))

    def _create(self, membership: Membership) -> None:
        if membership.world_membership is None or membership.world is None:
            return
        standing = self.predicting or (not membership.ready and _still_there(membership))
        thread, rules = membership.opening.thread, membership.rules("cuda")
        world_rules = membership.world_membership.rules("cuda")
        if membership.opening.how == "split_group":
            self._split(membership, membership, thread, standing, membership.opening.parent)
        elif membership.group is None:
            splits = world_rules.non_members_split and (rules.queued or world_rules.splits_for_gloo)
            if splits and membership.name is not None:
                self._split(membership, membership, thread, standing)
        elif rules.members_split == "at creation":
            self._split(membership, membership, thread, standing)
        elif standing and (rules.creation_waits or membership.rules("cpu").creation_waits):
            group, why = membership.group, graded(rule.CREATION, membership.rules("cpu"))
            self._arrive(group, membership.rank, thread, membership)
            sync_point = self.sync_points.require_cached(
                group, group.world, group.members, group.memberships.__contains__, why
            )
            step = self._block(thread, membership, sync_point=sync_point)
            step.failed, step.timeout_s = membership.failed, membership.opening.timeout_s

    def _split(
        self,
        membership: Membership,
        subject: Call | Membership,
        thread: int,
        standing: bool,
        parent: Sequence[int] | None = None,
    ) -> None:
        in_world, world = membership.world_membership, membership.world
        assert in_world is not None and world is not None
        if parent is not None and len(parent) < world.size:
            return  # the queue of a subgroup's splits is not modelled
        self._splits[in_world] = count = self._splits.get(in_world, 0) + 1
        key = (world, "split", count)
        self._arrive(key, membership.rank, thread, subject)
        if standing:
            why = graded(rule.SPLIT, in_world.rules("cuda"))

            def has(rank: int) -> bool | None:
                return False if world.process(rank) else None

            self._block(
                thread, subject, sync_point=self.sync_points.require_cached(key, world, range(world.size), has, why)
            )

    def _issue(self, batch: list[Call]) -> None:
        """On a backend that queues, a call starts after its host, its communicator and its stream have got to it."""
        first = batch[0]
        rules, signature, thread = first.rules, first.signature, first.thread
        if not rules.queued:
            for call in batch:
                self._arrive(self.sync_points.key(call), call.rank, thread, call)
                if call.signature.is_async is False or (call.flags & CallFlag.INTERNAL and not call.signature.label):
                    self._wait(call, thread, rule.STREAM)
            return
        queue = self._communicator(first)
        if not rules.tags:
            self._set_up(batch, queue)
        stream, device = (signature.device, signature.stream), ("kernels", signature.device)
        start = self._step(
            first,
            (self._hosts.get(thread), rule.PROGRAM),
            (self._queues.get(queue) if not rules.tags or not signature.is_p2p else None, graded(rule.QUEUE, rules)),
            (self._streams.get(stream), rule.PROGRAM),
        )
        if rules.one_kernel and not signature.is_p2p and device in self._queues:
            start.needs.append((self._queues[device], rules.one_kernel))
        finishes = []
        for call in batch:
            self.sync_points.arrive(self.sync_points.key(call), call.rank, start)
            finishes.append(self._run(call, start))
        end = finishes[0] if len(batch) == 1 else self._step(first, *((step, rule.PROGRAM) for step in finishes))
        self._ends.update(dict.fromkeys((call.id for call in batch), end))
        self._queues[queue] = end
        if not signature.is_p2p:
            self._queues[device] = end
        if signature.is_async is False or (signature.is_async is None and not self.process.observes("waits")):
            self._wait(first, thread, rule.STREAM if signature.is_async is False else rule.WAITED_STREAM)

    def _run(self, call: Call, start: WaitStep) -> WaitStep:
        """Unless the call is known to be pending, it waits only where no buffer could have let it finish."""
        if self.predicting or completion.is_pending(call) or not self.process.observes("waits"):
            return self._step(call, (start, rule.PROGRAM), sync_point=self.sync_points.for_call(call))
        step = self._step(call, (start, rule.PROGRAM))
        if sync_point := self.sync_points.for_call(call, least=True):
            step.sync_point = sync_point
            step.needs.append((sync_point, rule.UNCONFIRMED))
        return step

    def _communicator(self, call: Call) -> tuple[object, ...]:
        on_pair = call.signature.is_p2p and on_pair_communicator(call.rules, call.batched)
        pair = sorted((call.rank, call.peer)) if on_pair and call.peer is not None else ()
        return call.group, call.signature.sequence, *pair

    def _set_up(self, batch: list[Call], communicator: tuple[object, ...]) -> None:
        """The host blocks while a communicator or a connection is made."""
        first = batch[0]
        standing = self.predicting or not all(call.returned for call in batch)
        if not standing or len(first.group.members) == 1:
            return
        if communicator not in self._used and (len(communicator) > 2 or first.rules.lazy_communicator):
            if len(communicator) == 2 and first.rules.members_split == "at first use":
                self._split(first.membership, first, first.thread, standing)
            ranks = [rank for rank in communicator[2:] if isinstance(rank, int)] or first.group.members
            self._meet([(first, communicator, ranks)], rule.COMMUNICATOR)
        connections = {
            (*communicator, (call.rank, call.peer) if call.signature.op == SEND else (call.peer, call.rank)): call
            for call in reversed(batch)
            if call.signature.is_p2p and call.peer not in (None, call.rank)
        }
        new = [(c, key, [c.peer]) for key, c in connections.items() if key not in self._used and c.peer is not None]
        self._meet(new, rule.CONNECTION)

    def _meet(self, places: Sequence[tuple[Call, tuple[object, ...], Sequence[int]]], why: WaitRule) -> None:
        for call, key, _ in places:
            self._used.add(key)
            self._arrive(key, call.rank, call.thread, call)
        for call, key, ranks in places:
            self._block(call.thread, call, sync_point=self._first_use(call, key, ranks, graded(why, call.rules)))

    def _first_use(self, call: Call, key: tuple[object, ...], ranks: Sequence[int], why: WaitRule) -> WaitStep:
        world = call.group.world

        def has(rank: int) -> bool | None:
            process = world.process(rank)
            if process is not None and key in process.used_communicators:
                return True
            return None if process is None or process.lost_before else False

        return self.sync_points.require_cached(key, world, ranks, has, why)

    def _wait(self, call: Call, thread: int, why: WaitRule) -> None:
        rules = call.rules
        if not rules.queued:
            if self.predicting:
                self._block(thread, call, sync_point=self.sync_points.for_call(call))
            return
        end, stream = self._ends.get(call.id), (call.signature.device, call.signature.stream)
        self._streams[stream] = self._step(call, (self._streams.get(stream), rule.PROGRAM), (end, graded(why, rules)))
        on_host = call.signature.op in BARRIERS or stack_patterns.receives_objects(call.stack)
        if self.predicting and (on_host or rules.wait_blocks_host):
            self._block(thread, call, (self._streams[stream], rule.HOST_WAIT), sync_point=None)

    def _stand(self, wait: HostWait) -> None:
        """The step of a thread that was seen waiting for a call."""
        call = wait.call
        if call.rules.queued:
            blocks = call.rules.wait_blocks_host or call.signature.op in BARRIERS or wait.timeout_s is not None
            inside_barrier = call.signature.op in BARRIERS and call.signature.is_async is False
            if call.id not in self._ends or not (call.returned or inside_barrier):
                return
            why = graded(rule.HOST_WAIT if blocks else replace(rule.HOST_WAIT, inferred=True), call.rules)
            step = self._step(call, (self._ends[call.id], why))
        else:
            step = self._step(call, sync_point=self.sync_points.for_call(call))
        step.thread, step.stack, step.unrecorded = wait.thread, wait.stack, wait.unrecorded
        step.failed, step.timeout_s = wait.failed, wait.timeout_s

    def _await_callback(self, call: Call) -> None:
        step = self._step(call)
        step.callback = True
        end = self._ends.get(call.id) if call.rules.queued else self.sync_points.for_call(call)
        step.needs += [] if end is None else [(end, rule.PROGRAM)]

    def _wait_for_gpu(self, thread: ThreadSample, calls: list[Call]) -> None:
        """Which stream is current is not recorded, so a read is taken to wait only for the default one."""
        wait, own = thread_kinds.gpu_wait(thread), [call for call in calls if call.thread == thread.thread]
        if wait is None or not own or any(each.thread == thread.thread for each in self.waits):
            return
        device = own[-1].signature.device
        if wait is GpuWait.DEVICE:
            ends = [self._ends.get(call.id) for call in calls if call.signature.device == device]
        else:
            ends = [self._streams.get((device, DEFAULT_STREAM))]
        step = self._step(own[-1], *((end, graded(rule.GPU_WAIT, own[-1].rules)) for end in dict.fromkeys(ends)))
        step.thread, step.stack, step.on_gpu = thread.thread, thread.stack, True


def _still_there(membership: Membership) -> bool:
    """Whether its thread is still in the creation, or did nothing more after that failed."""
    newest = membership.process.newest.get(membership.opening.thread, 0)
    return membership.opened is None or newest < membership.opened.at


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
