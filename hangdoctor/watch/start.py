"""Starts a job before anything heavy is imported, so that it need not wait for us, and then hands it to `job.py`."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil

from hangdoctor import rundir
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.diagnosis import Ending, Gap, Job
from hangdoctor.settings import Rehearsal, Settings
from hangdoctor.supervisor import forked_ranks, inject, launch, liveness
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.hold import Hold
from hangdoctor.supervisor.signals import Forwarder
from hangdoctor.watch.outcome import Listener, Outcome, inconclusive, show_status

OUTPUT_NAME = "output.txt"


def supervise(
    command: Sequence[str],
    settings: Settings,
    listener: Listener,
    *,
    own_process: bool,
    accident: Mapping[str, object] | None = None,
) -> Outcome:
    """`own_process` says that this process exists for the job alone, so all its children are the job's.

    `accident` makes this a repeat of a rehearsal, whose output goes to a file in its run folder.
    """
    rehearsal, environment = settings.rehearsal, dict(os.environ)
    forked = forked_ranks.parse(command, rehearsal.ranks) if rehearsal and rehearsal.ranks else None
    if forked and settings.judging.expect_ranks is None:
        settings = replace(settings, judging=replace(settings.judging, expect_ranks=forked.ranks))
    if rehearsal and not forked:
        forked_ranks.refuse_bare_script(command)
    if rehearsal:
        forked_ranks.allow_files(rehearsal.ranks)
        environment = inject.without_real_gpus(environment, forked=forked is not None)
    with contextlib.ExitStack() as stack:
        forwarder = stack.enter_context(Forwarder(own_process=own_process))
        try:
            run = rundir.create(settings.dir)
            liveness.announce(run)
            collector = stack.enter_context(Collector())
            inject.install(run, collector.folder, settings.trace, settings.gpu_timing and not rehearsal)
            hold = _add_stand_in(stack, run, rehearsal, accident) if rehearsal else None
            output = stack.enter_context(open(run.path / OUTPUT_NAME, "ab")) if accident else None
        except (OSError, ImportError) as error:
            gap = Gap(f"cannot record in {settings.dir or 'the default folder'}: {error}", "pass a writable `--dir`")
            if settings.gate or rehearsal:
                raise HangdoctorError(gap.message, help=gap.help) from None
            listener.say(f"{gap.message}; the job runs unrecorded")
            return _unwatched(forwarder.follow(launch.start(command, os.environ)), forwarder, gap)
        if own_process:
            launch.adopt_orphans()
        # Children that we were born with, from a shell that ran `exec`, are not ours to end.
        unrelated_children = set(psutil.Process().children())
        listener.say(f"recording in {run.path}")
        command = forked.command(inject.launcher(run)) if forked else command
        try:
            child = forwarder.follow(launch.start(command, environment | inject.variables(run, environment), output))
        except HangdoctorError:
            rundir.discard(run)
            raise
        try:
            from hangdoctor.watch.job import Supervision

            supervision = Supervision(run, settings, collector, listener, forwarder, hold)
        except Exception as error:  # a broken numpy, say
            return _unwatched(child, forwarder, _cannot_watch(child, error, settings, listener))
        if rehearsal:
            stack.callback(show_status, listener, None)
        stack.callback(supervision.watcher.node.close)
        return supervision.watch_to_the_end(child, unrelated_children)


def _add_stand_in(
    stack: contextlib.ExitStack, run: rundir.Run, rehearsal: Rehearsal, accident: Mapping[str, object] | None
) -> Hold | None:
    hold = stack.enter_context(contextlib.closing(Hold(run))) if rehearsal.steps else None
    provoking = {"accident": accident} if accident else {"survey": rehearsal.provoke}
    inject.add_stand_in(run, {"steps": rehearsal.steps, "hold": hold and str(hold.path), **provoking})
    return hold


def _cannot_watch(child: subprocess.Popen[bytes], error: Exception, settings: Settings, listener: Listener) -> Gap:
    gap = Gap(f"hangdoctor cannot watch the job: {error!r}", "reinstall it, best in an environment of its own")
    if settings.gate or settings.rehearsal:
        launch.end(lambda: launch.family([psutil.Process(child.pid)]), settings.grace_s)
        raise HangdoctorError(gap.message, help=gap.help) from None
    listener.say(f"{gap.message}; it is only recorded")
    return gap


def _unwatched(child: subprocess.Popen[bytes], forwarder: Forwarder, gap: Gap) -> Outcome:
    while child.poll() is None:
        if received := forwarder.receive(0.05):
            forwarder.forward(received, child)
    return Outcome(inconclusive(Job(Ending.EXITED, launch.shell_code(child.returncode)), gap), None)
