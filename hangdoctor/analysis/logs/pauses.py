"""Whether a job was still training when it was stopped, by the times of its last steps and its last output."""

from __future__ import annotations

from enum import Enum, auto

from hangdoctor.model.log_events import CLOCKS_APART_S, DAY_S
from hangdoctor.model.output_events import JobOutput, ProgressLogged

_SHORT_PAUSE_S = 60
_LONG_PAUSE_S = 600
_START_SHARE = 0.02


class LastActivity(Enum):
    TRAINING = auto()
    SILENT = auto()
    COMPLETED = auto()
    UNKNOWN = auto()


def last_activity(progress: JobOutput | None, output: JobOutput | None, end_s: int | None) -> tuple[LastActivity, str]:
    """With the words for it, which continue a sentence about the stop."""
    activity, words = _of_steps(progress, end_s)
    quiet_s = None if output is None or end_s is None else _pause_s(output, end_s)
    if activity is LastActivity.TRAINING or quiet_s is None or (words and quiet_s > _LONG_PAUSE_S):
        return activity, words
    return LastActivity.UNKNOWN, f"{words}; its last output came {_length(quiet_s)} before"  # it may evaluate, or save


def _of_steps(progress: JobOutput | None, end_s: int | None) -> tuple[LastActivity, str]:
    if not isinstance(progress, ProgressLogged) or end_s is None:
        return LastActivity.UNKNOWN, ""
    usual_s = 2 * (progress.pace_s or 0) + _SHORT_PAUSE_S
    pause_s = _pause_s(progress, end_s)
    if pause_s is None:
        return _of_bar(progress, end_s, usual_s)
    if pause_s <= usual_s:
        return (
            LastActivity.TRAINING,
            f" while it was still training: its last step was logged {_length(pause_s)} before",
        )
    if pause_s >= 3600 - usual_s and (pause_s + CLOCKS_APART_S) % 3600 <= min(usual_s, _LONG_PAUSE_S):
        return LastActivity.UNKNOWN, f"; its last step is dated {_length(pause_s)} before, which may be a time zone"
    pace = f", after one at least every {_length(progress.pace_s)}" if progress.pace_s else ""
    is_cut_off = progress.advances and not progress.full
    activity = LastActivity.SILENT if is_cut_off and pause_s > usual_s + _LONG_PAUSE_S else LastActivity.UNKNOWN
    return activity, f"; it had logged no step for {_length(pause_s)}{pace}"


def _of_bar(bar: ProgressLogged, end_s: int, usual_s: int) -> tuple[LastActivity, str]:
    """The time that the bar does not account for also holds the run's start, which is a small share of a long run."""
    if bar.began_s is None or bar.elapsed_s is None:
        return LastActivity.UNKNOWN, ""
    most_s = end_s - bar.began_s - bar.elapsed_s
    if not 0 <= most_s <= usual_s + _LONG_PAUSE_S:
        return LastActivity.UNKNOWN, ""
    words = f"by the time on its progress bar, its last step came at most {_length(most_s)} before"
    if bar.advances and most_s <= usual_s + bar.elapsed_s * _START_SHARE:
        return LastActivity.TRAINING, f" while it was still training: {words}"
    return LastActivity.UNKNOWN, f"; {words}"


def _pause_s(progress: JobOutput, end_s: int) -> int | None:
    if progress.clock_s is not None:
        pause_s = end_s - progress.clock_s
        return max(pause_s, 0) if -CLOCKS_APART_S <= pause_s <= 14 * DAY_S else None
    if progress.time_of_day_s is None:
        return None
    return max((end_s - progress.time_of_day_s + CLOCKS_APART_S) % DAY_S - CLOCKS_APART_S, 0)


def _length(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    minutes = round(seconds / 60)
    return f"{minutes} minutes" if minutes < 120 else f"{minutes // 60} h {minutes % 60} minutes"
