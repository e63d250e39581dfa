"""What the health of GPUs and ports adds to a finding. Only what stops work, and fits the stall's time, names one."""

import contextlib
import json
import os
import shutil
from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor import rundir
from hangdoctor.analysis.diagnose import recordings
from hangdoctor.model import facts
from hangdoctor.model.cluster import Member, NodeExcerpt
from hangdoctor.probe import wire
from hangdoctor.probe.writer import LogWriter
from hangdoctor.sources.cluster import codec, excerpt, excerpt_cut
from hangdoctor.supervisor.health.monitor import HealthMonitor
from hangdoctor.supervisor.health.onsets import Onsets
from hangdoctor.supervisor.health.ports import PortWatch
from tests.support import jobs
from tests.support.histories import History, replayed
from tests.support.ports import set_port
from tests.support.programs import all_reduce, program

NOW, LONG_AGO, MUCH_LATER = 0, -3630 * 10**9, 3630 * 10**9  # a history's calls are made at about time 0
DOWN = facts.PortReading(adapter="mlx5_1", port="1", state="DOWN", lost_ns=(NOW,), opened=True)


def finding(history, gpus=(), ports=(), hosts="aabb"):
    """`gpus` has, by rank, how its GPU differs from a healthy one. `ports` are those of each host but `a`."""
    for rank, host in zip(history.ranks, hosts, strict=False):
        rank.facts[0] = structs.replace(rank.facts[0], host=host)
        fields = {"uuid": f"uuid{rank.rank}", "bus": f"0000:0{rank.rank}:00.0", "use_percent": 100}
        gpu = facts.GpuReading(**fields | dict(gpus).get(rank.rank, {}))
        rank.fact(facts.HealthRead, round=3, gpus=(gpu,), ports=ports if host != "a" else ())
    return recordings.diagnose(replayed(history.evidence())).findings[0]


def all_entered():
    return History(program(*[[all_reduce()] * 3] * 4), backend="nccl").queues(world=1).sampled()


def rank_1_stuck():
    return History(program([all_reduce()] * 2, [all_reduce()])).sampled()


def oddities(found):
    return [detail for detail in found.details if detail.startswith("perhaps unrelated: ")]


@pytest.mark.parametrize(
    ("gpu", "words", "advice"),
    [
        ({"failure": "lost", "use_percent": None}, "is lost", "drain b "),
        ({"xids": ((48, NOW),)}, "reports Xid 48 (a double-bit ECC error)", "drain b "),
        ({"xids": ((95, LONG_AGO), (95, NOW), (95, MUCH_LATER))}, "reports Xid 95", "drain b "),
        ({"xids": ((45, NOW), (119, NOW)), "silent_s": 9}, "reports Xid 119", "have that GPU reset"),
    ],
)
def test_a_failed_gpu_names_its_rank(gpu, words, advice):
    found = finding(all_entered(), {2: gpu})

    assert (found.kind.value, found.certainty.value, found.culprits) == ("transport", "likely", (2,))
    assert found.message.startswith(f"GPU 0000:02:00.0 on b, that of rank 2, {words}")
    assert found.help.startswith(advice)


def test_the_neighbours_of_a_failed_gpu_are_not_blamed_for_what_it_does_to_them():
    neighbours = {0: {"xids": ((74, NOW),)}, 1: {"xids": ((94, NOW), (119, NOW))}, 2: {"failure": "reset"}}
    found = finding(all_entered(), {**neighbours, 3: {"xids": ((79, NOW),)}}, (DOWN,))

    assert found.culprits == (3,) and "Xid 79" in found.message


def test_an_nvlink_is_named_and_blames_no_rank():
    found = finding(all_entered(), {1: {"xids": ((74, NOW),)}})

    assert found.culprits == () and "Xid 74 (an NVLink error)" in found.message


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ({"xids": ((48, LONG_AGO),)}, "60 min before the stall"),
        ({"xids": ((119, MUCH_LATER),)}, "60 min into the stall"),
        ({"xids": ((31, NOW),)}, "usually comes from a program"),
        ({"xids": ((145, NOW),)}, "an NVLink event"),
        ({"ecc_errors": 2}, "2 uncorrectable ECC errors"),
        ({"failure": "reset"}, "needs a reset"),
        ({"use_percent": 0}, "is idle"),
        ({"slowdown": "heat"}, "slowed down for heat"),
        ({"silent_s": 3, "use_percent": None}, "driver on b has not answered for 3 s"),
    ],
)
def test_a_lesser_sign_is_shown_and_blames_nobody(gpu, words):
    found = finding(all_entered(), {2: gpu})

    assert found.culprits == () and "have all entered it" in found.message
    assert [words in oddity for oddity in oddities(found)] == [True]


@pytest.mark.parametrize(
    "gpus",
    [
        {},
        {2: {"xids": ((63, NOW), (31, LONG_AGO))}},
        {2: {"use_percent": 60, "silent_s": 0.3}},
        dict.fromkeys(range(3), {"use_percent": 0}),
        dict.fromkeys(range(4), {"slowdown": "power"}),
    ],
)
def test_what_does_not_stand_out_is_not_shown(gpus):
    found = finding(all_entered(), gpus)

    assert (found.culprits, oddities(found)) == ((), [])
    assert "NVML shows nothing wrong with the GPUs of ranks 0-3" in found.details


def test_a_reading_from_before_the_stall_says_nothing():
    history = History(program(*[[all_reduce()] * 3] * 2), backend="nccl")
    idle = facts.GpuReading(uuid="uuid", use_percent=0, silent_s=9)
    history.ranks[0].facts.append(facts.HealthRead(process="rank0", at=1, round=1, gpus=(idle,)))
    (found,) = recordings.diagnose(replayed(history.queues(world=1).sampled().evidence())).findings

    assert not any("unrelated" in detail or "NVML" in detail for detail in found.details)


def test_a_port_that_went_down_with_the_stall_is_named_and_blames_no_rank():
    found = finding(all_entered(), ports=(DOWN,))

    assert found.message == "port 1 of network adapter mlx5_1 on b lost its link, and is now DOWN"
    assert found.culprits == () and found.help.endswith("restart without b")


@pytest.mark.parametrize(
    ("port", "hosts", "words"),
    [
        ({}, "bbbb", ["lost its link, and is now DOWN"]),
        ({"lost_ns": (LONG_AGO,)}, "aabb", ["60 min before the stall"]),
        ({"lost_ns": (MUCH_LATER,)}, "aabb", ["60 min into the stall"]),
        ({"lost_ns": (LONG_AGO, MUCH_LATER), "state": "ACTIVE"}, "aabb", []),
        ({"opened": False}, "aabb", []),
    ],
)
def test_a_port_that_cannot_have_stopped_the_call_is_not_the_cause(port, hosts, words):
    found = finding(all_entered(), ports=(replace(DOWN, **port),), hosts=hosts)

    assert "have all entered it" in found.message and "restart without" not in found.help
    assert all(each in oddity for each, oddity in zip(words, oddities(found), strict=True))


def test_ports_that_go_down_on_several_hosts_point_at_a_switch():
    found = finding(all_entered(), ports=(DOWN,), hosts="abcc")

    assert found.help == "ports of b, c lost their links together, so have the switches between them checked"


def test_a_stuck_ranks_failed_gpu_is_told():
    found, healthy = finding(rank_1_stuck(), {1: {"failure": "lost"}}), finding(rank_1_stuck(), {1: {"use_percent": 0}})

    assert (found.kind.value, found.culprits) == ("rank-stuck", (1,))
    assert "that of rank 1, is lost" in found.details[0] and found.help.startswith("drain a ")
    assert not healthy.details and "drain" not in healthy.help


def test_a_stuck_rank_may_have_worked_for_long_before_its_gpu_failed():
    later, earlier = (finding(rank_1_stuck(), {1: {"xids": ((79, when),)}}) for when in (MUCH_LATER, LONG_AGO))

    assert later.help.startswith("drain a ") and "drain" not in earlier.help


def test_an_error_that_repeats_keeps_the_time_at_which_it_began():
    onsets = Onsets()
    for time_s in (5, *range(1000, 2000, 6)):
        onsets = onsets.with_error(time_s * 10**9)

    assert onsets.times_ns == (5 * 10**9, 1000 * 10**9)


def test_only_ports_that_lose_their_link_are_read(tmp_path):
    for adapter in ("steady", "fails", "flaps", "vanishes", "reset"):
        set_port(tmp_path, adapter, "4: ACTIVE", times_down=5)
    set_port(tmp_path, "no-counter", "4: ACTIVE")
    set_port(tmp_path, "unused", "1: DOWN", times_down=0)
    ports = PortWatch(tmp_path)
    ports.look()
    set_port(tmp_path, "fails", "1: DOWN")
    set_port(tmp_path, "flaps", "4: ACTIVE", times_down=6)
    set_port(tmp_path, "reset", "4: ACTIVE", times_down=0)
    set_port(tmp_path, "unused", "1: DOWN", times_down=1)
    shutil.rmtree(tmp_path / "vanishes")
    ports.look()
    first = ports.readings()
    ports.look()

    assert {port["adapter"]: port["state"] for port in first} == {
        "fails": "DOWN",
        "flaps": "ACTIVE",
        "vanishes": "GONE",
    }
    assert ports.readings() == first


def test_without_a_gpu_nothing_starts():
    health = HealthMonitor()
    health.watch({"rank0": []})

    assert (health.pid, health.read({"rank0": os.getpid()}, thorough=True)) == (None, {})


@pytest.mark.parametrize("broken", ["pynvml.py", "libnvidia-ml.so.1"])
def test_without_nvml_nothing_is_read_and_nothing_stays(broken, tmp_path, monkeypatch):
    (tmp_path / broken).write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with contextlib.closing(HealthMonitor()) as health:
        health.watch({"rank0": ["uuid0"]})
        pid = health.pid
        jobs.until(lambda: not jobs.is_alive(pid))
        health.watch({"rank0": ["uuid0"], "rank1": ["uuid1"]})

        assert (health.read({"rank0": os.getpid()}, thorough=True), health.pid) == ({}, pid)


def test_the_newest_reading_reaches_other_nodes_even_from_where_the_log_was_cut(tmp_path):
    (recorded,) = rundir.runs_under(jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "both-send")
    log = shutil.copytree(min(recorded.logs.iterdir()), tmp_path / "logs" / "rank")
    (cut,) = [fact["at"] for fact in excerpt_cut.LogTail(log).head if fact["type"] == "stopped"]
    with contextlib.closing(LogWriter(str(log))) as writer:
        for number in range(3):
            fact = {"type": "health", "at": cut, "round": number, "gpus": [{"uuid": "u", "xids": [[79, 1]]}]}
            writer.add(wire.frame(wire.FACT, json.dumps(fact).encode()))
    blank = NodeExcerpt(member=Member("0-a", "a", (0,), "run"), serial=1)
    sent = codec.unpack(NodeExcerpt, excerpt_cut.cut(blank, [excerpt_cut.LogTail(log)], {}, 1 << 20))

    (read,) = [fact for each in excerpt.read([sent]) for fact in each.facts if isinstance(fact, facts.HealthRead)]
    assert (read.round, read.gpus) == (2, (facts.GpuReading(uuid="u", xids=((79, 1),)),))
