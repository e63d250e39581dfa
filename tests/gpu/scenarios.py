"""The jobs that the harness runs, and what is expected of each."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support import jobs

CUDA_JOBS = Path(__file__).with_name("cuda_jobs.py")
TRAINING = jobs.ROOT / "fixtures" / "healthy" / "training.py"


@dataclass(frozen=True)
class Scenario:
    name: str
    script: Path
    ranks: int
    arguments: tuple[str, ...] = ()
    healthy: bool = False
    bare: str | None = "passes"  # None for a job written for Gloo, of which `check --as nccl` makes the prediction
    binds_device: bool = False
    verb: str = "check"
    kinds: tuple[str, ...] = ()  # if the job does as predicted, its first finding must be one of these
    ended: str | None = None  # and the report must say that it ended so


def cuda_job(folder, name, ranks, **expected):
    return Scenario(f"{folder}/{name}", CUDA_JOBS, ranks, (name,), **expected)


def written_for_gloo():
    for path in sorted((jobs.ROOT / "fixtures" / "jobs").glob("*/case.json")):
        case = json.loads(path.read_text())
        if "--as" in case["options"] or path.parent.name.startswith("public_"):
            for twin in ("broken", "fixed"):
                name, script = f"{path.parent.name}/{twin}", path.with_name(f"{twin}.py")
                binds = "--as-device-id" in case["options"]
                yield Scenario(name, script, case["ranks"], healthy=twin == "fixed", bare=None, binds_device=binds)


SHARING_TRIAL = cuda_job("trial", "one_sum", 2)
DEADLOCKS = {"bare": "hangs", "ended": "deadlock"}
# Healthy jobs come first, since the kernels of a hung one spin and slow down whatever shares their GPU.
SCENARIOS = sorted(
    [
        Scenario("one_rank/training", TRAINING, 1, ("ddp", "fsdp2", "cuda_graph"), healthy=True),
        cuda_job("one_rank", "slow_gpu", 1, healthy=True),
        cuda_job("one_rank", "stalled_gpu", 1, bare="hangs", kinds=("rank-stuck", "transport"), ended="timeout"),
        *(
            Scenario(f"training/{style}", TRAINING, 2, (style,), healthy=True)
            for style in ("ddp", "fsdp2", "tensor_parallel", "1f1b", "cuda_graph")
        ),
        cuda_job("training", "slow_gpu", 2, healthy=True),
        cuda_job("stalls", "rank0_only", 2, kinds=("missing-call", "op-mismatch"), **DEADLOCKS),
        cuda_job("stalls", "size_mismatch", 2, kinds=("argument-mismatch",), **DEADLOCKS),
        cuda_job("stalls", "uneven_steps", 2, kinds=("uneven-inputs",), **DEADLOCKS),
        cuda_job("stalls", "watchdog", 2, bare="crashes", verb="run", kinds=("rank-stuck",), ended="exited"),
        *written_for_gloo(),
    ],
    key=lambda scenario: not scenario.healthy,
)


def chosen(names):
    """A name is a scenario's, or the part before its slash. No name means all."""
    unknown = set(names).difference(*({each.name, each.name.split("/")[0]} for each in SCENARIOS))
    if unknown:
        raise ValueError(f"no such scenario: {', '.join(sorted(unknown))}")
    return [each for each in SCENARIOS if not names or {each.name, each.name.split("/")[0]} & set(names)]
