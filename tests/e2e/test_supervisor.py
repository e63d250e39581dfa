"""Under hangdoctor a job behaves as it does bare, and is stopped only on proof or at the user's timeout."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hangdoctor.probe import spool
from hangdoctor.supervisor.signals import ignores
from tests.support import jobs

BOTH_RECEIVE = "dist.recv(torch.empty(1), 1 - rank)\n"
COUNTS_SIGNALS = """\
import os, signal, sys, time
got = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
open("ready", "w").close()
while not got:
    time.sleep(0.01)
time.sleep(1)  # long enough for a second delivery, or an escalation
open("got", "w").write(" ".join(got))
sys.exit(7)
"""


def python(code):
    return [sys.executable, "-c", code]


def test_a_healthy_run_adds_one_line_at_each_end_and_leaves_no_spool(tmp_path):
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, "dist.barrier()\nos.write(1, b'done')")))

    assert (result.code, result.out) == (0, "donedone")
    first, last = result.err.splitlines()
    assert str(result.run) in first and "clean" in last
    logs = {path.name for path in result.run.glob("logs/*")}
    assert not [path for path in Path(spool.root()).rglob("*.spool") if path.stem in logs]


@pytest.mark.parametrize("code, wanted", [("raise SystemExit(42)", 42), ("import os; os.kill(os.getpid(), 9)", 137)])
def test_the_exit_code_is_the_jobs(tmp_path, code, wanted):
    assert jobs.run(tmp_path, python(code)).code == wanted


def test_input_and_the_jobs_own_options_reach_it(tmp_path):
    command = [*python("import sys; print(input(), *sys.argv[1:])"), "--timeout", "x", "--help", "--", "y"]
    done = jobs.cli("run", "--dir", tmp_path, *command, input="typed\n")

    assert done.stdout == "typed --timeout x --help -- y\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to us", "to the group"])
def test_a_signal_reaches_the_job_exactly_once(tmp_path, name, send):
    process = jobs.start(tmp_path, "run", python(COUNTS_SIGNALS), "--grace", "0")
    jobs.until((tmp_path / "ready").exists)
    send(process.pid, getattr(signal, name))

    assert jobs.finish(tmp_path, process).code == 7
    assert (tmp_path / "got").read_text() == name


def start_in_background(folder, code):
    """With SIGINT ignored, as `&` in a shell script leaves it."""
    process = jobs.start(folder, "run", python(code), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    jobs.until((folder / "ready").exists)
    jobs.until(lambda: not ignores(process.pid, signal.SIGINT) and len(psutil.Process(process.pid).children()) >= 2)
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to us", "to the group"])
def test_a_background_job_that_handles_sigint_gets_it_once(tmp_path, send):
    process = start_in_background(tmp_path, COUNTS_SIGNALS)
    send(process.pid, signal.SIGINT)

    assert jobs.finish(tmp_path, process).code == 7
    assert (tmp_path / "got").read_text() == "SIGINT"


def test_a_background_job_goes_on_ignoring_sigint(tmp_path):
    waits = "import os, time\nopen('ready', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    process = start_in_background(tmp_path, waits + "time.sleep(3)")  # it must still be there to be looked at
    os.killpg(process.pid, signal.SIGINT)
    (tmp_path / "go").touch()

    assert jobs.finish(tmp_path, process).code == 0
    assert json.loads((tmp_path / "report.json").read_text())["job"]["ended"] == "exited"


def test_the_job_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    keyboard, terminal = pty.openpty()
    command = python("import sys; assert sys.stdin.isatty() and sys.stdout.isatty()\n" + COUNTS_SIGNALS)
    take_terminal = lambda: os.close(os.open(os.ttyname(0), os.O_RDWR))  # noqa: E731
    process = jobs.start(tmp_path, "run", command, stdin=terminal, stdout=terminal, preexec_fn=take_terminal)
    jobs.until((tmp_path / "ready").exists)
    os.write(keyboard, b"\x03")

    assert jobs.finish(tmp_path, process).code == 7
    assert (tmp_path / "got").read_text() == "SIGINT"


def test_as_pid_1_with_a_read_only_folder_and_no_home(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("no pid namespaces here")
    (tmp_path / "tmp").mkdir()
    (tmp_path / "work").mkdir()
    job = jobs.script(
        tmp_path,
        """
        import subprocess
        orphan = subprocess.check_output("sleep 0.1 >/dev/null & echo $!", shell=True, text=True).strip()
        while os.path.exists(f"/proc/{orphan}"):  # until PID 1 has reaped it
            time.sleep(0.05)
        dist.recv(torch.empty(1), 1 - rank)
        """,
    )
    env = {
        k: v for k, v in jobs.environment(TMPDIR=str(tmp_path / "tmp")).items() if k not in ("HOME", "XDG_STATE_HOME")
    }
    enter = ["sh", "-c", 'mount -t tmpfs -o ro none "$0" && cd "$0" && exec "$@"', str(tmp_path / "work")]
    command = [*container, *enter, *jobs.HANGDOCTOR, "run", "--confirm", "0", *jobs.ranks(2, job)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.DEADLINE_S)

    assert done.returncode == 86, done.stderr
    assert f"recording in {tmp_path / 'tmp'}" in done.stderr


def test_a_deadlock_under_torchrun_is_reported_and_ranks_that_ignore_sigterm_are_killed(tmp_path):
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nopen(f'pid{rank}', 'w').write(str(os.getpid()))\n"
    job = jobs.script(tmp_path, body + BOTH_RECEIVE)
    result = jobs.run(tmp_path, jobs.torchrun(2, job), "--grace", "1", "--on-hang", "sh -c 'cp \"$0\" told.json'")

    assert (result.code, result.report["job"]) == (86, {"ended": "deadlock", "exit_code": None})
    assert "deadlock (proven)" in result.err and BOTH_RECEIVE.strip() in result.err
    assert not any(jobs.is_alive(int((tmp_path / f"pid{rank}").read_text())) for rank in (0, 1))
    assert json.loads((tmp_path / "told.json").read_text())["findings"] == result.report["findings"]
    assert "stack of ranks 0-1" in (result.run / "report.txt").read_text()


def test_the_report_shows_the_source_as_it_was(tmp_path):
    job = jobs.script(tmp_path, BOTH_RECEIVE)
    result = jobs.check(tmp_path, jobs.ranks(2, job))
    job.write_text("edited = True\n" * 20)

    shown = jobs.cli("analyze", result.run).stdout
    assert BOTH_RECEIVE.strip() in shown and "edited" not in shown


def test_on_deadlock_wait_keeps_the_job_and_a_later_signal_keeps_the_finding(tmp_path):
    process = jobs.start(tmp_path, "run", jobs.ranks(2, jobs.script(tmp_path, BOTH_RECEIVE)), "--on-deadlock", "wait")
    jobs.until(lambda: "left running" in (tmp_path / "err.txt").read_text())
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGTERM)
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.report["job"]["ended"], result.first["kind"]) == (143, "signal", "wait-cycle")


def test_idle_threads_do_not_prevent_a_proof(tmp_path):
    body = """
        import queue, tqdm
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)
        pool.submit(int).result()
        threading.Thread(target=queue.Queue().get, daemon=True).start()
        for _ in tqdm.tqdm(range(2)):
            dist.recv(torch.empty(1), 1 - rank)
    """
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)), "--timeout", "60")

    assert result.code == 86, result.err


# In each of these the ranks wait in a cycle until the test creates the file `go`.
UNTIL_GO = "\ndef until_go():\n    while not os.path.exists('go'):\n        time.sleep(0.05)\n"
NOT_YET_DEADLOCKED = {
    "a slow checkpoint": """
        if rank == 0:
            until_go()
        dist.barrier()
    """,
    "a live thread": """
        if rank == 0:
            threading.Thread(target=lambda: (until_go(), dist.send(torch.ones(1), 1))).start()
        dist.recv(torch.empty(1), 1 - rank)
        if rank == 1:
            dist.send(torch.ones(1), 0)
    """,
    "a slow backward": """
        model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(2)))
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True)
        batch = torch.ones(1, 600, requires_grad=True)
        if rank == 0:
            batch.register_hook(lambda _: (until_go(), dist.send(torch.ones(1), 1))[0])
        else:
            dist.recv(torch.empty(1), 0)
        model(batch).sum().backward()
    """,
}


@pytest.mark.parametrize("name", NOT_YET_DEADLOCKED)
def test_short_of_proof_it_warns_and_leaves_the_job_running(tmp_path, name):
    job = jobs.script(tmp_path, UNTIL_GO.replace("\n", "\n        ") + NOT_YET_DEADLOCKED[name])
    process = jobs.start(tmp_path, "run", jobs.ranks(2, job), "--warn-after", "4", "--on-hang", "false")
    jobs.until(lambda: "(likely)" in (tmp_path / "err.txt").read_text() or process.poll() is not None)
    (tmp_path / "go").touch()
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
    assert "until_go" in result.err or "may yet break" in result.err


def test_a_timeout_that_the_job_means_to_catch_fires_first(tmp_path):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=8))
        try:
            dist.recv(torch.empty(1), 1 - rank, group=group)
        except RuntimeError:
            print("caught")
        dist.barrier()
    """
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)))

    assert (result.code, result.out.count("caught"), result.report["findings"]) == (0, 2, []), result.err
    assert "caught the error" in result.report["notes"][0]["message"]


def test_wrong_results_are_told_once_while_the_job_runs_on(tmp_path):
    body = """
        for _ in range(20):
            dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)
        until_go()
        dist.barrier()
    """
    process = jobs.start(
        tmp_path, "run", jobs.ranks(3, jobs.script(tmp_path, UNTIL_GO.replace("\n", "\n        ") + body))
    )
    jobs.until(lambda: "argument-mismatch" in (tmp_path / "err.txt").read_text())
    (tmp_path / "go").touch()
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.first["culprits"], result.err.count("argument-mismatch (proven)")) == (0, [2], 1)


def test_one_collective_times_out_though_another_group_goes_on(tmp_path):
    body = """
        side = dist.new_group()
        def heartbeat():
            while True:
                dist.barrier(side)
                time.sleep(0.1)
        threading.Thread(target=heartbeat, daemon=True).start()
        if rank == 1:
            time.sleep(1000)
        dist.all_reduce(torch.ones(1))
    """
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)), "--timeout", "4", "--grace", "1")

    assert (result.code, result.first["kind"], result.first["culprits"]) == (124, "rank-stuck", [1]), result.err


def test_a_gate_that_recorded_nothing_is_never_green_and_leaves_no_process(tmp_path):
    result = jobs.check(tmp_path, ["sh", "-c", "setsid sleep 1000 & echo $! >pid"])

    assert (result.code, result.report["gaps"][0]["message"]) == (3, "no rank was recorded")
    assert not jobs.is_alive(int((tmp_path / "pid").read_text()))


def test_the_startup_timeout_ends_a_job_that_never_starts(tmp_path):
    result = jobs.check(tmp_path, ["sleep", "1000"], "--startup-timeout", "1")

    assert (result.code, result.report["job"]["ended"]) == (3, "timeout")


def test_a_job_that_fails_for_its_own_reasons_fails_the_gate_with_no_finding(tmp_path):
    job = jobs.script(tmp_path, "dist.barrier()\ndist.destroy_process_group()\nraise KeyError('late')")
    result = jobs.check(tmp_path, jobs.ranks(2, job))

    assert (result.code, result.report["verdict"], result.report["findings"]) == (1, "inconclusive", [])


def test_without_a_writable_folder_run_goes_on_and_check_refuses(tmp_path):
    (tmp_path / "file").touch()
    ran, checked = (jobs.cli(verb, "--dir", tmp_path / "file" / "x", "sh", "-c", "exit 5") for verb in ("run", "check"))

    assert (ran.returncode, checked.returncode) == (5, 125)
    assert "unrecorded" in ran.stderr and "--dir" in checked.stderr


def test_a_listening_thread_in_a_job_that_moves_draws_no_warning(tmp_path):
    body = """
        listener = threading.Thread(target=dist.recv, args=(torch.empty(1), 1 - rank))
        listener.start()
        for _ in range(160):
            dist.barrier()
            time.sleep(0.05)
        dist.send(torch.ones(1), 1 - rank)
        listener.join()
    """
    result = jobs.run(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)), "--warn-after", "6")

    assert (result.code, len(result.err.splitlines())) == (0, 2), result.err
