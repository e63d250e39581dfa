"""Runs each NCCL scenario bare and under hangdoctor, and prints where the backend disagrees with our prediction.

It exits with 1 only for a fault of hangdoctor's: a healthy job changed, stopped or blamed, or a hang not explained.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu import scenarios
from tests.support import jobs

SHIM = Path(__file__).with_name("on_gpu.py")
PATIENCE_S = 120  # for a job to start, and for one that should end by itself
STALL_S = 20  # for one that should hang
DESCRIBE = """\
import json, torch
gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count() * torch.cuda.is_available())]
print(json.dumps([torch.__version__, gpus and ".".join(map(str, torch.cuda.nccl.version())), gpus]))
"""


@dataclass(frozen=True)
class Prediction:
    outcomes: tuple[str, ...]  # how the bare job may end
    text: str


@dataclass
class Row:
    name: str
    notes: list[str] = field(default_factory=list)
    skipped: bool = False
    disagrees: bool = False
    faults: list[str] = field(default_factory=list)

    def __str__(self):
        lines = [*self.notes, *["DISAGREES WITH THE PREDICTION"] * self.disagrees]
        return "\n  ".join([self.name, *lines, *(f"FAULT: {fault}" for fault in self.faults)])


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def command(scenario):
    """By torchrun, since a process that has forked cannot start CUDA."""
    return [*jobs.torchrun(scenario.ranks, SHIM), str(scenario.script), *scenario.arguments]


def environment(scenario):
    return jobs.environment(
        WRITTEN_FOR_GLOO="1" * (scenario.bare is None),
        BIND_DEVICE="1" * scenario.binds_device,
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1000",  # or the watchdog lingers for a minute
        TORCH_FR_DUMP_TEMP_FILE="trace_rank_",  # or its dumps go to the home folder
    )


def predict(scenario, folder):
    if scenario.bare:
        return Prediction((scenario.bare,), scenario.bare)
    options = ["--as", "nccl", *["--as-device-id"] * scenario.binds_device]
    on_cpu = jobs.environment(CUDA_VISIBLE_DEVICES="")
    result = jobs.check(fresh(folder), jobs.ranks(scenario.ranks, scenario.script), *options, env=on_cpu)
    findings = result.report["findings"]
    if not findings:
        return Prediction(("passes",), "passes")
    text = " ".join([findings[0]["kind"], *findings[0]["details"][-1:]])
    certain = "always" in text and "swaps" not in text
    return Prediction(("hangs", "crashes") if certain else ("hangs", "crashes", "passes"), text)


def run_bare(scenario, folder, limit_s, **variables):
    """How the job ends without hangdoctor. Its time counts from when all ranks have imported torch."""
    with open(fresh(folder) / "out.txt", "w") as out, open(folder / "err.txt", "w") as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        process = subprocess.Popen(command(scenario), cwd=folder, env=environment(scenario) | variables, **streams)
    jobs.running.append(process)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while process.poll() is None and len(list(folder.glob("started.*"))) < scenario.ranks:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the ranks did not start within {PATIENCE_S} s")
            time.sleep(0.1)
        return "crashes" if process.wait(limit_s) else "passes"
    except subprocess.TimeoutExpired:
        return "hangs"
    finally:
        jobs.end(process)


def weights(folder):
    return sorted(line for line in (folder / "out.txt").read_text().splitlines() if line.startswith("weights"))


def faults(scenario, bare, result, same_weights):
    """What hangdoctor got wrong, given how the job ends without it."""
    found, ended = [finding["kind"] for finding in result.report["findings"]], result.report["job"]["ended"]
    checks = {
        "its results changed": bare == "passes" and not same_weights,
        "a healthy job is not clean": scenario.healthy and bare == "passes" and result.code != 0,
        "a hang has no finding": bare == "hangs" and ended != "exited" and not found,
    }
    if scenario.kinds and bare == scenario.bare:
        checks[f"the finding is not {' or '.join(scenario.kinds)}"] = not found or found[0] not in scenario.kinds
        checks[f"it did not end as `{scenario.ended}`"] = ended != scenario.ended
        checks["the faulty line is not shown"] = found and not any("# fault" in line for line in result.lines())
    return [text for text, is_so in checks.items() if is_so]


def attempt(scenario, keep):
    row, folder = Row(scenario.name), keep / scenario.name
    try:
        prediction = predict(scenario, folder / "predicted")
        row.notes.append(f"predicted: {prediction.text}")
        bare = run_bare(scenario, folder / "bare", STALL_S if "hangs" in prediction.outcomes else PATIENCE_S)
        row.notes.append(f"bare: {bare}")
        row.disagrees = bare not in prediction.outcomes
        timeout_s = STALL_S if bare == "hangs" else PATIENCE_S
        watch, watched = getattr(jobs, scenario.verb), fresh(folder / "watched")
        result = watch(watched, command(scenario), "--timeout", str(timeout_s), env=environment(scenario))
        found = ", ".join(finding["kind"] for finding in result.report["findings"])
        row.notes.append(f"watched: {result.report['job']['ended']}: {found or result.report['verdict']}")
        row.faults = faults(scenario, bare, result, weights(folder / "bare") == weights(watched))
    except Exception as error:  # time on a GPU is dear, so the other scenarios go on
        row.faults = [f"it did not run to a report; see {folder}: {error!r:.200}"]
    return row


def why_ranks_cannot_share(keep):
    """None if NCCL lets two ranks with different `NCCL_HOSTID`s work on one GPU."""
    folder = keep / scenarios.SHARING_TRIAL.name
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    outcome = run_bare(scenarios.SHARING_TRIAL, folder, 2 * STALL_S, CUDA_VISIBLE_DEVICES=first_gpu)
    return None if outcome == "passes" else f"a trial of two ranks on one GPU {outcome}; see {folder}"


def run(chosen, gpus, keep, at_once):
    """Each scenario's row, in order, as soon as it is known."""
    refusal = why_ranks_cannot_share(keep) if any(each.ranks > gpus for each in chosen) else None

    def row_of(scenario):
        if refusal and scenario.ranks > gpus:
            return Row(scenario.name, [f"skipped: it has {scenario.ranks} ranks, and {refusal}"], skipped=True)
        row = attempt(scenario, keep)
        row.notes[:0] = [f"{scenario.ranks} ranks share a GPU, and talk over sockets"] * (scenario.ranks > gpus)
        return row

    pool = ThreadPoolExecutor(at_once)
    try:
        yield from pool.map(row_of, chosen)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def totals(rows):
    skipped, disagreements = sum(row.skipped for row in rows), sum(row.disagrees for row in rows)
    faulty = sum(bool(row.faults) for row in rows)
    return f"{len(rows) - skipped} scenarios ran, {skipped} skipped: {disagreements} disagreements, {faulty} faults"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.harness", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a scenario, or the part before its slash")
    parser.add_argument("--keep", type=Path, default=Path("build/gpu"), help="where outputs and recordings go")
    parser.add_argument("--at-once", type=int, default=min(6, max(2, len(os.sched_getaffinity(0)) // 2)))
    parser.add_argument("--list", action="store_true", help="print the scenarios' names")
    given = parser.parse_args()
    try:
        chosen = scenarios.chosen(given.names)
    except ValueError as error:
        parser.error(str(error))
    if given.list:
        return print(*(each.name for each in chosen), sep="\n")
    torch, nccl, gpus = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE]).splitlines()[-1])
    if not gpus:
        return print(f"skipped all {len(chosen)} scenarios: torch {torch} sees no GPU; try `tests/gpusim/run`")
    if gpus[0] == "gpusim":
        print(f"torch {torch} on {len(gpus)} x gpusim, which shows what torch does and cannot confirm NCCL's rules")
    else:
        print(f"torch {torch} with NCCL {nccl} on {len(gpus)} x {gpus[0]}")
    rows = []
    for row in run(chosen, len(gpus), given.keep.absolute(), given.at_once):
        rows.append(row)
        print(row, flush=True)
    print(totals(rows))
    return int(any(row.faults for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    finally:
        for process in jobs.running:
            jobs.end(process)
