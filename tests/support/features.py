"""Rehearses the job of many feature trials, with the torch of the Python that is first on PATH."""

import json

from tests.support import jobs

JOB = jobs.ROOT / "tests" / "rehearse" / "features" / "job.py"


def complaint(folder, **more):
    """What went wrong, or None."""
    result = jobs.finish(folder, jobs.start(folder, "rehearse", ["python", str(JOB)], "--ranks", "2", **more))
    if result.code != 0:
        return f"not clean:\n{result.err[-3000:]}"
    endings = [json.loads((folder / f"endings-{rank}.json").read_text()) for rank in range(2)]
    if not all({"try_devices", "try_pipelining"} <= each.keys() for each in endings):
        return f"trials are missing from {endings}"
    return "\n".join(failure for each in endings for failure in each.values() if failure) or None
