"""Samples the ranks of a job that runs without our probe. Nothing is paused, signalled or written to them.

A rank that is in a DataLoader is sampled with its workers. Of all locals only the group and the peer of a
torch.distributed call are kept.
"""

from __future__ import annotations

import os
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from hangdoctor.model import loader_stacks
from hangdoctor.supervisor import movement, procfs, pyspy, source_lines
from hangdoctor.supervisor.discovery import WORKER_NAME, RankProcess, has_loaded, possible_workers
from hangdoctor.supervisor.pyspy import Frames, Threads

ROUNDS = 4
MOST_WORKERS = 64
_KEPT_LOCALS = ("group", "src", "dst", "group_src", "group_dst", "tag")
_DUMP_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


@dataclass(frozen=True, slots=True)
class _Sample:
    """One rank in one round."""

    threads: Threads | str  # or why they could not be read
    workers: dict[psutil.Process, Threads]  # only while it is in a DataLoader; no threads where they could not be read


def snapshot(ranks: list[RankProcess], seconds: float) -> dict[str, Any]:
    started, sampled = time.monotonic(), datetime.now().astimezone().isoformat(timespec="seconds")
    sleeps = [procfs.sleeps(found.process.pid) for found in ranks]
    take = partial(_sample, ranks={found.process.pid for found in ranks})
    rounds: list[list[_Sample]] = []
    with ThreadPoolExecutor(4) as pool:
        for number in range(ROUNDS):
            time.sleep(max(0.0, started + seconds * number / (ROUNDS - 1) - time.monotonic()))
            rounds.append(list(pool.map(take, ranks)))
    by_rank = zip(ranks, sleeps, *rounds, strict=True)
    processes = [_process(found, samples, before) for found, before, *samples in by_rank]
    if len({process["rank"] for process in processes}) < len(processes):
        processes = [process | {"rank": None} for process in processes]
    watched_s = round(time.monotonic() - started, 1)
    return {"host": socket.gethostname(), "sampled": sampled, "watched_s": watched_s, "processes": processes}


def _sample(found: RankProcess, ranks: set[int]) -> _Sample:
    try:
        threads = pyspy.dump(found.process.pid, with_locals=True)
    except pyspy.NoStacks as error:
        return _Sample(str(error), {})
    loads = any(loader_stacks.in_loader(pyspy.stack(thread["frames"])) for thread in threads)
    return _Sample(threads, _sample_workers(found.process, ranks) if loads else {})


def _sample_workers(rank: psutil.Process, ranks: set[int]) -> dict[psutil.Process, Threads]:
    workers = {}
    for process in possible_workers(rank, ranks)[:MOST_WORKERS]:
        threads: Threads = []
        with suppress(pyspy.NoStacks):
            threads = pyspy.dump(process.pid, with_locals=True)
        stack = pyspy.stack(pyspy.main_frames(threads, process.pid))
        named = procfs.read(process.pid, "comm").strip() == WORKER_NAME
        if named or loader_stacks.in_worker(stack) or loader_stacks.starts_a_process(stack):
            workers[process] = threads
    return workers


def _process(found: RankProcess, samples: list[Any], sleeps: dict[int, int]) -> dict[str, Any]:
    pid = found.process.pid
    read: list[_Sample] = [sample for sample in samples if not isinstance(sample.threads, str)]
    history: list[Any] = [sample.threads for sample in read]
    last: Threads = history[-1] if history else []
    workers = [_worker(process, read, _awaited_worker(last)) for process in read[-1].workers] if read else []
    workers_seen = bool(workers) and all(worker["threads"] for worker in workers)
    state, threads = _state(found.process), [_thread(pid, thread) for thread in last if thread["frames"]]
    woke = {thread: count != sleeps.get(thread) for thread, count in procfs.sleeps(pid).items()}
    return {
        "pid": pid,
        "rank": found.rank if found.rank is not None else _spawned_rank(history, found),
        "world_size": found.world_size,
        "job": found.job,
        "state": state,
        "uses_gpu": has_loaded(found.process, "/dev/nvidia") or has_loaded(found.process, "/dev/kfd"),
        "changed": movement.of_rank(history, pid, workers_seen=workers_seen) or state == "gone",
        "woke": woke.get(pid, state == "gone"),
        "unreadable": None if read else samples[-1].threads,
        "threads": [thread | {"woke": woke.get(thread["os_thread_id"])} for thread in threads],
        "workers": workers,
    }


def _worker(process: psutil.Process, samples: list[_Sample], awaited: set[str]) -> dict[str, Any]:
    history = [threads for sample in samples if (threads := sample.workers.get(process))]
    last, state = history[-1] if history else [], _state(process)
    came_or_went = state == "gone" or any(process not in sample.workers for sample in samples)
    number = _worker_numbers(pyspy.main_frames(last, process.pid), "_worker_loop")[:1]
    return {
        "pid": process.pid,
        "state": state,
        "changed": came_or_went or movement.of_worker(history, process.pid),
        "awaited": not awaited.isdisjoint(number),
        "threads": [_thread(process.pid, thread) for thread in last if thread["frames"]],
    }


def _awaited_worker(threads: Threads) -> set[str]:
    return {number for thread in threads for number in _worker_numbers(thread["frames"], "_next_data")}


def _worker_numbers(frames: Frames, function: str) -> list[str]:
    """What that function of torch's holds in `worker_id`."""
    own = (frame for frame in frames if pyspy.function(frame) == function)
    return [local["repr"] for frame in own for local in frame.get("locals") or () if local["name"] == "worker_id"]


def _spawned_rank(history: list[Threads], found: RankProcess) -> int | None:
    """`mp.spawn` sets no variable. Its index is the rank on one node, unless the job's own locals say otherwise.

    A sample of a running process may lack its locals or its outer frames, so the last one that has them counts.
    """
    seen = (_rank_locals(pyspy.main_frames(threads, found.process.pid)) for threads in reversed(history))
    values: set[str] = next(filter(None, seen), set())
    one_node = found.environ.get("SLURM_NNODES", "1") == "1"
    return int(min(values)) if one_node and len(values) == 1 and re.fullmatch(r"\d{1,6}", str(min(values))) else None


def _rank_locals(frames: Frames) -> set[str]:
    return {
        local["repr"]
        for frame in frames
        for local in frame.get("locals") or ()
        if (frame["name"] == "_wrap" and local["name"] == "i")
        or ("-packages" not in frame["filename"] and local["name"] in ("rank", "global_rank"))
    }


def _thread(pid: int, thread: dict[str, Any]) -> dict[str, Any]:
    frames = thread["frames"]
    thread_id = thread.get("os_thread_id") or (pid if thread.get("thread_name") == "MainThread" else 0)
    state, wait = procfs.thread_state(pid, thread_id)
    source = source_lines.statement(pid, frames[0])
    return {
        **{key: thread.get(key) for key in ("pid", "thread_name", "os_thread_id")},
        "state": state,
        "kernel_wait": wait,
        "source": source,
        "loop_calls": source_lines.loop_calls(pid, frames[0]) if "sleep" in source + wait else [],
        "frames": [
            {**{key: frame[key] for key in ("name", "filename", "line")}, "locals": _arguments(frames, index)}
            for index, frame in enumerate(frames)
        ],
    }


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
