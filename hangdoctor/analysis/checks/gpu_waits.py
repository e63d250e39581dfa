"""A cycle runs through a line at which a host or a stream waits for the GPU. Only stand-in GPUs record those lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import rule, stack_patterns
from hangdoctor.analysis.matching.replay import on_pair_communicator
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.analysis.waits.lowering import DEFAULT_STREAM
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import Edge, Finding, Kind, Label
from hangdoctor.model.ops import RECV, SEND
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack

MOST_LINKS = 1024
RECENT_CALLS = 256
_OTHER_SIDE = {SEND: "receive", RECV: "send"}
_WAITING_CODE = re.compile(r"\b(?:synchronize|item|cpu|tolist|numpy|nonzero|wait_event|wait_stream|wait)(?=\()")
_WHOLE_DEVICE = re.compile(r"\b(?:cuda|accelerator)\.synchronize\(")
_STREAM_METHODS = ("torch/cuda/streams.py", "torch/cuda/__init__.py", "torch/accelerator/__init__.py")
_ENDS_OF_FORKS = ("multiprocessing/popen_fork.py", "multiprocessing/forkserver.py")


@dataclass(frozen=True, slots=True)
class HeldCall:
    """One link of a cycle: a rank does not get to a call, because a line before it waits for another call."""

    line: WaitStep  # of the host or the stream that waits
    awaited: Wait  # what that line waits for
    needing: Wait  # of another rank, which needs the call
    later: Call | None  # the call, unless the host has yet to make it

    @property
    def call(self) -> Call:
        assert self.awaited.call is not None
        return self.awaited.call

    @property
    def stack(self) -> Stack:
        assert self.line.stack is not None
        return self.line.stack

    @property
    def later_text(self) -> str:
        wanted = self.needing.call
        if self.later is not None:
            return f"`{describe.api(self.later)}`"
        if wanted is None:
            return f"`{self.needing.membership.opening.how}`"
        return f"`{describe.api(wanted)}`" if wanted.sequence >= 0 else _OTHER_SIDE[wanted.signature.op]


def in_cycle(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    """A line without whose wait the rank would get to the call. Of several, that of a call posted ahead is marked."""
    links = [link for link in _links(context, cycle) if _is_to_blame(link)]
    if not links:
        return None
    link = max(links, key=lambda each: (_runs_beside(each.call), each.line.on_gpu, -each.call.rank))
    alike = [each for each in links if each.stack == link.stack]
    ranks, world = {each.call.rank for each in alike}, link.awaited.world
    waits = [wait for wait in cycle if wait.world is world]
    code, who = _code(context, link), "the host" if link.line.on_gpu else "a stream"
    text = f"{code} ({who} waits for {describe.api(link.call)})".replace("`", "")
    others = {each.needing.rank for each in alike}
    needing = "another of them needs" if others == ranks else doing(others, "needs")
    finding = context.finding(
        Kind.WAIT_CYCLE,
        context.certainty,
        world,
        f"on {named(ranks)}, {code} makes {who} wait for {describe.title(link.call)} before the {link.later_text}"
        f" that {needing} first",
        _help(context, link, waits),
        calls=[Label(tuple(sorted(ranks)), text, stack=link.stack), *labels.of_waits(waits, with_group=True)],
        details=[_sentence(link), _why_it_waits(context, link)],
        keeps_help=True,
    )
    why = rule.GPU_WAIT if link.line.on_gpu else rule.STREAM_WAIT
    on = {rank for each in alike for rank in each.awaited.missing.ranks}
    edge = Edge(tuple(sorted(ranks)), tuple(sorted(on)), text, link.stack, why.text)
    return replace(finding, edges=(edge, *finding.edges))


def host_behind(context: CheckContext, cycle: list[Wait], finding: Finding) -> str | None:
    """Where a host stands behind a cycle that has another cause."""
    links = [link for link in _links(context, cycle) if link.line.on_gpu]
    is_shown = any(label.op is None for label in finding.calls[:1]) and finding.kind is Kind.WAIT_CYCLE
    return _sentence(links[0]) if links and not is_shown else None


def _links(context: CheckContext, cycle: list[Wait]) -> Iterator[HeldCall]:
    graph, inside, seen = context.wait_graph, set(cycle), set()
    pairs = ((wait, absent) for wait in {each.missing: each for each in cycle}.values() for absent in wait.missing.on)
    for needing, absent in islice(pairs, MOST_LINKS):
        arrival = needing.missing.arrivals.get(absent)
        later = arrival.subject if arrival and isinstance(arrival.subject, Call) else None
        for awaited, lines in graph.holding_up(needing.missing, absent):
            for line in lines if awaited in inside and awaited.call else ():
                if line.stack and line not in seen:
                    seen.add(line)
                    yield HeldCall(line, awaited, needing, later)


def _is_to_blame(link: HeldCall) -> bool:
    process, frames = link.call.process, link.stack.frames
    caller = next((frame for frame in frames if not frame.file.endswith(_STREAM_METHODS)), None)
    if link.line.on_stream:  # a wait for a handle or inside a library is part of the call, whose order is the fault
        return caller is not None and caller.package is None and caller not in process.streams.handle_waits
    if _is_at_exit(link) or link.stack.passes(stack_patterns.C10D):  # or it is part of a call, or of the teardown
        return False
    standing = process.streams.newest_stops.get(link.line.thread or 0, {}).values()
    return not any(stop.queue_full for stop in standing if link.later is None) and not _is_held_anyway(link)


def _is_at_exit(link: HeldCall) -> bool:
    return not link.stack.frames or link.stack.frames[0].file.endswith(_ENDS_OF_FORKS)


def _is_held_anyway(link: HeldCall) -> bool:
    """Whether the later call would queue behind the awaited one if the host did not stop."""
    call, wanted = link.call, link.needing.call
    later = link.later or _last_like_it(call, wanted)
    if wanted is not None and wanted.group is call.group and _share_a_communicator(call, wanted):
        return True
    waited_before = call.is_awaited and (link.later is None or call.wait_id < link.later.id)
    return waited_before and call.signature.stream == (later.signature.stream if later else DEFAULT_STREAM)


def _share_a_communicator(call: Call, wanted: Call) -> bool:
    on_pairs = [each.signature.is_p2p and on_pair_communicator(each.rules, each.batched) for each in (call, wanted)]
    return not any(on_pairs) or (all(on_pairs) and call.peer == wanted.rank)


def _last_like_it(call: Call, wanted: Call | None) -> Call | None:
    """The rank's last answer to such a call as the wanted one. Its next will most likely use the same stream."""
    for earlier in reversed(call.process.last_calls(RECENT_CALLS)):
        if wanted is not None and earlier.group is wanted.group and earlier.sequence == wanted.sequence:
            if wanted.sequence >= 0 or (earlier.peer == wanted.rank and earlier.signature.op != wanted.signature.op):
                return earlier
    return None


def _runs_beside(call: Call) -> bool:
    """Whether the call was meant to overlap with other work."""
    return bool(call.signature.is_async) or call.signature.stream != DEFAULT_STREAM


def _source(context: CheckContext, link: HeldCall) -> str:
    return labels.line_of(context.sources, link.stack.user[0] if link.stack.user else None)


def _waits_for_device(context: CheckContext, link: HeldCall) -> bool:
    by_stack = any(link.stack.passes(file, "synchronize") for file in _STREAM_METHODS[1:])
    return by_stack or bool(_WHOLE_DEVICE.search(_source(context, link)))


def _code(context: CheckContext, link: HeldCall) -> str:
    """The method that waits, where the line names one."""
    if found := _WAITING_CODE.search(_source(context, link)):
        return f"`{found[0]}()`"
    return "`synchronize()`" if _waits_for_device(context, link) else describe.place(link.stack)


def _sentence(link: HeldCall) -> str:
    who = "the host" if link.line.on_gpu else "a stream"
    call = f"{describe.title(link.call)} at {describe.place(link.call.stack)}"
    needs = f", which needs {named(link.awaited.missing.ranks)}" if link.awaited.missing.ranks else ""
    where = "its exit" if _is_at_exit(link) else describe.place(link.stack)
    return f"at {where}, {who} of rank {link.call.rank} waits for its {call}{needs}"


def _why_it_waits(context: CheckContext, link: HeldCall) -> str | None:
    if link.line.on_gpu and _waits_for_device(context, link):
        return "synchronising a device waits for all its streams, and so for every call that has been posted"
    return None


def _help(context: CheckContext, link: HeldCall, waits: list[Wait]) -> str:
    later = link.later_text
    if link.line.on_stream:
        advice = f"move this wait after the {later}, or issue the {later} on a stream that does not wait"
    elif _waits_for_device(context, link):
        advice = (
            "synchronise only the compute stream, with `torch.cuda.current_stream().synchronize()`, or move this line"
            f" after the {later}"
        )
    else:
        advice = f"move this line after the {later}, so that the host waits only once that has been issued"
    if all(wait.call and wait.call.sequence >= 0 for wait in waits):  # these could still hang by chance
        return f"use the groups in one order on all ranks, or at least {advice}"
    return advice
