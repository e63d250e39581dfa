"""The screen of `hangdoctor status`."""

import json

import pytest
from msgspec import structs
from rich.cells import cell_len

from hangdoctor.model.diagnosis import Label
from hangdoctor.model.status import Awaiting, JobState, JobStatus, StepTime
from hangdoctor.report import status as report
from tests.golden import diagnoses
from tests.golden.gold import golden
from tests.golden.test_terminal import assert_inert


def stalled(host="node-b"):
    diagnosis = diagnoses.slow(host)
    return JobStatus(
        state=JobState.STALLED,
        folder="/runs/run-20300304-090000.000-abcdefgh",
        root=diagnoses.ROOT,
        ranks_seen=3,
        ranks_expected=3,
        hosts=2,
        idle_s=61.0,
        last_progress=diagnosis.stall.began,
        step_time=StepTime(2.5, 2.0, 0.2),
        places=diagnosis.findings[0].calls,
        awaiting=(Awaiting((1, 2), (0,), ("node-a",)),),
        stragglers=diagnosis.stragglers,
    )


def test_the_screen_is_its_golden_file():
    screen = report.render(stalled(), 80).plain + "\n"

    assert screen == golden("status.txt", screen)


@pytest.mark.parametrize("width", [80, 200])
def test_a_thousand_places_and_hostile_names_fit_one_screen_as_text(width):
    places = tuple(Label((rank,), diagnoses.HOSTILE, stack=diagnoses.at(rank)) for rank in range(1024))
    waits = tuple(Awaiting((rank,), (rank + 1,), (diagnoses.HOSTILE,)) for rank in range(1024))
    status = structs.replace(stalled(diagnoses.HOSTILE), places=places, awaiting=waits, outcome=diagnoses.HOSTILE)
    screen, document = report.render(status, width).plain, report.as_json(status)

    assert len(screen.splitlines()) <= report.USUAL_HEIGHT and max(map(cell_len, screen.splitlines())) <= width
    assert_inert(screen + "\n" + document)
    assert len(json.loads(document)["places"]) == 1024
