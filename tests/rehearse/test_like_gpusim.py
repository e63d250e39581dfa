"""The jobs of tests/nccl end in a rehearsal as they do on gpusim, where torch's real NCCL backend runs them."""

import pytest

from tests.support import jobs
from tests.support.nccl_jobs import DEADLOCKS, FAILURES, REPAIRED, WARM, receive_posted_ahead
from tests.support.simulated import STARTED

HEALTHY = jobs.ROOT / "tests" / "nccl" / "healthy"


def rehearse(folder, size, script, **variables):
    options = ("--ranks", str(size))
    return jobs.finish(
        folder, jobs.start(folder, "rehearse", [str(script)], *options, env=jobs.environment(**variables))
    )


def script(folder, body, options=""):
    return jobs.script(folder, STARTED.format(options=options) + WARM + body, started=False)


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_proven_and_stopped(tmp_path, name):
    size, body, kinds, culprits, line = DEADLOCKS[name]
    result = rehearse(tmp_path, size, script(tmp_path, body))

    assert (result.report["job"]["ended"], result.first["certainty"]) == ("deadlock", "proven"), result.err
    assert result.first["kind"] in kinds and culprits in (None, result.first["culprits"]), result.err
    assert line in result.lines()


def test_their_repaired_twins_are_clean(tmp_path):
    result = rehearse(tmp_path, 2, script(tmp_path, REPAIRED))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


@pytest.mark.torch(before=(2, 15))
@pytest.mark.parametrize("name", FAILURES)
def test_a_job_that_fails_instead_gets_its_cause(tmp_path, name):
    body, kind, culprits = FAILURES[name]
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.report["job"]["ended"], result.first["kind"]) == ("exited", kind), result.err
    assert result.first["culprits"] == culprits


@pytest.mark.parametrize("group, ended", [("None", "deadlock"), ("dist.new_group()", "exited")])
def test_a_receive_that_is_posted_ahead_holds_back_its_groups_collectives(tmp_path, group, ended):
    result = rehearse(tmp_path, 2, script(tmp_path, receive_posted_ahead(group), ", device_id=device"))

    assert (result.report["job"]["ended"], result.code) == (ended, ended == "deadlock"), result.err


@pytest.mark.parametrize("name", ["interleaved_1f1b", "blocking_wait", "gloo_and_nccl", "no_set_device"])
def test_a_healthy_job_is_clean(tmp_path, name):
    result = rehearse(tmp_path, 2, HEALTHY / f"{name}.py", BUSY_S="1", PAUSE_S="0")

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
