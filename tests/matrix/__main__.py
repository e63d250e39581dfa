"""Runs healthy and broken jobs on each torch release, launcher and framework: `python -m tests.matrix [ROW...]`."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.matrix import environments, torchs_suite
from tests.support import features, invisible, jobs, nodes

HERE = Path(__file__).parent
MASTER = "--master_addr 127.0.0.1 --master_port {port}"
TORCHRUN = f"python -m torch.distributed.run --nproc_per_node 2 {MASTER}"
# With `--cpu` it would start one process only.
ACCELERATE = "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
SLURM = f"bash {shlex.quote(str(HERE / 'slurm.sh'))}"
VARIABLES = {
    "ACCELERATE_USE_CPU": "true",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


@dataclass(frozen=True)
class Row:
    launcher: str
    script: str = "plain.py"
    environment: str = "frameworks"
    faults: tuple[str, ...] = ("broken",)
    says: str = ""  # what the report of a fault must hold


ROWS = {
    **{
        name: Row(TORCHRUN, environment=name, faults=("broken", "sends", "receives"))
        for name in ("torch-1.13", "torch-2.4", "torch-2.16", "python-3.12", "python-3.13", "python-3.14")
    },
    "torch-2.13": Row(TORCHRUN, faults=("broken", "sends", "receives")),
    "spawn": Row("python", "plain.py spawn"),
    "mpirun": Row("mpirun -np 2 --oversubscribe --bind-to none --mca oob_tcp_if_include lo python"),
    "srun": Row(f"{SLURM} srun --nodes 2 --ntasks 2 python"),
    "sbatch": Row(f"{SLURM} sbatch --wait --time 3 {shlex.quote(str(jobs.ROOT / 'docs/examples/train.sbatch'))}"),
    "lightning": Row("python", "with_lightning.py", says="rank_zero_only"),
    "megatron": Row(TORCHRUN, "with_megatron.py", says="TENSOR_MODEL_PARALLEL"),
    "accelerate": Row(ACCELERATE, "with_accelerate.py", says="is_main_process"),
    "trainer": Row(TORCHRUN, "with_trainer.py", says="the Trainer itself"),
    "deepspeed": Row(f"deepspeed --num_accelerators 2 {MASTER}", "with_deepspeed.py", says="each holds a shard"),
    "colossalai": Row(f"colossalai run --nproc_per_node 2 {MASTER}", "with_colossalai.py", says="block_all"),
}
# Each with its backend and environment.
SUITES = {"torchs-suite-gloo": ("gloo", "suite-2.13"), "torchs-suite-gpusim": ("nccl", "suite-2.14")}


def complaint(row, case, programs):
    """What is wrong with the outcome of one job, or None."""
    script, *arguments = row.script.split()
    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), str(nodes.free_port())
        shutil.copy(HERE / "jobs" / script, folder)
        env = jobs.environment(PATH=f"{programs}{os.pathsep}{os.environ['PATH']}", MASTER_PORT=port, **VARIABLES)
        command = [*shlex.split(row.launcher.replace("{port}", port)), script, *arguments, case]
        result = jobs.check(folder, command, "--timeout", "45", "--expect-ranks", "2", env=env)
        if case == "healthy":
            return None if result.code == 0 else f"not clean:\n{result.err[-3000:]}"
        if not result.report or not result.report["findings"] or result.report["job"]["ended"] != "deadlock":
            return f"no deadlock was proven:\n{result.err[-3000:]}"
        named = any(line.endswith(f"# {case}") for line in result.lines())
        right = named and set(result.first["culprits"]) <= {0} and row.says in result.err
        return None if right else f"the report is not the expected one:\n{result.err[-3000:]}"


def complaint_of_sbatch(row, case, programs):
    """The script of the docs has `hangdoctor run` inside it, once on each node."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(programs), os.path.dirname(sys.executable), os.environ["PATH"]])
        command = [*shlex.split(row.launcher), HERE / "jobs" / row.script, case]
        code = subprocess.run(command, cwd=folder, env=jobs.environment(PATH=path), capture_output=True).returncode
        output = "".join(log.read_text() for log in Path(folder).glob("slurm-*.out"))
    wanted = (0, "clean: 2 ranks", 2) if case == "healthy" else (86, "deadlock (proven): only rank 0", 1)
    return None if (code, output.count(wanted[1])) == wanted[::2] else f"exit code {code}:\n{output[-3000:]}"


def complaint_of_visibility(programs):
    with tempfile.TemporaryDirectory() as folder:
        bare, recorded = invisible.bare_and_recorded(Path(folder), programs / "python")
    return "\n".join(f"{key}: {bare[key]}, but {recorded[key]}" for key in bare if bare[key] != recorded[key]) or None


def install_hangdoctor(programs):
    """Each time, since checkouts move."""
    command = [programs / "python", "-m", *environments.UV_INSTALL, "--quiet", "--editable", ".[dev]"]
    subprocess.run(command, cwd=jobs.ROOT, check=True)
    return programs


def passes_on_gpusim(programs):
    """Runs the tests that `.ci/nccl` runs, with this environment's torch."""
    python, env = programs / "python", jobs.environment(REQUIRE_PROGRAMS="gpusim")
    steps = [
        [python, "tests/gpusim/build.py"],
        [python, "-m", "pytest", "-q", "-n", "3", "-m", "gpusim and not slow"],
    ]
    return all(subprocess.run(step, cwd=jobs.ROOT, env=env).returncode == 0 for step in steps)


def complaints(name, folder):
    """Each case of a row, with what is wrong or None."""
    if name in environments.GPUSIM:
        programs = install_hangdoctor(environments.provide(folder, name))
        yield "tests", None if passes_on_gpusim(programs) else "failed; see above"
        return
    if name in environments.REHEARSED:
        env = jobs.environment(PATH=f"{environments.provide(folder, name)}{os.pathsep}{os.environ['PATH']}")
        with tempfile.TemporaryDirectory() as temporary:
            yield "features", features.complaint(Path(temporary), env=env)
        return
    if name in SUITES:
        backend, environment = SUITES[name]
        programs = install_hangdoctor(environments.provide(folder, environment))
        yield "tests", torchs_suite.complaint(programs / "python", backend)
        return
    programs = environments.provide(folder, ROWS[name].environment)
    for case in ("healthy", *ROWS[name].faults):
        yield case, (complaint_of_sbatch if name == "sbatch" else complaint)(ROWS[name], case, programs)
    if name.startswith(("torch-", "python-")):
        yield "invisible", complaint_of_visibility(programs)


def main():
    names = [*ROWS, *environments.GPUSIM, *environments.REHEARSED, *SUITES]
    parser = argparse.ArgumentParser(prog="python -m tests.matrix", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--environments", type=Path, default=Path.home() / ".cache" / "hangdoctor-matrix")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    failures = 0
    for name in options.rows or names:
        for case, wrong in complaints(name, options.environments):
            failures += wrong is not None
            print(f"{name:19} {case:9} {wrong or 'right'}", flush=True)
    return int(failures > 0)


sys.exit(main())
