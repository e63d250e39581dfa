"""Runs the distributed tests of torch's wheel with and without our plugin. Only a real fault may differ."""

import shutil
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from tests.support import jobs

RANKS = "3"
MORE_TRIES = 6  # on gpusim, a few tests pass or fail by chance
HANGS_ON_GPUSIM = "not test_ddp_uneven_inputs or test_ddp_uneven_inputs_"  # also bare; the second keeps its namesakes
FAULTY_ON_PURPOSE = {"test_ddp_model_diff_num_params_across_ranks"}


def outcomes(python, backend, names, *options):
    """By test: `passed`, `skipped` or `failed`. Then pytest's output. No names stand for all tests."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copy(Path(__file__).with_name("jobs") / "torchs_suite.py", folder / "test_suite.py")
        env = jobs.environment(BACKEND=backend, WORLD_SIZE=RANKS, TEMP_DIR=temporary, XDG_STATE_HOME=temporary)
        command = [python, "-m", "pytest", "-q", "--junitxml=results.xml", *options]
        command += [f"test_suite.py::TestForked::{name}" for name in names] or ["test_suite.py"]
        if backend == "nccl":
            env.update(GPUSIM_DEVICES=RANKS, PATH=f"{python.parent}:{env['PATH']}")
            command = [jobs.ROOT / "tests" / "gpusim" / "run", *command, "-k", HANGS_ON_GPUSIM]
        output = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout
        cases = ElementTree.parse(folder / "results.xml").iter("testcase")
        return {case.get("name"): outcome({child.tag for child in case}) for case in cases}, output


def outcome(tags):
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def both_ways(python, backend, names=()):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(outcomes, python, backend, names, *options) for options in ((), ("--hangdoctor",))]
    return [run.result() for run in runs]


def drop_chance_differences(python, backend, differing):
    """Runs the differing tests again, and drops each that has ended the same way bare and under the plugin.

    A test that is faulty on purpose is never run again: it passes bare, so a plugin that missed it would be excused.
    """
    for _ in range(MORE_TRIES):
        names = sorted(differing.keys() - FAULTY_ON_PURPOSE)
        if not names:
            return
        (bare, _), (watched, _) = both_ways(python, backend, names)
        for name in names:
            bare_ends, watched_ends = differing[name]
            bare_ends.add(bare.get(name))
            watched_ends.add(watched.get(name))
            if bare_ends & watched_ends:
                print(f"{name} ends by chance: {differing.pop(name)}", flush=True)


def complaint(python, backend):
    """What differs under the plugin, or None."""
    (bare, _), (watched, output) = both_ways(python, backend)
    for way, ends in (("bare", bare), ("under the plugin", watched)):
        print(f"{backend}, {way}: {dict(sorted(Counter(ends.values()).items()))}", flush=True)
    if "passed" not in bare.values() or "hangdoctor: watched" not in output or "watched 0 of" in output:
        return f"nothing passed, or nothing was watched:\n{output[-3000:]}"
    due = {name: "failed" if name in FAULTY_ON_PURPOSE and each == "passed" else each for name, each in bare.items()}
    differing = {name: ({due[name]}, {watched.get(name)}) for name in due if due[name] != watched.get(name)}
    if backend == "nccl":
        drop_chance_differences(python, backend, differing)
    lines = [f"{name}: {second}, not {first}" for name, (first, second) in differing.items()]
    return "\n".join(["under the plugin these end differently:", *lines]) if lines else None
