"""Runs every NCCL scenario bare and under hangdoctor, and prints where the backend disagrees with our prediction.

usage: python -m tests.gpu.harness [--backend nccl|gloo] [--keep FOLDER] [NAME...]
It exits with 1 only for a fault of hangdoctor's: a healthy job changed, stopped or blamed, or a hang not explained.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import jobs

SHIM = Path(__file__).with_name("on_backend.py")
TRAINING = jobs.ROOT / "fixtures" / "healthy" / "training.py"


@dataclass
class Scenario:
    name: str
    script: Path
    ranks: int
    arguments: tuple = ()
    binds_device: bool = False
    healthy: bool = False


@dataclass
class Row:
    name: str
    predicted: str
    bare: str
    watched: str
    disagrees: bool
    faults: list = field(default_factory=list)


def scenarios(backend):
    for path in sorted((jobs.ROOT / "fixtures" / "jobs").glob("*/case.json")):
        case = json.loads(path.read_text())
        if "--as" in case["options"] or path.parent.name.startswith("public_"):
            for twin in ("broken", "fixed"):
                script, binds = path.with_name(f"{twin}.py"), "--as-device-id" in case["options"]
                yield Scenario(f"{path.parent.name}/{twin}", script, case["ranks"], (), binds, twin == "fixed")
    for style in ("ddp", "fsdp2", *["cuda_graph"] * (backend == "nccl")):
        yield Scenario(f"training/{style}", TRAINING, 2, (style,), healthy=True)


def bare(folder, command, env, limit_s):
    with open(folder / "out.txt", "w") as out, open(folder / "err.txt", "w") as err:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=err)
    try:
        return "crashes" if process.wait(limit_s) else "passes"
    except subprocess.TimeoutExpired:
        return "hangs"
    finally:
        jobs.end(process)


def weights(folder):
    return sorted(line for line in (folder / "out.txt").read_text().splitlines() if line.startswith("weights"))


def attempt(scenario, backend, keep, limit_s):
    folders = {name: keep / scenario.name / name for name in ("predicted", "bare", "watched")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    flags = {"BIND_DEVICE": "1" * scenario.binds_device, "KNOWS_DEVICE": "1" * (scenario.script == TRAINING)}
    env = jobs.environment(BACKEND=backend, **flags)
    # torchrun, since a process that has forked cannot start CUDA.
    command = [*jobs.torchrun(scenario.ranks, SHIM), str(scenario.script), *scenario.arguments]
    predicted = "passes"
    if scenario.script != TRAINING:
        options = ["--as", "nccl", *["--as-device-id"] * scenario.binds_device]
        findings = jobs.check(folders["predicted"], jobs.ranks(scenario.ranks, scenario.script), *options).report[
            "findings"
        ]
        predicted = " ".join([findings[0]["kind"], *findings[0]["details"][-1:]]) if findings else "passes"
    real = bare(folders["bare"], command, env, limit_s)
    result = jobs.check(folders["watched"], command, "--timeout", str(limit_s / 2), env=env)
    found = [finding["kind"] for finding in result.report["findings"]]
    faults = {
        "its results changed": real == "passes" and weights(folders["bare"]) != weights(folders["watched"]),
        "a healthy job is not clean": scenario.healthy and real == "passes" and result.code != 0,
        "a hang has no finding": real == "hangs" and not found,
    }
    certain = "always" in predicted and "swaps" not in predicted
    disagrees = (certain and real == "passes") or (predicted == "passes" and real != "passes")
    watched = f"{result.report['job']['ended']}: {', '.join(found) or result.report['verdict']}"
    return Row(scenario.name, predicted, real, watched, disagrees, [text for text, is_so in faults.items() if is_so])


def run(backend, keep, names=(), at_once=6, limit_s=40):
    chosen = [each for each in scenarios(backend) if not names or each.name in names]
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda scenario: attempt(scenario, backend, keep.absolute(), limit_s), chosen))


def text(rows, backend):
    lines = []
    for row in rows:
        lines += [row.name, f"  predicted: {row.predicted}", f"  bare: {row.bare}", f"  watched: {row.watched}"]
        lines += [f"  {backend.upper()} DISAGREES WITH THE PREDICTION"] * row.disagrees
        lines += [f"  FAULT: {fault}" for fault in row.faults]
    totals = f"{sum(row.disagrees for row in rows)} disagreements, {sum(bool(row.faults) for row in rows)} faults"
    return "\n".join([*lines, f"{len(rows)} scenarios on {backend}: {totals}"])


def has_cuda():
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--keep", type=Path, default=Path("build/gpu"))
    parser.add_argument("--at-once", type=int, default=6)
    given = parser.parse_args()
    if given.backend == "nccl" and not has_cuda():
        print("skipped: this torch sees no GPU")
        sys.exit()
    table = run(given.backend, given.keep, given.names, given.at_once)
    print(text(table, given.backend))
    sys.exit(any(row.faults for row in table))
