"""Writes the recording of a large job with the product's own writer: tensor, pipeline and data parallel, one fault.

usage: python benchmarks/generated.py FOLDER RANKS CALLS [GROUPS]

GROUPS is `own` if each rank makes only its own groups, `every` if each makes all, as in Megatron, and `format-1` for
the same as format 1 recorded it.
"""

import itertools
import sys
import zlib
from functools import cache
from pathlib import Path

import numpy as np

from hangdoctor import rundir
from hangdoctor.probe import non_members, wire
from hangdoctor.probe.writer import LogWriter
from hangdoctor.sources.recording.events import EVENT

TENSOR, STAGES = 8, 4
WORLD, TP, PP, DP = range(4)
LAYERS = 8
CALLS_PER_FRAME = CREATIONS_PER_COPY = 500
FIRST_EVENT = 1 << 20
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


@cache
def every_group(size):
    """Each group of the job in the order of its making, as an `opening` of a non-member would state it."""
    made, checksum = [], 0
    for kind in (DP, TP, PP):
        firsts = {TP: range(0, size, TENSOR), PP: range(size // STAGES)}.get(kind)
        for first in firsts or (stage * size // STAGES + n for stage in range(STAGES) for n in range(TENSOR)):
            checksum = zlib.crc32(repr(groups(first, size)[kind]).encode(), checksum)
            number = len(made) + 1
            made.append(
                {
                    "at": 10 * number + 100,
                    "group": number,
                    "name": number,
                    "pattern": kind,
                    "first": first,
                    "checksum": checksum,
                }
            )
    return made, {(each["pattern"], each["first"]): place for place, each in enumerate(made)}


def group_numbers(rank, size, every):
    own = groups(rank, size)
    return {WORLD: 0, **{kind: every_group(size)[1][kind, own[kind][0]] + 1 if every else kind for kind in own}}


def made(group, name, **how):
    return [
        {"group": group, **how, "type": "opening"},
        {"group": group, "name": str(name), "type": "named"},
        {"group": group, "backends": [["cpu", "gloo", "ProcessGroupGloo"]], "timeout_s": 1800, "type": "opened"},
    ]


def new_group(kind, ranks):
    torch = "/opt/venv/lib/python3.11/site-packages/torch/distributed"
    stack = [[f"{torch}/distributed_c10d.py", 6902, "new_group"], [f"{torch}/c10d_logger.py", 97, "wrapper"],
             *(["/job/main.py", 10 * n + kind, f"set_up{n}"] for n in range(1, 7))]  # fmt: skip
    unset = dict.fromkeys(("backend", "device_id", "timeout_s", "role"))
    return {**unset, "stack": stack, "how": "new_group", "world": 0, "ranks": ranks, "local_sync": False}


def own_groups(rank, size):
    for kind, ranks in groups(rank, size).items():
        yield from made(kind, kind * size + ranks[0], **{**new_group(kind, ranks), "local_sync": True})


def all_groups(rank, size):
    """The copier folds what it finds at each look, which here is `CREATIONS_PER_COPY`."""
    every, own = every_group(size)[0], groups(rank, size)
    for kind, ranks in own.items():
        yield {"id": kind, **new_group(kind, [each - ranks[0] for each in ranks]), "type": "pattern"}
    kinds = {number - 1: kind for kind, number in group_numbers(rank, size, True).items() if number}
    looks = range(rank % CREATIONS_PER_COPY, len(every), CREATIONS_PER_COPY)
    for start, end in itertools.pairwise(sorted({0, *kinds, *(each + 1 for each in kinds), *looks, len(every)})):
        opening, kind = every[start], kinds.get(start)
        if kind:
            own_facts = made(start + 1, start + 1, **new_group(kind, own[kind]), checksum=opening["checksum"])
            yield from ({"at": opening["at"] + 3 * n, **fact} for n, fact in enumerate(own_facts))
        else:
            yield others_groups(size, start, end)


@cache
def others_groups(size, start, end):
    openings = every_group(size)[0][start:end]
    return non_members.run(openings, {"at": openings[-1]["at"] + 6, "time_ns": START_NS, "thread": 0})


def all_groups_in_format_1(rank, size):
    for opening in every_group(size)[0]:
        group, ranks = opening["group"], groups(opening["first"], size)[opening["pattern"]]
        first, named, opened = made(group, group, **new_group(opening["pattern"], ranks))
        position = ranks.index(rank) if rank in ranks else None
        yield first
        yield {
            "group": group,
            "name": str(group),
            "ranks": ranks,
            "rank": position,
            "size": len(ranks),
            "type": "named",
        }
        yield {"group": group, "type": "opened"} if position is None else opened


GROUPS = {"own": own_groups, "every": all_groups, "format-1": all_groups_in_format_1}


def head(rank, size, which="own"):
    facts = [
        {"host": f"node{rank // 8}", "pid": 1000 + rank % 8, "torch": "2.13.0", "cwd": "/job",
         "observes": ["groups", "exit", "calls", "p2p", "waits", "handles"], "type": "started"},
        *({"id": n, "file": "/job/main.py", "function": f"level{n}", "type": "code"} for n in range(1, 13)),
        *made(WORLD, 0, how="init_process_group", store="tcp:node0:29500", rank=rank, size=size),
        *GROUPS[which](rank, size),
    ]  # fmt: skip
    return [
        wire.encode({"at": at, "time_ns": START_NS + at + rank, "thread": 0, **fact})
        for at, fact in enumerate(facts, 1)
    ]


def defined(calls, numbers):
    """The id and the text of the signature and the stack of each call."""
    for number, (signature, line) in enumerate(calls):
        stack = {"frames": [[1, line], *([n, 100 * n] for n in range(2, 13))]}
        for offset, value in enumerate(({**signature, "group": numbers[signature["group"]]}, stack)):
            yield 100 + 2 * number + offset, wire.encode(value)


def segments(calls, steps, last):
    """The frames for that many steps and a last call, in which the rank is left waiting."""
    sequence = [*range(len(calls))] * steps + [len(calls)]
    calls = [*calls, last]
    channels = [(s["group"], s["op"] if "peer" in s else None, s.get("peer")) for s, _ in calls]
    channel = np.array([channels.index(each) for each in channels])[sequence]
    events = np.zeros((len(sequence), 4), EVENT)
    events["id"] = events["again"] = FIRST_EVENT + np.arange(events.size).reshape(events.shape)
    events["time_ns"] = START_NS + events["id"].astype(np.int64) * EVENT_NS
    events["kind"], events["a"] = [wire.CALL, wire.RETURNED, wire.WAITING, wire.WAITED], events["id"][:, :1]
    events["a"][:, 0], events["b"][:, 0] = 100 + 2 * np.array(sequence), 101 + 2 * np.array(sequence)
    for each in set(channel.tolist()):
        events["c"][channel == each, 0] = 1 + np.arange(np.count_nonzero(channel == each))
    events = events.ravel()[:-1]
    pieces = [events[start : start + 4 * CALLS_PER_FRAME] for start in range(0, len(events), 4 * CALLS_PER_FRAME)]
    frames = [wire.frame(wire.EVENTS, wire.ID.pack(int(piece["id"][0])) + piece.tobytes()) for piece in pieces]
    return calls, frames, int(events["id"][-1])


@cache
def events_of(stage, is_culprit, calls):
    last = (
        ({**step(0)[-1][0], "inputs": [[16]]}, 90)
        if is_culprit
        else ({"op": "barrier", "group": WORLD, "device": "cpu"}, 91)
    )
    return segments(step(stage), calls // len(step(1)), last)


def on_nccl(text):
    return text.replace(b'"cpu","gloo","ProcessGroupGloo"', b'"cuda","nccl","ProcessGroupNCCL"').replace(
        b'"cpu"', b'"cuda:0"'
    )


def write_log(run, rank, size, calls, which="own", *, nccl=False):
    """One rank ends with an `all_reduce` where all others call `barrier`. Returns the open writer and its last id."""
    own_calls, frames, last = events_of(rank // (size // STAGES), rank == culprit(size), calls)
    retold = on_nccl if nccl else bytes
    writer = LogWriter(str(run.logs / f"node{rank // 8}-{rank}"))
    for fact in head(rank, size, which):
        writer.permanent(retold(fact))
    definitions = defined(own_calls, group_numbers(rank, size, which != "own"))
    writer.add(
        b"".join(wire.frame(wire.DEFINITION, wire.ID.pack(number) + retold(text)) for number, text in definitions)
    )
    for frame in frames:
        writer.append(frame)
    return writer, last


def write(folder, size, calls, which="own"):
    """Of a job that has been stopped. Returns the run and its calls."""
    run, total = rundir.create(Path(folder)), 0
    for rank in range(size):
        writer, last = write_log(run, rank, size, calls, which)
        stopped = {"type": "stopped", "at": last + 1, "upto": last, "time_ns": START_NS + last * EVENT_NS}
        writer.permanent(wire.encode(stopped))
        writer.close()
        for file in Path(writer.folder).iterdir() if which == "format-1" else ():
            with open(file, "r+b") as log:
                log.write(wire.FILE_HEADER.pack(wire.MAGIC, 1))
        total += (last - FIRST_EVENT) // 4 + 1
    run.save_json("job.json", {"ended": "deadlock", "exit_code": None})
    return run, total


if __name__ == "__main__":
    print(write(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])[0].path)
