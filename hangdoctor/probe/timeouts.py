"""Follows a group's timeout when the job changes it after the group was made."""

from __future__ import annotations

from typing import Any, List

from . import groups, patching, torch_compat
from .recorder import Recorder


def install(recorder: Recorder) -> None:
    """A call keeps the timeout that it started with, so a change that is undone again must be seen too."""
    for owner, name in torch_compat.timeout_setters():
        patching.after(owner, name, lambda *_, **__: recorder.attempt(changed, recorder))


def changed(recorder: Recorder) -> List[List[Any]]:
    """Read all timeouts again. Returns group, device type and seconds of each that has changed since creation."""
    live = list(groups.live.values())
    for group in live:
        process_group = group.reference()
        if process_group is None or not group.timeouts:
            continue
        now = torch_compat.timeouts_of(process_group)
        differing = {kind: seconds for kind, seconds in now.items() if seconds != group.timeouts.get(kind)}
        if differing != group.changed_timeouts:
            group.changed_timeouts, recorder.signatures = differing, {}  # a signature holds its call's timeout
    return [[group.number, kind, seconds] for group in live for kind, seconds in group.changed_timeouts.items()]
