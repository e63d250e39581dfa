"""What nodes hand each other is untrusted, and what they print must survive a log collector."""

import contextlib
import json
import random
import time
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import generated
from hangdoctor import api, rundir
from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.knowledge import frameworks
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model import facts
from hangdoctor.model.cluster import Action, Decision, Member, NodeExcerpt, NodeProgress, Request, Status
from hangdoctor.model.diagnosis import Certainty, Diagnosis, Finding, Kind, Label, Verdict
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.sources.cluster import codec, digest, excerpt, excerpt_cut, nodes
from hangdoctor.watch.cluster import peers as peers_module
from hangdoctor.watch.cluster.peers import Peers
from tests.support.jobs import ROOT, until
from tests.support.public_names import key_paths

A, B = Member("0000000-aaaaaaaa", "node-a", (0,), "run-a"), Member("0000001-bbbbbbbb", "node-b", (1,), "run-b")
RECORDED = rundir.runs_under(ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs")[0]


def judged(stream):
    replay = Replay()
    for evidence in stream:
        replay.advance(evidence)
    return recordings.diagnose(replay)


def cut(most_bytes=digest.MOST_BYTES, logs=slice(None), **more):
    tails = [excerpt_cut.LogTail(folder) for folder in sorted(RECORDED.logs.iterdir())[logs]]
    return excerpt_cut.cut(NodeExcerpt(**{"member": A, "serial": 1, **more}), tails, {}, most_bytes)


def gathered(*texts, chunk=100):
    digests = digest.Digests()
    for text in texts:
        data = text.encode()
        assert b"".join(digests.sift(data[n : n + chunk] for n in range(0, len(data), chunk))) == data
    return digests.newest()


def test_a_decision_arrives_as_it_was_sent():
    decision = Decision(number=1, action=Action.STOP, round=2, diagnosis=api.analyze(RECORDED.path))
    assert codec.unpack(Decision, codec.pack(decision)) == decision


def test_numpys_numbers_and_a_file_name_that_is_not_utf8_arrive():
    label = Label((np.int64(3),), "barrier", stack=Stack((Frame("caf\udce9.py", 1, "main"),)))
    finding = Finding(kind=Kind.MISSING_CALL, certainty=Certainty.PROVEN, message="", help="", calls=(label,))
    diagnosis = Diagnosis(verdict=Verdict.FAULT, findings=(finding,), deadlocked=np.True_)
    decision = Decision(number=1, action=Action.STOP, round=2, diagnosis=diagnosis)
    status = Status(member=A, progress=NodeProgress(stalled_s=np.float64(2.5)))

    assert codec.unpack(Decision, codec.pack(decision)) == decision
    assert codec.unpack(Status, codec.pack(status)) == status


@pytest.mark.parametrize(("pattern", "kind"), [("*-????????", Status), ("*.ruling", Decision)])
def test_fields_keep_the_names_under_which_an_earlier_release_sent_them(pattern, kind):
    sent = min((ROOT / "fixtures/recorded/1/two_nodes/runs/.jobs").glob(f"*/{pattern}")).read_bytes()
    (_, old), (_, new) = (json.loads(zlib.decompress(each)) for each in (sent, codec.pack(codec.unpack(kind, sent))))
    assert set(key_paths(old)) - set(key_paths(new)) == set()


@pytest.mark.parametrize(
    "change",
    [{"beat": "1"}, {"beat": True}, {"phase": "asleep"}, {"member": None}, {"vigour": {"stalled_s": float("inf")}}],
)
def test_a_status_with_a_wrong_value_is_no_status(change):
    version, raw = json.loads(zlib.decompress(codec.pack(Status(member=A))))
    assert codec.unpack(Status, zlib.compress(json.dumps([version, {**raw, "new": 1}]).encode())) == Status(member=A)
    assert codec.unpack(Status, zlib.compress(json.dumps([version, {**raw, **change}]).encode())) is None


@pytest.mark.parametrize("data", [None, b"", b"text", zlib.compress(b"[" * 10**5), zlib.compress(b"[2,{}]")])
def test_other_bytes_are_no_status(data):
    assert codec.unpack(Status, data) is None


def test_an_excerpt_gives_the_calls_that_the_whole_logs_give():
    whole, part = api.analyze(RECORDED.path), judged(excerpt.read([codec.unpack(NodeExcerpt, cut())]))
    assert part.findings[0].culprits == whole.findings[0].culprits == (0,)
    assert part.findings[0].calls == whole.findings[0].calls


def test_an_excerpt_that_must_be_small_loses_calls_and_then_ranks_but_blames_no_other():
    size = len(cut())
    for most_bytes in range(500, size, size // 12):
        packed = cut(most_bytes)
        assert len(packed) <= most_bytes
        found = judged(excerpt.read([codec.unpack(NodeExcerpt, packed)]))
        assert found.verdict != "clean" and all(set(each.culprits) <= {0} for each in found.findings)


def test_a_digest_survives_prefixes_shuffling_and_repeats():
    packed = cut()
    lines = [f'{{"log":"[pod-3] {line}\\n"}}' for line in digest.lines(packed)] * 2 + ["step 7 loss 0.3"] * 9
    random.Random(0).shuffle(lines)
    assert gathered("\n".join(lines)) == ([codec.unpack(NodeExcerpt, packed)], [])


def test_a_digest_with_a_damaged_line_is_a_gap():
    first, *rest = digest.lines(cut())
    excerpts, gaps = gathered("\n".join([first[:100] + first[104:], *rest]))
    assert excerpts == [] and "lack lines" in gaps[0].message


def test_a_node_that_missed_the_last_round_is_lost_and_its_old_digest_is_not_used():
    old = cut(logs=slice(1, None), member=B, round=5, key="job")
    new = cut(logs=slice(1), round=9, key="job", members=(A, B))
    excerpts, _ = gathered("\n".join(digest.lines(old)), "\n".join(digest.lines(new)))
    diagnosis = judged(nodes.read([], excerpts))
    assert diagnosis.findings == () and B.lost in diagnosis.gaps


def test_a_node_that_met_the_wrong_leader_first_finds_the_right_one(tmp_path):
    last = Member("0000002-cccccccc", "node-c", (2,), "run-c")
    with contextlib.ExitStack() as stack:

        def start(member):
            peers = stack.enter_context(contextlib.closing(Peers(member, tmp_path, "job")))
            peers.size = 3
            return peers

        middle, follower = start(B), start(last)
        middle.update(request=Request(members=(B, last)))
        until(lambda: follower.leader and follower.leader.request.members)
        start(A)
        until(lambda: follower.leader.member == A)

        assert middle.leader.member == A


def test_a_leader_that_reads_slowly_keeps_its_heartbeat_and_loses_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(peers_module, "KEYS_PER_READ", 1)
    monkeypatch.setattr(peers_module, "BEAT_S", 0)
    members = [Member(f"{rank:07d}-aaaaaaaa", "node", (rank,), "run") for rank in range(6)]
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(contextlib.closing(Peers(each, tmp_path, "job"))) for each in members]
        for each in everyone:
            each.size = 6
        leader = everyone[0]
        until(lambda: len(leader.present) == 5)
        get, seen, late_s = leader._get, [], [0]
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + late_s[0])

        def slow_get(keys):
            """By the clock each read takes 10 s, and all five longer than a node may be silent."""
            seen.append((leader.status.heartbeat, len(leader.present)))
            before = [store.get(keys) for store in leader._kv_stores()]
            late_s[0] += 10
            until(lambda: before != [store.get(keys) for store in leader._kv_stores()] or len(seen) > 12)
            return get(keys)

        monkeypatch.setattr(peers_module, "time", clock)
        leader._get = slow_get
        until(lambda: len(seen) > 12)

    assert len({heartbeat for heartbeat, _ in seen[:12]}) == 12
    assert {present for _, present in seen[:12]} == {5}


def test_a_large_job_sends_fewer_events_but_all_from_a_call_that_may_still_run(tmp_path):
    run, _ = generated.write(tmp_path, 32, 1000)
    tail = excerpt_cut.LogTail(min(run.logs.iterdir()))
    oldest_open = {tail.process: int(tail.events["id"][-2000])}

    assert excerpt_cut.events_to_send([tail], 1024, {}) == 4096
    assert excerpt_cut.events_to_send([tail], 16384, {}) == 1024
    count = excerpt_cut.events_to_send([tail], 16384, oldest_open)
    packed = excerpt_cut.cut(NodeExcerpt(member=A, serial=1), [tail], {}, 1 << 20, count)
    (track,) = (track for each in excerpt.read([codec.unpack(NodeExcerpt, packed)]) for track in each.tracks)
    assert tail.events["id"][0] < track.calls["id"][0] < oldest_open[tail.process]


def worlds(*claims):
    replay = Replay()
    for number, (host, address, store) in enumerate(claims):
        started = facts.Started(process=host, host=host, addresses=(address, "172.17.0.1"))
        opening = facts.GroupOpening(process=host, group=0, how="init_process_group", store=store, rank=number, size=2)
        replay.advance(Evidence(facts=(started, opening)))
    return len(replay.registry.worlds)


def test_a_store_is_the_same_under_the_address_of_the_host_that_calls_it_local():
    server, client = ("a", "10.0.0.1", "tcp:a:29500"), ("b", "10.0.0.2", "tcp:10.0.0.1:29500")
    assert worlds(server, client) == worlds(client, server) == 1
    assert worlds(server, ("b", "10.0.0.2", "tcp:b:29500")) == 2
    assert worlds(server, ("b", "10.0.0.2", "tcp:10.0.0.3:29500")) == 2


def test_a_frameworks_remedy_is_given_only_for_the_side_at_fault():
    logs = Label((0,), "all_reduce", stack=Stack((Frame("module.py", 1, "log", "lightning"), Frame("t.py", 2, "f"))))
    plain = Label((1,), "barrier", stack=Stack((Frame("t.py", 3, "f"),)))
    finding = Finding(kind=Kind.MISSING_CALL, certainty=Certainty.PROVEN, message="", help="ours", calls=(logs, plain))

    advised = frameworks.advised(finding, {"lightning": "2.6.6", "numpy": "2.0"})
    assert "rank_zero_only" in advised.help and advised.details == ("versions: lightning 2.6.6",)
    assert frameworks.advised(replace(finding, calls=(plain, logs)), {}).help == "ours"
