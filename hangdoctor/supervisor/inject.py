"""Gets the probe into every Python of the job, whichever environment that is, with one variable."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from hangdoctor.rundir import Run

_PROBE = Path(__file__).parent.parent / "probe"


def install(run: Run, spool_folder: str | None) -> None:
    """Copy the probe into the run folder. Its settings go in a file, since some launchers forward only PYTHONPATH."""
    if os.pathsep in str(run.probe):
        raise OSError(f"PYTHONPATH cannot hold a folder with `{os.pathsep}` in its name")
    modules = run.probe / "modules"
    modules.mkdir(parents=True)
    for source in _PROBE.glob("*.py"):
        shutil.copyfile(source, modules / source.name)
    shutil.copyfile(_PROBE / "site" / "sitecustomize.py", run.probe / "sitecustomize.py")
    (run.probe / "settings.json").write_text(json.dumps({"spool": spool_folder}))


def variables(run: Run, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment so that it records."""
    existing = environment.get("PYTHONPATH")
    return {"PYTHONPATH": f"{run.probe}{os.pathsep}{existing}" if existing else str(run.probe)}
