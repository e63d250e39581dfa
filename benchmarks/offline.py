"""The rows that measure the analysis of what a large job left behind."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks import generated
from benchmarks.common import spent, spread
from tests.support import jobs


def analyzed(folder, size, calls, groups="own"):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        run, total = generated.write(own, size, calls, groups)
        output, wall_s, cpu_s, peak = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", str(run.path)], folder)
    assert json.loads(output)["findings"][0]["culprits"] == [generated.culprit(size)]
    return total, wall_s, cpu_s, peak


def analysis(folder, pairs, size=1024):
    total, wall_s, cpu_s, peak = analyzed(folder, size, 2000)
    took = f"{wall_s:.1f} s ({cpu_s:.1f} s CPU)"
    return f"{size:,} ranks, {total:,} calls: {took}, {total / wall_s:,.0f} calls/s, {peak:.0f} MB"


def large(folder, pairs):
    return analysis(folder, pairs, 16384)


def groups(folder, pairs):
    """Where every rank makes every group. The three take turns, so that the machine's drift hits them alike."""
    runs = {which: generated.write(folder / which, 1024, 200, which)[0] for which in generated.GROUPS}
    seconds = {which: [] for which in runs}
    for which in list(runs) * pairs:
        output, wall_s, _, _ = spent([*jobs.HANGDOCTOR, "analyze", "--json", "-", str(runs[which].path)], folder)
        assert json.loads(output)["findings"][0]["culprits"] == [generated.culprit(1024)]
        seconds[which].append(wall_s)
    disk = {which: sum(path.stat().st_size for path in run.logs.glob("*/*")) / 1e6 for which, run in runs.items()}
    times = spread([every / own for every, own in zip(seconds["every"], seconds["own"], strict=True)], "x")
    return (
        "; ".join(f"{which} {spread(seconds[which], ' s')}, {disk[which]:.0f} MB" for which in runs)
        + f"; every / own {times}"
    )


def large_groups(folder, pairs):
    (_, _, tenth_s, _), (total, wall_s, cpu_s, peak) = (analyzed(folder, size, 2000, "every") for size in (1632, 16384))
    return (
        f"16,384 ranks, {total:,} calls: {wall_s:.1f} s, {peak:.0f} MB; {cpu_s / tenth_s:.1f}x the CPU of 1,632 ranks"
    )


def growth(folder, pairs):
    base, ranks, calls = (analyzed(folder, *shape)[2] for shape in ((128, 2000), (1280, 2000), (128, 20000)))
    return f"CPU for ten times the ranks {ranks / base:.1f}x, for ten times the calls {calls / base:.1f}x"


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
