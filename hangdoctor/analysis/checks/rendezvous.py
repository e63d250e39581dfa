"""Start-up never completes, or a rank waits for a key that nobody sets."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.worlds import Membership, Process, World
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label, Place
from hangdoctor.model.facts import StoreUsed
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack


def find_conflict(context: CheckContext) -> Iterator[Finding]:
    """Two processes claim one rank, or the ranks give different sizes of the world."""
    for world in context.worlds:
        twice = [rank for rank, memberships in world.claims.items() if len(memberships) > 1]
        sizes = sorted({each.opening.size for each in world.memberships if each.opening.size is not None})
        if twice:
            message = f"{doing(twice, 'is')} claimed by more than one process"
            message += f", and {named(world.missing)} by none" if world.missing else ""
            advice = "pass the global rank (`RANK`), not the rank within the node"
            pids = ", ".join(str(each.process.started.pid) for each in world.claims[twice[0]] if each.process.started)
            yield _finding(context, world, Certainty.PROVEN, message, advice, f"rank {twice[0]}: pids {pids}")
        elif len(sizes) > 1:
            message = f"ranks disagree on the size of the world: {' against '.join(map(str, sizes))}"
            yield _finding(context, world, Certainty.PROVEN, message, "give every process the same `world_size`")


def find_unfilled(context: CheckContext) -> Iterator[Finding]:
    for world in context.worlds:
        waiting = [membership for membership in world.memberships if _never_started(context, membership)]
        if not waiting or any(membership.ready for membership in world.memberships):
            continue
        if early := _died_early(context, world):
            yield early
        elif missing := world.missing:
            message = f"the world of {world.size} never filled: {doing(missing, 'was')} not seen to join"
            advice = "start as many processes as `world_size` says, all with the same address and port"
            detail = "ranks on other nodes are seen only if they record into the same folder"
            yield _finding(context, world, Certainty.LIKELY, message, advice, detail)
        else:
            errors = (describe.first_line(each.opened.error) for each in waiting if each.opened and each.opened.error)
            message = f"all {world.size} ranks entered `init_process_group`, and it did not complete"
            advice = "check that every host reaches `MASTER_ADDR`, and the interface in `GLOO_SOCKET_IFNAME`"
            yield _finding(context, world, Certainty.LIKELY, message, advice, next(errors, None))


def find_store_wait(context: CheckContext) -> Iterator[Finding]:
    needed = {absent.process for absent in context.wait_graph.blocking_ranks}
    waiting = [p for p in context.processes if p.store_waits and p.log_is_complete and not context.ended_by_signal(p)]
    waits = [wait for process in waiting for wait in _store_waits(process)]
    if not waits or not (needed <= {process for process, _, _ in waits} or not context.wait_graph.waits):
        return
    process, began, _ = waits[0]
    world, key = context.world_of(process), began.keys[0] if began.keys else "?"
    everyone = {k: world.ranks[each] for each in world.ranks for k in each.keys_set}
    if key in everyone or (not context.wait_graph.waits and len(waits) < sum(not p.gone for p in context.processes)):
        return
    ranks = [world.ranks[each] for each, wait, _ in waits if each in world.ranks and wait.keys == began.keys]
    close = difflib.get_close_matches(key, everyone, 1)
    yield context.finding(
        Kind.RENDEZVOUS,
        Certainty.LIKELY,
        world,
        f"{doing(ranks, 'waits')} on the store for the key `{key}`, which no rank has set",
        "derive the key from something that all ranks share, and check that the rank that sets it gets there",
        calls=[
            *(Label((world.ranks[p],), "store wait", stack=stack) for p, _, stack in waits if p in world.ranks),
            *labels.of_waits(wait for wait in context.wait_graph.waits if wait.world is world),
        ],
        details=[f"rank {everyone[close[0]]} has set `{close[0]}`" if close else None],
    )


def _died_early(context: CheckContext, world: World) -> Finding | None:
    """Processes that the launcher meant to be missing ranks of this world, and that raised before they could join."""
    dead: dict[int, Process] = {}
    for process in context.replay.processes.values():
        started = process.started
        if process.crash is None or process.memberships or started is None or started.attempt != world.id.attempt:
            continue
        rank = process.env_int("RANK")
        if rank is not None and (world.store or "").endswith(f":{process.env_int('MASTER_PORT')}"):
            dead[rank] = process
    errors = {rank: each.crash for rank, each in dead.items() if each.crash and rank in world.missing}
    if not errors:
        return None
    first = next(iter(errors.values()))
    finding = context.finding(
        Kind.RANK_CRASHED,
        Certainty.PROVEN,
        world,
        f"{named(errors)} raised {first.type} before `init_process_group`: {describe.first_line(first.message)}",
        "fix this exception; the other ranks only wait for the world to fill",
        culprits=errors,
        calls=[
            *(Label((rank,), error.type, stack=error.stack) for rank, error in errors.items()),
            *(Label((s.rank,), s.opening.how, s.opening.how, stack=s.stack) for s in world.memberships),
        ],
    )
    starts = ((rank, dead[rank].started) for rank in sorted(errors))
    return replace(finding, places=tuple(Place(rank, each.host, each.pid) for rank, each in starts if each))


def _store_waits(process: Process) -> Iterator[tuple[Process, StoreUsed, Stack | None]]:
    """A helper thread that listens on the store is ordinary, and so is a timeout that the job catches."""
    main = thread_waits.main_thread(process)
    for began, failure in process.store_waits.values():
        if failure is None and main is not None and main.thread == began.thread:
            yield process, began, main.stack
        elif failure is not None and process.crash is not None and process.crash.stack == failure.stack:
            yield process, began, failure.stack


def _never_started(context: CheckContext, membership: Membership) -> bool:
    process = membership.process
    stayed = process.log_is_complete if membership.opened is None else membership.failed and process.crash is not None
    return stayed and not context.ended_by_signal(process)


def _finding(
    context: CheckContext, world: World, certainty: Certainty, message: str, advice: str, detail: str | None = None
) -> Finding:
    sides = [
        Label((each.rank,), f"{each.opening.how}(world_size={each.opening.size})", each.opening.how, stack=each.stack)
        for each in world.memberships
    ]
    details = [detail, f"the store is {world.store}" if world.store else None]
    return context.finding(Kind.RENDEZVOUS, certainty, world, message, advice, calls=sides, details=details)
