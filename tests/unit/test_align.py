"""The alignment finds the call from which on the ranks pair off by one, and invents none."""

import pytest

from hangdoctor.analysis.divergence.align import Shift, find_shift
from tests.support.histories import History, replayed
from tests.support.programs import all_reduce, program

STEP = [1, 2, 3]  # the lines of one step's calls


def shift(*lines_of_ranks, position):
    made = program(*([all_reduce(line=line) for line in lines] for lines in lines_of_ranks))
    (sequence,) = replayed(History(made, blocking=False).evidence()).sequences
    return find_shift(sequence, position)


def test_ranks_that_make_the_same_calls_have_none():
    assert shift(STEP * 4, STEP * 4, position=12) is None


@pytest.mark.parametrize("extra", [[9], [9, 8]])
def test_the_calls_that_one_rank_inserted(extra):
    usual, odd = STEP * 5, [*STEP, *extra, *STEP * 4]
    assert shift(usual, odd, usual, position=13) == Shift(4, frozenset({1}), len(extra))


def test_a_skipped_call_is_one_that_the_others_inserted():
    usual, odd = STEP * 5, [*STEP, 1, 3, *STEP * 3]
    assert shift(usual, usual, odd, position=13) == Shift(5, frozenset({0, 1}), 1)


def test_the_earlier_of_two_shifts_counts():
    usual = STEP * 6
    assert shift(usual, usual, [*STEP * 2, 8, *STEP * 4], [*STEP, 9, *STEP * 5], position=16).position == 4


def test_a_line_of_its_own_for_one_collective_is_no_shift():
    assert shift(STEP * 5, [1, 7, 3] * 5, position=15) is None


def test_a_shift_after_the_fault_does_not_explain_it():
    assert shift(STEP * 5, [*STEP * 3, 9, *STEP * 2], position=5) is None
