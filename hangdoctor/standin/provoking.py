"""What the accidents of `--provoke` share. A first run notes where each could happen, and a repeat brings one about."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import torch

from . import boot, recording, steps

LAST_STEP = 3  # an accident strikes early, so that the steps after it show what it has done
MOST_CHANCES = 200
_NOT_THE_JOBS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_noted: set[tuple[str, int, str]] = set()
_struck = False


def concerns(accident: str) -> bool:
    """Whether this run looks for chances of that accident, or has it."""
    return accident in boot.options.get("survey", ()) or planned(accident) is not None


def planned(accident: str) -> dict[str, Any] | None:
    plan: dict[str, Any] = boot.options.get("accident") or {}
    return plan if plan.get("accident") == accident else None


def due(accident: str) -> dict[str, Any] | None:
    """Its plan, on the chosen rank and until it has struck."""
    plan = planned(accident)
    return plan if plan and not _struck and is_victim(plan) else None


def is_victim(plan: dict[str, Any]) -> bool:
    return steps.is_rank() and torch.distributed.is_initialized() and torch.distributed.get_rank() == plan["rank"]


def note_chance(accident: str, step: int, place: str = "", **more: Any) -> None:
    key = accident, step, place
    if key not in _noted and accident in boot.options.get("survey", ()) and steps.is_rank():
        if sum(each[0] == accident for each in list(_noted)) < MOST_CHANCES:
            recording.fact("chance", accident=accident, step=step, place=place, **more)
        _noted.add(key)


def strike(accident: str) -> None:
    global _struck
    _struck = True
    recording.fact("provoked", accident=accident, step=steps.current(), stack=recording.here())


def calling_line() -> str:
    """The innermost one outside torch."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_JOBS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
