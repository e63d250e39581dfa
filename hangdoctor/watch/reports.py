"""Where the reports on a launched job go: to the listener, the run folder, and the user's `--on-hang` command."""

from __future__ import annotations

import contextlib
import shlex
import subprocess

from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.report import FORMATS
from hangdoctor.rundir import Run
from hangdoctor.watch.outcome import Listener


class ReportWriter:
    def __init__(self, run: Run, on_hang: str | None, listener: Listener) -> None:
        self.run, self.on_hang, self.listener = run, on_hang, listener
        self.hooks: list[subprocess.Popen[bytes]] = []
        self._hooked_stall = -1

    def save(self, diagnosis: Diagnosis) -> None:
        job = diagnosis.job
        with contextlib.suppress(OSError):
            if job and job.ended:
                ending = {"ended": job.ended, "exit_code": job.exit_code, "signalled_ns": job.signalled_ns}
                self.run.save_json(self.run.ending.name, ending)
        self.save_as("report", diagnosis)

    def save_as(self, stem: str, diagnosis: Diagnosis) -> None:
        with contextlib.suppress(OSError):
            self.run.save(f"{stem}.json", FORMATS["json"](diagnosis))
            self.run.save(f"{stem}.txt", FORMATS["text"](diagnosis))

    def call_hook(self, stall: int, stem: str = "report") -> None:
        """Once for each stall."""
        if self.on_hang is None or self._hooked_stall == stall:
            return
        self._hooked_stall = stall
        self.hooks = [hook for hook in self.hooks if hook.poll() is None]
        line = f"{self.on_hang} {shlex.quote(str(self.run.path / f'{stem}.json'))}"
        try:
            self.hooks.append(subprocess.Popen(line, shell=True, stdin=subprocess.DEVNULL, stdout=2))
        except OSError as error:
            self.listener.say(f"`--on-hang` could not be started: {error}")

    def await_hooks(self, patience_s: float) -> None:
        for hook in self.hooks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hook.wait(patience_s)
