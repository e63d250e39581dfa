"""Who is named a straggler, on modelled NCCL jobs. A host may run ahead of its GPU, or be held by it."""

import numpy as np
import pytest
from msgspec import structs

from hangdoctor.analysis.pace import node_status, step_time, stragglers
from tests.support.timelines import FIRST_LINE, played

STEP_S = 0.1
SYNCS = ["never", "step", "call"]


def work(bound, steps=30, calls=4, ranks=4, noise=0.02, seed=0):
    """The host's and the GPU's work. The part that the job is bound by takes `STEP_S`, and the other a fifth of it."""
    random = np.random.default_rng(seed)
    return {
        part: STEP_S / calls / (1 if part == bound else 5) * random.normal(1, noise, (steps, calls, ranks))
        for part in ("host", "gpu")
    }


def steps_of(parts, **how):
    return node_status.steps_of(played(parts["host"], parts["gpu"], **how), 256)


def found(parts, **how):
    return stragglers.worth_telling(stragglers.find(steps_of(parts, **how)))


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("bound", ["host", "gpu"])
def test_a_slower_rank_is_named_alone_with_its_true_delay_and_the_place_where_it_loses_it(bound, sync):
    parts = work(bound)
    parts[bound][:, 2, 1] += 0.2 * STEP_S
    (straggler,) = found(parts, sync=sync)

    assert (straggler.ranks, straggler.hosts, straggler.until) == ((1,), ("node",), None)
    assert straggler.delay_s == pytest.approx(0.2 * STEP_S, rel=0.2)
    assert straggler.share == pytest.approx(0.2 / 1.2, rel=0.2)
    assert [label.stack.frames[0].line for label in straggler.between] == [FIRST_LINE + 1, FIRST_LINE + 2]


def test_a_slower_gpu_is_named_although_full_queues_give_all_hosts_one_pace():
    parts = work("gpu")
    parts["gpu"][:, :, 3] *= 1.2

    assert [each.ranks for each in found(parts, sync="never", queue=2)] == [(3,)]


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("bound", ["host", "gpu"])
@pytest.mark.parametrize("lag_s", [0.01, 0.04, 0.5])
def test_warm_up_a_checkpoint_and_logging_on_rank_0_name_nobody(bound, sync, lag_s):
    parts = work(bound, steps=200, calls=8, noise=0.04)
    parts["host"][0, 0, 3] += lag_s
    parts["host"][50::50, 0, 0] += lag_s
    parts["host"][:, 0, 0] += 0.003

    assert found(parts, sync=sync) == ()


def test_a_slower_host_that_its_gpu_never_waits_for_costs_nothing():
    parts = work("gpu")
    parts["host"][:, :, 1] *= 2

    assert found(parts, sync="never") == ()


def test_a_short_spell_is_forgotten_and_a_long_one_is_told_with_its_end():
    parts = work("gpu", steps=200)
    parts["gpu"][:25, :, 0] *= 1.5
    parts["gpu"][60:140, :, 2] *= 1.5
    (straggler,) = found(parts)

    assert straggler.ranks == (2,)
    assert (straggler.until - straggler.since).total_seconds() == pytest.approx(80 * 1.5 * STEP_S, rel=0.1)


def test_equally_slow_ranks_are_one_straggler():
    parts = work("gpu", ranks=8)
    parts["gpu"][:, :, 4:6] *= 1.3

    assert [each.ranks for each in found(parts)] == [(4, 5)]


def test_a_spell_keeps_its_start_when_that_has_gone_out_of_sight():
    parts = work("gpu", steps=120)
    parts["gpu"][10:, :, 1] *= 1.3
    replay = played(parts["host"], parts["gpu"])
    (first,) = stragglers.find(steps_of({name: table[:60] for name, table in parts.items()}))
    (recent,) = stragglers.find(node_status.steps_of(replay, 64))
    (joined,) = stragglers.continued([first], [recent])

    assert first.since == joined.since < recent.since and joined.until is None


def test_the_step_time_is_given_now_and_earlier():
    parts = work("gpu", steps=60)
    parts["gpu"][40:] *= 2
    pace = step_time.of(steps_of(parts))

    assert (pace.earlier_s, pace.now_s) == pytest.approx((STEP_S, 2 * STEP_S), rel=0.1)


@pytest.mark.parametrize("field", ["positions", "began_ns", "step_s", "work_s", "with_host_s", "gpu_bound"])
def test_damaged_steps_from_another_node_are_left_out(field):
    parts = work("gpu")
    parts["gpu"][:, :, 1] *= 1.3
    *sound, last = steps_of(parts)
    damaged = structs.replace(last, **{field: getattr(last, field)[:-3]})

    assert [each.ranks for each in stragglers.find([*sound, damaged])] == [(1,)]
