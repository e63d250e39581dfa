"""Keeps one supervisor in touch with the others of its job, on threads of its own, so that nothing waits for them.

The node with the lowest ranks leads: it reads every status, and the others read only the leader's. Values travel
through the shared folder where a node shows up there, and otherwise through the job's store. No clocks are compared: a
node is lost when its heartbeat has not changed for a while by ours.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hangdoctor.model.cluster import Decision, Member, NodeExcerpt, Status
from hangdoctor.model.status import NodeStatus
from hangdoctor.sources.cluster import codec
from hangdoctor.supervisor.kv_store import FolderKVStore, TorchKVStore

BEAT_S = 2.0  # between heartbeats
ALERT_S = 0.1  # between reads, while something is going on
ALERT_FOR_S = 3.0
# Reads of a status in the whole job, at most: a larger one is polled more slowly.
CALM_LOOKS_PER_S, ALERT_LOOKS_PER_S = 500, 4000
KEYS_PER_READ = 64  # between two such reads, this node's own heartbeat goes out
MOST_MEMBERS_IN_STATUS = 64  # every follower keeps reading the leader's status, so more get a value of their own
LOST_AFTER_S = 30.0
SEEK_S = 8.0


@dataclass(slots=True)
class Peer:
    status: Status
    heard_s: float
    live: bool  # it is of this launch: a folder that `--run-id` names may hold the nodes of an earlier one
    excerpt: NodeExcerpt | None = None
    ranks: NodeStatus | None = None
    ranks_serial: int = 0
    listed: tuple[int, tuple[Member, ...]] = (0, ())  # its `members_serial`, and those members


def key_of(run_id: str) -> str:
    """A job that Slurm has requeued is another job."""
    return hashlib.sha256(f"{run_id}/{os.environ.get('SLURM_RESTART_COUNT', '0')}".encode()).hexdigest()[:16]


def pause_s(nodes: int, *, alert: bool) -> float:
    """Between two reads. The leader reads every node's status, and every other node the leader's."""
    return max(ALERT_S, 2 * nodes / ALERT_LOOKS_PER_S) if alert else max(BEAT_S / 2, 2 * nodes / CALM_LOOKS_PER_S)


class Peers:
    """Three threads share this, and only `status`, `_values` and `_beat_s` are guarded by the lock.

    - The watcher sets `size` and `lost_after_s`, calls `update` and `connect`, and only reads what has been heard.
    - The exchange thread (`_run`) does all reading and writing of values. It owns `_folder`, `_names`, `_in_folder`,
      `_written`, `_listed`, `_reading_s`, `_peers` and `_decision`. It replaces a peer's status last, after fetching
      what that announces.
    - A sign-in thread runs once for each `connect`, since the store may block. It sets `_store`, `key` and
      `_joined_s`, and replaces the exchange thread's state with an empty one if the store is another job's.

    Any of them may call `poll_faster` and drop the client, which only assign attributes.
    """

    def __init__(self, member: Member, runs: Path, run_id: str | None) -> None:
        self.name, self.status, self.size = member.name, Status(member=member), 0
        self.key = None if run_id is None else key_of(run_id)
        self._decision: tuple[Member, Decision] | None = None  # the newest that another node has made
        self.client: TorchKVStore | None = None
        self.lost_after_s = LOST_AFTER_S
        self._runs, self._by_id = runs, run_id is not None
        self._folder: FolderKVStore | None = None
        self._store: TorchKVStore | None = None  # the client, once it has signed in
        self._names: set[str] = set()
        self._in_folder: set[str] = set()
        self._peers: dict[str, Peer] = {}
        self._values: dict[str, bytes] = {}
        self._written: dict[tuple[object, str], object] = {}
        self._listed: tuple[int, tuple[Member, ...], bytes] = (0, (), b"")  # a serial, many members, those packed
        self._reading_s = 0.0  # how long it takes to read all statuses, which is long while the leader judges thousands
        self._alert_s = self._beat_s = self._joined_s = time.monotonic()
        self._lock, self._wake, self._closing = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="hangdoctor-exchange", daemon=True)
        self._thread.start()

    def connect(self, client: TorchKVStore) -> None:
        self._drop(self.client)
        self.client = client
        threading.Thread(target=self._sign_in, args=(client,), name="hangdoctor-store", daemon=True).start()

    def update(self, *, calm: bool = False, values: dict[str, bytes] | None = None, **changes: Any) -> None:
        """A calm change goes out with the next heartbeat. Values are written before the status that announces them."""
        with self._lock:
            self._values.update(values or {})
            earlier, self.status = self.status, replace(self.status, **changes)
            if earlier != self.status and not calm:
                self._beat_s = -BEAT_S
                self.poll_faster()
                self._wake.set()

    def poll_faster(self) -> None:
        """Read the other nodes often for a while."""
        self._alert_s = time.monotonic()

    def wait_until(self, condition: Callable[[], bool], limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while not condition() and time.monotonic() < deadline:
            self.poll_faster()
            time.sleep(ALERT_S / 2)

    def may_act_on(self, decision: Decision) -> bool:
        leader = self.leader
        return leader is None or leader.request.go_ahead >= decision.number

    @property
    def new_decision(self) -> tuple[Member, Decision] | None:
        """One that this node has not handled yet, and who made it. That leader may have left since."""
        newest = self._decision
        return newest if newest and newest[1].number > self.status.handled else None

    @property
    def peers(self) -> list[Peer]:
        return [peer for _, peer in sorted(self._peers.copy().items()) if peer.live]

    @property
    def statuses(self) -> list[Status]:
        """Of this node and all its peers."""
        return [self.status, *(peer.status for peer in self.peers)]

    @property
    def present(self) -> list[Peer]:
        return [peer for peer in self.peers if self._is_present(peer)]

    def _is_present(self, peer: Peer) -> bool:
        return not peer.status.left and not self.is_lost(peer)

    def is_lost(self, peer: Peer) -> bool:
        silent_s = time.monotonic() - peer.heard_s - self._reading_s
        return not self.reaches(peer.status.member) or silent_s > self.lost_after_s

    def reaches(self, member: Member) -> bool:
        return member.name in self._in_folder or self._store is not None

    @property
    def leader(self) -> Status | None:
        """None if this node leads."""
        lower = (self._peers.get(name) for name in sorted(name for name in list(self._peers) if name < self.name))
        return next((peer.status for peer in lower if peer and peer.live and self._is_present(peer)), None)

    @property
    def members(self) -> list[Member]:
        """All that have been heard, or heard of."""
        statuses = self.statuses
        known = [*(member for status in statuses for member in status.request.members), *(s.member for s in statuses)]
        return sorted({member.name: member for member in known}.values(), key=lambda member: member.name)

    @property
    def complete(self) -> bool:
        return len({rank for member in self.members for rank in member.ranks}) >= self.size

    @property
    def seeking(self) -> bool:
        """Whether more nodes may be about to show up."""
        signing_in = self.client is not None and self._store is None  # after a restart too, when all are known
        just_joined = self.key is not None and time.monotonic() - self._joined_s < SEEK_S
        return signing_in or (just_joined and not self.complete)

    def close(self) -> None:
        self.update(left=True)
        self._closing = True
        self._wake.set()
        self._thread.join(1)
        self._drop(self.client)

    def _sign_in(self, client: TorchKVStore) -> None:
        try:
            job_id = client.join(self.name)
        except OSError:
            return self._drop(client)
        if not self._by_id and job_id != self.key:
            self._names, self._in_folder, self._peers, self._folder = set(), set(), {}, None
            self.update(request=replace(self.status.request, members=()), by_folder=False)
            self.key = job_id
        self._joined_s = time.monotonic()
        if client is self.client:
            self._store = client
        self.poll_faster()
        self._wake.set()

    def _drop(self, client: object) -> None:
        if isinstance(client, TorchKVStore):
            if client is self.client:
                self.client = self._store = None
            client.close()

    def _run(self) -> None:
        while True:
            self._wake.clear()
            closing = self._closing
            if self._folder is None and self.key is not None:
                with contextlib.suppress(OSError):
                    self._folder = FolderKVStore(self._runs, self.key)
            self._write()
            if closing:
                return
            self._read()
            alert = self.seeking or time.monotonic() - self._alert_s < ALERT_FOR_S
            self._wake.wait(pause_s(len(self.members), alert=alert))

    def _kv_stores(self) -> list[FolderKVStore | TorchKVStore]:
        return [each for each in (self._folder, self._store) if each is not None]

    def _write(self) -> None:
        with self._lock:
            if time.monotonic() - self._beat_s >= (ALERT_S * 3 if self.seeking else BEAT_S):
                self._beat_s, self.status = time.monotonic(), replace(self.status, heartbeat=self.status.heartbeat + 1)
            status, values = self.status, {f"{self.name}.{kind}": value for kind, value in self._values.items()}
        if len(members := status.request.members) > MOST_MEMBERS_IN_STATUS:
            if members != self._listed[1]:
                self._listed = self._listed[0] + 1, members, codec.pack(members)
            values[f"{self.name}.members"] = self._listed[2]
            status = replace(status, request=replace(status.request, members=()), members_serial=self._listed[0])
        for kv_store in self._kv_stores():
            try:
                for key, value in values.items():
                    if self._written.get((kv_store, key)) is not value:
                        kv_store.put(key, value)
                        self._written[kv_store, key] = value
                if self._written.get((kv_store, self.name)) != status.heartbeat:
                    kv_store.put(self.name, codec.pack(status))
                    self._written[kv_store, self.name] = status.heartbeat
            except OSError:
                self._drop(kv_store)

    def _read(self) -> None:
        leader = self.leader
        if leader is not None:  # a node that took us for the leader, before a lower one showed up, must look again
            self.update(request=replace(self.status.request, members=()))
        follows = leader is not None and self.name in (member.name for member in leader.request.members)
        if not follows and (not self.complete or len(self.peers) + 1 < len(self.members) or self._store):
            self._discover()
        names = [leader.member.name] if leader and follows else sorted(self._names)
        self._read_statuses(names)
        shared = self.complete and all(each.name in self._in_folder or each.name == self.name for each in self.members)
        if leader is None:
            self.update(by_folder=shared)
        else:
            shared = leader.by_folder and leader.member.name in self._in_folder
        if shared:  # the store is no longer needed
            self._drop(self.client)

    def _read_statuses(self, names: list[str]) -> None:
        began_s = time.monotonic()
        for start in range(0, len(names), KEYS_PER_READ):
            some = names[start : start + KEYS_PER_READ]
            if start and self.leader is not None:  # it will list the rest
                break
            if start:
                self._reading_s = max(self._reading_s, time.monotonic() - began_s)
                self._write()
            for name, value in zip(some, self._get(some), strict=True):
                status = codec.unpack(Status, value)
                if status is not None and status.member.name == name:
                    self._hear(status)
        self._reading_s = time.monotonic() - began_s if len(names) > KEYS_PER_READ else 0

    def _discover(self) -> None:
        for kv_store in self._kv_stores():
            try:
                self._names |= set(kv_store.names()) - {self.name}
            except OSError:
                self._drop(kv_store)

    def _get(self, keys: list[str]) -> list[bytes | None]:
        folder, store = self._folder, self._store
        found = {key: value for key, value in zip(keys, folder.get(keys) if folder else (), strict=False) if value}
        self._in_folder |= found.keys()
        rest = [key for key in keys if key not in found]
        try:
            found.update((k, value) for k, value in zip(rest, store.get(rest) if store else (), strict=False) if value)
        except OSError:
            self._drop(store)
        return [found.get(key) for key in keys]

    def _hear(self, status: Status) -> None:
        name, now_s = status.member.name, time.monotonic()
        peer = self._peers.setdefault(name, Peer(status, now_s, not (self._by_id and name in self._in_folder)))
        earlier = peer.status
        if status.heartbeat < earlier.heartbeat:  # a cache's old copy
            return
        if status.heartbeat > earlier.heartbeat:
            peer.heard_s, peer.live = now_s, True
        if status.members_serial:
            status = replace(status, request=replace(status.request, members=self._members_of(peer, status)))
        if replace(status, heartbeat=0, progress=earlier.progress) != replace(earlier, heartbeat=0):
            self.poll_faster()
        has_excerpt = status.excerpt_serial != (peer.excerpt.serial if peer.excerpt else 0)
        if peer.live and has_excerpt and self.leader is None:
            peer.excerpt = codec.unpack(NodeExcerpt, self._get([f"{name}.excerpt"])[0]) or peer.excerpt
        if peer.live and status.progress.ranks_serial != peer.ranks_serial and self.leader is None:
            peer.ranks_serial = status.progress.ranks_serial
            peer.ranks = codec.unpack(NodeStatus, self._get([f"{name}.ranks"])[0]) or peer.ranks
        if peer.live and status.request.decision > (self._decision[1].number if self._decision else 0):
            if decision := codec.unpack(Decision, self._get([f"{name}.ruling"])[0]):
                self._decision = status.member, decision
        peer.status = status

    def _members_of(self, peer: Peer, status: Status) -> tuple[Member, ...]:
        if status.members_serial != peer.listed[0]:
            if members := codec.unpack(tuple[Member, ...], self._get([f"{status.member.name}.members"])[0]):
                peer.listed = status.members_serial, members
        return peer.listed[1]
