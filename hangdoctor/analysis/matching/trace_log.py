"""One process's recent traces, and what is known of the older ones. Memory stays bounded unless it keeps all."""

from __future__ import annotations

import numpy as np

from hangdoctor.analysis.matching.history import KEPT_CALLS
from hangdoctor.model import facts
from hangdoctor.model.evidence import TRACE, Table, Track

MOST_PARTS = 256


class TraceLog:
    def __init__(self, *, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.tracing: facts.Tracing | None = None  # the newest
        self.untraced: list[facts.Untraced] = []
        self.counted: facts.PointsCounted | None = None
        self.is_whole = True  # it still has every trace from the process's start
        self._parts: list[Table] = []
        self._size = 0

    @property
    def rows(self) -> Table:
        """Of TRACE, with nothing missing in between."""
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0] if self._parts else np.zeros(0, TRACE)

    def has_lines(self, before: int) -> bool:
        """Whether branches were traced all the way up to that id."""
        return self.tracing is not None and (self.tracing.on or self.tracing.at > before)

    def take_track(self, track: Track) -> None:
        if track.after_loss:
            self._keep(self.rows[:0])
        if len(track.traces):
            self._parts.append(track.traces)
            self._size += len(track.traces)
            crowded = not self.keeps_all and (self._size > 2 * KEPT_CALLS or len(self._parts) > MOST_PARTS)
            if crowded and len(self.rows) > 2 * KEPT_CALLS:
                self._keep(self.rows[-KEPT_CALLS:].copy())

    def take_fact(self, fact: facts.Tracing | facts.Untraced | facts.PointsCounted) -> None:
        if isinstance(fact, facts.Tracing):
            self.tracing = fact
        elif isinstance(fact, facts.Untraced):
            self.untraced.append(fact)
        else:
            self.counted = fact

    def _keep(self, rows: Table) -> None:
        self._parts, self._size, self.is_whole = [rows], len(rows), False
