"""The status of a run folder that no supervisor has kept one for."""

import pytest

from benchmarks import generated
from hangdoctor import rundir
from hangdoctor.model.status import JobState
from hangdoctor.probe import wire
from hangdoctor.sources.recording.tail import TailReader
from hangdoctor.watch import log_status, status
from tests.support import jobs


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return generated.write(tmp_path_factory.mktemp("runs"), 32, 2000)[0]


def calls_of(run, events):
    tracks = [track for each in TailReader(run, [run.logs / "node0-0"], events).read() for track in each.tracks]
    return [call for track in tracks for call in track.calls["id"].tolist()], tracks[-1].after_loss


@pytest.mark.parametrize("events", [40, 2000, 2100])
def test_a_tail_has_just_the_newest_calls_and_says_that_others_are_left_out(run, events):
    (whole, lacks_any), (tail, after_loss) = calls_of(run, 10**6), calls_of(run, events)

    assert tail == whole[-len(tail) :] and abs(len(tail) - events // 4) <= 1
    assert (lacks_any, after_loss) == (False, True)


def test_workers_that_read_short_tails_give_the_same_places(run, monkeypatch):
    whole = status.of(run)
    for name, value in {"EVENTS": 0, "LOGS_PER_WORKER": 8}.items():
        monkeypatch.setattr(log_status, name, value)
    shared = status.of(run)

    assert (shared.state, shared.ranks_seen, shared.places) == (JobState.ENDED, 32, whole.places)
    assert shared.places[0].ranks == (generated.culprit(32),)
    assert shared.step_time.now_s == pytest.approx(whole.step_time.now_s)


def test_a_log_that_ends_inside_a_frame_still_gives_its_newest_whole_calls(tmp_path):
    run, _ = generated.write(tmp_path, 32, 2000)
    whole, _ = calls_of(run, 10**6)
    segment = run.logs / "node0-0" / wire.segment_name(1)
    segment.write_bytes(segment.read_bytes()[:-5])
    tail, _ = calls_of(run, 400)

    assert len(tail) >= 100 and tail[-1] == whole[3 * generated.CALLS_PER_FRAME - 1]


@pytest.mark.parametrize(
    "run", rundir.runs_under(jobs.ROOT / "fixtures" / "recorded" / "1"), ids=lambda run: run.path.parent.name
)
def test_a_recording_of_an_earlier_release_has_a_status_and_no_straggler(run):
    now = status.of(run)

    assert (now.state, now.stragglers) == (JobState.ENDED, ()) and now.ranks_seen and now.places
