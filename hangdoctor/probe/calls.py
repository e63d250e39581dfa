"""Writes the records of one call. The dispatcher kernels and the Python fallback both record through this."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

from . import frames, ordering, wire
from .groups import RecordedGroup
from .recorder import Recorder, ThreadState
from .spool import Spool

Fields = Dict[str, Any]
# A signature's id, its sequence's call counter, whether it receives from any source, whether it is synchronous, and the
# sizes if it leaves them out. These two are plain tuples, which are the quickest to build and to unpack.
KnownSignature = Tuple[int, List[int], bool, bool, Optional[List[bytes]]]
# Whether the call's wait follows at once, the spool, its thread, its id, its sequence's call counter, and its index.
Entered = Tuple[bool, Spool, ThreadState, int, List[int], int]


class CallRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reset()
        recorder.on_fork.append(self.reset)

    def reset(self) -> None:
        self.order = ordering.ThreadOrder(self.recorder)

    def define(self, spool: Spool, group: RecordedGroup, fields: Fields) -> KnownSignature:
        """Write a new signature. The caller keeps the result in `Recorder.signatures`, under a key of its choice."""
        op, peer = fields["op"], fields.get("peer")
        device_type = fields.get("counts_as") or fields.get("device", "").partition(":")[0]
        sequence = (device_type, (op, peer) if op in ("send", "recv") else None)
        signature = self.recorder.define(spool, {"group": group.number, **fields})
        counter = group.positions.setdefault(sequence, [0])
        return signature, counter, op == "recv" and peer is None, fields.get("async") is False, None

    def record(
        self, spool: Spool, state: ThreadState, group: RecordedGroup, known: KnownSignature, stack: int, flags: int
    ) -> Entered:
        """Write a call that is about to start. This runs on every call, so each line costs the job time.

        The caller clears `state.inside` once the backend has the call.
        """
        signature, counter, any_source, synchronous, sizes = known
        if state.batch_flags:
            flags |= state.batch_flags
            state.batch_flags &= wire.BATCHED
        if self.recorder.pending_points:
            self.recorder.write_trace(spool, state)
        counter[0] = index = counter[0] + 1
        if sizes is None:
            call = spool.event(wire.CALL, flags, state.number, signature, stack, index & 0xFFFFFFFF)
        else:
            call = spool.call_with_sizes(sizes, flags, state.number, signature, stack, index & 0xFFFFFFFF)
        if self.order.only is not state:
            if not state.named:
                self.recorder.name_thread(state)
            self.order.called(state, group.number, call)
        # torch waits for a synchronous call at once, and the record of that wait also shows that the call returned.
        wait_follows = synchronous and not flags
        state.inside, state.call, state.any_source, state.wait_follows = index, call, any_source, wait_follows
        return wait_follows, spool, state, call, counter, index

    def returned(self, entered: Entered) -> None:
        _, spool, state, call, _, _ = entered
        spool.event(wire.RETURNED, 0, state.number, call & wire.LOW_BITS)

    def rejected(self, entered: Entered, error: BaseException) -> None:
        """torch refused the call's arguments, so the next call on its sequence gets its index."""
        _, _, _, call, counter, index = entered
        if counter[0] == index:
            counter[0] -= 1
        self.recorder.mark(wire.REJECTED, call)
        self.recorder.raised(error, frames.here(), call=call)
