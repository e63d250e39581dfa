"""Unpacks the run folders that archives hold into a scratch folder, where they are read like any others.

An archive is read once, in its own order. So each member whose path fits the layout of a run folder is put aside, and
only at the archive's end is it known which of those folders are runs.
"""

from __future__ import annotations

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from hangdoctor.rundir import Run
from hangdoctor.sources.files.unpack import Stream

_NAME = r"\w[\w.@-]{0,200}"  # never `..`, so a path of these stays inside the folder that it is joined to
_RUN_FILE = re.compile(
    rf"""(?P<folder>.+)/(?P<file>
        (?:run|job|node)\.json | request | report(?:-attempt-\d+)?\.(?:txt|json|html)
      | logs/{_NAME}/(?:head|\d+\.seg) | sources/[0-9a-f]{{32}} | excerpts/\d+
      | probe/(?:modules/)?\w+\.(?:py|json) | flight-recorder/{_NAME} | ras-{_NAME}
    )""",
    re.VERBOSE,
)
_RUN_NAME = re.compile(r"run-\d{8}-[\w.-]{1,60}")


class ArchivedRuns:
    def __init__(self) -> None:
        self._scratch: TemporaryDirectory[str] | None = None
        self._folders: dict[str, Path] = {}  # by the name in the archive
        self._undecided: dict[Path, list[Path]] = {}  # the present archive's folders, and their files
        self._archives: dict[Run, str] = {}
        self.names: dict[Path, str] = {}  # of unpacked files and folders, as the user knows them

    def put_aside(self, member: Stream) -> bool:
        """Whether the member may belong to a run folder, and so was unpacked."""
        found = _RUN_FILE.fullmatch(member.name)
        if not found:
            return False
        try:
            self._scratch = self._scratch or TemporaryDirectory(prefix="hangdoctor-")
        except OSError:  # logs and dumps can still be read
            return False
        name = found["folder"].removesuffix("/.")
        own_name = name.rpartition("/")[2]
        # The nodes of a job know each other by the names of their folders.
        unpacked_name = own_name if _RUN_NAME.fullmatch(own_name) else f"folder-{len(self._folders):06d}"
        folder = self._folders.setdefault(name, Path(self._scratch.name, unpacked_name))
        target = folder / found["file"]
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "wb") as file:
            file.writelines(member.chunks())
        self.names |= {folder: name, target: member.name}
        self._undecided.setdefault(folder, []).append(target)
        return True

    def end_archive(self, archive: str) -> list[Path]:
        """Returns the files that were put aside and belong to no run, which are still to be read."""
        others = []
        for folder, files in self._undecided.items():
            if _RUN_NAME.fullmatch(folder.name) or any(folder.glob("logs/*/head")):
                self._archives[Run(folder)] = archive
            else:
                others += files
        self._undecided.clear()
        return others

    def under(self, path: Path) -> list[Run]:
        """The runs in the archive at `path`, or in the archives below it."""
        return [run for run, archive in self._archives.items() if Path(archive).is_relative_to(path)]

    def name_of(self, path: Path) -> str:
        return self.names.get(path, str(path))

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()
