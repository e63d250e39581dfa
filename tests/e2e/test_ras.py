"""NCCL's RAS status is asked for only of a job that is being stopped. The listeners here are the tests' stand-ins."""

import os
import select
import signal
import socket

import pytest

from tests.support import jobs, nodes

# Every rank listens, as in NCCL. Each query is noted, with how many ranks were alive to give their part of the answer.
LISTENS = """
import glob, socket
def serve(server, folder):
    while True:
        with server.accept()[0] as client:
            alive = sum(os.path.exists(f"/proc/{name.rpartition('-')[2]}") for name in glob.glob(f"{folder}/pid-*"))
            print(alive, file=open(f"{folder}/queries", "a"), flush=True)
            client.sendall(b"you asked: " + client.recv(100))
server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1])), reuse_port=True)
threading.Thread(target=serve, args=(server, os.path.dirname(__file__)), daemon=True).start()
open(f"{os.path.dirname(__file__)}/pid-{os.getpid()}", "w").close()
dist.barrier()
time.sleep(1000) if rank else dist.barrier()
"""


@pytest.fixture
def port(monkeypatch):
    port = nodes.free_port()
    monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{port}")
    return port


@pytest.mark.usefixtures("port")
def test_of_a_job_that_is_stopped_one_node_asks_once_while_all_ranks_live(tmp_path):
    script, store = jobs.script(tmp_path, LISTENS), nodes.free_port()
    # The nodes share this machine, so each needs a port of its own.
    commands = [nodes.by_hand(rank, store, script) for rank in range(2)]
    commands[1].insert(1, f"NCCL_RAS_ADDR=127.0.0.1:{nodes.free_port()}")
    results = nodes.finished(tmp_path, "run", commands, "--warn-after", "2", "--timeout", "8", shared=False)

    assert [(each.code, each.first["kind"]) for each in results] == [(124, "rank-stuck")] * 2
    assert (tmp_path / "queries").read_text() == "2\n"
    assert [path.read_text() for path in results[0].run.glob("ras-*.txt")] == ["you asked: VERBOSE STATUS\n"]


@pytest.mark.usefixtures("port")
def test_a_job_that_lives_on_is_not_asked(tmp_path):
    process = jobs.start(tmp_path, "run", jobs.ranks(2, jobs.script(tmp_path, LISTENS)), "--warn-after", "1")
    jobs.until(lambda: "rank-stuck" in (tmp_path / "err.txt").read_text())
    jobs.cli("attach", "--seconds", "1", "--dir", tmp_path / "attached", next(tmp_path.glob("pid-*")).name[4:])
    os.killpg(process.pid, signal.SIGTERM)

    assert jobs.finish(tmp_path, process).first["kind"] == "rank-stuck"
    assert not (tmp_path / "queries").exists()


@pytest.mark.parametrize("shared", [False, True], ids=["ours", "shared"])
def test_a_port_is_asked_only_if_every_listener_is_the_jobs(tmp_path, port, shared):
    with socket.create_server(("127.0.0.1", port if shared else 0), reuse_port=True) as other_job:
        result = jobs.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, LISTENS)), "--timeout", "3")
        assert select.select([other_job], [], [], 0)[0] == []

    assert result.report["job"]["ended"] == "timeout"
    assert (tmp_path / "queries").exists() == any(result.run.glob("ras-*.txt")) == (not shared)
