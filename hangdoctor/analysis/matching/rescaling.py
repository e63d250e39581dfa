"""Recognises the ranks that torchrun ended in order to change the set of nodes. Their end is nobody's fault."""

from __future__ import annotations

from collections.abc import Iterable

from hangdoctor.analysis.matching.worlds import Process


def ended_by_launcher(processes: Iterable[Process]) -> set[Process]:
    """The processes that an agent replaced without counting a restart, which it does whenever a rank has failed."""
    slots: dict[tuple[object, ...], list[tuple[int, int | None, Process]]] = {}
    for process in processes:
        started = process.started
        env = dict(started.env) if started and started.launcher_pid else {}
        if started and "TORCHELASTIC_RESTART_COUNT" in env:
            slot = started.host, started.launcher_pid, started.attempt, env.get("LOCAL_RANK")
            slots.setdefault(slot, []).append((started.time_ns, started.pid, process))
    ended = set()
    for holders in slots.values():
        _, newest_pid, _ = max(holders, key=lambda holder: holder[0])
        ended |= {process for _, pid, process in holders if pid != newest_pid and (process.gone or process.stopped)}
    return ended
