"""Is a rank that is 20% slower named alone within 30 steps, and do balanced jobs on busy cores name nobody?

The jobs are tensor, pipeline and data parallel, with a slow start on one rank and checkpoints on rank 0. Those on NCCL
run on gpusim, so this needs a CUDA build.
usage: python -m benchmarks.stragglers [BALANCED-RUNS]
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpusim import build
from tests.support import jobs, nodes

JOB = jobs.ROOT / "tests" / "support" / "paced_job.py"
SLOW_RANK = {4: 2, 8: 5}
SLOW = {
    "Gloo": [],
    "gpusim, slow host": ["--nccl"],
    "gpusim, slow host, a value read in each step": ["--nccl", "--sync=step"],
    "gpusim, slow GPU": ["--nccl", "--work=gpu"],
}
BALANCED = (["--work=cpu"], [], ["--nccl", "--work=cpu"], ["--nccl", "--sync=step"], ["--nccl", "--work=gpu"])


def named(result):
    assert result.report["verdict"] == "clean", result.err
    return [(each["ranks"], f"{each['delay_s'] * 1000:.0f} ms") for each in result.report["stragglers"]]


def on_one_node(size, arguments):
    env = jobs.environment(**build.variables(), GPUSIM_DEVICES="8") if "--nccl" in arguments else None
    with tempfile.TemporaryDirectory() as folder:
        return named(jobs.run(Path(folder), jobs.ranks(size, JOB, *arguments), env=env))


def on_two_nodes(size, arguments, *, shared):
    port = nodes.free_port()
    launchers = [nodes.torchrun(node, port, f"--nproc-per-node={size // 2}") for node in (0, 1)]
    with tempfile.TemporaryDirectory() as folder:
        commands = [[*launcher, str(JOB), *arguments] for launcher in launchers]
        return named(nodes.finished(Path(folder), "run", commands, shared=shared)[0])


def balanced(runs):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        shapes = itertools.islice(itertools.cycle(itertools.product(SLOW_RANK, BALANCED)), runs)
        return [(size, arguments, on_one_node(size, [*arguments, "--steps=40"])) for size, arguments in shapes]
    finally:
        for process in busy:
            process.kill()


if __name__ == "__main__":
    for size, rank in SLOW_RANK.items():
        slow = f"--slow={rank}"
        for name, arguments in SLOW.items():
            print(f"rank {rank} of {size}, {name}: {on_one_node(size, [*arguments, slow])}", flush=True)
        for shared, name in ((True, "a shared folder"), (False, "no shared folder")):
            print(f"rank {rank} of {size}, two nodes, {name}: {on_two_nodes(size, [slow], shared=shared)}", flush=True)
    results = balanced(int(sys.argv[1]) if sys.argv[1:] else 30)
    print(f"of {len(results)} balanced runs on busy cores, these name somebody: {[run for run in results if run[2]]}")
