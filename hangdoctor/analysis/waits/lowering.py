"""Lowers one process's unfinished calls to steps, under the rules of each call's backend.

In a real run, whatever a host thread has passed is done, and only the place where it stands becomes a step. In a
prediction nothing has happened yet, so all of them do.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangdoctor.analysis.knowledge import rule, thread_kinds
from hangdoctor.analysis.knowledge.rule import Rule
from hangdoctor.analysis.knowledge.thread_kinds import GpuWait
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.replay import on_pair_communicator
from hangdoctor.analysis.matching.thread_waits import HostWait
from hangdoctor.analysis.matching.worlds import Call, Membership, Process
from hangdoctor.analysis.waits.solver import Step
from hangdoctor.analysis.waits.sync_points import SyncPoints, graded
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.ops import BARRIERS, SEND

DEFAULT_STREAM = 0
_READS_ON_HOST = (
    "all_gather_object",
    "gather_object",
    "scatter_object_list",
    "broadcast_object_list",
    "recv_object_list",
)


class Lowering:
    def __init__(self, process: Process, sync_points: SyncPoints, waits: Sequence[HostWait]) -> None:
        self.process, self.sync_points, self.waits = process, sync_points, waits
        self.predicting = sync_points.replay.predicting
        self.steps: list[Step] = []
        self._hosts: dict[int, Step] = {}
        self._queues: dict[object, Step] = {}
        self._streams: dict[object, Step] = {}
        self._ends: dict[int, Step] = {}
        self._used: set[object] = set()
        self._splits: dict[Membership, int] = {}

    def lower(self) -> list[Step]:
        calls = self._open_calls()
        items: list[tuple[int, Membership | Call | list[Call]]] = [
            (s.opening.at, s) for s in self.process.memberships.values()
        ]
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
        if not any(
            membership.group and membership.opened and _queues(membership)
            for membership in process.memberships.values()
        ):
            return []
        return completion.open_calls(process)

    def _step(
        self, subject: Call | Membership, *needs: tuple[Step | None, Rule], sync_point: Step | None = None
    ) -> Step:
        step = Step(
            self.process, subject, [(need, why) for need, why in needs if need is not None], sync_point=sync_point
        )
        if sync_point is not None:
            step.needs.append((sync_point, rule.PROGRAM))
        self.steps.append(step)
        return step

    def _block(
        self, thread: int, subject: Call | Membership, *needs: tuple[Step | None, Rule], sync_point: Step | None
    ) -> Step:
        step = self._step(subject, (self._hosts.get(thread), rule.PROGRAM), *needs, sync_point=sync_point)
        step.thread, self._hosts[thread] = thread, step
        return step

    def _arrive(self, key: object, rank: int, thread: int, subject: Call | Membership) -> None:
        self.sync_points.arrive(key, rank, self._step(subject, (self._hosts.get(thread), rule.PROGRAM)))

    def _create(self, membership: Membership) -> None:
        if membership.home is None or membership.world is None:
            return
        standing = self.predicting or (not membership.ready and _still_there(membership))
        thread, rules, world_rules = membership.opening.thread, membership.rules("cuda"), membership.home.rules("cuda")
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
            sync_point = self.sync_points.shared(
                group,
                lambda: self.sync_points.need(
                    group, group.world, group.members, group.memberships.__contains__, lambda _: why
                ),
            )
            step = self._block(thread, membership, sync_point=sync_point)
            step.failed, step.timeout_s = (
                membership.opened is not None and not membership.ready,
                membership.opening.timeout_s,
            )

    def _split(
        self,
        membership: Membership,
        subject: Call | Membership,
        thread: int,
        standing: bool,
        parent: Sequence[int] | None = None,
    ) -> None:
        home, world = membership.home, membership.world
        assert home is not None and world is not None
        if parent is not None and len(parent) < world.size:
            return  # the queue of a subgroup's splits is not modelled
        self._splits[home] = count = self._splits.get(home, 0) + 1
        key = (world, "split", count)
        self._arrive(key, membership.rank, thread, subject)
        if standing:
            why = graded(rule.SPLIT, home.rules("cuda"))

            def has(rank: int) -> bool | None:
                return False if world.process(rank) else None

            sync_point = self.sync_points.shared(
                key, lambda: self.sync_points.need(key, world, range(world.size), has, lambda _: why)
            )
            self._block(thread, subject, sync_point=sync_point)

    def _issue(self, batch: list[Call]) -> None:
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
            (
                self._queues.get(queue) if not rules.tags or not signature.is_p2p else None,
                graded(rule.QUEUE, rules),
            ),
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

    def _run(self, call: Call, start: Step) -> Step:
        """Unless the call is known to be pending, it waits only where no buffer could have let it finish."""
        if self.predicting or completion.is_pending(call) or not self.process.observes("waits"):
            return self._step(call, (start, rule.PROGRAM), sync_point=self.sync_points.of(call))
        step = self._step(call, (start, rule.PROGRAM))
        if sync_point := self.sync_points.of(call, least=True):
            step.sync_point = sync_point
            step.needs.append((sync_point, rule.UNCONFIRMED))
        return step

    def _communicator(self, call: Call) -> tuple[object, ...]:
        on_pair = call.signature.is_p2p and on_pair_communicator(call.rules, bool(call.flags & CallFlag.BATCHED))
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

    def _meet(self, places: Sequence[tuple[Call, tuple[object, ...], Sequence[int]]], why: Rule) -> None:
        for call, key, _ in places:
            self._used.add(key)
            self._arrive(key, call.rank, call.thread, call)
        for call, key, ranks in places:
            self._block(call.thread, call, sync_point=self._first_use(call, key, ranks, graded(why, call.rules)))

    def _first_use(self, call: Call, key: tuple[object, ...], ranks: Sequence[int], why: Rule) -> Step:
        world = call.group.world

        def has(rank: int) -> bool | None:
            process = world.process(rank)
            if process is not None and key in process.used:
                return True
            return None if process is None or process.lost_before else False

        return self.sync_points.shared(
            (key, tuple(ranks[:2])), lambda: self.sync_points.need(key, world, ranks, has, lambda _: why)
        )

    def _wait(self, call: Call, thread: int, why: Rule) -> None:
        rules, stack = call.rules, call.stack
        if not rules.queued:
            if self.predicting:
                self._block(thread, call, sync_point=self.sync_points.of(call))
            return
        end, stream = self._ends.get(call.id), (call.signature.device, call.signature.stream)
        self._streams[stream] = self._step(call, (self._streams.get(stream), rule.PROGRAM), (end, graded(why, rules)))
        on_host = call.signature.op in BARRIERS or (stack is not None and stack.passes("c10d.py", *_READS_ON_HOST))
        if self.predicting and (on_host or rules.wait_blocks_host):
            self._block(thread, call, (self._streams[stream], rule.HOST_WAIT), sync_point=None)

    def _stand(self, wait: HostWait) -> None:
        call = wait.call
        if call.rules.queued:
            blocks = call.rules.wait_blocks_host or call.signature.op in BARRIERS or wait.timeout_s is not None
            inside_barrier = call.signature.op in BARRIERS and call.signature.is_async is False
            if call.id not in self._ends or not (call.returned or inside_barrier):
                return
            why = graded(rule.HOST_WAIT if blocks else replace(rule.HOST_WAIT, inferred=True), call.rules)
            step = self._step(call, (self._ends[call.id], why))
        else:
            step = self._step(call, sync_point=self.sync_points.of(call))
        step.thread, step.stack, step.hidden = wait.thread, wait.stack, wait.hidden
        step.failed, step.timeout_s = wait.failed, wait.timeout_s

    def _await_callback(self, call: Call) -> None:
        step = self._step(call)
        step.callback = True
        end = self._ends.get(call.id) if call.rules.queued else self.sync_points.of(call)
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


def _queues(membership: Membership) -> bool:
    return membership.rules("cuda").queued or membership.rules("cpu").queued


def _still_there(membership: Membership) -> bool:
    """Whether its thread is in the creation, or did nothing more after it failed."""
    return (
        membership.opened is None or membership.process.newest.get(membership.opening.thread, 0) < membership.opened.at
    )


def _batches(calls: list[Call]) -> Iterator[list[Call]]:
    log_is_complete: dict[int, list[Call]] = {}
    for call in calls:
        joins = (
            call.flags & CallFlag.BATCHED and not call.flags & CallFlag.OPENS_BATCH and call.thread in log_is_complete
        )
        if joins and log_is_complete[call.thread][0].membership is call.membership:
            log_is_complete[call.thread].append(call)
            continue
        if call.thread in log_is_complete:
            yield log_is_complete[call.thread]
        log_is_complete[call.thread] = [call]
    yield from log_is_complete.values()
