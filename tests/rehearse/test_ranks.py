"""`rehearse --ranks`: forked ranks that behave as torchrun's do."""

import json
import os
import signal
import sys

import pytest

from hangdoctor.errors import HangdoctorError
from hangdoctor.supervisor import forked_ranks
from tests.support import jobs

DESCRIBES_ITSELF = """
    import atexit, json, random
    import numpy
    import neighbour

    seen = {
        "env": dict(os.environ),
        "name": __name__,
        "argv": sys.argv,
        "path": sys.path[0],
        "gpus": torch.cuda.device_count(),
        "draws": [torch.rand(2).tolist(), numpy.random.rand(), random.random()],
    }
    never_closed = open(f"rank{rank}.json", "w")
    atexit.register(lambda: json.dump(seen, never_closed))
    dist.barrier()
    dist.destroy_process_group()
"""


def rehearse(folder, command, ranks, **more):
    return jobs.finish(folder, jobs.start(folder, "rehearse", command, "--ranks", str(ranks), **more))


def test_ranks_get_torchruns_variables_in_nodes_of_eight_and_seeds_of_their_own(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").touch()
    jobs.script(tmp_path / "code", DESCRIBES_ITSELF)
    result = rehearse(tmp_path, ["code/job.py", "--ranks", "a b"], 10, env=jobs.environment(CUDA_VISIBLE_DEVICES="0"))
    assert (result.code, result.report["ranks"]) == (0, {"seen": 10, "expected": 10}), result.err
    seen = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(10)]
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR")
    assert [seen[7]["env"][name] for name in names] == ["7", "7", "0", "8", "2", "10", "127.0.0.1"]
    assert [seen[9]["env"][name] for name in names] == ["9", "1", "1", "2", "2", "10", "127.0.0.1"]
    assert (seen[7]["gpus"], seen[9]["gpus"]) == (8, 2)
    assert (seen[3]["name"], seen[3]["argv"]) == ("__main__", ["code/job.py", "--ranks", "a b"])
    assert seen[3]["path"] == str(tmp_path / "code")
    assert [len({str(each["draws"][source]) for each in seen}) for source in range(3)] == [10, 10, 10]


def test_a_module_that_raises_on_one_rank_ends_the_others_and_shows_no_frame_of_the_launcher(tmp_path):
    body = """
        print("started as", __spec__.name, os.path.basename(sys.argv[0]), sys.argv[1:])
        dist.barrier()
        if rank == 1:
            raise ValueError("no such shard")
        time.sleep(600)
    """
    jobs.script(tmp_path, body)
    words = ["rehearse", "--dir", "runs", "--json", "-", "--ranks", "3", "-m", "job", "-x"]
    done = jobs.cli(*words, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "started as job job.py ['-x']" in done.stdout
    finding = json.loads(done.stdout[done.stdout.index("{") :])["findings"][0]
    assert (finding["kind"], finding["culprits"]) == ("rank-crashed", [1])
    assert "ValueError: no such shard" in done.stderr
    assert "launcher.py" not in done.stdout + done.stderr


def test_ctrl_c_reaches_each_rank_once_and_leaves_none(tmp_path):
    body = """
        try:
            dist.barrier()
            open(f"pid{rank}", "w").write(str(os.getpid()))
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(0.5)
            print(f"saved {rank}")
            raise
    """
    command = ["python", str(jobs.script(tmp_path, body))]
    process = jobs.start(tmp_path, "rehearse", command, "--ranks", "2", preexec_fn=jobs.hear_ctrl_c)
    pids = [tmp_path / f"pid{rank}" for rank in range(2)]
    jobs.until(lambda: all(each.exists() and each.read_text() for each in pids))
    os.killpg(process.pid, signal.SIGINT)
    result = jobs.finish(tmp_path, process)
    assert (result.code, result.report["findings"]) == (130, []), result.err
    assert "saved 0" in result.out and "saved 1" in result.out
    assert not any(jobs.is_alive(int(each.read_text())) for each in pids)


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["torchrun", "--nproc-per-node", "2", "job.py"], "`torchrun` is a launcher"),
        (["python", "-u", "-m", "torch.distributed.run", "job.py"], "`torch.distributed.run` is a launcher"),
        (["sh", "job.sh"], "no Python script"),
        (["python", "-c", "pass"], "no Python script"),
        (["missing.py"], "there is no script"),
        (["python", "-m"], "nothing to run"),
    ],
)
def test_what_is_no_python_program_is_refused_with_a_remedy(command, problem):
    with pytest.raises(HangdoctorError, match=problem) as raised:
        forked_ranks.parse(command, 2)
    assert raised.value.help


@pytest.mark.parametrize("command", [["train.py", "--epochs", "1"], ["-m", "train"]])
def test_a_script_with_neither_ranks_nor_a_launcher_is_told_of_both(tmp_path, command):
    result = jobs.finish(tmp_path, jobs.start(tmp_path, "rehearse", command))
    assert result.code == 2 and "give `--ranks N` or your launcher" in result.err, result.err


def test_the_python_on_the_path_runs_the_job_unless_it_lacks_torch(tmp_path, monkeypatch):
    python = tmp_path / "python"
    monkeypatch.setenv("PATH", str(tmp_path))
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    assert forked_ranks.parse(["-m", "job"], 2).python == (str(python),)
    assert forked_ranks.parse(["python", "-X", "dev", "-m", "job"], 2).python == (str(python), "-X", "dev")
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S "$@"\n')
    assert forked_ranks.parse(["-m", "job"], 2).python == (sys.executable,)
    with pytest.raises(HangdoctorError, match="with torch"):
        forked_ranks.parse(["python", "-m", "job"], 2)
