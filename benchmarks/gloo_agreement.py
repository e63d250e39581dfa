"""Do Gloo's rules, as the replay has them, agree with real Gloo?

Runs generated programs, valid and broken, on real ranks with no probe, and compares hang or pass with the replay's
answer. usage: python -m benchmarks.gloo_agreement [PROGRAMS]
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter

import torch
import torch.distributed as dist

from tests.support import programs
from tests.support.histories import replay_says_it_hangs

QUIET_S = 2.5
AT_ONCE = 4


def perform(op, group, members, rank):
    tensor, pieces = torch.ones(op.size), [torch.ones(op.size) for _ in members]
    at_root = pieces if rank == op.peer else None
    if op.op in ("send", "recv"):
        return (dist.isend if op.op == "send" else dist.irecv)(tensor, op.peer, group, op.tag)
    arguments = {
        "barrier": (),
        "all_reduce": (tensor,),
        "all_gather": (pieces, tensor),
        "broadcast": (tensor, op.peer),
        "reduce": (tensor, op.peer),
        "gather": (tensor, at_root, op.peer),
        "scatter": (tensor, at_root, op.peer),
    }
    return getattr(dist, op.op)(*arguments[op.op], group=group, async_op=True)


def rank_main(made, rank, store, positions):
    os.close(2)
    dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=len(made.ranks))
    groups = {"world": None, **{name: dist.new_group(members) for name, members in made.groups.items()}}
    handles = {}
    for position, op in enumerate(made.ranks[rank]):
        positions[rank] = position
        if op.op != "wait":
            handles[op.handle] = perform(op, groups[op.group], made.members(op.group), rank)
        if op.op == "wait" or op.handle is None:
            handles[op.handle].wait()
    positions[rank] = len(made.ranks[rank])
    time.sleep(1000)  # a rank that left would turn its peers' hang into an error


class Trial:
    def __init__(self, name, made):
        self.name, self.made, self.folder = name, made, tempfile.TemporaryDirectory()
        fork = multiprocessing.get_context("fork")
        self.positions = fork.RawArray("i", [-1] * len(made.ranks))
        arguments = [(made, rank, f"{self.folder.name}/store", self.positions) for rank in range(len(made.ranks))]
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
        if now == [len(ops) for ops in self.made.ranks]:
            return "passes"
        return "hangs" if time.monotonic() - self.since > QUIET_S else None

    def close(self):
        for process in self.ranks:
            process.kill()
            process.join()
        self.folder.cleanup()


def generated():
    for seed in range(10**6):
        made, fault = programs.valid(seed, steps=2), (None, "swap", *programs.FAULTS)[seed % (len(programs.FAULTS) + 2)]
        if fault is None:
            yield f"{seed} valid", made
        elif found := programs.broken(made, seed, fault):
            yield f"{seed} {fault}", found[0]


def main(count):
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    source, running, totals = generated(), [], Counter()
    while sum(totals.values()) < count:
        while len(running) < min(AT_ONCE, count - sum(totals.values())):
            running.append(Trial(*next(source)))
        time.sleep(0.02)
        for trial, real in [(trial, real) for trial in running if (real := trial.outcome())]:
            trial.close()
            running.remove(trial)
            replayed = "hangs" if replay_says_it_hangs(trial.made) else "passes"
            totals[real if real == replayed else "disagree"] += 1
            if real != replayed:
                print(f"seed {trial.name}: on Gloo it {real}, and the replay says that it {replayed}", flush=True)
    print(f"{count} programs: {totals['passes']} pass, {totals['hangs']} hang, {totals['disagree']} disagree")
    return bool(totals["disagree"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 300))
