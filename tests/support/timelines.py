"""Plays a loop of NCCL calls on modelled hosts and GPUs, and gives the replay that its recording would make."""

import numpy as np

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model.evidence import CALL, MARK, TIMED_WAIT, Evidence, Mark, Site, Track
from hangdoctor.model.ops import Signature
from tests.support.histories import Rank, at_line
from tests.support.programs import program

FIRST_LINE = 10
START_NS = 1_900_000_000 * 10**9
TRANSFER_S = 0.0005


def played(host_s, gpu_s, *, sync="step", queue=10**9):
    """Both tables have the work before each call, by step, call and rank.

    `sync` says when a host waits for its GPU: `never`, after each `step` or after each `call`. Apart from that, it runs
    up to `queue` calls ahead.
    """
    steps, calls, size = host_s.shape
    host, ends, rows = np.zeros(size), [0.0], []
    for number, (own_host_s, own_gpu_s) in enumerate(
        zip(host_s.reshape(-1, size), gpu_s.reshape(-1, size), strict=True)
    ):
        launched, host = host, np.maximum(host + own_host_s, ends[max(len(ends) - queue, 0)])
        began = np.maximum(np.maximum(ends[-1], launched) + own_gpu_s, host)
        ends.append(began.max() + TRANSFER_S)
        rows.append((host, began, ends[-1] - began, ends[-2] > host))
        if sync == "call" or (sync == "step" and number % calls == calls - 1):
            host = np.maximum(host, ends[-1])
    ranks = [Rank(program(*[[]] * size), rank, "nccl", "2.13.0", None) for rank in range(size)]
    tracks = [_track(rank, calls, *np.array(rows)[:, :, rank.rank].T) for rank in ranks]
    replay = Replay(pairs=False)
    replay.advance(Evidence(facts=tuple(fact for rank in ranks for fact in rank.facts), tracks=tuple(tracks)))
    return replay


def _track(rank, calls, entered_s, began_s, waited_s, ahead):
    signature = Signature("all_reduce", 0, inputs=((8,),), dtype="float32", device=rank.device)
    sites = tuple(Site(signature, at_line(FIRST_LINE + call)) for call in range(calls))
    numbers = range(len(entered_s))
    ids = [rank.next_id + 2 * number for number in numbers]
    made = [(ids[n], n % calls, n + 1, 0, 0, START_NS + int(entered_s[n] * 1e9)) for n in numbers]
    marks = [(call + 1, Mark.RETURNED, call, 0, -1, 0) for call in ids]
    waits = [(ids[n], began_s[n] * 1e6, waited_s[n] * 1e6, True, False, ahead[n]) for n in numbers]
    return Track(
        rank.name, sites, np.array(made, CALL), np.array(marks, MARK), (), timed_waits=np.array(waits, TIMED_WAIT)
    )
