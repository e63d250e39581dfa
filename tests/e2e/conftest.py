import pytest

from tests.support import jobs


@pytest.fixture(autouse=True)
def leave_nothing_running():
    yield
    while jobs.running:
        jobs.end(jobs.running.pop())
