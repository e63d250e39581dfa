"""A job cannot tell that it is recorded."""

import os
import subprocess
import sys

import pytest

from tests.support import invisible, jobs


def test_bare_and_recorded_a_job_sees_the_same(tmp_path):
    bare, recorded = invisible.bare_and_recorded(tmp_path, sys.executable)

    assert recorded == bare
    replaced = {name.split()[0].rpartition(":")[2] for name in recorded if name.endswith(" binds")}
    assert {"exit", "_exit", "Store.get", "Work.wait", "init_process_group", "Condition.notify"} <= replaced
    assert not [name for name in replaced if name.startswith(("Event.", "Queue.", "Semaphore."))]
    assert any("all_reduce" in str(graph) for graph in recorded["graphs"])


GEVENT = """
import subprocess
dist.barrier()
time.sleep(0.5)  # a green thread of the probe's would run now
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
child = subprocess.Popen(["sleep", "1000"])
child.terminate()
assert child.wait(60) == -signal.SIGTERM
dist.recv(torch.empty(1), 1 - rank)
"""


@pytest.mark.parametrize("patched", ["before torch is imported", "after"])
def test_under_gevent_signals_stay_unblocked_and_a_deadlock_is_proven(tmp_path, patched):
    job = jobs.script(tmp_path, GEVENT)
    job.write_text("from gevent import monkey; monkey.patch_all()\n" + job.read_text())
    result = jobs.check(tmp_path, (jobs.ranks if patched == "after" else jobs.torchrun)(2, job), "--timeout", "60")

    assert (result.first["kind"], result.report["job"]["ended"]) == ("wait-cycle", "deadlock"), result.err


@pytest.mark.parametrize("verb", ["run", "check"])
def test_with_standard_error_closed_the_jobs_output_is_its_own(tmp_path, verb):
    body = """
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        print(sys.stderr, "spool" in os.path.realpath("/proc/self/fd/2"))
    """
    command = [sys.executable, jobs.script(tmp_path, body, started=False)]
    result = jobs.finish(tmp_path, jobs.start(tmp_path, verb, command, preexec_fn=lambda: os.close(2)))

    assert (result.code, result.out, result.report["verdict"]) == (0, "None False\n", "clean")


@pytest.mark.slow
def test_inductor_gives_the_same_result(tmp_path):
    body = """
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
        @torch.compile(fullgraph=True)
        def mean(value):
            value = value.sin()
            dist.all_reduce(value)
            return value / size
        torch.nn.init.constant_(model.module.weight, 0.5), torch.nn.init.zeros_(model.module.bias)
        model(torch.full((4,), 1.0 + rank)).relu().sum().backward()
        if (total := mean(model.module.weight.grad).sum().item()) and rank == 0:
            print(total.hex())
    """
    command = jobs.ranks(2, jobs.script(tmp_path, body))
    result = jobs.check(tmp_path, command, env=jobs.environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "recorded")))
    env = jobs.environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "bare"))

    assert result.code == 0, result.err
    assert result.out.startswith("0x") and result.out == subprocess.check_output(command, env=env, text=True)
    assert list((tmp_path / "recorded").rglob("*.so"))
