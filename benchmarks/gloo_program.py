"""One rank of a generated program on real Gloo. usage: gloo_program.py SEED, under a launcher.

Most programs also have a detour: for some seconds their ranks wait in a circle, which something other than a rank's
main line then breaks. A detour changes nothing in whether the program hangs.
"""

import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support import programs

DETOUR_S = 6
LATE_RANK_S = 14  # beside a rank that is free, a deadlock is reported only after 10 s
TAG = 7
TIMEOUTS = ("timeout on the call", "timeout on the wait", "timeout set later", "timeout at creation")
CALLBACKS = ("then", "add_done_callback")
DETOURS = (None, *TIMEOUTS, *CALLBACKS, "signal", "thread", "timer", "pool")


def generated(seed):
    """The program, its fault and its detour; None if that fault does not fit it. Every second one has no fault."""
    made, faults = programs.valid(seed, steps=2), ("swap", *programs.FAULTS)
    fault, detour = faults[seed // 2 % len(faults)] if seed % 2 else None, DETOURS[seed % len(DETOURS)]
    found = programs.broken(made, seed, fault) if fault else [made]
    return found and (found[0], fault, detour)


def seconds_of(detour):
    return LATE_RANK_S if detour in CALLBACKS else DETOUR_S if detour else 0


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


def give_up_on_a_call(detour, rank, first):
    """One rank makes a call that nobody answers, while the others wait for it in a barrier."""
    limit = timedelta(seconds=DETOUR_S)
    side = dist.new_group(timeout=limit if detour == "timeout at creation" else None)
    if rank == first:
        try:
            if detour == "timeout on the call":
                dist.barrier(side, timeout=limit)
            elif detour == "timeout on the wait":
                dist.irecv(torch.ones(1), group=side, group_src=int(not first)).wait(limit)
            else:
                if detour == "timeout set later":
                    side.set_timeout(limit)
                dist.all_reduce(torch.ones(1), group=side)
        except RuntimeError:
            pass
    dist.barrier()


def receive_from_each_other(detour, rank, first, second, late):
    """Both receive first. What `first` sends comes from a callback, another thread, or after a signal."""
    side, pool = dist.new_group(), ThreadPoolExecutor(1)

    def send(*_):
        dist.send(torch.ones(1), second, tag=TAG)

    def receive():
        dist.recv(torch.ones(1), first + second - rank, tag=TAG)

    def later():
        time.sleep(DETOUR_S)
        send()

    if detour in CALLBACKS:
        time.sleep(LATE_RANK_S * (rank == late))
        future = dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future()
        if rank == first:
            getattr(future, detour)(send)
    if rank == second:
        receive()
        dist.send(torch.ones(1), first, tag=TAG)
    elif rank == first and detour == "signal":
        woken, received = threading.Event(), pool.submit(receive)
        signal.signal(signal.SIGALRM, lambda *_: woken.set())
        signal.alarm(DETOUR_S)
        woken.wait()
        send()
        received.result()
    elif rank == first:
        if detour == "pool":
            pool.submit(later)
        elif detour in ("thread", "timer"):
            (threading.Thread(target=later) if detour == "thread" else threading.Timer(DETOUR_S, send)).start()
        receive()
    dist.barrier()


def run(seed, rank, reached):
    """`reached` hears of each position that this rank comes to. A detour comes first or last."""
    made, _, detour = generated(seed)
    draw, ops = random.Random(seed), made.ranks[rank]
    cast, detour_at = draw.sample(range(len(made.ranks)), 3), draw.choice([0, len(ops)])
    groups = {"world": None, **{name: dist.new_group(members) for name, members in made.groups.items()}}
    handles = {}
    for position, op in enumerate([*ops, None]):
        reached(position)
        if detour in TIMEOUTS and position == detour_at:
            give_up_on_a_call(detour, rank, cast[0])
        elif detour and position == detour_at:
            receive_from_each_other(detour, rank, *cast)
        if op is not None and op.op != "wait":
            handles[op.handle] = perform(op, groups[op.group], made.members(op.group), rank)
        if op is not None and (op.op == "wait" or op.handle is None):
            handles[op.handle].wait()
    reached(len(ops) + 1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run(int(sys.argv[1]), dist.get_rank(), lambda _: None)
