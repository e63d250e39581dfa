import pytest

from tests import programs
from tests.gpusim import build
from tests.support import jobs
from tests.support.simulated import TORCH, Gpusim


def suits_this_torch(item):
    spans = [mark.kwargs for mark in item.iter_markers("torch")]
    return all(span.get("since", TORCH) <= TORCH and TORCH < span.get("before", (float("inf"),)) for span in spans)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpusim" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpusim)
    config.hook.pytest_deselected(items=[item for item in items if not suits_this_torch(item)])
    items[:] = filter(suits_this_torch, items)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # outermost, so that it sees what `skipif` and `xfail` made of it
def pytest_runtest_makereport(item):
    """Where gpusim is required, none of its tests may skip, for whatever reason."""
    report = (yield).get_result()
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.get_closest_marker("gpusim") and programs.is_required("gpusim"):
        report.outcome, report.longrepr = "failed", f"a test on gpusim must not skip here. {report.longrepr[-1]}"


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
