"""Prints reports and writes report files. Around a job, all of it goes to standard error."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import TextIO

from hangdoctor.cli.status_line import StatusLine
from hangdoctor.errors import HangdoctorError, UsageError
from hangdoctor.model.diagnosis import Diagnosis, Ending, Verdict
from hangdoctor.report import FORMATS
from hangdoctor.report.audience import Audience
from hangdoctor.report.escape import one_line

EXIT_CODES = {Verdict.CLEAN: 0, Verdict.FAULT: 1, Verdict.INCONCLUSIVE: 3}
INTERRUPTED = 130
_DIGEST_LINE = re.compile(r"hangdoctor-digest \d+ \w+ (?P<part>\d+)/\d+ [\w-]+ \w+")


class Output:
    """Also prints what a live job's watcher reports. An error in writing to the terminal never ends the watch."""

    def __init__(self, *, around_job: bool, redact: bool = False, **files: str | None) -> None:
        self.files = {format: target for format, target in files.items() if target is not None}
        if list(self.files.values()).count("-") > 1:
            raise UsageError("two reports cannot both go to standard output", help="give one of them a file")
        self.stream: TextIO = sys.stderr if around_job or "-" in self.files.values() else sys.stdout
        self.audience = Audience(public=redact)
        self._status = StatusLine(sys.stderr)

    def check_files(self) -> None:
        """Before a job is started, rather than after it has run for an hour."""
        for format, target in self.files.items():
            path = Path(target)
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            writable = os.access(path, os.W_OK) if path.exists() else folder.is_dir() and os.access(folder, os.W_OK)
            if target != "-" and (path.is_dir() or not writable):
                raise UsageError(f"`--{format} {target}` cannot be written", help="name a file in a writable folder")

    def say(self, line: str) -> None:
        digest = _DIGEST_LINE.fullmatch(line)  # it was masked before it was packed, and a change would damage it
        if digest is None:
            self._print(self.audience.line(line))
        elif not self.audience.public:
            self._print(line)
        elif digest["part"] == "1":
            self._print("`--redact` leaves out this node's digest, which holds source, hosts and paths")

    def _print(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"hangdoctor: {one_line(line)}", file=sys.stderr, flush=True)

    def status(self, line: str | None) -> None:
        self._status.show(line and f"hangdoctor: {self.audience.line(line)}")

    def report(self, diagnosis: Diagnosis, *, stall: bool = False) -> None:
        from rich.console import Console

        from hangdoctor.report import terminal

        diagnosis = self.audience.shown(diagnosis)
        with contextlib.suppress(OSError, ValueError):
            console = Console(file=self.stream, highlight=False)
            with console.capture() as captured:
                console.print(terminal.render(diagnosis, console.width), soft_wrap=True)
            encoding = self.stream.encoding or "utf-8"
            self.stream.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()

    def annotate(self, diagnosis: Diagnosis) -> None:
        from hangdoctor.report import github

        if github.running():
            diagnosis = self.audience.shown(diagnosis)
            with contextlib.suppress(OSError, ValueError):
                github.publish(github.commands(diagnosis), github.summary(diagnosis), sys.stderr)

    def write_files(self, diagnosis: Diagnosis) -> None:
        problems = []
        for format, target in self.files.items():
            text = FORMATS[format](self.audience.shown(diagnosis))
            try:
                if target == "-":
                    print(text, end="", flush=True)
                else:
                    Path(target).parent.mkdir(parents=True, exist_ok=True)
                    Path(target).write_text(text, encoding="utf-8")
            except OSError as error:
                problems.append(f"{target}: {error.strerror}")
        if problems:
            raise HangdoctorError(f"cannot write {'; '.join(problems)}", help="free some space, or name another file")


def verdict_code(diagnosis: Diagnosis, *, live: bool) -> int:
    """A job that failed for reasons of its own fails the gate too, though we found no fault."""
    if diagnosis.limits:  # the reason is ours
        return EXIT_CODES[diagnosis.verdict]
    job = diagnosis.job
    failed = live and job is not None and job.ended in (Ending.EXITED, Ending.SIGNAL) and bool(job.exit_code)
    return 1 if failed else EXIT_CODES[diagnosis.verdict]
