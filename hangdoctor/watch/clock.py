"""Time as the job lives it: a suspension, or a jump of the wall clock, does not count."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

LONGEST_STEP_S = 2.0


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._real_s = time.monotonic()

    def advance(self) -> None:
        earlier, self._real_s = self._real_s, time.monotonic()
        self.now_s += min(self._real_s - earlier, LONGEST_STEP_S)


class Ages:
    """How long each of some things has been there without a break."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: dict[Hashable, float] = {}

    def update(self, present: Iterable[Hashable]) -> None:
        self._since = {thing: self._since.get(thing, self._clock.now_s) for thing in present}

    def restart(self) -> None:
        self._since = dict.fromkeys(self._since, self._clock.now_s)

    @property
    def oldest_s(self) -> float:
        return self._clock.now_s - min(self._since.values(), default=self._clock.now_s)
