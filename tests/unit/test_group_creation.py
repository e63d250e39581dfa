"""Ranks that are all inside `new_group`, as when Gloo has connected some of them to the wrong peer."""

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.model.diagnosis import Ending, Job
from tests.support.histories import History, blamed, kinds, replayed
from tests.support.programs import program


@pytest.mark.parametrize("differs", [True, False])
def test_a_rank_that_makes_another_group_in_that_place_is_the_mismatch(differs):
    history = History(program([], [], [], pair=[0, 2]))
    for rank in history.ranks:
        if differs or rank.rank != 1:
            del rank.facts[6]  # the creation has not returned
    if differs:
        history.ranks[1].facts[4] = structs.replace(history.ranks[1].facts[4], ranks=(0, 1, 2))
    diagnosis = recordings.diagnose(replayed(history.sampled().evidence()), Job(Ending.TIMEOUT))

    wanted = (["group-creation-mismatch"], [1]) if differs else ([], [])
    assert (kinds(diagnosis), blamed(diagnosis)) == wanted
