"""A proven deadlock is reported at once, and the job is stopped only if it still stands `--confirm` later."""

import os
import signal

import pytest

from tests.support import jobs, nodes

BOTH_RECEIVE = "dist.recv(torch.empty(1), 1 - rank)\n"
# A proof takes the thread of a QueueListener for one that only logs. This one sends when `bell` rings, and ends.
DISSOLVES = f"""
import functools, logging.handlers, types
if rank == 0:
    bell = types.SimpleNamespace(get=functools.partial(os.read, os.open("../bell", os.O_RDWR)))
    sender = types.SimpleNamespace(handle=lambda _: sys.exit(dist.send(torch.ones(1), 1)))
    logging.handlers.QueueListener(bell, sender).start()
{BOTH_RECEIVE}
if rank == 1:
    dist.send(torch.ones(1), 0)
dist.barrier()
"""
UNTIL_GO = "while not os.path.exists('../go'):\n    time.sleep(0.05)\n"
REPORT, NOTICE, DISSOLVED = "deadlock (proven)", "if the deadlock still stands", "the deadlock has dissolved"


@pytest.fixture
def folder(tmp_path):
    os.mkfifo(tmp_path / "bell")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def await_line(folder, process, words, times=1):
    jobs.until(lambda: (folder / "err.txt").read_text().count(words) >= times or process.poll() is not None)
    assert process.poll() is None, (folder / "err.txt").read_text()


def ring(tmp_path):
    (tmp_path / "bell").write_text("x")


@pytest.mark.parametrize(("verb", "code"), [("run", 86), ("check", 1)])
def test_a_deadlock_that_stands_is_reported_once_and_then_stopped(folder, verb, code):
    command, hook = jobs.ranks(2, jobs.script(folder, BOTH_RECEIVE)), ["--on-hang", "echo >> told"] * (verb == "run")
    result = jobs.finish(folder, jobs.start(folder, verb, command, "--confirm", "2s", *hook))

    assert (result.code, result.report["job"]["ended"], result.first["certainty"]) == (code, "deadlock", "proven")
    assert result.err.count(REPORT) == 1
    assert result.err.index(REPORT) < result.err.index("the job will be stopped in 2 s")
    assert not hook or len((folder / "told").read_text().splitlines()) == 1


@pytest.mark.parametrize("verb", ["run", "check"])
def test_after_a_deadlock_has_dissolved_the_verdict_is_the_jobs_own(tmp_path, folder, verb):
    process = jobs.start(folder, verb, jobs.ranks(2, jobs.script(folder, DISSOLVES)), "--confirm", "1h")
    await_line(folder, process, NOTICE)
    ring(tmp_path)
    result = jobs.finish(folder, process)

    assert (result.code, result.report["verdict"], result.report["job"]["ended"]) == (0, "clean", "exited")
    assert result.err.count(DISSOLVED) == 1
    assert jobs.cli("analyze", result.run).returncode == 0


def test_a_later_deadlock_starts_afresh_and_ctrl_c_keeps_its_diagnosis(tmp_path, folder):
    job = jobs.script(folder, DISSOLVES + "dist.recv(torch.empty(2), 1 - rank)")
    process = jobs.start(folder, "run", jobs.ranks(2, job), "--confirm", "1h", "--on-hang", "echo >> told")
    await_line(folder, process, NOTICE)
    ring(tmp_path)
    await_line(folder, process, NOTICE, times=2)
    jobs.until(lambda: len((folder / "told").read_text().splitlines()) == 2)
    os.killpg(process.pid, signal.SIGINT)
    os.killpg(process.pid, signal.SIGTERM)  # as the launcher does next: a rank in a wait does not hear SIGINT
    result = jobs.finish(folder, process)

    assert (result.err.count(REPORT), result.err.count(DISSOLVED), result.report["job"]["ended"]) == (2, 1, "signal")
    assert (result.first["kind"], result.first["certainty"]) == ("wait-cycle", "proven")
    assert "dist.recv(torch.empty(2), 1 - rank)" in result.lines()


def test_a_timeout_that_comes_first_stops_it_as_a_deadlock(folder):
    result = jobs.run(folder, jobs.ranks(2, jobs.script(folder, BOTH_RECEIVE)), "--confirm", "1h", "--timeout", "8")

    assert (result.code, result.report["job"]["ended"], result.report["gaps"]) == (86, "deadlock", [])
    assert "3600 s" not in result.err


def two_nodes(folder, body):
    script, port = jobs.script(folder, body), nodes.free_port()
    return [nodes.by_hand(rank, port, script) for rank in range(2)]


def test_all_nodes_hear_of_the_delay_and_stop_together(tmp_path):
    results = nodes.finished(tmp_path, "run", two_nodes(tmp_path, BOTH_RECEIVE), "--confirm", "3", shared=False)

    assert [(each.code, each.err.count(REPORT), NOTICE in each.err) for each in results] == [
        (86, 1, True),
        (86, 0, True),
    ]


@pytest.mark.usefixtures("folder")
def test_all_nodes_hear_that_a_deadlock_has_dissolved(tmp_path):
    with nodes.started(tmp_path, "run", two_nodes(tmp_path, DISSOLVES + UNTIL_GO), "--confirm=1h", shared=True) as both:
        await_line(*both[1], NOTICE)
        ring(tmp_path)
        for node in both:
            await_line(*node, DISSOLVED)
        (tmp_path / "go").touch()
        results = [jobs.finish(*node) for node in both]

    assert [(each.code, each.report["verdict"]) for each in results] == [(0, "clean")] * 2
