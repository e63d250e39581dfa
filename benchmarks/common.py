"""What the rows of the table share: running a command, and wording a figure."""

import os
import random
import statistics
import subprocess
import time

from tests.support import jobs


def spread(values, unit="", scale=1, digits=2):
    low, middle, high = (scale * each(values) for each in (min, statistics.median, max))
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def estimate(values, unit="", scale=1, digits=2):
    """The median, and its 95% interval by the bootstrap."""
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(values, k=len(values))) for _ in range(1000))
    return spread([medians[25], statistics.median(values), medians[974]], unit, scale, digits)


def wrapped(folder, command, *options):
    return [*jobs.HANGDOCTOR, "run", "--dir", str(folder / "runs"), *options, *command]


def spent(command, folder, **variables):
    """Output, wall seconds, CPU seconds of all its processes, and peak megabytes."""
    started = time.perf_counter()
    with open(folder / "output", "w+") as out:
        env = jobs.environment(**variables)
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        wall_s, process.returncode = time.perf_counter() - started, 0
        out.seek(0)
        return out.read(), wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
