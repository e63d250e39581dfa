"""Gives statements their global rank, where something else in the evidence settles it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from hangdoctor.model.log_events import (
    Communicator,
    Reaped,
    Said,
    Signalled,
    Splits,
    StacksDumped,
    TextRead,
    Threw,
    TimedOut,
)


def identified(facts: list[Said]) -> list[Said]:
    for source in (_by_communicator, _by_pid, _by_file_name, _by_task, _by_local_rank, _by_spawn_index):
        rank_of = source(facts)
        facts = [
            replace(said, rank=rank) if said.rank is None and (rank := rank_of(said)) is not None else said
            for said in facts
        ]
    return facts


RankOf = Callable[[Said], int | None]


def _unambiguous(pairs: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
    distinct = set(pairs)
    times = Counter(key for key, _ in distinct)
    return {key: rank for key, rank in distinct if times[key] == 1}


def _by_communicator(facts: list[Said]) -> RankOf:
    """The world's communicator is the one that holds every process."""
    comms = [said for said in facts if isinstance(said, Communicator) and said.size]
    size = max((comm.size or 0 for comm in comms), default=0)
    ranks = _unambiguous(
        ((comm.host, comm.pid), comm.group_rank) for comm in comms if comm.size == size and comm.group_rank is not None
    )
    too_small = size < len({(comm.host, comm.pid) for comm in comms}) or any((said.rank or 0) >= size for said in facts)
    if too_small or len(set(ranks.values())) < len(ranks):
        ranks = {}
    return lambda said: ranks.get((said.host, said.pid)) if isinstance(said, Communicator | Splits) else None


def _by_pid(facts: list[Said]) -> RankOf:
    """Within one launcher's lines a pid is unique. Elsewhere it must be so among all hosts."""
    known = [(said, said.rank) for said in facts if said.rank is not None and said.pid is not None]
    near = _unambiguous(((said.file, said.process, said.pid), rank) for said, rank in known)
    anywhere = _unambiguous((said.pid, rank) for said, rank in known)

    def rank_of(said: Said) -> int | None:
        if isinstance(said, Reaped | Signalled):
            return near.get((said.file, said.process, said.pid))
        return anywhere.get(said.pid) if isinstance(said, StacksDumped) else None

    return rank_of


def _by_file_name(facts: list[Said]) -> RankOf:
    """`rank1.log` can also be the log of the second node, which shows in a launcher or in other ranks."""
    named = {said.file: said.named_rank for said in facts if isinstance(said, TextRead)}
    pids = _unambiguous((said.file, said.pid) for said in facts if said.pid is not None)
    for said in facts:
        several = said.pid is not None and said.file not in pids
        if several or isinstance(said, Reaped | Signalled) or said.rank not in (None, named.get(said.file)):
            named.pop(said.file, None)
    return lambda said: named.get(said.file)


def _by_task(facts: list[Said]) -> RankOf:
    """A task is a rank if two of them say so, or if mpirun started them with no launcher below it."""
    pairs = {
        (said.task, said.group_rank if isinstance(said, TimedOut) and said.rank is None else said.rank)
        for said in facts
        if said.task is not None
        and (said.rank is not None or isinstance(said, TimedOut) and said.group_rank is not None)
    }
    launchers = {said.launcher for said in facts if isinstance(said, Reaped)}
    by_mpirun = "mpirun" in launchers or len({said.task for said in facts if said.process.startswith("mpi ")}) > 1
    confirmed = len(pairs) > 1 or by_mpirun
    nested = launchers - {"mpirun", "srun"} or any(said.local_rank is not None for said in facts)
    if confirmed and not nested and all(task == rank for task, rank in pairs):
        return lambda said: said.task
    return lambda said: None


def _by_local_rank(facts: list[Said]) -> RankOf:
    bases = _unambiguous(
        ((said.file, said.task), said.rank - said.local_rank)
        for said in facts
        if said.rank is not None and said.local_rank is not None and said.rank >= said.local_rank
    )

    def rank_of(said: Said) -> int | None:
        base = bases.get((said.file, said.task))
        return None if base is None or said.local_rank is None else base + said.local_rank

    return rank_of


def _by_spawn_index(facts: list[Said]) -> RankOf:
    """`mp.spawn` numbers the processes of one node, so this needs a job that shows no second one."""

    def index(said: Said) -> int | None:
        if isinstance(said, Reaped):
            return said.local_rank if said.launcher == "spawn" else None
        return said.spawn_index if isinstance(said, Threw) else None

    indexes = {(said.file, said.line): found for said in facts if (found := index(said)) is not None}
    if len(indexes) != 1 or len({(said.file, said.task) for said in facts if not isinstance(said, TextRead)}) > 1:
        indexes = {}
    return lambda said: indexes.get((said.file, said.line))
