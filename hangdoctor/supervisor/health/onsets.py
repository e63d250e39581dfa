"""Dates an error that may repeat, as a failed GPU's Xid does every few seconds."""

from __future__ import annotations

from dataclasses import dataclass

QUIET_NS = 60 * 10**9
MOST_KEPT = 4


@dataclass(frozen=True, slots=True)
class Onsets:
    """The latest times at which it began. It begins anew only once it has been quiet for a while."""

    times_ns: tuple[int, ...] = ()
    last_ns: int = 0

    def with_error(self, now_ns: int) -> Onsets:
        is_repeat = self.times_ns and now_ns - self.last_ns < QUIET_NS
        return Onsets(self.times_ns if is_repeat else (*self.times_ns, now_ns)[-MOST_KEPT:], now_ns)
