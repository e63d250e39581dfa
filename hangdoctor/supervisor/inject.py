"""Gets the probe into every Python of the job, whichever environment that is, with one variable."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from hangdoctor.rundir import Run

_PROBE = Path(__file__).parent.parent / "probe"
_STAND_IN = _PROBE.with_name("standin")


def install(run: Run, spool_folder: str | None, trace: str = "auto", gpu_timing: bool = True) -> None:
    """Copy the probe into the run folder. Its settings go in a file, since some launchers forward only PYTHONPATH."""
    if os.pathsep in str(run.probe):
        raise OSError(f"PYTHONPATH cannot hold a folder with `{os.pathsep}` in its name")
    _copy_modules(_PROBE, run.probe / "modules")
    _copy_modules(_PROBE / "site", run.probe)
    settings = {"spool": spool_folder, "trace": trace, "gpu_timing": gpu_timing}
    (run.probe / "settings.json").write_text(json.dumps(settings))


def add_stand_in(run: Run, options: Mapping[str, object]) -> None:
    """Add the stand-in GPUs to an installed probe. They lie among its modules, whose frames no report shows."""
    _copy_modules(_STAND_IN, run.probe / "modules" / "standin")
    with open(run.probe / "sitecustomize.py", "ab") as hook:
        hook.write((_STAND_IN / "site" / "hook.py").read_bytes())
    (run.probe / "rehearsal.json").write_text(json.dumps(options))


def launcher(run: Run) -> Path:
    return run.probe / "modules" / "standin" / "launcher.py"


def without_real_gpus(environment: Mapping[str, str], *, forked: bool) -> dict[str, str]:
    """A list of this machine's GPUs says nothing of the job's, unless it names some for the user's own launcher."""
    first = environment.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()
    stays = not forked and (first.isdigit() or first.startswith(("GPU-", "MIG-")))
    return {name: value for name, value in environment.items() if stays or name != "CUDA_VISIBLE_DEVICES"}


def _copy_modules(source: Path, target: Path) -> None:
    """With their bytecode, and the times that make it valid: every rank would otherwise compile them again."""
    (target / "__pycache__").mkdir(parents=True)
    for file in (*source.glob("*.py"), *source.glob("__pycache__/*.pyc")):
        copy, status = target / file.relative_to(source), file.stat()
        shutil.copyfile(file, copy)
        with contextlib.suppress(OSError):  # not every mounted store keeps times
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def variables(run: Run, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment so that it records."""
    existing = environment.get("PYTHONPATH")
    return {"PYTHONPATH": f"{run.probe}{os.pathsep}{existing}" if existing else str(run.probe)}
