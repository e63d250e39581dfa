"""A world, a group or a communicator never comes together. A wait that ends is harmless."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.knowledge.stack_patterns import call_in
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Remark, Said, TextRead, Threw, Topic
from hangdoctor.model.ranks import doing, named

_START_ALL = "check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size"
_SAME_GROUPS = "call `new_group` on every rank, members or not, in the same order"
_ENDLESS = 5  # times that a wait is logged before the log ends
_LAST_LINES = 10
_START_FAILED = re.compile(r"Timeout|[Tt]imed out|already in use|Connection refused")


def find(hearing: Hearing) -> Iterator[Finding]:
    if hearing.waits:
        return  # the world had come together
    for check in (_port, _address, _barrier, _count, _communicator, _other):
        if finding := check(hearing):
            yield finding
            return


def _finding(
    hearing: Hearing, message: str, help: str, on: Sequence[Said], kind: Kind = Kind.RENDEZVOUS, detail: str = ""
) -> Finding:
    ranks = tuple(sorted({remark.rank for remark in on if remark.rank is not None}))
    stack = next((remark.stack for remark in on if remark.stack), None)
    calls = [Label(ranks, call_in(stack) or "waits", stack=stack)] if stack else []
    return hearing.finding(kind, message, help, on=on, calls=calls, details=[detail])


def _unended(hearing: Hearing, remarks: list[Remark]) -> list[Remark]:
    """The wait, if it is logged again and again until the log or the job ends."""
    if not remarks or max(Counter((said.rank, said.values) for said in remarks).values()) < _ENDLESS:
        return []
    last = remarks[-1]
    ends = [*hearing.of(TextRead), *hearing.remarks(Topic.CANCELLED, Topic.INTERRUPTED)]
    passed = any(
        said.file == last.file and (said.line or 0) > (last.line or 0)
        for said in hearing.remarks(Topic.STORE_BARRIER_PASSED)
    )
    at_end = any(end.file == last.file and 0 <= (end.line or 0) - (last.line or 0) <= _LAST_LINES for end in ends)
    return [last] if at_end and not passed else []


def _port(hearing: Hearing) -> Finding | None:
    fatal = [remark for remark in hearing.remarks(Topic.PORT_TAKEN) if "Error" in remark.text or remark.stack]
    if not fatal:
        return None
    help = "choose a free MASTER_PORT, or end the earlier job that still holds this one"
    return _finding(hearing, f"the store cannot listen on port {fatal[0].values[0]}: it is in use", help, fatal)


def _address(hearing: Hearing) -> Finding | None:
    unresolved = hearing.remarks(Topic.NAME_UNRESOLVED)
    failed = hearing.remarks(Topic.CONNECT_FAILED) or _unended(
        hearing, unresolved or hearing.remarks(Topic.CONNECT_RETRIED)
    )
    if not failed or (
        not any(remark.stack or "Error" in remark.text for remark in failed) and _went_on(hearing, failed[-1])
    ):
        return None
    host, port = failed[0].values
    if names := [remark for remark in unresolved if remark.values[0] == host]:
        help = "make MASTER_ADDR a name that every node resolves (on Kubernetes, through a headless service)"
        return _finding(hearing, f"the name {host} of the store's host never resolves", help, [names[-1], *failed])
    help = "check that the first node started, that MASTER_ADDR is its address, and that the port is open"
    return _finding(hearing, f"a rank cannot connect to the store at {host}:{port}", help, failed)


def _went_on(hearing: Hearing, remark: Remark) -> bool:
    return any(
        read.file == remark.file and (read.line or 0) - (remark.line or 0) > 100 for read in hearing.of(TextRead)
    )


def _barrier(hearing: Hearing) -> Finding | None:
    failed = hearing.remarks(Topic.STORE_BARRIER_FAILED) or _unended(
        hearing, hearing.remarks(Topic.STORE_BARRIER_WAITING)
    )
    if not failed:
        return None
    _, key, size, arrived = failed[0].values
    if int(arrived) > int(size):
        help = "give each job its own MASTER_PORT or `--rdzv-id`, and end what is left of earlier attempts"
        return _finding(hearing, f"{arrived} processes arrive in a world of {size} ranks", help, failed)
    if key in ("0", "1"):
        return _finding(hearing, f"only {arrived} of {size} ranks reach `init_process_group`", _START_ALL, failed)
    message = f"only {arrived} of {size} ranks reach group creation {key}"
    return _finding(hearing, message, _SAME_GROUPS, failed, Kind.GROUP_CREATION_MISMATCH)


def _count(hearing: Hearing) -> Finding | None:
    if not (remarks := hearing.remarks(Topic.JOINED_TOO_FEW)):
        return None
    joined, expected = remarks[0].values
    by_launcher = any(remark.stack and remark.stack.passes("static_tcp_rendezvous.py") for remark in remarks)
    return _finding(
        hearing,
        f"only {joined} of {expected} {'nodes' if by_launcher else 'clients'} join the store",
        _START_ALL,
        remarks,
    )


def _communicator(hearing: Hearing) -> Finding | None:
    if not (remarks := hearing.remarks(Topic.ID_AWAITED)):
        return None
    waiting = {remark.rank for remark in remarks if remark.rank is not None}
    ended = hearing.remarks(Topic.STORE_LOST, Topic.PEER_LOST)
    timed_out = hearing.remarks(Topic.STORE_KEY_AWAITED)
    if ended and not timed_out:
        return None
    in_world = remarks[0].values[1] == "0" and any(said.values[0].startswith("/default_pg/0/") for said in timed_out)
    first = named([0]) if in_world else "the communicator's first rank"
    message = f"{doing(waiting, 'waits')} for the NCCL id that {first} publishes at its first call on the group"
    detail = f"{first} never makes that call; it may itself be waiting elsewhere"
    return _finding(hearing, message, WHERE_IT_IS, remarks, Kind.MISSING_CALL, detail)


def _other(hearing: Hearing) -> Finding | None:
    if remarks := hearing.remarks(Topic.MESH_FAILED):
        help = "set GLOO_SOCKET_IFNAME to an interface that all nodes reach, and check that no rank died at start-up"
        return _finding(hearing, "the ranks of a Gloo group cannot connect to each other", help, remarks)
    if remarks := hearing.remarks(Topic.STORE_KEY_AWAITED):
        creating = any(call_in(remark.stack) == "new_group" for remark in remarks)
        message = f"nobody sets the store key `{remarks[0].values[0]}` that a rank waits for"
        if creating:
            return _finding(hearing, message + " in `new_group`", _SAME_GROUPS, remarks, Kind.GROUP_CREATION_MISMATCH)
        return _finding(hearing, message, _START_ALL, remarks)
    if remarks := hearing.remarks(Topic.RENDEZVOUS_FAILED):
        return _finding(hearing, "too few nodes join the launcher's rendezvous", _START_ALL, remarks)
    for threw in hearing.of(Threw):  # old releases say no more than `Socket Timeout`
        starting = call_in(threw.stack) == "init_process_group" or (threw.stack and threw.stack.passes("rendezvous.py"))
        if starting and threw.outermost is not False and _START_FAILED.search(threw.message):
            return _finding(hearing, f"the job's start fails: {threw.message[:120]}", _START_ALL, [threw])
    return None
