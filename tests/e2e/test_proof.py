"""Each assumption of docs/deadlock-proof.md, against a program that tries to break it, and twins that stay proven."""

import os
import signal
import textwrap

import pytest

from tests.support import jobs

HELPERS = """
import contextlib, logging.handlers, multiprocessing, queue
def until_go():
    while not os.path.exists("go"):
        time.sleep(0.05)
def send(*_):
    dist.send(torch.ones(1), 1 - rank)
def receive(group=None):
    dist.recv(torch.empty(1), 1 - rank, group=group)
def listen():
    listener = threading.Thread(target=receive)
    listener.start()
    with open(f"pid{rank}", "w") as file:
        file.write(str(os.getpid()))
    return listener
def filled_by_a_child():
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=lambda: (until_go(), results.put("result"))).start()
    return results
"""


def job(folder, body):
    return jobs.script(folder, HELPERS + textwrap.dedent(body))


# The ranks wait for each other until the test creates the file `go`, and sends the signal if there is one.
# Ranks, signal, what the warning must say, body.
WAYS_OUT = {
    "a signal handler wakes the main thread": (
        2,
        signal.SIGUSR1,
        "its handler for SIGUSR1",
        """
        woken = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: woken.set())
        listener = listen()
        woken.wait()
        send()
        """,
    ),
    "a signal handler sends while the main thread is on its way out": (
        2,
        signal.SIGTERM,
        "its handler for SIGTERM",
        """
        threading.current_thread().name = "server"
        signal.signal(signal.SIGTERM, send)
        listen()
        """,
    ),
    "it serves until Ctrl-C": (
        2,
        signal.SIGINT,
        "Ctrl-C",
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        listener = listen()
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            send()
        """,
    ),
    "a callback of a call that a slow rank holds up": (
        3,
        None,
        "",
        """
        if rank == 2:
            until_go()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if rank == 0:
            future.add_done_callback(send)
            receive()
        elif rank == 1:
            receive()
            send()
        dist.barrier()
        """,
    ),
    "a callback of a future that stands for several calls": (
        3,
        None,
        "a callback on a future",
        """
        if rank == 2:
            until_go()
        futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2)]
        if rank == 0:
            torch.futures.collect_all(futures).then(send)
            receive()
        elif rank == 1:
            receive()
            send()
        dist.barrier()
        """,
    ),
    "an RPC agent": (
        3,
        None,
        "its RPC agent",
        """
        from torch.distributed import rpc
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        meeting = f"file://{os.getcwd()}/rpc"
        options = rpc.TensorPipeRpcBackendOptions(init_method=meeting, _transports=["uv"], _channels=["basic"])
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
        if rank == 2:
            until_go()
            rpc.rpc_sync("worker0", dist.send, (torch.ones(1), 1))
        else:
            receive()
        if rank == 1:
            send()
        rpc.shutdown()
        """,
    ),
    "the main thread waits for a slow log handler": (
        2,
        None,
        "still working off a queue",
        """
        import functools, subprocess, types
        records = queue.Queue()
        slow = functools.partial(subprocess.call, shell=True)
        logging.handlers.QueueListener(records, types.SimpleNamespace(handle=slow)).start()
        records.put("until [ -e go ]; do sleep 0.1; done")
        listener = listen()
        records.join()
        send()
        """,
    ),
    "a helper thread sends once a child process has filled its queue": (
        2,
        None,
        "",
        """
        results = filled_by_a_child()
        threading.Thread(target=lambda: send(results.get())).start()
        receive()
        """,
    ),
    "a helper thread wakes the main thread once a child process has filled its queue": (
        2,
        None,
        "",
        """
        results, woken = filled_by_a_child(), threading.Event()
        threading.Thread(target=lambda: (results.get(), woken.set()), daemon=True).start()
        listen()
        woken.wait()
        send()
        """,
    ),
    "a pool's thread, with no code of the job on it, waits for a child process's queue": (
        2,
        None,
        "",
        """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(filled_by_a_child().get).add_done_callback(send)
        receive()
        """,
    ),
    "a free member makes a collective fail, which is caught": (
        3,
        None,
        "",
        """
        side = dist.new_group()
        if rank == 0:
            with contextlib.suppress(RuntimeError):
                dist.barrier(side)
            send()
        elif rank == 1:
            receive()
        else:
            until_go()
            dist.destroy_process_group(side)
            del side
        dist.barrier()
        """,
    ),
}


@pytest.mark.parametrize("name", WAYS_OUT)
def test_a_wait_cycle_with_a_way_out_is_left_running(tmp_path, name):
    ranks, number, words, body = WAYS_OUT[name]
    warn_after = "5" if ranks == 2 else "14"  # a deadlock of only some ranks would be stopped after 10 s
    process = jobs.start(tmp_path, "run", jobs.ranks(ranks, job(tmp_path, body)), "--warn-after", warn_after)
    jobs.until(lambda: "(likely)" in (tmp_path / "err.txt").read_text() or process.poll() is not None)
    assert process.poll() is None, (tmp_path / "err.txt").read_text()
    (tmp_path / "go").touch()
    for path in tmp_path.glob("pid*") if number else ():
        os.kill(int(path.read_text()), number)
    result = jobs.finish(tmp_path, process)

    assert result.code == 0 and words in result.err and "deadlock (" not in result.err, result.err
    # No timeout explains the barrier that only one rank has made.
    assert [each["kind"] for each in result.report["findings"]] == ["missing-call"] * ("free member" in name)


LONELY_CALLS = {
    "on the call": "dist.barrier(side, timeout=limit)",
    "on the wait": "dist.irecv(torch.empty(1), 1, group=side).wait(limit)",
    "on the group": "side.set_timeout(limit); dist.barrier(side)",
    "on the group, and taken back": """
        dist.distributed_c10d._set_pg_timeout(limit, side)
        work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
        dist.distributed_c10d._set_pg_timeout(dist.default_pg_timeout, side)
        work.wait()
    """,
    "in a pool, whose future takes the error": """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(dist.barrier, side, timeout=limit).result()
    """,
    "on another call of the group": """
        options = dist.AllreduceOptions()
        options.timeout = limit
        work = side.allreduce([torch.ones(1)], options)
        receive(side)
    """,
}


@pytest.mark.parametrize("name", LONELY_CALLS)
def test_a_timeout_that_is_caught_is_never_called_a_deadlock(tmp_path, name):
    call = textwrap.indent(textwrap.dedent(LONELY_CALLS[name]).strip(), " " * 8)
    body = f"side, limit = dist.new_group(), timedelta(seconds=6)\nif rank == 0:\n    try:\n{call}\n"
    result = jobs.check(tmp_path, jobs.ranks(2, job(tmp_path, body + "    except RuntimeError: pass\ndist.barrier()")))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
    assert "deadlock" not in result.err and "caught the error" in result.report["notes"][0]["message"]


def test_nor_is_one_that_runs_a_callback(tmp_path):
    body = """
        side = dist.new_group()
        if rank == 0:
            dist.barrier(side, async_op=True, timeout=timedelta(seconds=6)).get_future().add_done_callback(send)
        receive()
        if rank == 1:
            send()
    """
    result = jobs.run(tmp_path, jobs.ranks(2, job(tmp_path, body)))

    assert (result.code, result.report["verdict"], "deadlock" in result.err) == (0, "clean", False), result.err


@pytest.mark.parametrize("barrier", ["barrier", "monitored_barrier"])
def test_a_timeout_that_nothing_catches_is_quoted_as_it_was_set(tmp_path, barrier):
    body = f"""
        try:
            dist.{barrier}(timeout=timedelta(seconds=400)) if rank == 0 else receive()
        except RuntimeError:
            print("giving up")
            raise
    """
    process = jobs.start(tmp_path, "run", jobs.ranks(2, job(tmp_path, body)))
    jobs.until(lambda: "may fire first" in (tmp_path / "err.txt").read_text() or process.poll() is not None)

    assert "deadlock (proven)" in (tmp_path / "err.txt").read_text()
    assert "own timeout of 400 s" in (tmp_path / "err.txt").read_text()


STILL_PROVEN = {
    "a SIGTERM handler, a DataLoader and a tracker's thread": """
        import tqdm
        signal.signal(signal.SIGTERM, lambda *_: None)
        for _ in tqdm.tqdm(torch.utils.data.DataLoader(range(9), num_workers=1)):
            receive()
    """,
    "a main thread that joins, with only the DataLoader's handler": """
        for _ in torch.utils.data.DataLoader(range(9), num_workers=1):
            listen().join()
    """,
    "a callback that has run, and one on a call that is itself stuck": """
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: 0).then(lambda _: 0).wait()
        if rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(send).then(send)
        receive()
    """,
    "a handler for errors, and no timeout": """
        with contextlib.suppress(RuntimeError):
            dist.barrier() if rank else receive()
    """,
}


@pytest.mark.parametrize("name", STILL_PROVEN)
def test_what_cannot_end_the_wait_does_not_prevent_a_proof(tmp_path, name):
    result = jobs.check(tmp_path, jobs.ranks(2, job(tmp_path, STILL_PROVEN[name])), "--timeout", "60")

    assert (result.report["job"]["ended"], result.first["certainty"]) == ("deadlock", "proven"), result.err


@pytest.mark.parametrize("fork", ["main()", "threading.Thread(target=main).start()"])
def test_ranks_that_come_from_a_raw_fork_are_proven(tmp_path, fork):
    body = f"""
        def main():
            rank = int(os.fork() == 0)
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            helper = threading.Thread(target=dist.recv, args=(torch.empty(1), 1 - rank))
            helper.start()
            helper.join()
        {fork}
    """
    result = jobs.check(tmp_path, [jobs.HANGDOCTOR[0], jobs.script(tmp_path, body, started=False)], "--timeout", "60")

    assert result.report["job"]["ended"] == "deadlock", result.err
