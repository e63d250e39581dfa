"""Jobs that are done with communication and do not exit, and jobs that are only slow to."""

import os
import signal

from tests.support import jobs

REDUCER = """
import queue
pending = queue.Queue()
def reduce():
    while (tensor := pending.get()) is not None:
        dist.all_reduce(tensor)
threading.Thread(target=reduce, name="reducer").start()
pending.put(torch.ones(4))
if {stops}:
    pending.put(None)
"""
AFTER_THE_GROUP = """
import atexit, ctypes
dist.barrier()
dist.destroy_process_group()
def flush():
    threading.Event().wait()
if rank == 0:
    atexit.register(flush)
elif rank == 1:
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # these calls keep the GIL
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
else:
    time.sleep(1000)
"""
# Rank 0 joins only once the callback is in place, so that Gloo's own thread runs it.
CALLBACK = """
called = threading.Event()
while rank == 0 and not os.path.exists("chained"):
    time.sleep(0.1)
work = dist.all_reduce(torch.ones(4), async_op=True)
if rank == 1:
    work.get_future().then(lambda _: (called.set(), time.sleep(1000)))
    open("chained", "w").close()
    called.wait()
else:
    work.wait()
del work
dist.destroy_process_group()
"""
SLOW_UPLOAD = """
def upload():
    while not os.path.exists("go"):
        time.sleep(0.1)
dist.barrier()
threading.Thread(target=upload).start()
"""


def job(tmp_path, size, body):
    return jobs.ranks(size, jobs.script(tmp_path, body))


def warned(tmp_path, body):
    process = jobs.start(tmp_path, "run", job(tmp_path, 2, body), "--warn-after", "3", preexec_fn=jobs.hear_ctrl_c)
    jobs.until(lambda: "not exit" in (tmp_path / "err.txt").read_text())
    return process


def test_a_thread_that_keeps_one_rank_from_exiting_is_shown_also_after_ctrl_c(tmp_path):
    process = warned(tmp_path, REDUCER.format(stops="rank == 0"))
    os.killpg(process.pid, signal.SIGINT)
    result = jobs.finish(tmp_path, process)

    assert (result.first["kind"], result.first["certainty"], result.first["culprits"]) == ("rank-stuck", "likely", [1])
    assert "`reducer`" in result.first["message"] and "pending.get()" in result.lines()[0]


def test_a_thread_that_is_told_to_stop_is_no_fault(tmp_path):
    assert jobs.check(tmp_path, job(tmp_path, 2, REDUCER.format(stops=True))).report["verdict"] == "clean"


def test_hangs_after_the_last_group_are_shown_but_not_a_rank_that_may_be_working(tmp_path):
    # This limit ends a job that has no group left, but it must also let three ranks start on a busy machine.
    result = jobs.check(tmp_path, job(tmp_path, 3, AFTER_THE_GROUP), "--startup-timeout", "40")

    assert "`flush`" in result.first["message"] and result.first["culprits"] == []
    assert [call["ranks"] for call in result.first["calls"]] == [[0], [1]]


def test_a_destroy_that_does_not_return_is_shown_and_blames_nobody(tmp_path):
    result = jobs.check(tmp_path, job(tmp_path, 2, CALLBACK), "--timeout", "8")

    assert result.first["message"] == "rank 1 does not exit: `destroy_process_group` has not returned"
    assert result.first["culprits"] == [] and "destroy_process_group" in result.lines()[0]


def test_a_slow_exit_is_left_to_finish(tmp_path):
    process = warned(tmp_path, SLOW_UPLOAD)
    (tmp_path / "go").touch()
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.report["verdict"]) == (0, "clean")
