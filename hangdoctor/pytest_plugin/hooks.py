"""The hooks of a process that runs tests: it tells the sidecar of each phase, and fails a test on what it hears."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import pytest

from hangdoctor import config as stored
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.credentials import mask
from hangdoctor.pytest_plugin import MARKER, own_process
from hangdoctor.pytest_plugin.client import Result, SidecarClient, interrupt_signal
from hangdoctor.pytest_plugin.summary import Summary
from hangdoctor.settings import Settings

Wrapper = Generator[None, Any, None]
WATCHING = "hangdoctor-watching"
WATCHED_BY = "HANGDOCTOR_WATCHED_BY"  # the pid of the pytest whose tests started this process


def register(config: pytest.Config) -> None:
    is_watching = config.pluginmanager.has_plugin(WATCHING) or _register_hooks(config, config.option)
    if is_watching and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(), "hangdoctor-summary")


def register_early(config: pytest.Config) -> None:
    """Starts watching before the first conftest is imported, unless this is xdist's controller, which runs no test."""
    options = config.known_args_namespace
    distributes = getattr(options, "numprocesses", None) or getattr(options, "tx", None)
    if distributes and "PYTEST_XDIST_WORKER" not in os.environ:
        return
    if hooks := _register_hooks(config, options):
        capture = config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():  # the sidecar's stderr
            hooks.start(config)


def _register_hooks(config: pytest.Config, options: Any) -> PytestHooks | None:
    if os.name != "posix":
        raise pytest.UsageError(f"--hangdoctor cannot watch ranks on {sys.platform}; run it on Linux")
    if os.environ.get(WATCHED_BY) and own_process.has_probe():
        return None  # Lightning starts each further rank by running pytest's command line again
    flags = {name: getattr(options, f"hangdoctor_{name}") for name in ("as", "timeout", "confirm", "dir")}
    try:
        chosen = stored.load("pytest", config.rootpath, rehearsed=options.hangdoctor_rehearse, **flags)
    except HangdoctorError as error:
        raise _usage_error(error) from None
    settings = chosen.settings
    folder = settings.dir and config.invocation_params.dir / settings.dir.expanduser()
    hooks = PytestHooks(replace(settings, dir=folder), redact=chosen.redact)
    config.pluginmanager.register(hooks, WATCHING)
    return hooks


def _usage_error(error: HangdoctorError) -> pytest.UsageError:
    return pytest.UsageError(mask(f"hangdoctor: {error.message}\nhelp: {error.help}"))


class PytestHooks:
    def __init__(self, settings: Settings, *, redact: bool) -> None:
        self._settings, self._redact = settings, redact
        self._client: SidecarClient | None = None
        self._pid = os.getpid()
        self._undo = contextlib.ExitStack()
        self._broken: str | None = None
        self._in_phase = self._stopped = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        is_controller = session.config.pluginmanager.has_plugin("dsession")  # of xdist; it runs no test
        if self._client is None and not is_controller:
            self.start(session.config)

    def start(self, config: pytest.Config) -> None:
        config.add_cleanup(self._close)
        self._client = SidecarClient()
        self._undo.callback(self._client.close)
        try:
            probe, variables = self._client.ask("start", self._settings, self._redact)
        except HangdoctorError as error:
            raise _usage_error(error) from None
        patch = self._undo.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**variables, WATCHED_BY: str(self._pid)}.items():
            if value is None:
                patch.delenv(name, raising=False)
            else:
                patch.setenv(name, value)
        patch.setattr(os, "kill", self._sparing_pytest(os.kill))
        own_process.load_probe(probe)
        self._undo.callback(own_process.stop_recording)
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(interrupt_signal(), self._interrupt)
            self._undo.callback(signal.signal, interrupt_signal(), earlier or signal.SIG_DFL)

    def _close(self) -> None:
        if os.getpid() == self._pid:
            self._undo.close()

    def pytest_enter_pdb(self) -> None:
        self._ask("hold")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._stopped = False
        with self._phase(item, "setup"):
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        with self._phase(item, "call"):
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Wrapper:
        with self._phase(item, "teardown"):
            yield
            if self._stopped:
                # Any wider fixture may hold ranks that are now dead. Once torn down, it is set up anew on demand.
                with contextlib.suppress(Exception, pytest.fail.Exception):
                    item.session._setupstate.teardown_exact(None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        report: pytest.TestReport = (yield).get_result()
        if report.failed and call.excinfo is not None:
            own_process.examine_failure(call.excinfo.value)
        if report.when != "setup" and own_process.is_rank() and self._ask("alone"):
            own_process.end_log()
        answer = self._ask("end", report.passed, report.skipped)
        result: Result = answer or (Result(broken=self._broken) if self._broken else Result())
        if self._stopped and report.failed:  # a later phase fails only because we have ended the ranks
            report.outcome, report.longrepr = "passed", None
        self._stopped |= result.get("stopped", False)
        if failure := result.pop("failure", None):
            _fail(report, failure, stopped=result.get("stopped", False))
        if "unsupported" in result and (report.failed or result.get("stopped")):
            _skip(report, item, result["unsupported"])
        if not report.failed:
            result.pop("commands", None)
        if result:
            report.__dict__["hangdoctor"] = result

    @contextlib.contextmanager
    def _phase(self, item: pytest.Item, name: str) -> Generator[None, None, None]:
        self._ask("begin", name, item.get_closest_marker(MARKER) is not None)
        self._in_phase = True
        try:
            yield
        finally:
            self._in_phase = False

    def _ask(self, *request: object) -> Any:
        """None once the sidecar has failed. The tests run on, and the session fails."""
        if self._client is None or self._broken:
            return None
        try:
            return self._client.ask(*request)
        except HangdoctorError as error:
            self._broken = mask(f"{error.message}; {error.help}")
            return None

    def _sparing_pytest(self, kill: Callable[[int, int], None]) -> Callable[[int, int], None]:
        """Lightning has a thread that kills its own process once a peer has died. Our stop must not set that off."""

        @functools.wraps(kill)
        def guarded(pid: int, number: int, /) -> None:
            suicide = pid == self._pid == os.getpid() and number == signal.SIGKILL
            by_watchdog = threading.current_thread() is not threading.main_thread()
            if not (suicide and by_watchdog and self._client and self._client.has_stopped_ranks()):
                kill(pid, number)

        guarded.__module__ = "os"  # so that it still pickles
        return guarded

    def _interrupt(self, *_: object) -> None:
        if self._in_phase and self._client and os.getpid() == self._pid and self._client.is_interrupted():
            pytest.fail("hangdoctor has stopped the ranks that this test waits for")


def _skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    """The test has failed only because the stand-in GPUs lack something."""
    file, line, _ = item.reportinfo()
    report.__dict__.pop("wasxfail", None)
    report.outcome, report.longrepr = "skipped", (os.fspath(file), (line or 0) + 1, f"Skipped: {reason}")


def _fail(report: pytest.TestReport, text: str, *, stopped: bool) -> None:
    """A test's own failure stays its failure text, unless it only follows from our stopping the ranks."""
    if report.skipped and (hasattr(report, "wasxfail") or not stopped):
        return
    if report.failed and not stopped:
        report.sections.append(("hangdoctor", text))
        return
    report.__dict__.pop("wasxfail", None)
    report.outcome, report.longrepr = "failed", text
