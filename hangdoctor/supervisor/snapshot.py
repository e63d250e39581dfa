"""Samples the ranks of a job that runs without our probe. Nothing is paused, signalled or written to them.

Of their locals only the group and the peer of a torch.distributed call are kept.
"""

from __future__ import annotations

import linecache
import os
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hangdoctor.supervisor import procfs, pyspy
from hangdoctor.supervisor.discovery import RankProcess, has_loaded

ROUNDS = 4
_KEPT_LOCALS = ("group", "src", "dst", "group_src", "group_dst", "tag")
_DUMP_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
Threads = list[dict[str, Any]]


def snapshot(ranks: list[RankProcess], seconds: float) -> dict[str, Any]:
    started = time.monotonic()
    switches = [_switches(found.process.pid) for found in ranks]
    rounds: list[list[Threads | str]] = []
    with ThreadPoolExecutor(4) as pool:
        for number in range(ROUNDS):
            time.sleep(max(0.0, started + seconds * number / (ROUNDS - 1) - time.monotonic()))
            rounds.append(list(pool.map(_dump, ranks)))
    by_rank = zip(ranks, switches, *rounds, strict=True)
    processes = [_process(found, samples, before) for found, before, *samples in by_rank]
    if len({process["rank"] for process in processes}) < len(processes):
        processes = [process | {"rank": None} for process in processes]
    return {"host": socket.gethostname(), "watched_s": round(time.monotonic() - started, 1), "processes": processes}


def _dump(found: RankProcess) -> Threads | str:
    """The threads, or why they could not be read."""
    try:
        return pyspy.dump(found.process.pid, with_locals=True)
    except pyspy.NoStacks as error:
        return str(error)


def _process(found: RankProcess, samples: list[Any], switches: int | None) -> dict[str, Any]:
    pid = found.process.pid
    read: list[Threads] = [sample for sample in samples if not isinstance(sample, str)]
    mains = [_main(threads, pid) for threads in read]
    state = _state(found.process)
    return {
        "pid": pid,
        "rank": found.rank if found.rank is not None or not mains else _spawned_rank(mains[-1], found),
        "world_size": found.world_size,
        "job": found.job,
        "state": state,
        "uses_gpu": has_loaded(found.process, "/dev/nvidia") or has_loaded(found.process, "/dev/kfd"),
        "changed": any(_differ(mains[0], other) for other in mains) or state == "gone",
        "woke": _switches(pid) != switches,
        "unreadable": None if read else samples[-1],
        "threads": [_thread(pid, thread) for thread in read[-1] if thread["frames"]] if read else [],
    }


def _main(threads: Threads, pid: int) -> list[dict[str, Any]]:
    named = (t for t in threads if t.get("thread_name") == "MainThread" or t.get("os_thread_id") == pid)
    return list(next(named, threads[-1] if threads else {"frames": []})["frames"])


def _differ(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> bool:
    for a, b in zip(before, after, strict=False):
        if (a["filename"], a["line"]) != (b["filename"], b["line"]):
            return True
        if a["locals"] and b["locals"] and a["locals"] != b["locals"]:
            return True
    return len(before) != len(after)


def _spawned_rank(frames: list[dict[str, Any]], found: RankProcess) -> int | None:
    """`mp.spawn` sets no variable. Its index is the rank on one node, unless the job's own locals say otherwise."""
    values = {
        local["repr"]
        for frame in frames
        for local in frame.get("locals") or ()
        if (frame["name"] == "_wrap" and local["name"] == "i")
        or ("-packages" not in frame["filename"] and local["name"] in ("rank", "global_rank"))
    }
    one_node = found.environ.get("SLURM_NNODES", "1") == "1"
    return int(min(values)) if one_node and len(values) == 1 and re.fullmatch(r"\d{1,6}", str(min(values))) else None


def _thread(pid: int, thread: dict[str, Any]) -> dict[str, Any]:
    frames = thread["frames"]
    thread_id = thread.get("os_thread_id") or (pid if thread.get("thread_name") == "MainThread" else 0)
    state, wait = procfs.thread_state(pid, thread_id)
    return {
        **{key: thread.get(key) for key in ("pid", "thread_name", "os_thread_id")},
        "state": state,
        "kernel_wait": wait,
        "source": _source(pid, frames[0]),
        "frames": [
            {**{key: frame[key] for key in ("name", "filename", "line")}, "locals": _arguments(frames, index)}
            for index, frame in enumerate(frames)
        ],
    }


def _source(pid: int, frame: dict[str, Any]) -> str:
    """The statement at that line, which may go on for a few more."""
    path = os.path.join(f"/proc/{pid}/cwd", frame["filename"])
    if not os.path.isfile(path):
        return ""
    lines = [linecache.getline(path, frame["line"] + more).strip() for more in range(4)]
    while len(lines) > 1 and lines[0].count("(") > lines[0].count(")"):
        lines[:2] = [lines[0] + lines[1]]
    return lines[0][:300]


def _arguments(frames: list[dict[str, Any]], index: int) -> list[dict[str, Any]]:
    if not frames[index]["filename"].endswith("distributed_c10d.py"):
        return []
    kept = [local for local in frames[index].get("locals") or () if local["arg"] and local["name"] in _KEPT_LOCALS]
    texts = [_group(local, frames[index + 1 :]) if local["name"] == "group" else local["repr"] for local in kept]
    return [{"name": local["name"], "arg": True, "repr": text} for local, text in zip(kept, texts, strict=True)]


def _group(local: dict[str, Any], callers: list[dict[str, Any]]) -> str:
    """A group's repr is only an address, so it goes by the name that a caller has for it."""
    theirs = [(frame["filename"], other) for frame in callers for other in frame.get("locals") or ()]
    names = [other["name"] for file, other in theirs if other["addr"] == local["addr"] and "/torch/" not in file]
    wrappers = [other for file, other in theirs if file.endswith("c10d_logger.py")]
    passed = [str(other["repr"]) for other in wrappers if other["name"] in ("args", "kwargs")]
    if local["repr"] == "None" or (passed and not any("ProcessGroup" in text or "..." in text for text in passed)):
        return "None"  # torch has replaced it with the default group
    return f"the group in `{names[-1]}`" if names else "a group that its caller passed"


def _state(process: psutil.Process) -> str:
    try:
        status, threads = process.status(), process.threads()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.Error:
        return "its state is hidden too"
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "stopped"
    letters = Counter(procfs.thread_state(process.pid, thread.id)[0] for thread in threads)
    wait = procfs.thread_state(process.pid, process.pid)[1]
    others = f"{letters['R']} of {len(threads)} threads run"
    if letters["D"]:
        others += f", {letters['D']} wait for a disk or a driver"
    return f"its main thread is {status}{f' in `{wait}`' if wait else ''}; {others}"


def _switches(pid: int) -> int | None:
    """How often the main thread has gone to sleep."""
    with suppress(psutil.Error):
        return psutil.Process(pid).num_ctx_switches().voluntary
    return None


def written_dumps(ranks: list[RankProcess]) -> dict[int, Path]:
    """By rank, the Flight Recorder dump that it wrote. An older file is another job's."""
    found = {}
    for each in ranks:
        cache = each.environ.get("XDG_CACHE_HOME") or os.path.join(each.environ.get("HOME", "/"), ".cache")
        prefixes = [each.environ[name] for name in _DUMP_PREFIXES if name in each.environ]
        for prefix in prefixes or (f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"):
            with suppress(OSError, psutil.Error):
                path = Path(each.process.cwd(), f"{prefix}{each.rank}")
                if each.rank is not None and path.is_file() and path.stat().st_mtime >= each.process.create_time():
                    found[each.rank] = path
    return found
