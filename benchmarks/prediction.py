"""Measures `analyze --as nccl` on a generated Gloo run that passed, and whose last calls would always hang on NCCL.

usage: python -m benchmarks.prediction RANKS CALLS
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import spent
from hangdoctor import rundir
from hangdoctor.probe import wire
from hangdoctor.probe.writer import LogWriter
from tests.support import jobs

WORLD, PAIR = 0, 1
FIRST_EVENT, EVENTS_PER_FRAME = 1000, 2000


def sites(rank):
    """Signature and line of the calls of one step, and then of two that both ranks of a pair post in one order."""
    tensor = {"inputs": [(4, 1024)], "dtype": "float32", "device": "cpu", "async": False}
    send, recv = ({**tensor, "op": op, "group": WORLD, "peer": rank ^ 1, "tag": 0} for op in ("send", "recv"))
    pair, world = ({**tensor, "op": "all_reduce", "group": group, "reduce_op": "sum"} for group in (PAIR, WORLD))
    step = [*[pair] * 7, *((recv, send) if rank % 2 else (send, recv)), world]
    return [(signature, 10 + number) for number, signature in enumerate([*step, {**recv, "async": True}, send])]


def frames(rank, calls):
    """Returns them with the id of the last event. Ranks of equal parity have equal ones."""
    own, events, counts = sites(rank), [], Counter()

    def write(kind, a, b=0, c=0):
        at = FIRST_EVENT + len(events)
        events.append(wire.EVENT.pack(at, kind, 0, 0, at, a, b, c, at))
        return at

    def enter(number):
        counts[queue := (own[number][0]["group"], own[number][0]["op"])] += 1
        call = write(wire.CALL, 100 + 2 * number, 101 + 2 * number, counts[queue])
        write(wire.RETURNED, call)
        return call

    def wait(call):
        write(wire.WAITING, call)
        write(wire.WAITED, call)

    for number in list(range(len(own) - 2)) * (calls // (len(own) - 2)):
        wait(enter(number))
    for call in reversed([enter(len(own) - 2), enter(len(own) - 1)]):
        wait(call)
    starts = range(0, len(events), EVENTS_PER_FRAME)
    payloads = (wire.ID.pack(FIRST_EVENT + at) + b"".join(events[at : at + EVENTS_PER_FRAME]) for at in starts)
    return [wire.frame(wire.EVENTS, payload) for payload in payloads], FIRST_EVENT + len(events) - 1


def head(rank, size):
    observes = ["groups", "exit", "calls", "p2p", "waits", "handles"]
    yield {"type": "started", "host": "node", "pid": 1000 + rank, "torch": "2.13.0", "observes": observes}
    world = {"how": "init_process_group", "store": "tcp:node:29500", "rank": rank, "size": size}
    pair = {"how": "new_group", "world": WORLD, "ranks": [rank & ~1, rank | 1], "local_sync": True}
    for group, how in {WORLD: world, PAIR: pair}.items():
        yield {"type": "opening", "group": group, **how}
        yield {"type": "named", "group": group, "name": str(group and rank | 1)}
        yield {"type": "opened", "group": group, "backends": [["cpu", "gloo", "ProcessGroupGloo"]]}


def write_run(folder, size, calls):
    run, made = rundir.create(Path(folder)), [frames(parity, calls) for parity in (0, 1)]
    for rank in range(size):
        writer, (own, last) = LogWriter(str(run.logs / f"node-{rank}")), made[rank % 2]
        values = (each for op, line in sites(rank) for each in (op, {"frames": [[["/job/main.py", "main"], line]]}))
        defined = [wire.frame(wire.DEFINITION, wire.ID.pack(at) + wire.encode(v)) for at, v in enumerate(values, 100)]
        for at, fact in enumerate(head(rank, size), 1):
            writer.permanent(wire.encode({"at": at, "time_ns": at, "thread": 0, **fact}))
        for frame in own:
            writer.make_room()
            writer.append(frame if writer.defined else b"".join([*defined, frame]))
            writer.defined.add(0)
        for at, kind in enumerate(("exiting", "ended"), last + 1):
            writer.permanent(wire.encode({"type": kind, "at": at, "upto": last, "time_ns": at, "code": 0}))
        writer.close()
    run.save_json("job.json", {"ended": "exited", "exit_code": 0})
    return run


def measure(size, calls):
    with tempfile.TemporaryDirectory() as folder:
        run = write_run(folder, size, calls)
        for options, wanted in (([], "clean"), (["--as", "nccl"], "fault")):
            command = [*jobs.HANGDOCTOR, "analyze", *options, "--json", "-", str(run.path)]
            output, _, cpu_s, peak = spent(command, Path(folder))
            assert json.loads(output)["verdict"] == wanted, output
            print(
                f"{size} ranks of {calls:,} calls, {' '.join(['analyze', *options])}: {cpu_s:.1f} s CPU, {peak:.0f} MB"
            )


if __name__ == "__main__":
    measure(int(sys.argv[1]), int(sys.argv[2]))
