"""The row that times a real leader, from a stall to its report, in a shared folder with thousands of played nodes.

usage: python -m benchmarks.leader [NODES]

The job is that of `generated.py` on NCCL, with every rank making every group. One other process plays all followers.
It answers as late as a follower would, but cuts their excerpts beforehand, which real ones do side by side.
"""

import contextlib
import json
import multiprocessing
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks import generated
from hangdoctor import rundir
from hangdoctor.model.cluster import Member, NodeExcerpt, NodeProgress, Status
from hangdoctor.model.diagnosis import Certainty
from hangdoctor.probe import spool, wire
from hangdoctor.settings import Settings
from hangdoctor.sources.cluster import codec, excerpt_cut
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.kv_store import FolderKVStore, node_name
from hangdoctor.watch.cluster import peers
from hangdoctor.watch.cluster.node import EXCERPT_BYTES
from hangdoctor.watch.cluster.watcher import JobWatcher
from hangdoctor.watch.watcher import CALM_TICK_S, TICK_S
from tests.support.jobs import ROOT
from tests.support.recorded_nodes import RUN_ID, Console, repeating

CALLS, RANKS_PER_NODE = 500, 8
SAMPLING_S = 0.2  # the probe's thread looks for a request this often
STACK = [["/job/main.py", 91, "level1"], *(["/job/main.py", 100 * n, f"level{n}"] for n in range(2, 13))]


def queues(last):
    """The Flight Recorder shows the last call as pending."""
    entered_ns = generated.START_NS + (last - 2) * generated.EVENT_NS
    return {"type": "queues", "at": last + 1, "issued": last, "groups": [[0, [["pending", entered_ns, entered_ns]]]]}


def stacks(last, round):
    thread = {"thread": 0, "name": "MainThread", "native_id": 1, "stack": STACK}
    place = {"at": last + 2, "time_ns": round * 10**9, "round": round}
    vitals = {"type": "vitals", **place, "threads": [[1, "R", round, ""], [2, "S", 1.0, "futex"]]}
    return [{"type": "sample", **place, "inside": True, "threads": [thread]}, vitals]


class PlayedNode:
    """Its excerpt is compressed but for its end, which holds the stacks and the numbers of the rounds."""

    def __init__(self, folder, number, size):
        ranks = range(number * RANKS_PER_NODE, (number + 1) * RANKS_PER_NODE)
        self.status = Status(member=Member(node_name(ranks[0]), f"node{number}", tuple(ranks), f"run-{number}"))
        self.due_s, self.beat_s, self.rounds = None, 0.0, []
        run, tails, noise = rundir.create(folder), [], np.random.default_rng(number)
        for rank in ranks:
            writer, self.last = generated.write_log(run, rank, size, CALLS, "every", nccl=True)
            writer.close()
            tails.append(excerpt_cut.LogTail(Path(writer.folder)))
            tails[-1].events = events = tails[-1].events.copy()
            events["time_ns"] -= noise.integers(generated.EVENT_NS, size=len(events))  # real times hardly compress
        shutil.rmtree(run.path)
        blank = NodeExcerpt(member=self.status.member, serial=0, store="tcp:node0:29500")
        events = excerpt_cut.events_to_send(tails, size, {tail.process: self.last - 2 for tail in tails})
        version, whole = json.loads(zlib.decompress(excerpt_cut.cut(blank, tails, {}, EXCERPT_BYTES, events)))
        texts = whole.pop("texts")
        for log in whole["logs"]:
            log["facts"] = list(range(len(texts), len(texts) + 7))
        start = wire.encode([version, {**whole, "texts": texts}]).removesuffix(b"]}]")
        packer = zlib.compressobj()
        self._start, self._checksum = packer.compress(start) + packer.flush(zlib.Z_FULL_FLUSH), zlib.adler32(start)

    def excerpt(self, round):
        facts = [queues(self.last), *(fact for each in self.rounds[-3:] for fact in stacks(self.last, each))]
        texts = [wire.encode(fact).decode() for fact in [*facts, *[facts[0]] * 6][:7]]
        end = b',%s,"round":%d,"serial":%d}]' % (wire.encode(texts)[1:], round, round)
        packer = zlib.compressobj(wbits=-15)
        return (
            self._start + packer.compress(end) + packer.flush() + zlib.adler32(end, self._checksum).to_bytes(4, "big")
        )

    def answer(self, store, request):
        self.rounds += [request.round] * request.sample
        self.status = replace(self.status, answered=request.round)
        if request.excerpt:
            store.put(f"{self.status.member.name}.excerpt", self.excerpt(request.round))
            self.status = replace(self.status, excerpt_serial=request.round)


def play_followers(folder, count, ready, stalled_at, done):
    nodes = [PlayedNode(folder / "scratch", number, count * RANKS_PER_NODE) for number in range(1, count)]
    store, rng, asked = FolderKVStore(folder / "runs", peers.key_of(RUN_ID)), random.Random(0), 0
    for node in nodes:
        node.beat_s = time.monotonic() + rng.uniform(0, peers.BEAT_S)
    ready.set()
    leader = None
    while not done.wait(0.02):
        leader = leader or next((name for name in store.names() if name.startswith("0000000")), None)
        status, now_s = leader and codec.unpack(Status, store.get([leader])[0]), time.monotonic()
        if status and status.request.round > asked:
            asked = status.request.round
            for node in nodes:  # its exchange thread reads the request, its watcher sees it, and its ranks answer
                delays_s = peers.pause_s(count, alert=True), TICK_S, SAMPLING_S
                node.due_s = now_s + sum(rng.uniform(0, each) for each in delays_s)
        for node in nodes:
            if node.due_s is not None and now_s >= node.due_s:
                node.answer(store, status.request)
                node.due_s, node.beat_s = None, now_s
            if now_s >= node.beat_s:
                quiet_s = max(now_s - stalled_at.value - CALM_TICK_S, 0)
                progress = NodeProgress(quiet_s=quiet_s, stalled_s=quiet_s, all_waiting=quiet_s > 0, has_world=True)
                node.status = replace(
                    node.status, heartbeat=node.status.heartbeat + 1, progress=progress, by_folder=True
                )
                store.put(node.status.member.name, codec.pack(node.status))
                node.beat_s = now_s + peers.BEAT_S


class OwnRanks:
    """The leader's. They make no call until `stall`, and then give their stacks when its run folder asks for them."""

    def __init__(self, run, size):
        self.run, self.answered, self.held_back = run, None, {}
        self.logs = [generated.write_log(run, rank, size, CALLS, "every", nccl=True) for rank in range(RANKS_PER_NODE)]
        for segment in run.logs.glob(f"*/*{wire.SEGMENT_SUFFIX}"):
            self.held_back[segment.rename(segment.with_suffix(".later"))] = segment

    def stall(self):
        for writer, last in self.logs:
            writer.add(wire.frame(wire.FACT, wire.encode(queues(last))))
        for later, segment in self.held_back.items():
            later.rename(segment)

    def answer(self):
        with contextlib.suppress(FileNotFoundError):
            if (request := (self.run.path / spool.REQUEST).read_text()) != self.answered:
                self.answered = request
                for writer, last in self.logs:
                    facts = stacks(last, int(request) % spool.WITH_DUMPS)
                    writer.add(b"".join(wire.frame(wire.FACT, wire.encode(fact)) for fact in facts))


class Reported(BaseException):
    pass


class FirstReport(Console):
    def report(self, diagnosis, *, stall):
        raise Reported(diagnosis)


def count_reads(load):
    get = FolderKVStore.get

    def counted(store, keys):
        values = get(store, keys)
        load.update(reads=len(keys), bytes=sum(map(len, filter(None, values))))
        return values

    FolderKVStore.get = counted


def lead(folder, count, stalled_at):
    run, load = rundir.create(folder / "runs"), Counter()
    own = OwnRanks(run, count * RANKS_PER_NODE)
    with Collector() as collector, repeating(own.answer):
        watcher = JobWatcher(run, Settings(run_id=RUN_ID), collector, FirstReport())
        with contextlib.closing(watcher.node):
            while not (watcher.node.peers and watcher.node.peers.status.by_folder):
                watcher.tick()
                time.sleep(watcher.pause_s)
            time.sleep(peers.ALERT_FOR_S + peers.pause_s(count, alert=False))
            count_reads(load)
            own.stall()
            stalled_at.value, cpu_s = time.monotonic(), time.process_time()
            try:
                while True:
                    time.sleep(watcher.pause_s)
                    watcher.tick()
            except Reported as reported:
                took_s, cpu_s = time.monotonic() - stalled_at.value, time.process_time() - cpu_s
                (finding,) = reported.args[0].findings
            status_bytes = min(folder.glob(f"runs/.jobs/*/{watcher.node.peers.name}")).stat().st_size
    assert (finding.culprits, finding.certainty) == ((generated.culprit(count * RANKS_PER_NODE),), Certainty.PROVEN)
    assert watcher.confirmation is not None  # it has proven the deadlock
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    alert, calm = (count / peers.pause_s(count, alert=each) for each in (True, False))
    return (
        f"{count:,} nodes: {took_s:.1f} s ({cpu_s:.1f} s CPU), {peak:.0f} MB; meanwhile the leader reads "
        f"{load['reads']:,} files of {load['bytes'] / 1e6:.0f} MB in all, and the followers write "
        f"{count / peers.BEAT_S:,.0f} statuses a second and read the leader's, of {status_bytes} bytes, "
        f"{alert:,.0f} times a second ({calm:,.0f} when calm)"
    )


def leader(folder, pairs):
    """In a process of its own, whose memory the other rows would otherwise inherit."""
    command = [sys.executable, "-m", "benchmarks.leader"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def measure(folder, count=2048):
    context = multiprocessing.get_context("fork")
    ready, done, stalled_at = context.Event(), context.Event(), context.Value("d", float("inf"))
    (folder / "runs").mkdir()
    followers = context.Process(target=play_followers, args=(folder, count, ready, stalled_at, done))
    followers.start()
    try:
        while not ready.wait(1):
            assert followers.is_alive()
        return lead(folder, count, stalled_at)
    finally:
        done.set()
        followers.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        print(measure(Path(work), *map(int, sys.argv[1:])))
