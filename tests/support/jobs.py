"""Runs real jobs under the real command line."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
HANGDOCTOR = [sys.executable, "-m", "hangdoctor"]
DEADLINE_S = 180
PRELUDE = """\
import os, signal, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
"""
STARTED = 'dist.init_process_group("gloo")\nrank, size = dist.get_rank(), dist.get_world_size()\n'
running = []  # so that a test that fails half way leaves nothing running


def environment(**more):
    quiet = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "HANGDOCTOR_"))}
    quiet["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{quiet['PATH']}"
    return {**quiet, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200", **more}


def ranks(count, script, *arguments):
    launcher = Path(__file__).with_name("fork_ranks.py").read_text()
    return [sys.executable, "-c", launcher, str(count), str(script), *arguments]


def torchrun(count, script, *options):
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", *options,
            f"--nproc-per-node={count}", str(script)]  # fmt: skip


def script(folder, body, *, started=True, name="job.py"):
    """A job's file. By default the body finds a Gloo world started, and `rank` and `size` set."""
    path = folder / name
    path.write_text(PRELUDE + (STARTED if started else "") + textwrap.dedent(body))
    return path


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict | None
    folder: Path

    @property
    def first(self):
        assert self.report["findings"], self.err
        return self.report["findings"][0]

    @property
    def run(self):
        return max((self.folder / "runs").iterdir())

    def lines(self, finding=None):
        """The source lines that the finding's stacks pass through."""
        frames = [frame for call in (finding or self.first)["calls"] for frame in call["stack"] or ()]
        paths = [(self.folder / frame["file"], frame["line"]) for frame in frames]
        return [path.read_text().splitlines()[line - 1].strip() for path, line in paths if path.is_file()]


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # `&` in a shell script leaves it ignored


def start(folder, verb, command, *options, env=None, **popen):
    if verb == "run":  # so that no test waits half a minute; its own options come later, and win
        options = ("--confirm", "0", *options)
    arguments = [*HANGDOCTOR, verb, "--dir", str(folder / "runs"), "--json", "report.json", *options, "--", *command]
    with open(folder / "out.txt", "w") as out, open(folder / "err.txt", "w") as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True, **popen}
        process = subprocess.Popen(arguments, cwd=folder, env=env or environment(), **streams)
    running.append(process)
    return process


def finish(folder, process):
    try:
        code = process.wait(DEADLINE_S)
    finally:
        end(process)
    report = folder / "report.json"
    parsed = json.loads(report.read_text()) if report.exists() else None
    return Result(code, (folder / "out.txt").read_text(), (folder / "err.txt").read_text(), parsed, folder)


def end(process):
    """Whatever the test's outcome, leave nothing running."""
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            each.kill()
        process.wait()


def check(folder, command, *options, **more):
    return finish(folder, start(folder, "check", command, *options, **more))


def run(folder, command, *options, **more):
    return finish(folder, start(folder, "run", command, *options, **more))


def cli(*arguments, **more):
    command = [*HANGDOCTOR, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **{"env": environment(), **more})


def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited thing never happened"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
