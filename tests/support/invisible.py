"""Compares what a job sees of itself bare and recorded."""

import json
import subprocess

from tests.support import jobs

LOOKS_AROUND = jobs.ROOT / "fixtures" / "healthy" / "looks_around.py"


def bare_and_recorded(folder, python, env=None):
    result = jobs.check(folder, [python, LOOKS_AROUND, "recorded.json"], env=env)
    assert result.code == 0, result.err
    command = [python, LOOKS_AROUND, "bare.json", "recorded.json"]
    subprocess.run(command, cwd=folder, env=env or jobs.environment(), stdin=subprocess.DEVNULL, check=True)
    return [flat(json.loads((folder / name).read_text())) for name in ("bare.json", "recorded.json")]


def flat(seen):
    functions = seen.pop("functions")
    # Before Python 3.12, `check` traces branches with a trace function, and docs/internals.md says so.
    seen["hooks"] = [
        "None" if "SettraceTracer" in hook or "_as_trace_function" in hook else hook for hook in seen["hooks"]
    ]
    return {**seen, **{f"{name} {aspect}": each for name in functions for aspect, each in functions[name].items()}}
