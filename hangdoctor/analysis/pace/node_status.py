"""Where each rank of one run folder stands, from its own log alone."""

from __future__ import annotations

import zlib
from dataclasses import replace

import numpy as np

from hangdoctor.analysis.checks import stuck
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.matching import completion, thread_waits
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call, Membership, Process, listed
from hangdoctor.analysis.pace import steps
from hangdoctor.analysis.summary import nodes
from hangdoctor.model.diagnosis import Label
from hangdoctor.model.ops import SEND
from hangdoctor.model.status import ChannelPosition, NodeStatus, RankPhase, RankStatus, RankSteps

MOST_AHEAD = 1024  # calls by which a host can lead its GPU
Members = dict[int, tuple[int, ...]]


def newest_world(replay: Replay) -> list[Membership]:
    launch = nodes.newest_launch(replay)
    return [each for each in launch if each.world is launch[0].world]


def steps_of(replay: Replay, most: int, *, every: int = 1, stretches: bool = True) -> tuple[RankSteps, ...]:
    """Of one rank in `every`. A rehearsal's times say nothing of the job's."""
    real = (each for each in newest_world(replay)[::every] if not each.process.is_rehearsed)
    return tuple(filter(None, (steps.of(each.process, each.rank, most, stretches=stretches) for each in real)))


def of(replay: Replay, run: str, now_ns: int, *, with_channels: bool) -> NodeStatus:
    """Channels tell who waits for whom, which is worth their cost only once the job stands still."""
    world = newest_world(replay)
    context, members = CheckContext(replay, (), None), Members()
    ranks = tuple(_rank(context, each, members if with_channels else None) for each in world)
    size = world[0].world.size if world and world[0].world else 0
    root = next((each.process.started.cwd for each in world if each.process.started), None)
    return NodeStatus(run=run, written_ns=now_ns, size=size, root=root, ranks=ranks, members=tuple(members.items()))


def _rank(context: CheckContext, membership: Membership, members: Members | None) -> RankStatus:
    process, started = membership.process, membership.process.started
    state = RankPhase.RUNNING if process.history.total else RankPhase.STARTING
    open_call, making = _open_call(process), [each for each in process.memberships.values() if each.opened is None]
    if (process.gone or process.exiting or process.crash) and not process.stopped:
        state, where = _ending(process)
        open_call, making = None, []
    elif making:
        where = Label((), f"in `{making[-1].opening.how}`", stack=steps.innermost(making[-1].stack))
    else:
        where = _at_call("in", open_call) if open_call else _outside_calls(context, process)
    return RankStatus(
        rank=membership.rank,
        host=process.host,
        pid=started.pid if started else None,
        state=state,
        active_ns=process.active_ns,
        utc_offset_s=process.utc_offset_s,
        where=where,
        waits=bool(open_call or making),
        channels=() if members is None else _channels(process, open_call, members, state is RankPhase.RUNNING),
    )


def _ending(process: Process) -> tuple[RankPhase, Label]:
    ended, exiting = process.ended, process.exiting
    if process.crash:
        return RankPhase.FAILED, Label((), f"raised {process.crash.type}", stack=steps.innermost(process.crash.stack))
    if ended and ended.signal:
        return RankPhase.FAILED, Label((), f"killed by {ended.signal}")
    code = ended.code if ended and ended.code is not None else exiting and (exiting.code or 0)
    if code is None:
        return RankPhase.FAILED, Label((), "gone without a word")
    text = f"exited with code {code}" if code else "exited" if ended else "exiting"
    return RankPhase.FAILED if code else RankPhase.EXITED, Label((), text)


def _open_call(process: Process) -> Call | None:
    """The one in which a host thread is blocked, the main thread's before others."""
    waits = (process.call(wait.call) for _, wait in sorted(process.waits.items()))
    newest = process.last_calls(1)
    if newest and not newest[0].returned:
        return newest[0]
    waited_for = next(filter(None, waits), None)
    listens = waited_for and newest and waited_for.thread != newest[0].thread and waited_for.signature.is_p2p
    return None if listens else waited_for


def _at_call(preposition: str, call: Call) -> Label:
    group = "" if call.group.is_default or not call.group.role else f" on {call.group.role}"
    return replace(steps.label(call), text=f"{preposition} {describe.title(call)}{group}")


def _outside_calls(context: CheckContext, process: Process) -> Label:
    newest, main = process.last_calls(1), thread_waits.main_thread(process) if process.sample else None
    if newest and main and newest[0].wait_is_unobservable and main.stack.passes("autograd/graph.py"):
        return Label((), f"in `backward`, after {describe.title(newest[0])}", stack=steps.innermost(main.stack))
    if main:
        return Label((), stuck.activity(context, process).text, stack=steps.innermost(main.stack))
    return _at_call("after", newest[0]) if newest else Label((), "before its first call")


def _channels(process: Process, open_call: Call | None, members: Members, alive: bool) -> tuple[ChannelPosition, ...]:
    history = process.history
    rows = np.flatnonzero(~history.having(State.REJECTED))[::-1]
    firsts = history.first_of_each_site(rows)
    newest: dict[object, int] = {}
    for place, site in zip(firsts.tolist(), history.sites(rows[firsts]), strict=True):
        own = site.signature
        newest.setdefault((own.group, own.sequence, own.is_p2p and own.op, own.peer), place)
    found: dict[int, ChannelPosition] = {}
    for place in newest.values():
        if (call := process.call_at(int(rows[place]))) is None:
            continue
        key, ranks = _channel(call)
        waits_at = 0
        if open_call and _channel(open_call)[0] == key:
            waits_at = open_call.index
        elif alive and call.is_awaited and not completion.is_done(call):
            unseen = place == 0 and call.wait_is_unobservable and not history["wait_ended_s"][rows[0]]
            waits_at = call.index if unseen or (call.rules.queued and place < MOST_AHEAD) else 0
        found[key] = ChannelPosition(key, call.index, waits_at)
        if waits_at:
            members[key] = ranks
    return tuple(found.values())


def _channel(call: Call) -> tuple[int, tuple[int, ...]]:
    """Its key, and its ranks unless those are the whole world."""
    group = call.group
    ends: tuple[int, ...] = ()
    if call.signature.is_p2p:
        peer = call.rank if call.peer is None else call.peer
        ends = (call.rank, peer) if call.signature.op == SEND else (peer, call.rank)
    key = zlib.crc32(ascii((group.name, group.members[0], call.signature.sequence, ends)).encode())
    return key, ends or (() if group.is_default else listed(group.members))
