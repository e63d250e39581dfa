"""The probe sees every call, and changes nothing in the job."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from hangdoctor.probe import spool
from tests.support import jobs

TRAINING = jobs.ROOT / "fixtures" / "healthy" / "training.py"
STYLES = ["ddp", "ddp_hook", "fsdp2", "tensor_parallel", "compiled", "gpipe", "1f1b"]


def recorded_calls(run):
    return [json.loads(line) for line in jobs.cli("log", "--json", "-", run).stdout.splitlines()]


def weights(output):
    return sorted(line for line in output.splitlines() if line.startswith("weights"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    result = jobs.check(tmp_path_factory.mktemp("trained"), jobs.ranks(2, TRAINING, *STYLES))
    assert result.code == 0, result.err
    return result


def test_training_ends_with_bit_identical_weights(trained):
    bare = subprocess.run(jobs.ranks(2, TRAINING, *STYLES), env=jobs.environment(), capture_output=True, text=True)

    assert len(weights(bare.stdout)) == 2 * len(STYLES), bare.stderr
    assert weights(trained.out) == weights(bare.stdout)


def test_the_calls_of_ddp_fsdp2_and_compiled_code_are_recorded(trained):
    calls = [call for call in recorded_calls(trained.run) if call["rank"] == 0]

    def of(function):
        return [(c["op"], c["label"]) for c in calls if function in (frame["function"] for frame in c["stack"])]

    assert of("ddp").count(("all_reduce", "gradient bucket 0")) == 4
    assert of("fsdp2").count(("reduce_scatter", "gradients of `2`")) == 4
    assert ("all_gather", "all-gather of `0`") in of("fsdp2")
    assert of("compiled").count(("all_reduce", "gradient bucket 0")) == 4
    assert of("rescale").count(("all_reduce", None)) == 4


@pytest.mark.parametrize(
    "profile", [["2.13"], ["2.4", "--as-device-id"], ["2.6", "--as-device-id"], ["2.13", "--as-device-id"], ["2.15"]]
)
def test_healthy_training_is_clean_under_every_nccl_profile(trained, profile):
    done = jobs.cli("analyze", "--as", "nccl", "--as-torch", *profile, trained.run)

    assert done.returncode == 0, done.stdout


def test_a_call_is_recorded_with_its_arguments_and_no_values_or_secrets(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        import weakref
        group = dist.new_group([0, 1], timeout=timedelta(seconds=77))
        tensor = torch.full((2, 3), 1234.5, dtype=torch.float64)
        alive = weakref.ref(tensor)
        dist.reduce(tensor, 1, op=dist.ReduceOp.MAX, group=group, async_op=True).wait()
        del tensor
        dist.all_to_all_single(torch.empty(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
        try:
            dist.broadcast(torch.ones(1), group_src=7)
        except (RuntimeError, ValueError):
            pass
        (dist.send if rank else dist.recv)(torch.ones(5), 1 - rank, tag=9)
        dist.barrier(group)
        while alive() is not None:  # Gloo's worker lets go in its own time; the probe must never hold on
            time.sleep(0.01)
        assert threading.active_count() == 1
        """,
    )
    env = jobs.environment(HF_TOKEN="hunter2", NCCL_PLUGIN_SECRET="hunter2", NCCL_DEBUG="WARN")
    result = jobs.check(tmp_path, jobs.ranks(2, job), "--timeout", "30", env=env)

    assert result.code == 0, result.err
    reduce, exchange, *_, message, _ = [call for call in recorded_calls(result.run) if call["rank"] == 1]
    wanted = {"op": "reduce", "root": 1, "reduce_op": "max", "dtype": "float64", "inputs": [[2, 3]], "async": True}
    assert wanted.items() <= reduce.items()
    assert (reduce["group"]["name"], reduce["device"], reduce["thread"]) == ("1", "cpu", "MainThread")
    assert (exchange["input_splits"], exchange["output_splits"]) == ([1, 2], [2, 2])
    assert {"op": "send", "peer": 0, "tag": 9, "async": False, "state": "waited"}.items() <= message.items()
    logs = b"".join(path.read_bytes() for path in result.run.glob("logs/*/*"))
    assert b"hunter2" not in logs and b"1234.5" not in logs
    assert b'"NCCL_DEBUG":"WARN"' in logs and b'"timeout_s":77.0' in logs
    assert stat.S_IMODE(result.run.stat().st_mode) == 0o700


def test_worlds_side_by_side_and_one_after_another_stay_apart(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        import torch.multiprocessing as mp

        def work(index, folder):
            side, rank = divmod(index, 2)
            for turn in range(2):
                store = dist.PrefixStore(f"turn{turn}", dist.FileStore(f"{folder}/store{side}", -1))
                dist.init_process_group("gloo", store=store, rank=rank ^ turn, world_size=2)
                for _ in range(3):
                    dist.all_reduce(torch.ones(1 + side + 2 * turn))
                dist.destroy_process_group()

        mp.start_processes(work, (os.getcwd(),), nprocs=4, start_method="fork")
        """,
        started=False,
    )
    result = jobs.check(tmp_path, [sys.executable, str(job)])

    assert (result.code, result.report["ranks"]) == (0, {"seen": 2, "expected": 2}), result.err
    sizes = {(call["world"]["index"], call["inputs"][0][0]) for call in recorded_calls(result.run)}
    assert len(sizes) == len(dict(sizes)) == 4


def test_an_exception_in_a_spawned_rank_is_its_crash(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        import torch.multiprocessing as mp

        def work(rank, path):
            dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
            dist.barrier()
            dist.all_reduce(torch.ones(1) * (1 // (1 - rank)))

        if __name__ == "__main__":
            mp.spawn(work, (os.path.abspath("store"),), nprocs=2)
        """,
        started=False,
    )
    result = jobs.check(tmp_path, [sys.executable, str(job)])

    assert (result.first["kind"], result.first["culprits"]) == ("rank-crashed", [1])
    assert "ZeroDivisionError" in result.first["message"]


def test_python_subclasses_of_torchs_classes_still_work(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        import pickle

        class Done(dist.Work):
            def wait(self, timeout=None):
                return "waited"

        class Local(dist.ProcessGroup):
            def allreduce(self, tensors, options=None):
                return Done()

        class Counting(dist.HashStore):
            def get(self, key):
                return super().get(key) + b"!"

        assert Local(0, 1).allreduce([torch.ones(1)]).wait() == "waited"
        store = Counting()
        store.set("key", "value")
        assert store.get("key") == b"value!"
        assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
        assert dist.init_process_group.__name__ == "init_process_group"
        dist.barrier()
        """,
    )
    result = jobs.check(tmp_path, jobs.ranks(2, job))

    assert result.code == 0, result.err


def test_a_probe_that_is_pushed_aside_warns_once_and_leaves_a_gap(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        if rank == 1:
            for library in sys.modules["_hangdoctor_probe.dispatcher"]._libraries:
                library._destroy()
        for _ in range(5):
            dist.all_reduce(torch.ones(1))
        print("finished")
        """,
    )
    result = jobs.check(tmp_path, jobs.ranks(2, job))

    assert (result.code, result.report["findings"], result.out.count("finished")) == (3, [], 2), result.err
    assert result.err.count("the job runs on") == 1
    assert "rank 1" in result.report["gaps"][0]["message"]


def other_pythons():
    found = sorted(Path(sys.base_prefix).parent.glob("*/bin/python"))  # as pyenv lays them out
    return [sys.executable, *map(str, found)]


def test_the_jobs_own_sitecustomize_still_runs_in_any_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'\n")
    show = "import sitecustomize, sys; print(sitecustomize.MARK, [p for p in sys.path if 'probe' in p[-6:]] == [])"
    command = ["sh", "-c", 'for python; do "$python" -c "$0"; done', show, *other_pythons()]
    result = jobs.run(tmp_path, command, env=jobs.environment(PYTHONPATH=str(tmp_path)))

    assert [line.count("own") + line.count("True") for line in result.out.splitlines()] == [2] * len(other_pythons())
    assert len(result.err.splitlines()) == 2


def test_ranks_with_no_supervisor_copy_their_own_logs_even_through_sigkill(tmp_path):
    job = jobs.script(
        tmp_path,
        """
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        """,
    )
    exports = jobs.cli("env", "--dir", tmp_path / "runs").stdout
    subprocess.run(["sh", "-c", f'{exports}exec "$@"', "sh", *jobs.ranks(2, job)], env=jobs.environment(), stderr=-3)
    report = json.loads(jobs.cli("analyze", "--json", "-", tmp_path / "runs").stdout)

    assert sum(call["rank"] == 1 for call in recorded_calls(tmp_path / "runs")) == 50
    assert (report["findings"][0]["kind"], report["findings"][0]["culprits"]) == ("rank-crashed", [1])
    logs = {path.name for path in (tmp_path / "runs").glob("*/logs/*")}
    assert len(logs) == 2 and not any(name.removesuffix(".spool") in logs for name in os.listdir(spool.root()))
