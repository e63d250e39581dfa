"""The real probe on a backend whose host runs ahead, as NCCL's does."""

import shutil
import socket
from pathlib import Path

import psutil
import pytest

from hangdoctor.supervisor import ras
from tests.support import jobs

START = "import early_backend\nrank = early_backend.start()\nside = dist.new_group()\n"


def job(tmp_path, body):
    shutil.copy(Path(jobs.__file__).with_name("early_backend.py"), tmp_path)
    return jobs.ranks(3, jobs.script(tmp_path, START + body, started=False))


def test_a_live_hang_blames_the_oldest_incomplete_call(tmp_path):
    body = """
for step in range(30):
    dist.all_reduce(torch.ones(4))
    if step == 20 and rank == 1:
        dist.all_reduce(torch.ones(1), group=side)
    dist.broadcast(torch.ones(2), 0)
early_backend.synchronize()
dist.barrier()
early_backend.synchronize()
"""
    result = jobs.check(tmp_path, job(tmp_path, body), "--timeout", "6")

    assert (result.first["kind"], result.first["culprits"]) == ("missing-call", [1]), result.err
    assert result.lines()[0] == "dist.all_reduce(torch.ones(1), group=side)"
    assert (result.first["certainty"], result.report["job"]["ended"]) == ("likely", "timeout")
    assert len(list(result.run.glob("flight-recorder/*"))) >= 3


def test_a_host_that_only_enqueues_makes_no_progress(tmp_path):
    body = """
dist.all_reduce(torch.ones(4))
early_backend.synchronize()
while rank == 2:
    time.sleep(1000)
while True:
    dist.all_reduce(torch.ones(4))
    time.sleep(0.1)
"""
    result = jobs.check(tmp_path, job(tmp_path, body), "--timeout", "5")

    assert (result.first["kind"], result.first["culprits"]) == ("rank-stuck", [2]), result.err
    assert {call["index"] for call in result.first["calls"] if call["op"]} == {2}


def test_a_slow_healthy_job_is_not_stopped(tmp_path):
    body = """
while rank == 0 and not os.path.exists("go"):
    time.sleep(0.05)
for step in range(20):
    dist.all_reduce(torch.ones(4))
    dist.all_reduce(torch.ones(1), group=side)
early_backend.synchronize()
"""
    process = jobs.start(tmp_path, "run", job(tmp_path, body), "--warn-after", "5")
    jobs.until(lambda: "(likely)" in (tmp_path / "err.txt").read_text() or process.poll() is not None)
    (tmp_path / "go").touch()
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


def test_the_ras_status_of_the_jobs_own_server_is_saved(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = f"""
import socket
def serve(server):
    while True:
        with server.accept()[0] as client:
            client.sendall(b"you asked: " + client.recv(100))
if rank == 0:
    threading.Thread(target=serve, args=(socket.create_server(("127.0.0.1", {port})),), daemon=True).start()
    time.sleep(1000)
dist.all_reduce(torch.ones(4))
early_backend.synchronize()
"""
    env = jobs.environment(NCCL_RAS_ADDR=f"127.0.0.1:{port}")
    result = jobs.check(tmp_path, job(tmp_path, body), "--timeout", "4", env=env)

    assert [path.read_text() for path in result.run.glob("ras-*.txt")] == ["you asked: VERBOSE STATUS\n"]


def test_a_ras_port_that_is_not_the_jobs_is_left_alone(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert not ras.save(psutil.Process(), tmp_path)  # we listen, but not where our environment says
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
