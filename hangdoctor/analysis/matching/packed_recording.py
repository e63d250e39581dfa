"""Keeps all that has been read of a job, compressed, so that `--as nccl` can replay it by NCCL's rules."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from hangdoctor.model import facts
from hangdoctor.model.evidence import CALL, MARK, Evidence, Table, Track

PACKED_ROWS = 4096  # calls and marks
PACKED_TRACKS = 64
# A long job writes these again and again, and a prediction needs only the newest.
_REPEATED = (
    facts.Sampled,
    facts.Vitals,
    facts.HealthRead,
    facts.CompletionStatus,
    facts.Counters,
    facts.StoreUsed,
    facts.PointsCounted,
    facts.StepsTaken,
)
_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True, eq=False)
class PackedTrack:
    rest: Track  # without its calls and marks
    calls: bytes
    marks: bytes
    count: int  # of the calls

    def unpacked(self) -> Track:
        return replace(self.rest, calls=_unpack(self.calls, CALL), marks=_unpack(self.marks, MARK))


class PackedRecording:
    def __init__(self) -> None:
        self._facts: dict[object, facts.Fact] = {}
        self._packed: dict[str, list[PackedTrack]] = defaultdict(list)
        self._loose: dict[str, list[Track]] = defaultdict(list)

    def add(self, evidence: Evidence) -> None:
        for fact in evidence.facts:
            self._facts[(fact.process, type(fact)) if isinstance(fact, _REPEATED) else object()] = fact
        for track in evidence.tracks:
            if track.after_loss:
                self._pack(track.process)
            loose = self._loose[track.process]
            loose.append(track)
            if len(loose) >= PACKED_TRACKS or sum(len(each.calls) + len(each.marks) for each in loose) >= PACKED_ROWS:
                self._pack(track.process)

    def evidence(self) -> Iterator[Evidence]:
        """All processes advance together, so that few messages are unpaired at any time."""
        yield Evidence(tuple(self._facts.values()))
        ordered: list[tuple[float, str, PackedTrack]] = []
        for process in list(self._loose):
            self._pack(process)
        for process, own in self._packed.items():
            counts = list(accumulate(each.count for each in own))
            ordered += [(count / max(counts[-1], 1), process, each) for count, each in zip(counts, own, strict=True)]
        for _, _, packed in sorted(ordered, key=lambda entry: entry[:2]):
            yield Evidence(tracks=(packed.unpacked(),))

    def _pack(self, process: str) -> None:
        if not (tracks := self._loose.pop(process, None)):
            return
        calls, marks = np.concatenate([each.calls for each in tracks]), np.concatenate([each.marks for each in tracks])
        sites, calls["site"] = _shared([(each.sites, each.calls["site"]) for each in tracks])
        stacks, marks["stack"] = _shared([(each.stacks, each.marks["stack"]) for each in tracks])
        traces = np.concatenate([each.traces for each in tracks])
        sizes = None
        if any(each.sizes is not None for each in tracks):
            sizes = np.concatenate([np.empty(len(t.calls), object) if t.sizes is None else t.sizes for t in tracks])
        rest = Track(
            process,
            sites,
            np.zeros(0, CALL),
            stacks=stacks,
            after_loss=tracks[0].after_loss,
            traces=traces,
            sizes=sizes,
        )
        self._packed[process].append(PackedTrack(rest, _pack(calls), _pack(marks), len(calls)))


def _shared(parts: Sequence[tuple[Sequence[_Item], Table]]) -> tuple[tuple[_Item, ...], Table]:
    """One list for the items of all parts, and their indexes into that. An index of -1 stays.

    Items go by identity, since equal stacks may handle different exceptions.
    """
    items = {id(item): item for own, _ in parts for item in own}
    places = {key: place for place, key in enumerate(items)}
    indexes = [np.array([*(places[id(item)] for item in own), -1])[used] for own, used in parts]
    return tuple(items.values()), np.concatenate(indexes)


def _pack(table: Table) -> bytes:
    """The steps from one row to the next repeat as the job's loop does, and so compress well."""
    columns = np.array([table[name] for name in table.dtype.names or ()], np.int64)
    return zlib.compress(np.diff(columns, prepend=0).tobytes(), 1)


def _unpack(packed: bytes, kind: np.dtype[np.void]) -> Table:
    names = kind.names or ()
    steps = np.frombuffer(zlib.decompress(packed), np.int64)
    table = np.zeros(len(steps) // len(names), kind)
    for name, column in zip(names, steps.reshape(len(names), len(table)).cumsum(axis=1), strict=True):
        table[name] = column
    return table
