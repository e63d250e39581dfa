"""The rows that measure the analysis of what a large job left behind."""

import json
import pickle
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np

from benchmarks import generated
from benchmarks.common import spent, spread
from tests.support import jobs

Analysed = namedtuple("Analysed", "calls disk wall_s cpu_s peak")


def in_turns(folder, pairs, shapes):
    """Analyses a recording of each shape, in turns, so that the machine's drift hits them alike.

    A shape is the ranks, their calls and whose groups they make. Returns for each the calls, the megabytes on disk, and
    the runs' wall times, CPU times and peaks.
    """
    with tempfile.TemporaryDirectory(dir=folder) as own:
        written, results = [generated.write(own, *shape) for shape in shapes], [[] for _ in shapes]
        for (size, *_), (run, _), runs in list(zip(shapes, written, results, strict=True)) * pairs:
            output, *spending = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", str(run.path)], folder)
            assert json.loads(output)["findings"][0]["culprits"] == [generated.culprit(size)]
            runs.append(spending)
        return [
            Analysed(calls, sum(path.stat().st_size for path in run.logs.glob("*/*")) / 1e6, *np.array(runs).T)
            for (run, calls), runs in zip(written, results, strict=True)
        ]


def rate(result):
    per_s = spread(result.calls / result.wall_s, " thousand calls/s", 1e-3, 0)
    return f"{result.calls:,} calls: {spread(result.wall_s, ' s', digits=1)}, {per_s}, {result.peak.max():.0f} MB"


def analysis(folder, pairs):
    return rate(*in_turns(folder, pairs, [(1024, 2000)]))


def large(folder, pairs):
    return rate(*in_turns(folder, pairs, [(16384, 2000)]))


def groups(folder, pairs):
    own, every, _ = results = in_turns(folder, pairs, [(1024, 200, which) for which in generated.GROUPS])
    each = (f"{spread(result.wall_s, ' s')}, {result.disk:.0f} MB on disk" for result in results)
    return (
        "own groups {}; every group {}; in format 1 {}".format(*each)
        + f"; every / own {spread(every.wall_s / own.wall_s, 'x')}"
    )


def large_groups(folder, pairs):
    tenth, whole = in_turns(folder, pairs, [(1632, 2000, "every"), (16384, 2000, "every")])
    return f"{rate(whole)}; {spread(whole.cpu_s / tenth.cpu_s, 'x', digits=1)} the CPU time of 1,632 ranks"


def growth(folder, pairs):
    base, *more = in_turns(folder, pairs, [(128, 2000), (1280, 2000), (128, 20000)])
    ranks, calls = (spread(each.cpu_s / base.cpu_s, "x", digits=1) for each in more)
    return f"CPU for ten times the ranks {ranks}, for ten times the calls {calls}"


def status(folder, pairs, size=1024):
    """With no status saved by a supervisor, so that every log is read."""
    results = []
    for calls in (200, 2000):
        run, _ = generated.write(folder / str(calls), size, calls)
        outputs, wall_s, _, _ = zip(
            *(spent([*jobs.HANGDOCTOR, "status", str(run.path), "--json"], folder) for _ in range(pairs)), strict=True
        )
        assert all(json.loads(output)["ranks"]["seen"] == size for output in outputs)
        results.append(f"{calls:,} calls each: {spread(wall_s, ' s')}")
    return f"{size:,} ranks; {'; '.join(results)}"


def write_dumps(folder, size):
    """The last rank never enters the last of 2,000 all-reduces. As in torch's dumps, only the frames are shared."""
    frames = [{"name": f"level{n}", "filename": "/job/main.py", "line": n} for n in range(12)]
    common = {"pg_id": 0, "process_group": ("0", "default_pg"), "p2p_seq_id": 0, "is_p2p": False,
              "profiling_name": "nccl:all_reduce", "timeout_ms": 600000, "thread_id": "1", "thread_name": "python",
              "time_discovered_started_ns": None}  # fmt: skip
    entries = [
        {**common, "record_id": n, "collective_seq_id": n + 1, "op_id": n + 1, "time_created_ns": 10**18 + n,
         "frames": list(frames), "input_dtypes": ["Float"], "output_dtypes": ["Float"],
         "input_sizes": [[4, 1024 + n % 16]], "output_sizes": [[4, 1024 + n % 16]], "retired": n < 1999,
         "state": "completed" if n < 1999 else "scheduled",
         "time_discovered_completed_ns": 10**18 + n if n < 1999 else None}
        for n in range(2000)
    ]  # fmt: skip
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    folder.mkdir()
    for rank in range(size):
        own = entries[: 2000 - (rank == size - 1)]
        counts = {"last_enqueued_collective": len(own), "last_started_collective": -1}
        status = {"0": {**counts, "last_completed_collective": 1999}}
        dump = {"version": "2.10", "pg_config": config, "pg_status": status, "entries": own}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump, 2))


def dumps(folder, pairs, size=1024):
    write_dumps(folder / "dumps", size)
    ours = [*jobs.HANGDOCTOR, "analyze", "--json", "-", "dumps"]
    runs = [spent(ours, folder) for _ in range(pairs // 2)]
    peer = [str(Path(sys.executable).with_name("torchfrtrace")), "dumps", "--prefix", "rank_"]
    _, peer_wall_s, _, peer_peak = spent(peer, folder)
    runs += [spent(ours, folder) for _ in range(pairs - len(runs))]
    outputs, wall_s, cpu_s, peak = zip(*runs, strict=True)
    assert all(json.loads(output)["findings"][0]["culprits"] == [size - 1] for output in outputs)
    times = spread([peer_wall_s / each for each in wall_s], "x as fast", digits=1)
    own = f"ours {spread(wall_s, ' s', digits=1)}, CPU {spread(cpu_s, ' s', digits=1)}, {max(peak):.0f} MB"
    return f"{own}; torchfrtrace {peer_wall_s:.0f} s, {peer_peak:.0f} MB: {times}"
