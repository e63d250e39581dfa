"""Where the reports on a launched job go: to the listener, the run folder, and the user's hooks."""

from __future__ import annotations

import contextlib
import shlex
import subprocess

from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.report import FORMATS
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.watch.outcome import Listener


class ReportWriter:
    def __init__(self, run: Run, settings: Settings, listener: Listener) -> None:
        self.run, self.settings, self.listener = run, settings, listener
        self.hooks: list[subprocess.Popen[bytes]] = []
        self._hooked_stall = -1
        self._all_clear: subprocess.Popen[bytes] | None = None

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
        if self._hooked_stall != stall:
            self._hooked_stall = stall
            self._start("on-hang", self.settings.on_hang, stem)

    def resumed(self, diagnosis: Diagnosis) -> None:
        """It has a file of its own, since `--on-hang` may still be reading the report."""
        with contextlib.suppress(OSError):
            self.run.save("resumed.json", FORMATS["json"](diagnosis))
        self._all_clear = self._start("on-resume", self.settings.on_resume, "resumed")

    def _start(self, flag: str, command: str | None, stem: str) -> subprocess.Popen[bytes] | None:
        if command is None:
            return None
        self.hooks = [hook for hook in self.hooks if hook.poll() is None]
        line = f"{command} {shlex.quote(str(self.run.path / f'{stem}.json'))}"
        try:
            self.hooks.append(subprocess.Popen(line, shell=True, stdin=subprocess.DEVNULL, stdout=2))
            return self.hooks[-1]
        except OSError as error:
            self.listener.say(f"`--{flag}` could not be started: {error}")
            return None

    def await_all_clear(self, patience_s: float) -> None:
        """A job often ends right after its last checkpoint, and its scheduler would end the hook with it."""
        if self._all_clear is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._all_clear.wait(patience_s)

    def await_hooks(self, patience_s: float) -> None:
        for hook in self.hooks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hook.wait(patience_s)
