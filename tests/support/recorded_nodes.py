"""Real supervisors with no processes behind them: each watches one rank of a frozen deadlock on two nodes."""

import contextlib
import json
import shutil
import threading
import time

from hangdoctor import rundir
from hangdoctor.probe import spool, wire
from hangdoctor.settings import Settings
from hangdoctor.sources.recording.frames import FrameFile
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.cluster.watcher import JobWatcher
from tests.support.jobs import ROOT

RUN_ID = "job"
RECORDED = rundir.runs_under(ROOT / "fixtures" / "recorded" / "1" / "two_nodes" / "runs")[::-1]  # by rank


@contextlib.contextmanager
def repeating(action):
    """Calls `action` on another thread until it returns something or the block ends. Gives a list for that result."""
    results, done = [], threading.Event()

    def loop():
        while not results and not done.wait(0.02):
            if result := action():
                results.append(result)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


class RecordedRank:
    """A log as it was before anybody took stacks. It answers requests in the run folder with the recorded stacks."""

    def __init__(self, run, rank):
        self.run, self.rounds = run, []
        self._recorded, self._answered = {}, None
        shutil.copytree(RECORDED[rank].sources, run.sources, dirs_exist_ok=True)
        (source,) = RECORDED[rank].logs.iterdir()
        self._log = run.logs / source.name
        self._log.mkdir()
        for file in source.iterdir():
            (self._log / file.name).write_bytes(wire.file_header() + b"".join(self._early_frames(file)))

    def _early_frames(self, file):
        early = True
        for kind, payload in FrameFile(file).read():
            fact = json.loads(payload) if kind == wire.FACT else {"type": None}
            if fact["type"] in ("sample", "vitals", "stopped"):
                self._recorded[fact["type"]], early = fact, False
            elif fact["type"] == "started":  # without its Python, no supervisor tries to reach the recorded store
                yield wire.frame(kind, wire.encode({**fact, "executable": None}))
            elif early:
                yield wire.frame(kind, payload)

    def answer(self):
        try:
            request = (self.run.path / spool.REQUEST).read_text()
        except FileNotFoundError:
            return
        if request == self._answered:
            return
        self._answered = request
        if request == spool.STOP:
            self._append(wire.HEAD_NAME, self._recorded["stopped"])
        else:
            self.rounds.append(int(request) % spool.WITH_DUMPS)
            for kind in ("sample", "vitals"):
                self._append(wire.segment_name(1), {**self._recorded[kind], "round": self.rounds[-1]})

    def exit(self):
        self._append(wire.HEAD_NAME, {"type": "ended", "at": self._recorded["stopped"]["at"], "code": 0})

    def _append(self, name, fact):
        with open(self._log / name, "ab") as file:
            file.write(wire.frame(wire.FACT, wire.encode({**fact, "time_ns": time.time_ns()})))


class Console:
    def __init__(self):
        self.lines, self.reports = [], []

    def say(self, line):
        self.lines.append(line)

    def report(self, diagnosis, *, stall):
        self.reports.append(diagnosis)


@contextlib.contextmanager
def supervisor(runs, rank, **settings):
    """Gives the watcher of that rank's node, and the rank. The test calls `tick`."""
    run = rundir.create(runs)
    recorded = RecordedRank(run, rank)
    with Collector() as collector, repeating(recorded.answer):
        watcher = JobWatcher(run, Settings(**{"run_id": RUN_ID, "confirm_s": 0, **settings}), collector, Console())
        with contextlib.closing(watcher.node):
            watcher.poll()
            yield watcher, recorded
