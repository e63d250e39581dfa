"""Runs in the job's own Python, from 3.7 on, so that a supervisor without torch can use the job's TCPStore.

It reads one JSON request a line and answers each. It opens no port, never waits for a key, and ends with its input.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from datetime import timedelta
from typing import Any

PATIENCE_S = 20


def answer(store: Any, verb: str, keys: Any, value: str) -> Any:
    if verb == "set":
        return store.set(keys, value)
    if verb == "add":
        return store.add(keys, int(value))
    if verb == "claim":  # the first value to be offered stays
        return store.compare_set(keys, "", value).decode("ascii", "replace")
    # `get` would wait for a key that is missing.
    at_once = hasattr(store, "multi_get") and hasattr(store, "check") and store.check(keys)
    found = store.multi_get(keys) if at_once else [store.compare_set(key, "", "") for key in keys]
    return [each.decode("ascii", "replace") for each in found]


def main(packages: str, host: str, port: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if entry] + [packages]
    distributed = importlib.import_module("torch.distributed")
    store = distributed.TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=PATIENCE_S))
    for line in sys.stdin:
        answers.write(json.dumps(answer(store, *json.loads(line))) + "\n")
        answers.flush()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    finally:
        os._exit(0)
