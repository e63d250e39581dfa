"""Prints the table of docs/performance.md as measured here.

usage: python -m benchmarks.measure [--pairs N] [ROW...]
"""

import argparse
import compileall
import tempfile
import timeit
from pathlib import Path

from benchmarks.large_log import tracebacks
from benchmarks.leader import leader
from benchmarks.live import changing, cuda, ddp, hot, latency, recording, soak, startup, supervisor, tiny, trace
from benchmarks.offline import analysis, dumps, groups, growth, large, large_groups, status
from benchmarks.spanning import ending, sigterm
from tests.support import jobs

LIVE = (latency, ddp, tiny, hot, cuda, trace, startup, supervisor, changing, recording, sigterm, ending, leader)
AFTERWARDS = (dumps, tracebacks, analysis, large, growth, groups, large_groups, status)
ROWS = {row.__name__: row for row in (*LIVE, *AFTERWARDS, soak)}


def pace_ms():
    """What a fixed loop takes just now. A shared machine's speed changes from one minute to the next."""
    return timeit.timeit("sum(n * n for n in range(100_000))", number=200) * 1000 / 200


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--pairs", type=int, default=5)
    given = parser.parse_args()
    compileall.compile_dir(jobs.ROOT / "hangdoctor", quiet=1)  # as pip does when it installs
    print("| Row | Measured | Pace |\n|---|---|---|")
    for row in given.rows or ROWS:
        with tempfile.TemporaryDirectory() as work:
            before, result, after = pace_ms(), ROWS[row](Path(work), given.pairs), pace_ms()
            print(f"| `{row}` | {result} | {(before + after) / 2:.1f} ms |", flush=True)
