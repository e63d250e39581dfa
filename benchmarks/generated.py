"""Writes the recording of a large job with the product's own writer: tensor, pipeline and data parallel, one fault.

usage: python benchmarks/generated.py FOLDER RANKS CALLS
"""

import sys
from pathlib import Path

import numpy as np

from hangdoctor import rundir
from hangdoctor.probe import wire
from hangdoctor.probe.writer import LogWriter
from hangdoctor.sources.recording.log import EVENT

TENSOR, STAGES = 8, 4
WORLD, TP, PP, DP = range(4)
LAYERS = 8
CALLS_PER_FRAME = 500
START_NS, EVENT_NS = 1_780_000_000 * 10**9, 10**6


def culprit(size):
    return size * 2 // 3


def groups(rank, size):
    stride = size // STAGES
    first = rank - rank % TENSOR
    return {
        TP: list(range(first, first + TENSOR)),
        PP: list(range(rank % stride, size, stride)),
        DP: list(range(rank - rank % stride + rank % TENSOR, (rank // stride + 1) * stride, TENSOR)),
    }


def step(stage):
    """Signature and line of each call of one training step."""

    def call(op, group, line, shape=(4, 1024), **more):
        return {"op": op, "group": group, "inputs": [shape], "dtype": "bfloat16", "device": "cpu", **more}, line

    def message(op, peer, line):
        return [call(op, PP, line, peer=peer, tag=0)] if 0 <= peer < STAGES else []

    def layers(line):
        return [call("all_reduce", TP, line + n % 2, reduce_op="sum") for n in range(LAYERS)]

    forward = [*message("recv", stage - 1, 10), *layers(20), *message("send", stage + 1, 30)]
    backward = [*message("recv", stage + 1, 40), *layers(50), *message("send", stage - 1, 60)]
    gradients = [call("all_reduce", DP, 70, (1 << 20,), reduce_op="sum") for _ in range(2)]
    return [*forward, *backward, *gradients, call("all_reduce", WORLD, 80, (), reduce_op="sum")]


def head(writer, rank, size):
    facts = [
        {"type": "started", "host": f"node{rank // 8}", "pid": 1000 + rank % 8, "torch": "2.13.0", "cwd": "/job",
         "observes": ["groups", "exit", "calls", "p2p", "waits", "handles"]},
        *({"type": "code", "id": n, "file": "/job/main.py", "function": f"level{n}"} for n in range(1, 13)),
    ]  # fmt: skip
    for group, ranks in {WORLD: None, **groups(rank, size)}.items():
        how = {"how": "new_group", "world": 0, "ranks": ranks, "local_sync": True}
        if ranks is None:
            how = {"how": "init_process_group", "store": "tcp:node0:29500", "rank": rank, "size": size}
        facts += [
            {"type": "opening", "group": group, **how},
            {"type": "named", "group": group, "name": str(group and group * size + ranks[0])},
            {"type": "opened", "group": group, "backends": [["cpu", "gloo", "ProcessGroupGloo"]], "timeout_s": 1800},
        ]
    for at, fact in enumerate(facts, 1):
        writer.permanent(wire.encode({"at": at, "time_ns": START_NS + at, "thread": 0, **fact}))


def segments(calls, steps, last):
    """The frames for that many steps and a last call, in which the rank is left waiting."""
    sequence = [*range(len(calls))] * steps + [len(calls)]
    calls, definitions = [*calls, last], []
    for number, (signature, line) in enumerate(calls):
        stack = {"frames": [[1, line], *([n, 100 * n] for n in range(2, 13))]}
        for offset, value in enumerate((signature, stack)):
            definitions.append(
                wire.frame(wire.DEFINITION, wire.ID.pack(100 + 2 * number + offset) + wire.encode(value))
            )
    channels = [(s["group"], s["op"] if "peer" in s else None, s.get("peer")) for s, _ in calls]
    channel = np.array([channels.index(each) for each in channels])[sequence]
    events = np.zeros((len(sequence), 4), EVENT)
    events["id"] = events["again"] = 1000 + np.arange(events.size).reshape(events.shape)
    events["time_ns"] = START_NS + events["id"].astype(np.int64) * EVENT_NS
    events["kind"], events["a"] = [wire.CALL, wire.RETURNED, wire.WAITING, wire.WAITED], events["id"][:, :1]
    events["a"][:, 0], events["b"][:, 0] = 100 + 2 * np.array(sequence), 101 + 2 * np.array(sequence)
    for each in set(channel.tolist()):
        events["c"][channel == each, 0] = 1 + np.arange(np.count_nonzero(channel == each))
    events = events.ravel()[:-1]
    pieces = [events[start : start + 4 * CALLS_PER_FRAME] for start in range(0, len(events), 4 * CALLS_PER_FRAME)]
    frames = [wire.frame(wire.EVENTS, wire.ID.pack(int(piece["id"][0])) + piece.tobytes()) for piece in pieces]
    return b"".join(definitions), frames, int(events["id"][-1])


def write(folder, size, calls):
    """One rank ends with an `all_reduce` where all others call `barrier`. Returns the run and its calls."""
    run, made, total = rundir.create(Path(folder)), {}, 0
    steps = calls // len(step(1))
    barrier = {"op": "barrier", "group": WORLD, "device": "cpu"}, 91
    for rank in range(size):
        kind = rank // (size // STAGES), rank == culprit(size)
        if kind not in made:
            made[kind] = segments(step(kind[0]), steps, (step(0)[-1][0], 90) if kind[1] else barrier)
        definitions, frames, last = made[kind]
        writer = LogWriter(str(run.logs / f"node{rank // 8}-{rank}"))
        head(writer, rank, size)
        for frame in frames:
            writer.make_room()
            writer.append(frame if writer.defined else definitions + frame)
            writer.defined.add(0)
        stopped = {"type": "stopped", "at": last + 1, "upto": last, "time_ns": START_NS + last * EVENT_NS}
        writer.permanent(wire.encode(stopped))
        writer.close()
        total += steps * len(step(kind[0])) + 1
    run.save_json("job.json", {"ended": "deadlock", "exit_code": None})
    return run, total


if __name__ == "__main__":
    print(write(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))[0].path)
