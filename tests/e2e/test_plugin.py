"""`pytest --hangdoctor` on the suites of `fixtures/suites`, each in a project of its own."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from junitparser import JUnitXml

import hangdoctor
from tests.support import jobs

SUITES = jobs.ROOT / "fixtures" / "suites"
ACCEPTANCES = """
[tool.hangdoctor]
accept = [
    { kind = "argument-mismatch", place = "test_habits.py:accepted_mismatch", reason = "on purpose" },
    { kind = "transport", place = "gone.py", reason = "long ago" },
]
"""


@dataclass
class Session:
    code: int
    output: str
    failures: dict[str, str | None]  # by test: its failure text


def start(folder, *options, **variables):
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", "--basetemp=tmp", *options]
    environment = jobs.environment(XDG_STATE_HOME=str(folder / "state"), **variables)
    environment = {name: value for name, value in environment.items() if not name.startswith("PYTEST_")}
    with open(folder / "output.txt", "w") as output:
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)


def run_pytest(folder, *options, **variables):
    process = start(folder, *options, **variables)
    try:
        code = process.wait(2 * jobs.DEADLINE_S)
    finally:
        jobs.end(process)
    suites = JUnitXml.fromfile(str(folder / "junit.xml")) if (folder / "junit.xml").exists() else ()
    cases = [case for suite in suites for case in suite]
    failures = {case.name: "".join(result.text for result in case.result) or None for case in cases}
    assert len(failures) == len(cases), "a test has both failed and erred"
    return Session(code, (folder / "output.txt").read_text(), failures)


def install(folder, suite):
    """Returns the line that is at fault, if one is marked."""
    shutil.copy(SUITES / f"{suite}.py", folder / f"test_{suite}.py")
    lines = (SUITES / f"{suite}.py").read_text().splitlines()
    return next((number for number, line in enumerate(lines, 1) if line.endswith("# fault")), None)


@pytest.mark.parametrize("workers", ["0", "2"], ids=["serial", "xdist"])
def test_deadlock_fails_its_own_test_only(tmp_path, workers):
    line = install(tmp_path, "launchers")
    on_github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    session = run_pytest(tmp_path, "--hangdoctor", "-n", workers, **on_github)

    failure = session.failures.pop("test_logging")
    assert (session.code, session.failures) == (1, {"test_forked": None, "test_torchrun": None}), session.output
    assert failure.startswith("deadlock (proven): only rank 0 calls `all_reduce`")
    assert f"test_launchers.py:{line}" in failure
    assert "watched 3 of 3 tests, and found a fault in 1" in session.output
    assert re.findall(r"^::error file=(.*?),line=(\d+)", session.output, re.M) == [("test_launchers.py", str(line))]
    assert "only rank 0 calls" in (tmp_path / "summary.md").read_text()

    (kept,) = (tmp_path / "state" / "hangdoctor").iterdir()
    assert str(kept) in failure
    assert (kept / "report.html").is_file()
    assert [finding.kind for finding in hangdoctor.analyze(kept).findings] == ["missing-call"]
    pids = [int(log.name.split("-")[-2]) for log in (kept / "logs").iterdir()]
    assert [jobs.is_alive(pid) for pid in pids] == [False, False]


def test_repaired_suite_passes_and_leaves_nothing(tmp_path):
    install(tmp_path, "launchers")
    (tmp_path / "conftest.py").write_text("import torch.distributed  # before the plugin has started\n")
    session = run_pytest(tmp_path, "--hangdoctor", "-k", "not torchrun", REPAIRED="1")

    assert session.code == 0, session.output
    assert "watched 2 of 2 tests, and found a fault in 0" in session.output
    assert not list((tmp_path / "state" / "hangdoctor").iterdir())


def test_reused_ranks_and_pytest_as_a_rank(tmp_path):
    install(tmp_path, "habits")
    (tmp_path / "pyproject.toml").write_text(ACCEPTANCES)
    session = run_pytest(tmp_path, "--hangdoctor", "--as", "nccl", "--strict-markers")

    first_words = {name: text and text.split(":")[0] for name, text in session.failures.items()}
    assert "the test's own failure" in session.failures["test_own_assertion_fails"], session.output
    assert "rank-crashed (proven): rank 1 raised AssertionError" in session.output
    del first_words["test_own_assertion_fails"]
    assert len(first_words) == 11, session.output
    assert {name: words for name, words in first_words.items() if words} == {
        "test_hang_on_nccl_fails": "wait-cycle (predicted)",
        "test_wrong_result_on_the_pool_fails": "argument-mismatch (proven)",
        "test_deadlock_on_the_pool_fails": "deadlock (proven)",
        "test_deadlock_as_rank0_fails": "deadlock (proven)",
    }, session.output
    assert "watched 10 of 12 tests" in session.output
    assert "note: accepted `argument-mismatch` at test_habits.py:accepted_mismatch (on purpose)" in session.output
    assert re.findall(r"the acceptance of `(\S+)`", session.output) == ["transport"]


def test_torchs_own_base_class(tmp_path):
    line = install(tmp_path, "base_class")
    session = run_pytest(tmp_path, "--hangdoctor")

    assert session.failures["test_both_send"].startswith("deadlock (proven)"), session.output
    assert f"test_base_class.py:{line}" in session.failures["test_both_send"]


def test_timeout_spares_a_test_during_which_the_pool_only_idles(tmp_path):
    install(tmp_path, "habits")
    (tmp_path / "test_slow.py").write_text(
        "import time\n"
        "from test_habits import dist, healthy, on_pool\n"
        "def oversleep(rank): time.sleep(3600 * rank); dist.barrier()\n"
        "def test_before(on_pool): on_pool(healthy)\n"
        "def test_unrelated(): time.sleep(7)\n"
        "def test_stuck(on_pool): on_pool(oversleep)\n"
    )
    session = run_pytest(tmp_path, "--hangdoctor", "--hangdoctor-timeout=4", "test_slow.py")

    assert session.failures.pop("test_stuck").startswith("rank-stuck (likely): rank 1 is asleep"), session.output
    assert session.failures == {"test_before": None, "test_unrelated": None}


@pytest.fixture
def plain_project(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\ndef test_plain(): print('loaded', *sorted(m for m in sys.modules if 'hangdoctor' in m), '.')\n"
    )
    return tmp_path


def test_unasked_it_does_nothing(plain_project):
    session = run_pytest(plain_project, "-s")

    assert session.code == 0
    assert "loaded hangdoctor hangdoctor.pytest_plugin hangdoctor.version ." in session.output
    assert not (plain_project / "state").exists()


def test_run_that_recorded_no_rank_fails(plain_project):
    session = run_pytest(plain_project, "--hangdoctor")

    assert (session.code, session.failures) == (1, {"test_plain": None})
    assert "error: no test was watched" in session.output


@pytest.mark.parametrize(
    ("options", "variables", "advice"),
    [
        (["--hangdoctor"], {"HANGDOCTOR_TIMEOUTS": "3"}, "did you mean HANGDOCTOR_TIMEOUT?"),
        (["--hangdoctor", "--hangdoctor-dir=test_plain.py/runs"], {}, "a `--hangdoctor-dir` that can be written"),
        (["--hangdoctor-as=nccl"], {}, "add --hangdoctor"),
    ],
)
def test_mistake_is_a_usage_error(plain_project, options, variables, advice):
    session = run_pytest(plain_project, *options, **variables)

    assert session.code == pytest.ExitCode.USAGE_ERROR
    assert advice in session.output
    assert "Traceback" not in session.output


def test_pytest_that_a_test_starts_again_leaves_the_watching_to_the_first(plain_project):
    (plain_project / "test_again.py").write_text(
        "import subprocess, sys\n"
        "def test_again(): subprocess.run([sys.executable, '-m', 'pytest', '--hangdoctor', '-k', 'plain'], check=True)"
    )
    session = run_pytest(plain_project, "--hangdoctor", "test_again.py")

    assert session.failures == {"test_again": None}, session.output


def waiting_session(folder):
    """pytest, held in its one test until the file `go` appears, and its sidecar."""
    (folder / "test_wait.py").write_text(
        "import os, time\n"
        "def test_wait():\n"
        "    open('waiting', 'w').close()\n"
        "    while not os.path.exists('go'): time.sleep(0.05)\n"
    )
    process = start(folder, "--hangdoctor")
    jobs.until(Path(folder, "waiting").exists)
    (sidecar,) = psutil.Process(process.pid).children()
    return process, sidecar


def test_sidecar_does_not_outlive_a_killed_pytest(tmp_path):
    process, sidecar = waiting_session(tmp_path)
    process.kill()
    process.wait()

    assert jobs.until(lambda: not jobs.is_alive(sidecar.pid))
    assert not list((tmp_path / "state" / "hangdoctor").iterdir())


def test_run_fails_if_the_sidecar_dies(tmp_path):
    process, sidecar = waiting_session(tmp_path)
    sidecar.kill()
    (tmp_path / "go").touch()

    assert process.wait(jobs.DEADLINE_S) == 1
    assert "the process that watches the ranks has died" in (tmp_path / "output.txt").read_text()


def test_rehearsed_suite_has_gpus_from_its_conftest_on(tmp_path):
    line = install(tmp_path, "on_gpus")
    (tmp_path / "conftest.py").write_text("import torch\nHAS_GPUS = torch.cuda.is_available()\n")
    session = run_pytest(tmp_path, "--hangdoctor-rehearse", "--hangdoctor-confirm=0", CUDA_VISIBLE_DEVICES="")

    assert f"test_on_gpus.py:{line}" in session.failures.pop("test_hang"), session.output
    assert "rehearse cannot stand in for CUDA graphs" in session.failures.pop("test_graph"), session.output
    assert all("DeepEP" in session.failures.pop(f"test_gpu_only_package[{again}]") for again in (False, True))
    assert session.failures == {"test_spawned": None, "test_as_a_rank": None}, session.output
    assert "1 failed, 2 passed, 3 skipped" in session.output
    assert "gap: test_on_gpus.py::test_graph was not judged" in session.output
    (kept,) = (tmp_path / "state" / "hangdoctor").iterdir()
    assert hangdoctor.analyze(kept).coverage is not None
