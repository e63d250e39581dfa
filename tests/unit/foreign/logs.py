"""Writes logs in the formats of torch, NCCL, py-spy and the launchers, for jobs that a test makes up."""

import json
import tempfile
from pathlib import Path

from hangdoctor import api

SITE = "/env/lib/python3.12/site-packages"
C10D = f"{SITE}/torch/distributed/distributed_c10d.py"
START = [f"step {step} loss {1 / step:.3f}" for step in range(1, 6)]
GLOO_TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9000ms for recv operation to complete"
)
GLOO_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:541] Connection closed by peer [10.1.0.4]:4410"


def analyze(*lines, **files):
    """The diagnosis of `job.log` with those lines, and of other files given by name."""
    return analyze_files({**({"job.log": lines} if lines else {}), **files})


def analyze_files(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else text(content).encode())
        return api.analyze(folder)


def text(lines):
    return lines + "\n" if isinstance(lines, str) else "".join(map(text, lines))


def found(diagnosis):
    return [(finding.kind.value, list(finding.culprits)) for finding in diagnosis.findings]


def said(diagnosis):
    return " ".join(api.render(diagnosis).split())


def c10(rank, message, clock="03:10:00", level="E"):
    return f"[rank{rank}]:[{level}312 {clock}.{rank:09d} ProcessGroupNCCL.cpp:{600 + len(message) % 97}] {message}"


def work(seq=12, op="ALLREDUCE", numel=(640, 640)):
    fields = f"SeqNum={seq}, OpType={op}, NumelIn={numel[0]}, NumelOut={numel[1]}, Timeout(ms)=90000"
    return (
        f"Watchdog caught collective operation timeout: WorkNCCL({fields}) ran for 90021 milliseconds "
        "before timing out."
    )


def timeout(rank, seq=12, op="ALLREDUCE", numel=(640, 640), group="0(default_pg)", group_rank=None, clock="03:10:00"):
    own = rank if group_rank is None else group_rank
    label = f"[PG ID 0 PG GUID {group} Rank {own}]"
    counters = f"PG status: last enqueued work: {seq}, last completed work: {seq - 1}"
    return [
        c10(rank, f"[Rank {own}] {work(seq, op, numel)}", clock),
        c10(rank, f"{label}  failure detected by watchdog at work sequence id: {seq} {counters}", clock),
        c10(rank, f"[Rank {own}] To avoid data inconsistency, we are taking the entire process down.", clock),
    ]


def dump_signal(rank, source, enqueued, completed):
    return c10(
        rank,
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout from  rank "
        f"{source} and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.",
    )


def traceback(rank, error, call=None, line=30, top="<module>"):
    frames = [("/work/fit.py", 80, top, "fit()"), ("/work/fit.py", line, "fit", "step(batch)")]
    frames += [(C10D, 2900, call, "work.wait()")] if call else []
    lines = ["Traceback (most recent call last):"]
    for file, number, function, source in frames:
        lines += [f'  File "{file}", line {number}, in {function}', f"    {source}"]
    return [("" if rank is None else f"[rank{rank}]: ") + each for each in [*lines, error]]


def torchrun(codes, base=0, agent=700, clock="03:11:00", host="gpu-a"):
    """The launcher's last words. `codes` go by local rank, the first being the root cause; it ended those with -15."""
    pids = {local: agent + 1 + local for local in codes}
    head = f"0312 {clock}.101000 {agent} torch/distributed/elastic/multiprocessing/api.py:900]"
    first = next(iter(codes))
    lines = [f"W{head} Sending process {pids[local]} closing signal SIGTERM" for local in codes if codes[local] == -15]
    lines += [f"E{head} failed (exitcode: {codes[first]}) local_rank: {first} (pid: {pids[first]}) of binary: python"]
    lines += ["Traceback (most recent call last):", f'  File "{SITE}/torch/distributed/run.py", line 919, in <module>']
    lines += ["torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "=" * 40, "Failures:"]
    for number, local in [*list(enumerate(codes))[1:], (0, first)]:
        lines += ["-" * 40, "Root Cause (first observed failure):"] if number == 0 else []
        lines += [f"[{number}]:", f"  host      : {host}", f"  rank      : {base + local} (local_rank: {local})"]
        lines += [f"  exitcode  : {codes[local]} (pid: {pids[local]})", "  error_file: <N/A>"]
    return [*lines, "=" * 40]


def nccl(rank, message):
    return f"gpu-a:{900 + rank}:{950 + rank} [{rank}] NCCL INFO {message}"


def communicator(rank, size, event="Init COMPLETE"):
    device = f"cudaDev {rank} nvmlDev {rank} busId {rank + 1}a000"
    return nccl(rank, f"ncclCommInitRank comm 0xc{rank}0 rank {rank} nranks {size} {device} commId 0x5eed - {event}")


def coll(rank, size, op, op_count, count=64, dtype=7, root=0):
    arguments = f"count {count} datatype {dtype} op 0 root {root} comm 0xc{rank}0 [nranks={size}] stream 0x51"
    return nccl(rank, f"{op}: opCount {op_count:x} sendbuff 0x7f01 recvbuff (nil) {arguments}")


def py_spy(pid, *frames):
    return [
        f"Process {pid}: python fit.py",
        "Python v3.12.1 (/env/bin/python)",
        "",
        f'Thread {pid} (idle): "MainThread"',
    ] + [f"    {frame}" for frame in (*frames, "<module> (fit.py:80)")]


def in_call(call):
    return f"{call} (torch/distributed/distributed_c10d.py:2900)", "fit (fit.py:30)"


def faulthandler(*frames):
    lines = [f'  File "{file}", line 30 in {function}' for file, function in (*frames, ("/work/fit.py", "<module>"))]
    return ["Thread 0x00007f00aa001000 (most recent call first):", *lines]


def ras_text(behind, size=8, launches=90):
    rows = [f"  Rank {rank} -- GPU {rank} managed by process {900 + rank} on node 10.1.0.4" for rank in behind]
    return [
        "Communicators... (0.01s)",
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors",
        "    #  in group  per comm  per node  per comm  in group",
        f"    0         1         1         {size}         {size}         {size}   RUNNING  MISMATCH",
        "#0-0 (00000000005eed00) MISMATCH",
        "  Communicator ranks have different AllReduce operation counts",
        f"  {size - len(behind)} ranks have launched up to operation {launches}",
        f"  {len(behind)} ranks have launched up to operation {launches - 1}",
        *rows,
    ]


def ras_json(communicators, taken="03:10:00"):
    """Each communicator maps its members' global ranks to their all-reduce launches, or to None if they are dead."""

    def member(group_rank, rank, launches):
        place = {"rank": group_rank, "host": "10.1.0.4", "pid": 900 + rank, "cuda_dev": rank, "nvml_dev": rank}
        if launches is None:
            return {**place, "status": {"unresponsive": True, "considered_dead": True}}
        return {**place, "status": {"init_state": 0, "async_error": 0}, "collective_counts": {"AllReduce": launches}}

    listed = []
    for number, members in enumerate(communicators):
        ranks = [member(group_rank, *pair) for group_rank, pair in enumerate(members.items())]
        there, missing = (
            [rank for rank in ranks if ("collective_counts" in rank) is wanted] for wanted in (True, False)
        )
        listed.append({"hash": hex(number + 1), "size": len(ranks), "ranks": there, "missing_ranks": missing})
    return json.dumps({"timestamp": taken, "communicators_count": len(listed), "communicators": listed}, indent=2)


def _fingerprint(rank, op):
    return (
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=9, OpType={op}, "
        "TensorShape=[2, 8], TensorDtypes=Float, )"
    )


def mismatch(rank, op, other, other_op):
    return (
        f"RuntimeError: Detected mismatch between collectives on ranks. {_fingerprint(rank, op)}, but "
        f"{_fingerprint(other, other_op)}."
    )


def stories(culprit, size=4):
    """Whole consoles, by name, of jobs in which that rank is at fault."""
    others = [rank for rank in range(size) if rank != culprit]
    aborted = dict.fromkeys(others, -6)
    timeouts = [timeout(rank) for rank in others]
    born = [communicator(rank, size) for rank in range(size)]
    ops = {rank: "Broadcast" if rank == culprit else "AllReduce" for rank in range(size)}
    return {
        "silent": [START, timeouts, torchrun({**aborted, culprit: -15})],
        "silent on gloo": [
            START,
            [traceback(rank, GLOO_TIMEOUT, "all_reduce") for rank in others],
            torchrun({others[0]: 1, **dict.fromkeys([*others[1:], culprit], -15)}),
        ],
        "raises": [START, traceback(culprit, "IndexError: no row 7"), timeouts, torchrun({**aborted, culprit: -15})],
        "segfaults": [
            START,
            [traceback(rank, GLOO_CLOSED, "barrier") for rank in others],
            torchrun({culprit: -11, **dict.fromkeys(others, 1)}),
        ],
        "other op": [
            START,
            [timeout(rank, op=op.upper()) for rank, op in ops.items()],
            torchrun({others[0]: -6, **dict.fromkeys([*others[1:], culprit], -15)}),
        ],
        "other op on gloo": [
            START,
            [traceback(rank, GLOO_TIMEOUT, "broadcast" if rank == culprit else "barrier") for rank in range(size)],
            torchrun({others[0]: 1, **dict.fromkeys([*others[1:], culprit], -15)}),
        ],
        "other size": [START, born, [timeout(rank, numel=(64, 64) if rank == culprit else (640, 640)) for rank in ops]],
        "idle": [START, timeouts, dump_signal(culprit, others[0], 11, 11)],
        "fingerprints": [
            START,
            born,
            traceback(culprit, mismatch(culprit, "BROADCAST", others[0], "ALLREDUCE"), "broadcast"),
            [traceback(rank, mismatch(rank, "ALLREDUCE", culprit, "BROADCAST"), "all_reduce") for rank in others],
        ],
        "traced": [
            START,
            born,
            [coll(rank, size, "AllReduce", count) for count in range(3) for rank in ops],
            [coll(rank, size, op, 3) for rank, op in ops.items()],
        ],
    }
