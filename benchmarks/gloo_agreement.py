"""Do Gloo's rules, as the replay has them, agree with real Gloo? And is a program that passes ever called a deadlock?

Runs generated programs, valid and broken, on real ranks with no probe, and compares hang or pass with the replay's
answer. Each that passed then runs under `hangdoctor check`. usage: python -m benchmarks.gloo_agreement [PROGRAMS]
"""

import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import gloo_program
from tests.support import jobs
from tests.support.histories import replay_says_it_hangs

QUIET_S = 2.5
BARE_AT_ONCE = 12
CHECKED_AT_ONCE = 4


def rank_main(seed, rank, store, positions):
    os.close(2)
    dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=len(positions))
    gloo_program.run(seed, rank, functools.partial(positions.__setitem__, rank))
    time.sleep(1000)  # a rank that left would turn its peers' hang into an error


class Trial:
    def __init__(self, seed):
        self.seed, self.folder = seed, tempfile.TemporaryDirectory()
        self.made, _, detour = gloo_program.generated(seed)
        self.quiet_s = QUIET_S + gloo_program.seconds_of(detour)
        fork = multiprocessing.get_context("fork")
        self.positions = fork.RawArray("i", [-1] * len(self.made.ranks))
        arguments = [(seed, rank, f"{self.folder.name}/store", self.positions) for rank in range(len(self.positions))]
        self.ranks = [fork.Process(target=rank_main, args=each, daemon=True) for each in arguments]
        self.seen, self.since = None, time.monotonic()
        for process in self.ranks:
            process.start()

    def outcome(self):
        now = list(self.positions)
        if now != self.seen or -1 in now:
            self.seen, self.since = now, time.monotonic()
        if not all(process.is_alive() for process in self.ranks):
            return "crashes"
        if now == [len(ops) + 1 for ops in self.made.ranks]:
            return "passes"
        return "hangs" if time.monotonic() - self.since > self.quiet_s else None

    def close(self):
        for process in self.ranks:
            process.kill()
            process.join()
        self.folder.cleanup()


def name(seed):
    _, fault, detour = gloo_program.generated(seed)
    return f"seed {seed} ({fault or 'valid'}, {detour or 'no detour'})"


def run_bare(count):
    """Each seed, what its program does on Gloo, and what the replay says that it does."""
    seeds, running = list(itertools.islice(filter(gloo_program.generated, itertools.count()), count)), []
    while seeds or running:
        while seeds and len(running) < BARE_AT_ONCE:
            running.append(Trial(seeds.pop(0)))
        time.sleep(0.02)
        for trial, real in [(trial, real) for trial in running if (real := trial.outcome())]:
            trial.close()
            running.remove(trial)
            yield trial.seed, real, "hangs" if replay_says_it_hangs(trial.made) else "passes"


def check(seed):
    """A program with a fault may pass and still have findings. One without must be clean."""
    made, fault, _ = gloo_program.generated(seed)
    with tempfile.TemporaryDirectory() as folder:
        command = jobs.ranks(len(made.ranks), gloo_program.__file__, str(seed))
        result = jobs.check(Path(folder), command, env=jobs.environment(PYTHONPATH=str(jobs.ROOT)))
    deadlock = result.report["job"]["ended"] == "deadlock" or "deadlock (" in result.err
    verdict = "deadlock" if deadlock else "not clean" if result.code and not fault else "right"
    if verdict != "right":
        print(f"{name(seed)}: it passes bare, and `hangdoctor check` says:\n{result.err}", flush=True)
    return verdict


def main(count):
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    totals, passing = Counter(), []
    for seed, real, replayed in run_bare(count):
        totals[real if real == replayed else "disagree"] += 1
        passing += [seed] if real == "passes" else []
        if real != replayed:
            print(f"{name(seed)}: on Gloo it {real}, and the replay says that it {replayed}", flush=True)
    print(
        f"{count} programs: {totals['passes']} pass, {totals['hangs']} hang, {totals['disagree']} disagree", flush=True
    )
    with ThreadPoolExecutor(CHECKED_AT_ONCE) as pool:
        totals.update(pool.map(check, passing))
    print(f"of {len(passing)} that pass: {totals['deadlock']} called a deadlock, {totals['not clean']} falsely accused")
    return bool(totals["disagree"] or totals["deadlock"] or totals["not clean"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 300))
