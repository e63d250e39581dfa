"""The rows that measure running jobs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from benchmarks import turns
from benchmarks.common import estimate, spent, spread, wrapped
from tests.gpusim import build
from tests.support import jobs

RANKS = Path(__file__).with_name("ranks.py")
CALLERS = ("python", "autograd")


def launched(folder, pairs, commands, **how):
    """The turns of several launches, since a process keeps its own luck for as long as it lives."""
    launches = [turns.compare(folder, commands, **how) for _ in range(pairs)]
    return {name: [turn for launch in launches for turn in launch[name]] for name in commands}


def ratios(results, above, below, key):
    return [a[key] / b[key] for a, b in zip(results[above], results[below], strict=True)]


def ddp(folder, pairs):
    job = jobs.ranks(2, RANKS, "ddp")
    got = launched(folder, pairs, {"bare": job, "twin": job, "ours": wrapped(folder, job)}, size=2, turns=21, rounds=2)
    step = estimate([each["wall_s"] for each in got["bare"]], " ms", 1e3, 0)
    wall, cpu = (estimate(ratios(got, "ours", "bare", key), "x", digits=3) for key in ("wall_s", "cpu_s"))
    noise = estimate(ratios(got, "twin", "bare", "wall_s"), "x", digits=3)
    share = estimate([each["supervisor"] for each in got["ours"]], "% of a core", 100, 1)
    return f"a step of {step}: wall {wall}, rank CPU {cpu}, supervisor {share}; a second bare job {noise}"


def tiny(folder, pairs):
    job = jobs.ranks(2, RANKS, "tiny")
    commands = {"bare": job, "kernel": [*job, "kernel"], "ours": wrapped(folder, job)}
    got = launched(folder, pairs, commands, size=2, turns=20)
    against = [("ours", "kernel"), ("ours", "bare"), ("kernel", "bare")]
    return "; ".join(f"{a} / {b} {estimate(ratios(got, a, b, 'wall_s'), 'x')}" for a, b in against)


def hot(folder, pairs):
    return "; ".join(f"from {caller}: {per_call(folder, pairs, 'cpu', caller)}" for caller in CALLERS)


def cuda(folder, pairs):
    if not torch.version.cuda:
        return "not run: gpusim needs a CUDA build of torch"
    simulated = build.variables()
    return "; ".join(f"from {caller}: {per_call(folder, pairs, 'cuda', caller, simulated)}" for caller in CALLERS)


def per_call(folder, pairs, device, caller, variables=None):
    job = [sys.executable, str(RANKS), "hot_loop", device, caller]
    commands = {"bare": job, "kernel": [*job, "kernel"], "ours": wrapped(folder, job)}
    got = launched(folder, pairs, commands, size=1, turns=45, variables=variables)
    added = {k: [a["cpu_s"] - b["cpu_s"] for a, b in zip(got[k], got["bare"], strict=True)] for k in ("kernel", "ours")}
    times = estimate([ours / kernel for kernel, ours in zip(*added.values(), strict=True)], "x")
    return f"ours {estimate(added['ours'], ' us', 1e6, 1)}, kernel {estimate(added['kernel'], ' us', 1e6, 1)}: {times}"


def trace(folder, pairs):
    """The narrow model runs as much Python as the wide one, with too little arithmetic to drown what tracing adds."""
    parts = []
    for width in ("4", "128"):
        job = jobs.ranks(1, RANKS, "training", width)
        commands = {"bare": job, **{each: wrapped(folder, job, "--trace", each) for each in ("off", "on")}}
        got = launched(folder, pairs, commands, size=1, turns=45, rounds=2)
        added = {k: [a["cpu_s"] - b["cpu_s"] for a, b in zip(got["on"], got[k], strict=True)] for k in ("off", "bare")}
        parts.append(
            f"a step of {estimate([each['cpu_s'] for each in got['bare']], ' ms', 1e3, 1)}: "
            f"on / off {estimate(ratios(got, 'on', 'off', 'cpu_s'), 'x', digits=3)}, "
            f"on - off {estimate(added['off'], ' us', 1e6, 0)}, on - bare {estimate(added['bare'], ' us', 1e6, 0)}"
        )
    return f"Python {sys.version_info.major}.{sys.version_info.minor}; {'; '.join(parts)}"


def startup(folder, pairs):
    stamp = [sys.executable, "-c", "import time; print(time.time())"]
    path = jobs.cli("env", "--dir", folder / "env").stdout.strip().partition("=")[2]
    rank = [sys.executable, str(RANKS), "starts"]
    before, whole, hook, usage, inside = [], [], [], [], []
    for _ in range(pairs * 3):
        runs = [(time.time(), spent(command, folder)) for command in (stamp, wrapped(folder, stamp))]
        before.append((float(runs[1][1][0]) - runs[1][0]) - (float(runs[0][1][0]) - runs[0][0]))
        whole.append(runs[1][1][1] - runs[0][1][1])
        hook.append(spent(stamp, folder, PYTHONPATH=path)[1] - spent(stamp, folder)[1])
        inside.append(json.loads(spent(wrapped(folder, rank), folder)[0])["wall_s"])
        inside[-1] -= json.loads(spent(rank, folder)[0])["wall_s"]
        usage.append(spent([*jobs.HANGDOCTOR, "--help"], folder)[1])
    parts = {"before the job starts": before, "in a rank": inside, "a whole empty run": whole, "`--help`": usage}
    text = "; ".join(f"{name} {spread(values, ' s')}" for name, values in parts.items())
    return f"{text}; a Python without torch {spread(hook, ' ms', 1e3, 1)}"


def changing(folder, pairs):
    return supervisor(folder, pairs, "changing")


def supervisor(folder, pairs, shapes="repeating", seconds=240):
    command, env = (
        wrapped(folder, jobs.ranks(8, RANKS, "paced", shapes)),
        jobs.environment(SECONDS_TO_RUN=str(seconds + 5)),
    )
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    jobs.until(lambda: len(list(folder.glob("ready*"))) == 8)
    ours, shares, memory = psutil.Process(process.pid), [], []
    for _ in range(8):
        shares.append(ours.cpu_percent(seconds / 8))
        memory.append(round(ours.memory_info().rss / 2**20))
    process.wait()
    return f"{spread(shares, '% of a core', digits=1)}; MB every {seconds // 8} s: {memory}"


def recording(folder, pairs, calls=10_000_000):
    output, _, _, peak = spent(wrapped(folder, [sys.executable, str(RANKS), "shapes"]), folder, CALLS=str(calls))
    disk = sum(path.stat().st_size for path in folder.glob("runs/*/logs/*/*")) / 1e6
    memory = [round(each / 2**20) for each in json.loads(output)["memory"]]
    return (
        f"{calls:,} calls: {disk:.1f} MB on disk; the rank's MB at each tenth: {memory}; largest process {peak:.0f} MB"
    )


def latency(folder, pairs):
    seconds = []
    for _ in range(pairs):
        command = wrapped(folder, jobs.ranks(3, RANKS, "blocks"))
        process = subprocess.Popen(command, cwd=folder, env=jobs.environment(), stderr=subprocess.PIPE, text=True)
        reported = next(time.time() for line in process.stderr if "deadlock (proven)" in line)
        process.communicate()
        seconds.append(reported - max(float(path.read_text()) for path in folder.glob("blocked*")))
    return f"from the last rank blocking to the report: {spread(seconds, ' s')}"


def soak(folder, pairs, runs=100):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    job = jobs.ranks(2, RANKS, "healthy")
    try:
        results = [jobs.check(folder, job) for _ in range(runs)]
    finally:
        for process in busy:
            process.kill()
    clean = sum(each.code == 0 and not each.report["findings"] for each in results)
    return f"{clean} of {runs} healthy runs beside {len(busy)} busy loops were clean"
