"""Keeps the start of each process's recording, which `--as nccl` replays by NCCL's rules.

Each log is cut at the same call however it was read in batches, so the prediction does not depend on those.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from hangdoctor.model import facts
from hangdoctor.model.evidence import Evidence, Track

PREDICTED_CALLS = 30_000  # per rank


class RecordingPrefix:
    def __init__(self) -> None:
        self._facts: list[facts.Fact] = []
        self._tracks: list[Track] = []
        self._counts: Counter[str] = Counter()
        self._cuts: dict[str, int] = {}  # by process: the id of its first call past the limit

    @property
    def truncated(self) -> bool:
        return bool(self._cuts)

    def add(self, evidence: Evidence) -> None:
        self._facts += filter(self._is_before_the_cut, evidence.facts)
        for track in evidence.tracks:
            if track.process in self._cuts:
                continue
            room = PREDICTED_CALLS - self._counts[track.process]
            if len(track.calls) > room:
                cut = self._cuts[track.process] = int(track.calls["id"][room])
                track = replace(track, calls=track.calls[:room], marks=track.marks[track.marks["id"] < cut])
            self._counts[track.process] += len(track.calls)
            self._tracks.append(track)

    def evidence(self) -> Evidence:
        """A process that was cut is marked, so that none of its later calls is taken to be missing."""
        cut = [facts.RecordingEnded(process=name, reason="only its first calls are replayed") for name in self._cuts]
        return Evidence((*filter(self._is_before_the_cut, self._facts), *cut), tuple(self._tracks))

    def _is_before_the_cut(self, fact: facts.Fact) -> bool:
        return isinstance(fact, facts.SourceText) or fact.at < self._cuts.get(fact.process, math.inf)
