"""Which processes belong together, and which ends are nobody's fault."""

import sys

import pytest

from tests.support import jobs, nodes

PYTHON_STORE = """
class Shared(dist.Store):
    def __init__(self, team):
        super().__init__()
        self.files = dist.FileStore(f"store{team}", -1)
    def set(self, key, value): self.files.set(key, value)
    def get(self, key): return self.files.get(key)
    def add(self, key, amount): return self.files.add(key, amount)
    def wait(self, keys, *timeout): self.files.wait(keys, *timeout)
    def check(self, keys): return self.files.check(keys)

def arrived():
    import glob
    return sum(b'"opening"' in open(head, "rb").read() for head in glob.glob("runs/*/logs/*/head"))

index = int(os.environ["RANK"])
team, rank = divmod(index, 2)
while arrived() < [0, 3, 2, 1][index]:  # the first two to come are of different teams
    time.sleep(0.05)
store = Shared(team)
"""
MEET = 'dist.init_process_group("gloo", store=store, rank=rank, world_size=2)\n'


def check(tmp_path, ranks, body):
    return jobs.check(tmp_path, jobs.ranks(ranks, jobs.script(tmp_path, body, started=False)), "--timeout", "60")


def test_two_stores_of_one_python_class_are_two_worlds(tmp_path):
    result = check(tmp_path, 4, PYTHON_STORE + MEET + "dist.all_reduce(torch.ones(1 + team))\ndist.barrier()")

    assert (result.code, result.report["ranks"]) == (0, {"seen": 2, "expected": 2}), result.err


def test_a_deadlock_in_one_of_them_is_found(tmp_path):
    result = check(tmp_path, 4, PYTHON_STORE + MEET + "if team:\n    dist.recv(torch.ones(1), 1 - rank)")

    assert ([each["kind"] for each in result.report["findings"]], result.report["gaps"]) == (["wait-cycle"], [])


def test_where_nothing_tells_them_apart_nothing_is_concluded(tmp_path):
    profiled = "sys.setprofile(lambda *_: None)\n"  # the probe leaves a job's own profiler in place
    result = check(tmp_path, 4, PYTHON_STORE + profiled + MEET + "dist.all_reduce(torch.ones(1 + team))")

    assert (result.code, result.report["findings"], result.report["job"]["exit_code"]) == (3, [], 0), result.err
    assert ["not known which processes belong together" in gap["message"] for gap in result.report["gaps"]] == [True]


RETRIED = """
import contextlib
rank = int(os.environ["RANK"])
def attempt(name, seconds):
    store = dist.FileStore(name, -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=seconds))
def after(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""
TRIES = {
    "one rank's first try fails beside the other's second": """
if rank == 1:
    after("failed")
with contextlib.suppress(RuntimeError):
    attempt("store", 1)
    raise SystemExit("the first try was to fail")
open("failed", "w").close()
attempt("store", 1800)
""",
    "the second try is at another store": """
with contextlib.suppress(RuntimeError):
    attempt(f"wrong{rank}", 1)
attempt("store", 1800)
""",
}


@pytest.mark.parametrize("name", TRIES)
def test_a_retried_start_is_one_world(tmp_path, name):
    result = check(tmp_path, 2, RETRIED + TRIES[name] + "dist.all_reduce(torch.ones(1))\ndist.barrier()")

    assert (result.code, result.report["ranks"]) == (0, {"seen": 2, "expected": 2}), result.err


def test_a_fault_after_a_retried_start_is_found(tmp_path):
    result = check(tmp_path, 2, RETRIED + list(TRIES.values())[1] + "dist.recv(torch.ones(1), 1 - rank)")

    assert (result.first["kind"], result.first["world"], result.report["gaps"]) == (
        "wait-cycle",
        {"attempt": 0, "index": 0},
        [],
    )


EXEC = """
import glob
def heads():
    return [open(head, "rb").read() for head in glob.glob("runs/*/logs/*/head")]
def become_another_program():
    while len(heads()) < 2:
        time.sleep(0.05)
    os.execv("/bin/sh", ["sh", "-c", f"until grep -q ended runs/*/logs/*-{os.getpid()}-*/head; do sleep 0.1; done"])
dist.barrier()
"""


def test_a_rank_that_ends_by_exec_has_ended_well(tmp_path):
    result = jobs.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, EXEC + "become_another_program()")))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


def test_a_rank_that_leaves_its_peer_by_exec_is_named(tmp_path):
    body = f"""{EXEC}
if rank == 1:
    become_another_program()
try:
    dist.barrier()
finally:
    while not any(b'"ended"' in head for head in heads()):  # before the launcher ends the new program
        time.sleep(0.05)
"""
    result = jobs.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)))

    assert (result.first["kind"], result.first["culprits"]) == ("rank-exited", [1]), result.err
    assert "by `exec`" in result.first["message"]


@pytest.mark.parametrize("pause_s", [0, 8], ids=["at once", "during a stall"])
def test_ranks_that_torchrun_ends_in_order_to_rescale_are_not_blamed(tmp_path, pause_s):
    body = """
        if rank == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that rank 0 falls first, and this one trips over it
        dist.barrier()
        open("running", "w").close()
        if size == 2 and rank == 0:
            time.sleep(1000)
        dist.barrier()
    """
    script, port = jobs.script(tmp_path, body), nodes.free_port()
    agent = f"{sys.executable} -m torch.distributed.run --nnodes=1:2 --nproc-per-node=2 --rdzv-backend=c10d"
    agent += f" --rdzv-endpoint=127.0.0.1:{port} --local-addr=127.0.0.1 --rdzv-conf=last_call_timeout=1,is_host="
    second = f"until [ -e running ]; do sleep 0.1; done; sleep {pause_s}; {agent}0 {script}"
    env = jobs.environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")  # or torch itself gives the two agents two stores
    result = jobs.check(tmp_path, ["sh", "-c", f"({second}) & {agent}1 {script} && wait"], env=env)

    assert (result.code, result.report["ranks"]) == (0, {"seen": 4, "expected": 4}), result.err
    assert ["when nodes change" in note["message"] for note in result.report["notes"]] == [True]


def test_a_rank_that_multiprocessing_forked_shows_no_line_of_its_parent(tmp_path):
    body = """
        def work(rank):
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            dist.recv(torch.ones(1), 1 - rank)
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    result = jobs.check(tmp_path, [sys.executable, jobs.script(tmp_path, body, started=False)])

    assert "dist.recv(torch.ones(1), 1 - rank)" in result.lines()
    assert not any(line.startswith("torch.multiprocessing.start_processes") for line in result.lines())
