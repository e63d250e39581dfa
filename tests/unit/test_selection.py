"""The suite's own rules for which tests run, on which `.ci/nccl` relies."""

import subprocess
import sys

import pytest

from tests.support import jobs
from tests.support.simulated import TORCH


def outcome(folder, source, required):
    (folder / "test_it.py").write_text(f"import pytest\n{source}")
    settings = ["-c", jobs.ROOT / "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", *settings, "-m", "gpusim", folder]
    env = jobs.environment(REQUIRE_PROGRAMS=required, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    done = subprocess.run(command, cwd=jobs.ROOT, env=env, capture_output=True, text=True, timeout=jobs.DEADLINE_S)
    return done.returncode, done.stdout.splitlines()[-1].split(" in ")[0]


@pytest.mark.parametrize(("required", "wanted"), [("", (0, "2 skipped")), ("gpusim", (1, "1 failed, 1 error"))])
def test_a_skip_fails_where_gpusim_is_required(tmp_path, required, wanted):
    source = """
pytestmark = pytest.mark.gpusim
def test_inside(): pytest.skip("no")
@pytest.mark.skipif(True, reason="no")
def test_marked(): pass
"""
    assert outcome(tmp_path, source, required) == wanted


def test_tests_for_other_releases_are_left_out(tmp_path):
    source = f"""
pytestmark = pytest.mark.gpusim
@pytest.mark.torch(since={TORCH}, before=(99, 0))
def test_this(): pass
@pytest.mark.torch(before={TORCH})
def test_older(): assert False
@pytest.mark.torch(since=(99, 0))
def test_newer(): assert False
"""
    assert outcome(tmp_path, source, "gpusim") == (0, "1 passed, 2 deselected")
