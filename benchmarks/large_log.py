"""Time and peak memory of `hangdoctor analyze` on large generated logs.

    python -m benchmarks.large_log [--megabytes 2048] [KIND...]

Each log ends in a fault of rank 2, and the run fails unless exactly that rank is named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    "tracebacks": lambda: [logs.traceback(None, "OSError: retrying", top="load")] * 500,
}


def write_log(folder, kind, megabytes):
    block = logs.text(KINDS[kind]()).encode()
    block = block.removesuffix(b"\n") if kind == "one-line" else block
    with open(folder / "job.log", "wb") as file:
        file.write(logs.text([logs.communicator(rank, 4) for rank in range(4)]).encode())
        for _ in range(megabytes * 2**20 // len(block) + 1):
            file.write(block)
        file.write(b"\n" + logs.text(logs.stories(CULPRIT)["raises"]).encode())


def measure(kind, folder):
    size = sum(path.stat().st_size for path in folder.iterdir())
    started = time.monotonic()
    command = [sys.executable, "-m", "hangdoctor", "analyze", "--json", "-", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    wall_s, cpu_s = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    culprits = [finding["culprits"] for finding in report["findings"]]
    print(
        f"{kind}: {size / 2**20:.0f} MiB, {wall_s:.1f} s, {cpu_s:.1f} s of CPU, "
        f"{usage.ru_maxrss // 1024} MiB, {culprits}"
    )
    return culprits == [[CULPRIT]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--megabytes", type=int, default=2048)
    options = parser.parse_args()
    right = []
    for kind in options.kinds or ["training", "coll"]:
        with tempfile.TemporaryDirectory() as name:
            write_log(Path(name), kind, options.megabytes)
            right.append(measure(kind, Path(name)))
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
