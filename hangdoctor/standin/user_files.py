"""Has the probe save every module of the user's, so that a report can name their lines that never ran.

By itself the probe saves only the files on recorded stacks.
"""

from __future__ import annotations

import os
import sys

from . import boot, recording

MOST_FILES = 2000
FILES_PER_FACT = 100


def install() -> None:
    recorder = recording.recorder()
    if recorder is None or not boot.options.get("user_files", True):
        return
    saved: set[str] = set()

    def save() -> None:
        new = sorted(_imported() - saved)[: max(MOST_FILES - len(saved), 0)]
        saved.update(new)
        for start in range(0, len(new), FILES_PER_FACT):
            recorder.fact("modules", keep=new[start : start + FILES_PER_FACT])

    def begin() -> None:
        saved.clear()
        if _is_first_or_last_rank():
            recorder.attempt(save)
            recorder.on_exit.insert(0, lambda: recorder.attempt(save))

    recorder.on_open.append(begin)


def _is_first_or_last_rank() -> bool:
    """Hundreds of ranks would each have the same files read again. The ends of a pipeline differ most."""
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "")
    return not rank.isdecimal() or rank == "0" or str(int(rank) + 1) == size


def _imported() -> set[str]:
    files = (_namespace(module).get("__file__") for module in list(sys.modules.values()))
    paths = (os.path.abspath(file) for file in files if isinstance(file, str) and file.endswith(".py"))
    return set(filter(recording.is_users, paths))


def _namespace(module: object) -> dict[str, object]:
    """Without waking a lazy module."""
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except (AttributeError, TypeError):
        return {}
