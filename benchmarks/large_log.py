"""Time and peak memory of `hangdoctor analyze` on large generated logs.

    python -m benchmarks.large_log [--megabytes 2048] [KIND...]

The kind `tracebacks` stands for every shape in `traceback_logs.py`.
Each log ends in a fault of rank 2, and the run fails unless exactly that rank is named.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.common import spent, spread
from benchmarks.traceback_logs import SHAPES
from tests.support import jobs
from tests.unit.foreign import logs

CULPRIT = 2


def _training():
    steps = [
        (
            f"[2025-03-12 03:{step % 60:02d}:07] iteration {step:>8}/500000 | lr 3.0e-04 | loss "
            f"{1 / step:.6f} | grad norm 0.41"
        )
        for step in range(1, 2000)
    ]
    bar = "".join(f"\r{step:3d}%|{'█' * (step // 10):10}| {step}/100 [00:08<00:12, 2.0s/it]" for step in range(100))
    return [steps, bar, logs.traceback(None, "OSError: retrying", top="load"), logs.nccl(0, "Connected all rings")]


KINDS = {
    "training": _training,
    "coll": lambda: [
        logs.coll(rank, 4, "AllReduce", 0, count=step % 9 + 1) for step in range(900) for rank in range(4)
    ],
    # Hostile: nothing can be skipped.
    "one-line": lambda: "[rank" * 50_000,
    "cues": lambda: ["WorkNCCL(SeqNum=1, OpType=" * 2000, "Ranks " + "1, " * 15_000 + "failed to pass monitored"],
}


def _blocks(kind):
    if kind in SHAPES:
        return (("\n".join(lines) + "\n").encode() for lines in SHAPES[kind]())
    block = logs.text(KINDS[kind]()).encode()
    return itertools.repeat(block.removesuffix(b"\n") if kind == "one-line" else block)


def write_log(folder, kind, megabytes):
    """Returns its size in MiB."""
    blocks, size = _blocks(kind), 0
    with open(folder / "job.log", "wb") as file:
        file.write(logs.text([logs.communicator(rank, 4) for rank in range(4)]).encode())
        while size < megabytes * 2**20:
            size += file.write(next(blocks))
        file.write(b"\n" + logs.text(logs.stories(CULPRIT)["raises"]).encode())
        return file.tell() / 2**20


def analyzed(folder):
    """The culprits of each finding, wall seconds, CPU seconds and peak megabytes."""
    output, *costs = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", "job.log"], folder)
    return [finding["culprits"] for finding in json.loads(output)["findings"]], *costs


def tracebacks(folder, pairs, megabytes=100):
    results = []
    for shape in SHAPES:
        size = write_log(folder, shape, megabytes)
        culprits, wall_s, _, _ = zip(*(analyzed(folder) for _ in range(pairs)), strict=True)
        assert all(each == [[CULPRIT]] for each in culprits)
        results.append(f"{shape} {spread([size / each for each in wall_s], ' MiB/s', digits=1)}")
    return f"{megabytes} MiB; {'; '.join(results)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join([*KINDS, "tracebacks", *SHAPES]))
    parser.add_argument("--megabytes", type=int, default=2048)
    options = parser.parse_args()
    given = options.kinds or ["training", "coll"]
    right = []
    for kind in (kind for each in given for kind in (SHAPES if each == "tracebacks" else [each])):
        with tempfile.TemporaryDirectory() as name:
            size = write_log(Path(name), kind, options.megabytes)
            culprits, wall_s, cpu_s, peak = analyzed(Path(name))
        took = f"{wall_s:.1f} s, {size / wall_s:.1f} MiB/s, {cpu_s:.1f} s of CPU"
        print(f"{kind}: {size:.0f} MiB, {took}, {peak:.0f} MiB, {culprits}", flush=True)
        right.append(culprits == [[CULPRIT]])
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
