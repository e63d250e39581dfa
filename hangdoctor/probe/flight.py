"""Reads from the process's own Flight Recorder the creation times of the entries that have not completed."""

from __future__ import annotations

import itertools
import pickle
from typing import Any, Dict, List, Tuple

from . import torch_compat

DONE, PENDING, UNKNOWN = "done", "pending", "unknown"
Entry = Dict[str, Any]
Run = Tuple[str, int, int]  # PENDING or UNKNOWN, and the times of the first and the last of successive entries


def unfinished(recorder: str, opened_ns: Dict[str, int]) -> Dict[str, List[Run]]:
    """By group name, for the groups that the recorder covers. An entry older than its group is from an earlier one."""
    dump = _load(recorder, only_active=True)  # far cheaper, and usually empty
    if dump.get("entries"):
        dump = _load(recorder, only_active=False)
    entries = dump.get("entries", [])
    overwritten = bool(entries) and entries[0]["record_id"] > 0
    by_name: Dict[str, List[Entry]] = {name: [] for name in opened_ns if name in dump.get("pg_config", ())}
    for entry in entries:
        name = entry["process_group"][0]
        if name in by_name and entry["time_created_ns"] >= opened_ns[name]:
            by_name[name].append(entry)
    return {name: runs_of(own, overwritten=overwritten) for name, own in by_name.items()}


def runs_of(entries: List[Entry], *, overwritten: bool) -> List[Run]:
    """`entries` are one group's, oldest first. `overwritten` says that older ones have been lost."""
    states = _states(entries)
    runs: List[Run] = []
    if overwritten and states[:1] == [PENDING]:
        runs.append((UNKNOWN, 0, entries[0]["time_created_ns"] - 1))
    for state, pairs in itertools.groupby(zip(states, entries), key=lambda pair: pair[0]):
        times_ns = [entry["time_created_ns"] for _, entry in pairs]
        if state != DONE:
            runs.append((state, times_ns[0], times_ns[-1]))
    return runs


def _states(entries: List[Entry]) -> List[str]:
    states: List[str] = []
    batch, batch_state = None, DONE
    later_done = later_collective_done = False
    for entry in reversed(entries):
        numbers = entry["collective_seq_id"], entry["p2p_seq_id"]
        if entry["state"] == "completed":
            state = DONE
        elif numbers == batch:  # on the legacy backend only the entry that closes a batch ever completes
            state = batch_state
        elif entry["retired"]:  # the recorder has given up following it
            state = DONE if later_done else UNKNOWN
        else:  # a group's collectives run in order, but its messages may have communicators of their own
            state = DONE if later_collective_done and not entry["is_p2p"] else PENDING
        if entry["profiling_name"].endswith("coalesced"):
            batch, batch_state = numbers, state
        later_done |= state == DONE
        later_collective_done |= state == DONE and not entry["is_p2p"]
        states.append(state)
    return states[::-1]


def _load(recorder: str, *, only_active: bool) -> Dict[str, Any]:
    dump = torch_compat.flight_recorder_dump(recorder, only_active=only_active)
    loaded: Dict[str, Any] = pickle.loads(dump) if dump else {}
    entries = loaded.get("entries")
    return {} if entries and "is_p2p" not in entries[0] else loaded  # too old a format
