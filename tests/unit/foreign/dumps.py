"""Writes Flight Recorder dumps in the layout of the NCCL backends, for histories that a test makes up."""

import json
import pickle

NOW_NS = 1_760_000_000 * 10**9
_FRAMES = [{"name": "fit", "filename": "/work/fit.py", "line": 30}]


def call(op, group="0", done=True, size=8, **fields):
    """`op` is `all_reduce`, `send 0->1` or the like. `fields` replace those of its entry."""
    return op, group, done, size, fields


def dump(rank, calls, groups, *, backend="nccl", version="2.10", start=0, active_only=False, now_ns=NOW_NS):
    """`start` is how many collectives of each group came before these."""
    mine = {name: ranks for name, ranks in groups.items() if rank in ranks}
    ids = {name: 2 * number for number, name in enumerate(sorted(mine, key=int))}
    collectives, messages = dict.fromkeys(mine, start), dict.fromkeys(mine, 0)
    status = {name: [(start or -1) if backend == "nccl" else start - 1] * 2 for name in mine}
    entries = []
    for number, (op, group, done, size, fields) in enumerate(calls):
        counter = messages if op.startswith(("send", "recv")) else collectives
        counter[group] += op != "coalesced"
        last = counter[group] if backend == "nccl" else collectives[group] + messages[group] - 1  # NCCL2's are from 0
        status[group] = [last, last if done else status[group][1]]
        entry = {
            "record_id": start + number,
            "pg_id": ids[group],
            "process_group": (group, "default_pg" if group == "0" else f"mesh_{group}"),
            "collective_seq_id": collectives[group],
            "p2p_seq_id": messages[group],
            "op_id": start + number + 1,
            "profiling_name": f"{backend}:{op}",
            "time_created_ns": now_ns + number * 1000 + rank,
            "input_sizes": [[size]],
            "output_sizes": [[size]],
            "input_dtypes": ["Float"],
            "output_dtypes": ["Float"],
            "state": "completed" if done else "scheduled",
            "retired": done,
            "is_p2p": counter is messages,
            "frames": _FRAMES,
        }
        entries.append(entry | fields)
    names = ("last_enqueued_collective", "last_completed_collective")
    return {
        "version": version,
        "pg_config": {
            name: {"name": name, "desc": f"mesh_{name}", "ranks": str(list(ranks))} for name, ranks in mine.items()
        },
        "pg_status": {str(ids[name]): dict(zip(names, counts, strict=True)) for name, counts in status.items()},
        "entries": [entry for entry in entries if not (active_only and entry["retired"])],
    }


def pickled(content):
    return pickle.dumps(content, 2)


def as_json(content):
    status = {key: {name: str(count) for name, count in counts.items()} for key, counts in content["pg_status"].items()}
    entries = [{key: value for key, value in entry.items() if key != "frames"} for entry in content["entries"]]
    rest = {"version": content["version"], "pg_config": content["pg_config"], "pg_status": status}
    return json.dumps(rest | ({"entries": entries} if entries else {}), sort_keys=True).encode()


def files(histories, groups=None, write=pickled, prefix="trace_rank_", **options):
    groups = groups or {"0": range(len(histories))}
    return {f"{prefix}{rank}": write(dump(rank, calls, groups, **options)) for rank, calls in histories.items()}
