"""Time and memory of `rehearse --ranks`: `python -m benchmarks.rehearsal [--deadlock] [--steps N] [RANKS...]`."""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import jobs

JOB = Path(__file__).with_name("parallel_job.py")
LOOKING_SHARE = 0.03  # of the time; the kernel walks every page of a process to find its share


def fields_kb(path):
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[-1] == "kB"}


def memory_kb(supervisor):
    """The processes' proportional set sizes, with the spools counted whole, and their page tables."""
    total, spools = 0, set()
    with contextlib.suppress(psutil.Error):
        for process in [supervisor, *supervisor.children(recursive=True)]:
            with contextlib.suppress(OSError, KeyError):
                sizes, status = (fields_kb(f"/proc/{process.pid}/{name}") for name in ("smaps_rollup", "status"))
                total += sizes["Pss"] - sizes["Pss_Shmem"] + status["VmPTE"]
        spools = {each.path for each in supervisor.open_files() if each.path.endswith(".spool")}
    for spool in spools:
        with contextlib.suppress(OSError):
            total += os.stat(spool).st_blocks // 2
    return total


def measure(ranks, steps, deadlock, folder):
    job = [str(JOB), str(steps), *(["deadlock"] if deadlock else [])]
    command = [*jobs.HANGDOCTOR, "rehearse", "--dir", "runs", "--json", "report.json", "--ranks", str(ranks), *job]
    began_s, peak_kb, look_at_s = time.monotonic(), 0, 0.0
    with open(folder / "output", "w") as output:
        supervisor = psutil.Popen(command, cwd=folder, env=jobs.environment(), stdout=output, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(supervisor.pid, os.WNOHANG))[0]:
            if time.monotonic() >= look_at_s:
                before_s = time.process_time()
                peak_kb = max(peak_kb, memory_kb(supervisor))
                look_at_s = time.monotonic() + max(0.5, (time.process_time() - before_s) / LOOKING_SHARE)
            with contextlib.suppress(psutil.Error):
                own_s = sum(supervisor.cpu_times()[:2])
            time.sleep(0.1)
    wall_s, cpu_s = time.monotonic() - began_s, ended[2].ru_utime + ended[2].ru_stime
    result = verdict(folder, ranks, deadlock)
    print(
        f"| {ranks} | {wall_s:.0f} s | {cpu_s:.0f} s | {own_s:.0f} s | {peak_kb / 2**20:.2f} GB | {result} |",
        flush=True,
    )


def verdict(folder, ranks, deadlock):
    report = json.loads((folder / "report.json").read_text())
    findings, ended = report["findings"], report["job"]["ended"]
    if not deadlock and report["verdict"] == "clean":
        return f"clean, {report['coverage']['calls']:,} calls"
    if deadlock and ended == "deadlock" and [ranks - 3] in [call["ranks"] for call in findings[0]["calls"]]:
        return f"stopped: {findings[0]['kind']} ({findings[0]['certainty']})"
    raise SystemExit(f"wrong verdict at {ranks} ranks:\n{(folder / 'output').read_text()[-4000:]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[8, 64, 256])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--deadlock", action="store_true", help="one rank leaves out a call in the second step")
    chosen = parser.parse_args()
    print("| Ranks | Time | CPU time | Of that, the supervisor | Peak memory | Verdict |\n|---|---|---|---|---|---|")
    for ranks in chosen.ranks:
        with tempfile.TemporaryDirectory() as folder:
            measure(ranks, chosen.steps, chosen.deadlock, Path(folder))


if __name__ == "__main__":
    main()
