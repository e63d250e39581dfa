"""The process that watches for one pytest process. It answers each request once, and ends when pytest does."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

import psutil

from hangdoctor import rundir
from hangdoctor.analysis.summary import accepted
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.diagnosis import Diagnosis, Ending, Verdict
from hangdoctor.pytest_plugin.client import STOPPING, Result, interrupt_signal
from hangdoctor.report import github, terminal
from hangdoctor.report.audience import Audience
from hangdoctor.report.escape import one_line
from hangdoctor.report.wording import headline
from hangdoctor.settings import Settings
from hangdoctor.supervisor import inject
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.suite import Suite
from hangdoctor.watch.watcher import TICK_S

TEST_PATIENCE_S = 2.0  # how long a test has to notice by itself that its ranks are gone
TEARDOWN_PATIENCE_S = 15.0
UNHEARD_INTERRUPTS = 5
UNINTERRUPTIBLE = "pytest's own process cannot be interrupted where it waits; it goes on when torch times out"


class Sidecar:
    def __init__(self, connection: Connection, suite: Suite, audience: Audience) -> None:
        self.connection, self.runner, self.settings, self.suite = connection, suite.runner, suite.settings, suite
        self.audience = audience
        self.test_stopped = False
        self.interrupt_at_s: float | None = None
        self.interrupts = 0
        suite.before_stop = lambda: connection.send(STOPPING)

    def serve(self) -> None:
        """Raises EOFError if pytest ends without closing the connection."""
        actions: dict[str, Callable[..., object]] = {
            "begin": self._begin,
            "end": self._end,
            "hold": self.suite.hold_timeouts,
            "alone": lambda: not self.suite.other_ranks(),
        }
        tick_at_s = 0.0
        while os.getppid() == self.runner.pid:
            if self.connection.poll(max(tick_at_s - time.monotonic(), 0)):
                verb, *arguments = self.connection.recv()
                if verb == "close":
                    return
                self.connection.send(actions[verb](*arguments))
            else:
                self.suite.tick()
                self._interrupt_if_stuck()
                tick_at_s = time.monotonic() + TICK_S
        raise EOFError

    def _begin(self, name: str, exempt: bool) -> None:
        self.test_stopped &= name != "setup"
        self.interrupt_at_s = time.monotonic() + TEARDOWN_PATIENCE_S if self.test_stopped else None
        self.interrupts = 0
        self.suite.begin(name, exempt)

    def _interrupt_if_stuck(self) -> None:
        """A test may wait for ever for an answer from the ranks that were stopped."""
        if self.suite.phase is None:
            return
        if self.suite.stopped and self.interrupt_at_s is None:
            self.interrupt_at_s = time.monotonic() + TEST_PATIENCE_S
        if self.interrupt_at_s is None or time.monotonic() < self.interrupt_at_s:
            return
        self.interrupt_at_s, self.interrupts = time.monotonic() + TEST_PATIENCE_S, self.interrupts + 1
        if self.interrupts == UNHEARD_INTERRUPTS and self.suite.stopped:
            print(f"\n{terminal.text(self.audience.shown(self.suite.stopped))}", file=sys.stderr)
            _Console(self.audience).say(UNINTERRUPTIBLE)
        if self.interrupts == 1:
            self.connection.send(STOPPING)
        with contextlib.suppress(psutil.Error):
            self.runner.send_signal(interrupt_signal())

    def _end(self, passed: bool, skipped: bool) -> Result:
        exempt = self.suite.exempt
        diagnosis = self.suite.end(passed=passed)
        result = Result(stopped=True) if self.suite.stopped else Result()
        self.test_stopped |= bool(result)
        if diagnosis is not None and not exempt:
            result.update(self._result(diagnosis, skipped))
        self.suite.clear_ended_logs()
        return result

    def _result(self, diagnosis: Diagnosis, skipped: bool) -> Result:
        # Whether an acceptance matches nothing is known only after the last test.
        unmatched = {accepted.unmatched(acceptance) for acceptance in self.settings.judging.accepted}
        notes = tuple(note for note in diagnosis.notes if note not in unmatched)
        limit = None if diagnosis.findings else next(iter(diagnosis.limits), None)
        failed = diagnosis.verdict == Verdict.FAULT or (self.suite.stopped is not None and limit is None)
        watched = failed or (limit is None and 0 < diagnosis.ranks_seen == diagnosis.ranks_expected)
        self.audience.learn_names(diagnosis)
        result = Result(
            watched=watched,
            accepted=[self._line(note.message) for note in notes if note.accepted],
            unmatched=[self._line(note.message) for note in diagnosis.notes if note in unmatched],
            gaps=[] if watched else [self._line(gap.message) for gap in diagnosis.gaps],
        )
        if limit is not None and (self.suite.stopped or self.suite.has_new_trouble):
            result["unsupported"] = self._line(f"{limit.message}; {limit.help}")
        if failed and (self.suite.stopped or not skipped):  # ranks may skip a test by an exit code, as torch's do
            diagnosis = replace(diagnosis, notes=notes)
            try:
                kept = f"the recording and report.html are in {self.suite.keep(diagnosis)}"
            except OSError as error:
                kept = f"the recording could not be kept: {error}"
            shown = self.audience.shown(diagnosis)
            result["failure"] = f"{terminal.text(shown)}\n{self._line(kept)}"
            result["commands"], result["summary"] = github.commands(shown), github.summary(shown)
        return result

    def _line(self, text: str) -> str:
        return one_line(self.audience.line(text))


class _Console:
    def __init__(self, audience: Audience) -> None:
        self.audience = audience

    def say(self, line: str) -> None:
        print(f"hangdoctor: {one_line(self.audience.line(line))}", file=sys.stderr, flush=True)

    def report(self, diagnosis: Diagnosis, *, stall: bool) -> None:
        """The whole report becomes the test's failure, if the deadlock stands."""
        self.audience.learn_names(diagnosis)
        self.say(": ".join(headline(diagnosis)))


def _variables(run: rundir.Run, settings: Settings) -> dict[str, str | None]:
    """What the ranks need in their environment. None stands for a variable that must go."""
    kept = os.environ if settings.rehearsal is None else inject.without_real_gpus(os.environ, forked=False)
    return {**dict.fromkeys(os.environ.keys() - kept.keys()), **inject.variables(run, os.environ)}


def main(connection: Connection, runner: psutil.Process) -> None:
    _, settings, redact = connection.recv()
    audience = Audience(public=redact)
    with contextlib.ExitStack() as stack:
        try:
            run = rundir.create(settings.dir)
            discarding = stack.enter_context(contextlib.ExitStack())
            discarding.callback(rundir.discard, run)
            collector = stack.enter_context(Collector())
            inject.install(run, collector.folder, settings.trace, settings.gpu_timing)
            if settings.rehearsal is not None:
                inject.add_stand_in(run, {"user_files": False})  # no coverage is reported for a test
        except OSError as error:
            advice = "pass a `--hangdoctor-dir` that can be written"
            connection.send(HangdoctorError(f"cannot record: {error}", help=advice))
            return
        suite = Suite(run, settings, collector, _Console(audience), runner)
        connection.send((str(run.probe), _variables(run, settings)))
        try:
            Sidecar(connection, suite, audience).serve()
        except (EOFError, ConnectionError):  # pytest was killed, and nobody else knows of its ranks
            suite.end_ranks()
        except Exception as error:
            suite.end_ranks()  # unwatched, they could hang the run for ever
            connection.send(HangdoctorError(f"hangdoctor itself failed: {error!r}", help="please report this"))
        if suite.other_ranks():  # they go on recording by themselves; marked as ended, the folder is removed later
            discarding.pop_all()
            run.save_json(run.ending.name, {"ended": Ending.EXITED})


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), psutil.Process(int(sys.argv[2])))
