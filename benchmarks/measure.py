"""Prints the table of docs/performance.md as measured here.

usage: python -m benchmarks.measure [--pairs N] [ROW...]
Peers run in turn within one run, and each figure is a median with its range.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import generated
from tests.support import jobs

RANKS = Path(__file__).with_name("ranks.py")


def spread(values, unit="", scale=1, digits=2):
    low, middle, high = (scale * each(values) for each in (min, statistics.median, max))
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def wrapped(folder, command, *options):
    return [*jobs.HANGDOCTOR, "run", "--dir", str(folder / "runs"), *options, *command]


def spent(command, folder, **variables):
    """Output, wall seconds, CPU seconds of all its processes, and peak megabytes."""
    started = time.perf_counter()
    with open(folder / "output", "w+") as out:
        env = jobs.environment(**variables)
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        wall_s, process.returncode = time.perf_counter() - started, 0
        out.seek(0)
        return out.read(), wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def in_turn(folder, pairs, **commands):
    results = {name: [] for name in commands}
    for number in range(pairs):
        for name in list(commands)[:: -1 if number % 2 else 1]:
            results[name].append(json.loads(spent(commands[name], folder)[0]))
    return results


def ratios(results, above, below, key):
    return [a[key] / b[key] for a, b in zip(results[above], results[below], strict=True)]


def ddp(folder, pairs):
    job = jobs.ranks(2, RANKS, "ddp")
    got = in_turn(folder, pairs, bare=job, ours=wrapped(folder, job))
    step = spread([each["wall_s"] for each in got["bare"]], " ms", 1e3, 0)
    wall, cpu = (spread(ratios(got, "ours", "bare", key), "x", digits=3) for key in ("wall_s", "cpu_s"))
    return f"a DDP step of {step}: wall {wall}, rank CPU {cpu}"


def tiny(folder, pairs):
    job = jobs.ranks(2, RANKS, "tiny")
    got = in_turn(folder, pairs, bare=job, kernel=[*job, "kernel"], ours=wrapped(folder, job))
    against = [("ours", "kernel"), ("ours", "bare"), ("kernel", "bare")]
    return "; ".join(f"{a} / {b} {spread(ratios(got, a, b, 'wall_s'), 'x')}" for a, b in against)


def hot(folder, pairs):
    job = [sys.executable, str(RANKS), "hot_loop"]
    got = in_turn(folder, pairs, bare=job, kernel=[*job, "kernel"], ours=wrapped(folder, job))
    added = {k: [a["cpu_s"] - b["cpu_s"] for a, b in zip(got[k], got["bare"], strict=True)] for k in ("kernel", "ours")}
    times = spread([ours / kernel for kernel, ours in zip(*added.values(), strict=True)], "x")
    return f"ours {spread(added['ours'], ' us', 1e6, 1)}, kernel {spread(added['kernel'], ' us', 1e6, 1)}: {times}"


def startup(folder, pairs):
    stamp = [sys.executable, "-c", "import time; print(time.time())"]
    path = jobs.cli("env", "--dir", folder / "env").stdout.strip().partition("=")[2]
    before, whole, hook, usage = [], [], [], []
    for _ in range(pairs * 3):
        runs = [(time.time(), spent(command, folder)) for command in (stamp, wrapped(folder, stamp))]
        before.append((float(runs[1][1][0]) - runs[1][0]) - (float(runs[0][1][0]) - runs[0][0]))
        whole.append(runs[1][1][1] - runs[0][1][1])
        hook.append(spent(stamp, folder, PYTHONPATH=path)[1] - spent(stamp, folder)[1])
        usage.append(spent([*jobs.HANGDOCTOR, "--help"], folder)[1])
    parts = {"before the job starts": before, "a whole empty run": whole, "`--help`": usage}
    text = "; ".join(f"{name} {spread(values, ' s')}" for name, values in parts.items())
    return f"{text}; a Python without torch {spread(hook, ' ms', 1e3, 1)}"


def supervisor(folder, pairs, seconds=60):
    command, env = wrapped(folder, jobs.ranks(8, RANKS, "paced")), jobs.environment(SECONDS_TO_RUN=str(seconds + 5))
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    jobs.until(lambda: len(list(folder.glob("ready*"))) == 8)
    ours, shares, memory = psutil.Process(process.pid), [], []
    for _ in range(6):
        shares.append(ours.cpu_percent(seconds / 6))
        memory.append(round(ours.memory_info().rss / 2**20))
    process.wait()
    return f"{spread(shares, '% of a core', digits=1)}; MB every {seconds // 6} s: {memory}"


def recording(folder, pairs, calls=10_000_000):
    output, _, _, peak = spent(wrapped(folder, [sys.executable, str(RANKS), "shapes"]), folder, CALLS=str(calls))
    disk = sum(path.stat().st_size for path in folder.glob("runs/*/logs/*/*")) / 1e6
    memory = [round(each / 2**20) for each in json.loads(output)["memory"]]
    return (
        f"{calls:,} calls: {disk:.1f} MB on disk; the rank's MB at each tenth: {memory}; largest process {peak:.0f} MB"
    )


def analyzed(folder, size, calls):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        run, total = generated.write(own, size, calls)
        output, wall_s, cpu_s, peak = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", str(run.path)], folder)
    assert json.loads(output)["findings"][0]["culprits"] == [generated.culprit(size)]
    return total, wall_s, cpu_s, peak


def analysis(folder, pairs, size=1024):
    total, wall_s, cpu_s, peak = analyzed(folder, size, 2000)
    took = f"{wall_s:.1f} s ({cpu_s:.1f} s CPU)"
    return f"{size:,} ranks, {total:,} calls: {took}, {total / wall_s:,.0f} calls/s, {peak:.0f} MB"


def large(folder, pairs):
    return analysis(folder, pairs, 16384)


def growth(folder, pairs):
    base, ranks, calls = (analyzed(folder, *shape)[2] for shape in ((128, 2000), (1280, 2000), (128, 20000)))
    return f"CPU for ten times the ranks {ranks / base:.1f}x, for ten times the calls {calls / base:.1f}x"


def latency(folder, pairs):
    seconds = []
    for _ in range(pairs):
        command = wrapped(folder, jobs.ranks(3, RANKS, "blocks"))
        process = subprocess.Popen(command, cwd=folder, env=jobs.environment(), stderr=subprocess.PIPE, text=True)
        reported = next(time.time() for line in process.stderr if "deadlock (proven)" in line)
        process.communicate()
        seconds.append(reported - max(float(path.read_text()) for path in folder.glob("blocked*")))
    return f"from the last rank blocking to the report: {spread(seconds, ' s')}"


def dumps(folder, pairs, size=1024):
    """The last rank never enters the last of 2,000 all-reduces."""
    frames = [{"name": f"level{n}", "filename": "/job/main.py", "line": n} for n in range(12)]
    common = {"pg_id": 0, "process_group": ("0", "default_pg"), "p2p_seq_id": 0, "is_p2p": False, "frames": frames,
              "profiling_name": "nccl:all_reduce", "input_dtypes": ["Float"], "output_dtypes": ["Float"],
              "timeout_ms": 600000, "thread_id": "1", "thread_name": "python",
              "time_discovered_started_ns": None}  # fmt: skip
    entries = [
        {**common, "record_id": n, "collective_seq_id": n + 1, "op_id": n + 1, "time_created_ns": 10**18 + n,
         "input_sizes": [[4, 1024]], "output_sizes": [[4, 1024]], "retired": n < 1999,
         "state": "completed" if n < 1999 else "scheduled",
         "time_discovered_completed_ns": 10**18 + n if n < 1999 else None}
        for n in range(2000)
    ]  # fmt: skip
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    (folder / "dumps").mkdir()
    for rank in range(size):
        own = entries[: 2000 - (rank == size - 1)]
        status = {
            "0": {
                "last_enqueued_collective": len(own),
                "last_started_collective": -1,
                "last_completed_collective": 1999,
            }
        }
        dump = {"version": "2.10", "pg_config": config, "pg_status": status, "entries": own}
        (folder / "dumps" / f"rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    output, wall_s, cpu_s, peak = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", "dumps"], folder)
    assert json.loads(output)["findings"][0]["culprits"] == [size - 1]
    peer = [str(Path(sys.executable).with_name("torchfrtrace")), "dumps", "--prefix", "rank_"]
    _, peer_wall_s, peer_cpu_s, peer_peak = spent(peer, folder)
    ours = f"ours {wall_s:.1f} s ({cpu_s:.1f} s CPU), {peak:.0f} MB"
    return f"{ours}; torchfrtrace {peer_wall_s:.1f} s ({peer_cpu_s:.1f} s CPU), {peer_peak:.0f} MB"


def soak(folder, pairs, runs=100):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    job = jobs.ranks(2, RANKS, "healthy")
    try:
        clean = sum(jobs.check(folder, job).code == 0 for _ in range(runs))
    finally:
        for process in busy:
            process.kill()
    return f"{clean} of {runs} healthy runs beside {len(busy)} busy loops were clean"


ROWS = {
    row.__name__: row
    for row in (latency, ddp, tiny, hot, startup, supervisor, recording, dumps, analysis, large, growth, soak)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--pairs", type=int, default=5)
    given = parser.parse_args()
    print("| Row | Measured |\n|---|---|")
    for row in given.rows or ROWS:
        with tempfile.TemporaryDirectory() as work:
            print(f"| `{row}` | {ROWS[row](Path(work), given.pairs)} |", flush=True)
