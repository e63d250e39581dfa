"""The lock on which rehearsed ranks sleep after the last step of `--steps`. It also opens if we are killed."""

from __future__ import annotations

import contextlib

from hangdoctor.rundir import Run


class Hold:
    def __init__(self, run: Run) -> None:
        import fcntl

        self.path = run.probe / "hold"
        self._file = open(self.path, "wb")
        with contextlib.suppress(OSError):  # on a file system with no locks, the ranks run on until they are ended
            fcntl.flock(self._file, fcntl.LOCK_EX)

    @property
    def is_released(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._file.close()
