"""The wait steps in which a host makes a group, a communicator or a connection."""

from __future__ import annotations

from collections.abc import Sequence

from hangdoctor.analysis.knowledge import rule
from hangdoctor.analysis.knowledge.rule import WaitRule
from hangdoctor.analysis.matching.worlds import Call, Membership, NonMemberRun, Process
from hangdoctor.analysis.waits.process_steps import ProcessSteps
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.analysis.waits.sync_points import graded
from hangdoctor.model.ops import SEND


class SetUpLowering:
    def __init__(self, steps: ProcessSteps) -> None:
        self.steps, self.sync_points = steps, steps.sync_points
        self._used: set[object] = set()
        self._splits: dict[Membership, int] = {}

    def create(self, membership: Membership) -> None:
        if membership.world_membership is None or membership.world is None:
            return
        standing = self.steps.predicting or (not membership.ready and _still_there(membership))
        thread, rules = membership.opening.thread, membership.rules("cuda")
        if membership.opening.how == "split_group":
            self._split(membership, membership, thread, standing, membership.opening.parent)
        elif membership.group is None:
            if _splits_as_non_member(membership) and membership.name is not None:
                self._split(membership, membership, thread, standing)
        elif rules.members_split == "at creation":
            self._split(membership, membership, thread, standing)
        elif standing and (rules.creation_waits or membership.rules("cpu").creation_waits):
            group, why = membership.group, graded(rule.CREATION, membership.rules("cpu"))
            self.steps.arrive(group, thread, membership)
            sync_point = self.sync_points.require_cached(
                group, group.world, group.members, group.memberships.__contains__, why
            )
            step = self.steps.block(thread, membership, sync_point=sync_point)
            step.failed, step.timeout_s = membership.failed, membership.opening.timeout_s

    def get_past(self, run: NonMemberRun) -> None:
        """It has returned from all of these, so they only count among its splits."""
        in_world = run.world_membership
        if in_world.rules("cuda").non_members_split and not run.is_local:
            splits = sum(count for example, count in run.examples() if _splits_as_non_member(example))
            self._splits[in_world] = self._splits.get(in_world, 0) + splits
            self.sync_points.splits_passed[in_world.world, in_world.rank] = self._splits[in_world]

    def use(self, batch: list[Call], communicator: tuple[object, ...]) -> None:
        """The host blocks while a communicator or a connection is made."""
        first = batch[0]
        standing = self.steps.predicting or not all(call.returned for call in batch)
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
        self.steps.arrive(key, thread, subject)
        if standing:
            why = graded(rule.SPLIT, in_world.rules("cuda"))

            def has(rank: int) -> bool | None:
                if self.sync_points.splits_passed.get((world, rank), 0) >= count:
                    return True
                process = world.process(rank)
                return None if process is None else process in self.sync_points.unread and self._may_split(process)

            sync_point = self.sync_points.require_cached(key, world, range(world.size), has, why)
            self.steps.block(thread, subject, sync_point=sync_point)

    def _may_split(self, process: Process) -> bool:
        """Whether the part of its log that a prediction has yet to read can hold a split."""
        read, memberships = self.sync_points.read_up_to.get(process, 0), process.memberships.values()
        return any(
            each.opening.at >= read or each.rules("cuda").members_split == "at first use" for each in memberships
        )

    def _meet(self, places: Sequence[tuple[Call, tuple[object, ...], Sequence[int]]], why: WaitRule) -> None:
        for call, key, _ in places:
            self._used.add(key)
            self.steps.arrive(key, call.thread, call)
        for call, key, ranks in places:
            self.steps.block(call.thread, call, sync_point=self._first_use(call, key, ranks, graded(why, call.rules)))

    def _first_use(self, call: Call, key: tuple[object, ...], ranks: Sequence[int], why: WaitRule) -> WaitStep:
        world = call.group.world

        def has(rank: int) -> bool | None:
            process = world.process(rank)
            if process is not None and key in process.used_communicators:
                return True
            return None if process is None or process.lost_before else False

        return self.sync_points.require_cached(key, world, ranks, has, why)


def _splits_as_non_member(membership: Membership) -> bool:
    of_world = (membership.world_membership or membership).rules("cuda")
    return of_world.non_members_split and (of_world.splits_for_gloo or membership.rules("cuda").queued)


def _still_there(membership: Membership) -> bool:
    """Whether its thread is still in the creation, or did nothing more after that failed."""
    newest = membership.process.newest.get(membership.opening.thread, 0)
    return membership.opened is None or newest < membership.opened.at
