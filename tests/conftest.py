import pytest

from tests import programs
from tests.gpusim import build
from tests.support import jobs
from tests.support.simulated import Gpusim


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpusim" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpusim)


@pytest.fixture(scope="session")
def gpusim():
    if reason := build.lacking():
        programs.missing("gpusim", f"gpusim cannot be built: {reason}")
    return Gpusim(build.variables())


@pytest.fixture(autouse=True)
def leave_nothing_running():
    yield
    while jobs.running:
        jobs.end(jobs.running.pop())
