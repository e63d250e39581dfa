"""NVIDIA's own binding against gpusim's NVML: first the monitor alone, then under jobs with a dead GPU."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

import hangdoctor
from hangdoctor.supervisor.health import monitor
from tests.support import jobs, nodes
from tests.support.ports import set_port

UUIDS = [f"67707573-696d-2073-7461-6e642d696e{gpu:02x}" for gpu in range(4)]
LOST, RESET_REQUIRED, UNKNOWN_ERROR = 15, 16, 999
POWER_CAP, HARDWARE_SLOWDOWN, HEAT = 0x4, 0x8, 0x40
# Rank 1's GPU is the host's third, and dies once NVML has been asked for its Xids.
JOB = """
faults = os.environ["GPUSIM_HEALTH"]
for step in range(10):
    x = torch.ones(8, device=device)
    if rank == 1 and step == 3:
        while not all(os.path.exists(f"{{faults}}/{{gpu}}.heard") for gpu in (2, 3)):
            time.sleep(0.05)
        for name, number in {faults}.items():
            with open(f"{{faults}}/{{name}}", "a") as file:
                print(number, file=file)
        torch.cuda._sleep(10**18)
    dist.all_reduce(x)
    x.sum().item()
"""


def fault(folder, name, number=""):
    with open(folder / name, "a") as file:
        print(number, file=file)


def read(health):
    return health.read(dict.fromkeys(("a", "b", "late"), os.getpid()), thorough=True)


@pytest.fixture
def health(gpusim, tmp_path, monkeypatch):
    """A monitor of two ranks, whose first GPU has old errors."""
    monkeypatch.setenv("LD_LIBRARY_PATH", gpusim.variables["LD_LIBRARY_PATH"])
    monkeypatch.setenv("GPUSIM_HEALTH", str(tmp_path))
    monkeypatch.setattr(monitor, "SLACK_S", jobs.DEADLINE_S)
    monkeypatch.setattr(monitor, "PATIENCE_S", jobs.DEADLINE_S)
    fault(tmp_path, "0.ecc", 7)
    fault(tmp_path, "0.xid", 48)
    for number in (0, 1):
        set_port(tmp_path / "ports", f"mlx5_{number}", "4: ACTIVE", device=f"uverbs{number}")
    with contextlib.closing(monitor.HealthMonitor(tmp_path / "ports")) as watching:
        watching.watch({"a": UUIDS[:1], "b": UUIDS[1:2]})
        jobs.until(lambda: all((tmp_path / f"{gpu}.heard").exists() for gpu in (0, 1)))
        read(watching)
        yield watching


def gpu(health, process):
    (reading,) = read(health)[process]["gpus"]
    return reading


def test_only_what_has_changed_is_read_as_an_error(health, tmp_path):
    fault(tmp_path, "0.throttle", POWER_CAP)
    healthy = {"failure": None, "xids": [], "ecc_errors": 0, "slowdown": None, "use_percent": 100, "silent_s": 0}
    assert gpu(health, "a") == {"uuid": UUIDS[0], "bus": "0000:00:00.0", **healthy}

    for name, number in (("0.ecc", 9), ("0.throttle", HARDWARE_SLOWDOWN | HEAT), ("0.use", 0), ("0.xid", 95)):
        fault(tmp_path, name, number)
    assert [code for code, _ in jobs.until(lambda: gpu(health, "a")["xids"])] == [95]
    assert gpu(health, "a").items() >= {"ecc_errors": 2, "slowdown": "heat", "use_percent": 0}.items()
    assert gpu(health, "b").items() >= healthy.items()


def test_a_lost_link_is_read_with_whether_the_rank_holds_its_adapter_open(health, tmp_path):
    with open(tmp_path / "uverbs1", "w"):
        (tmp_path / "uverbs1").unlink()
        shutil.rmtree(tmp_path / "ports")
        ports = jobs.until(lambda: len(found := read(health)["b"]["ports"]) == 2 and found)

    assert [(port["adapter"], port["opened"]) for port in ports] == [("mlx5_0", False), ("mlx5_1", True)]


def test_of_nvmls_errors_only_two_say_something_of_the_gpu(health, tmp_path):
    for error, failure in ((UNKNOWN_ERROR, None), (RESET_REQUIRED, "reset"), (LOST, "lost")):
        fault(tmp_path, "1.error", error)
        assert (gpu(health, "a")["failure"], gpu(health, "b")["failure"]) == (None, failure)

    health.watch({"late": UUIDS[2:3]})
    assert gpu(health, "late")["failure"] is None  # although the search for it says that a GPU is lost


def test_a_driver_that_hangs_gets_no_second_call_and_hides_no_xid(health, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "PATIENCE_S", 0.2)
    fault(tmp_path, "1.hang")
    fault(tmp_path, "1.xid", 119)
    jobs.until(lambda: (reading := gpu(health, "b"))["xids"] and reading["silent_s"] > 0.5)

    assert "use_percent" not in gpu(health, "b")
    jobs.until(lambda: psutil.Process(health.pid).num_threads() == 4)  # the main one, two for Xids, and that call
    (tmp_path / "1.hang").unlink()
    jobs.until(lambda: gpu(health, "b").get("use_percent"))


def test_a_child_that_does_not_answer_is_no_evidence_and_is_not_replaced(health, monkeypatch):
    child = psutil.Process(health.pid)
    child.suspend()
    jobs.until(lambda: child.status() == psutil.STATUS_STOPPED)
    with monkeypatch.context() as patched:
        patched.setattr(monitor, "PATIENCE_S", 0)
        patched.setattr(monitor, "SLACK_S", 0)
        assert read(health) == {}
    assert read(health) == {}

    child.resume()
    jobs.until(lambda: read(health))
    assert health.pid == child.pid


def test_the_child_dies_with_a_supervisor_that_is_killed(gpusim, tmp_path):
    program = f"""
from hangdoctor.supervisor.health.monitor import HealthMonitor
health = HealthMonitor()
health.watch({{"a": {UUIDS[:1]}}})
print(health.pid, flush=True)
input()
"""
    env, pipe = gpusim.environment(GPUSIM_HEALTH=str(tmp_path)), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], env=env, stdin=pipe, stdout=pipe) as supervisor:
        pid = int(supervisor.stdout.readline())
        jobs.until((tmp_path / "0.heard").exists)
        assert [os.readlink(f"/proc/{pid}/fd/{stream}") for stream in (1, 2)] == [os.devnull] * 2
        supervisor.kill()
    jobs.until(lambda: not jobs.is_alive(pid))


def test_a_gpu_off_the_bus_is_named_across_nodes_and_in_their_digests(gpusim, tmp_path):
    script, port = gpusim.script(tmp_path, JOB.format(faults={"2.xid": 79, "2.error": LOST})), nodes.free_port()
    consoles, digests = [tmp_path / f"node{rank}" / "err.txt" for rank in (0, 1)], tmp_path / "digests.txt"
    for rank, number in enumerate((3, 2)):
        consoles[rank].parent.mkdir()
        env = {"GPUSIM_HEALTH": str(tmp_path), "CUDA_VISIBLE_DEVICES": str(number), "LOCAL_RANK": "0"}
        options = ("--dir", str(tmp_path / "runs"), "--warn-after", "2")
        gpusim.start(consoles[rank].parent, "run", nodes.by_hand(rank, port, script), *options, env=env)

    def named_by_digests():
        lines = [line for console in consoles for line in console.read_text().splitlines()]
        digests.write_text("\n".join(line for line in lines if "hangdoctor-digest" in line))
        with contextlib.suppress(hangdoctor.HangdoctorError):  # until a digest has been printed
            return [finding for finding in hangdoctor.analyze(digests).findings if "Xid 79" in finding.message]

    jobs.until(lambda: "Xid 79" in consoles[0].read_text())
    (found,) = jobs.until(named_by_digests)

    assert (found.kind.value, found.culprits) == ("transport", (1,))
    assert found.message.startswith("GPU 0000:02:00.0") and found.message in consoles[0].read_text()


def test_old_errors_other_jobs_gpus_and_a_hanging_driver_blame_nobody_and_hold_up_no_exit(gpusim, tmp_path):
    fault(tmp_path, "3.ecc", 7)
    fault(tmp_path, "3.xid", 48)
    script = gpusim.script(tmp_path, JOB.format(faults={"1.xid": 79, "3.xid": 63, "2.hang": ""}))
    env = {"GPUSIM_HEALTH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3,2"}
    result = gpusim.run(tmp_path, jobs.ranks(2, script), "--timeout", "5", "--grace", "1h", env=env)

    assert (result.code, result.first["kind"], result.first["culprits"]) == (124, "transport", []), result.err
    assert "perhaps unrelated: NVIDIA's driver on" in result.err and "Xid" not in result.err
