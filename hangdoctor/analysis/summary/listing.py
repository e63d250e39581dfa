"""The recorded calls as plain rows, for reading by eye or by script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.listing import ListedCall


def calls(pieces: Iterable[Evidence]) -> Iterator[ListedCall]:
    """Each process's calls in order. A call is given once its outcome is known, or the evidence ends."""
    replay = Replay()
    given: dict[str, int] = {}
    for evidence in pieces:
        replay.advance(evidence)
        for name in dict.fromkeys(track.process for track in evidence.tracks):
            yield from _since(replay, name, given, held_back=1000)
    for name in replay.processes:
        yield from _since(replay, name, given, held_back=0)


def _since(replay: Replay, name: str, given: dict[str, int], held_back: int) -> Iterator[ListedCall]:
    process = replay.processes[name]
    first = int(process.history["id"].searchsorted(given.get(name, -1), "right"))
    for row in range(first, process.history.size - held_back):
        given[name] = int(process.history["id"][row])
        if call := process.call_at(row):
            yield ListedCall(
                world=call.group.world.id,
                rank=call.rank,
                group=call.group.ref,
                index=call.index,
                text=describe.call_text(call),
                signature=call.signature,
                peer=call.peer,
                root=call.group.global_rank(call.signature.root),
                thread=process.thread_names.get(call.thread),
                entered_ns=call.entered_ns,
                utc_offset_s=process.utc_offset_s,
                wait_s=_wait_s(call, row),
                state=_state(call),
                stack=call.stack,
            )


def _wait_s(call: Call, row: int) -> float | None:
    history = call.process.history
    if call.rules.queued:
        return float(history["gpu_wait_s"][row]) or None
    began_s = 0 if call.state & State.SYNCHRONOUS else history["wait_began_s"][row]
    return max(float(history["wait_ended_s"][row] - began_s), 0) if history["wait_ended_s"][row] else None


def _state(call: Call) -> str:
    order = (State.REJECTED, State.WAITED, State.WAIT_FAILED, State.WAITING, State.DROPPED, State.RETURNED)
    return next((str(state.name).lower() for state in order if call.state & state), "entered")
