"""Paths as a CI service wants them: relative to the repository, whichever folder the job ran in."""

from __future__ import annotations

import os
from pathlib import Path

from hangdoctor.report.wording import relative

_CHECKOUT_VARIABLES = ("GITHUB_WORKSPACE", "CI_PROJECT_DIR")


def in_repository(file: str, root: str | None) -> str:
    """The path from the top of the checkout that holds the file. Outside any, it is relative to `root` if it can be."""
    path = Path(os.path.normpath(os.path.join(root or "", file)))
    named = {Path(folder) for name in _CHECKOUT_VARIABLES if (folder := os.environ.get(name))}
    named |= {folder.resolve() for folder in named}
    tops = [folder for folder in path.parents if folder in named or os.path.isdir(folder / ".git")]
    # `.git` is a file in a worktree, and also in a submodule, whose paths start at the repository around it.
    tops = tops or [folder for folder in reversed(path.parents) if os.path.isfile(folder / ".git")]
    return path.relative_to(tops[0]).as_posix() if tops else relative(file, root)
