"""`status`, stragglers and the all-clear, on real jobs."""

import json
import re
import socket
from contextlib import suppress
from datetime import datetime

import psutil
import pytest

from tests.support import jobs, nodes

PACED = jobs.ROOT / "tests" / "support" / "paced_job.py"
# The test moves it from one state to the next by making files.
STEERED = """
def hold_until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

hold_until("start")
dist.init_process_group("gloo")
rank, ending = dist.get_rank(), torch.zeros(1)
while not ending:
    if rank == 1 and os.path.exists("stall"):
        hold_until("resume")
    time.sleep(0.02)
    ending += os.path.exists("end")
    dist.all_reduce(ending)
"""


def status(folder, *options):
    shown = jobs.cli("status", "--dir", folder / "runs", *options)
    assert (shown.returncode, shown.stderr) == (0, "")
    return json.loads(shown.stdout) if "--json" in options else " ".join(shown.stdout.split())


def status_once(folder, condition):
    return jobs.until(lambda: condition(now := status(folder, "--json")) and now)


def started(folder, *options):
    supervisor = jobs.start(folder, "run", jobs.ranks(3, jobs.script(folder, STEERED, started=False)), *options)
    jobs.until(lambda: list(folder.glob("runs/*/supervisor.json")))
    return supervisor


def is_moving(now):
    return now["state"] == "progressing" and now["step_s"]


def test_status_follows_a_job_whose_slow_checkpoint_gets_one_warning_and_one_all_clear(tmp_path):
    hooks = [f"--on-{name}=cat >> {name}.jsonl" for name in ("hang", "resume")]
    supervisor = started(tmp_path, "--warn-after", "10", *hooks)
    assert status(tmp_path, "--json")["state"] == "starting"
    early = jobs.cli("analyze", tmp_path / "runs")
    assert early.returncode == 3 and "still starting" in early.stdout and "PYTHONPATH" not in early.stdout

    (tmp_path / "start").touch()
    assert status_once(tmp_path, is_moving)["ranks"] == {"seen": 3, "expected": 3}

    (tmp_path / "stall").touch()
    stalled = status_once(tmp_path, lambda now: now["state"] == "stalled" and now["outcome"])
    assert stalled["waits"] == [{"ranks": [0, 2], "on": [1], "hosts": [socket.gethostname()]}]
    assert stalled["idle_s"] >= 9 and not stalled["deadlocked"]
    assert socket.gethostname() not in status(tmp_path, "--redact").split()

    (tmp_path / "resume").touch()
    status_once(tmp_path, lambda now: is_moving(now) and (tmp_path / "resume.jsonl").exists())
    (tmp_path / "end").touch()
    result = jobs.finish(tmp_path, supervisor)

    assert (result.code, result.report["verdict"], result.report["findings"]) == (0, "clean", []), result.err
    assert "waited for: rank 1" in result.err and "at fault" not in result.err
    (warned,) = re.findall(r"ranks have been waiting for \d+ s, since (.*); the job is left running", result.err)
    assert re.findall(r"the job is moving again; it stood for .* from (.*), waiting for rank 1", result.err) == [warned]
    hang, resume = (json.loads((tmp_path / f"{name}.jsonl").read_text())["stall"] for name in ("hang", "resume"))
    assert (hang["resumed"], resume["resumed"], resume["began"]) == (False, True, hang["began"])
    assert resume["lasted_s"] >= hang["lasted_s"] and datetime.fromisoformat(hang["began"]).tzinfo
    assert status(tmp_path).startswith("ended: the job exited with code 0")


def test_status_knows_that_a_job_killed_with_its_supervisor_has_ended(tmp_path):
    (tmp_path / "start").touch()
    supervisor = started(tmp_path)
    status_once(tmp_path, is_moving)
    for process in [psutil.Process(supervisor.pid), *psutil.Process(supervisor.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    supervisor.wait()
    ended = status_once(tmp_path, lambda now: now["state"] == "ended")

    assert ended["job"] == {"ended": None, "exit_code": None}
    assert sorted(rank for place in ended["places"] for rank in place["ranks"]) == [0, 1, 2]


def test_a_stall_that_ends_in_a_crash_gets_no_all_clear(tmp_path):
    body = """
        dist.barrier()
        while rank == 1 and not os.path.exists("warned"):
            time.sleep(0.05)
        assert rank == 0
        dist.barrier()
    """
    options = "--warn-after", "1", "--on-hang", "touch warned", "--on-resume", "touch resumed"
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)), *options)

    assert result.first["kind"] == "rank-crashed" and "moving again" not in result.err
    assert not (tmp_path / "resumed").exists()


def test_a_slow_rank_is_named_alone_through_tensor_and_pipeline_groups_and_changes_no_verdict(tmp_path):
    command = jobs.ranks(4, PACED, "--slow=1", "--factor=3", "--steps=36")
    result = jobs.run(tmp_path, command)

    assert (result.code, result.report["verdict"]) == (0, "clean")
    assert [(each["ranks"], each["hosts"]) for each in result.report["stragglers"]] == [([1], [socket.gethostname()])]
    assert result.err.splitlines()[-1].startswith("hangdoctor: straggler: rank 1 on ")
    assert status(tmp_path, "--json")["stragglers"] == result.report["stragglers"]
    (result.run / "status.json").unlink()
    analyzed = json.loads(jobs.cli("analyze", "--json", "-", result.run).stdout)
    assert [each["ranks"] for each in analyzed["stragglers"]] == [[1]]


def test_a_pipelines_imbalance_warm_up_and_checkpoints_on_rank_0_name_nobody(tmp_path):
    result = jobs.run(tmp_path, jobs.ranks(4, PACED))

    assert (result.report["verdict"], result.report["stragglers"]) == ("clean", [])
    assert status(tmp_path, "--json")["step_s"] >= 0.2  # its steps were timed


def test_a_slow_rank_of_ddp_is_named_from_another_node_with_no_shared_folder(tmp_path):
    body = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
        for step in range(36):
            time.sleep(0.15 if rank else 0.02)
            model(torch.ones(2, 2)).sum().backward()
    """
    script, port = jobs.script(tmp_path, body), nodes.free_port()
    first, _ = nodes.finished(tmp_path, "run", [nodes.torchrun(n, port, script) for n in (0, 1)], shared=False)

    (straggler,) = first.report["stragglers"]
    assert (straggler["ranks"], [call["op"] for call in straggler["between"]]) == ([1], ["all_reduce", "broadcast"])


@pytest.mark.parametrize("path", ["nowhere", "."])
def test_status_without_a_run_says_what_to_pass(tmp_path, path):
    shown = jobs.cli("status", tmp_path / path)

    assert shown.returncode == 2 and "help: pass the folder" in shown.stderr
