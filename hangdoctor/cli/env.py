"""`hangdoctor env`: turn recording on where the launcher cannot be wrapped."""

from __future__ import annotations

import shlex
import sys

from hangdoctor.cli import options


def env(
    dir: options.Dir = None,
    run_id: options.RunId = None,
    trace: options.Trace = None,
    gpu_timing: options.GpuTiming = None,
) -> None:
    """Print the variables under which ranks record by themselves: eval "$(hangdoctor env)".

    Nothing watches such a job. Read its folder with `hangdoctor analyze`, while it runs or afterwards.
    """
    from hangdoctor import api, config

    settings = config.load(
        "run", dir=dir, run_id=run_id, trace=trace and trace.value, gpu_timing=gpu_timing and gpu_timing.value
    ).settings
    folder, variables = api.recording_variables(settings.dir, settings.run_id, settings.trace, settings.gpu_timing)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(f"hangdoctor: ranks will record in {folder}", file=sys.stderr)
