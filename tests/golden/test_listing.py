"""The tables of `hangdoctor log`. Names that come from the job never decide what is compared."""

from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.model.listing import ListedCall
from hangdoctor.model.ops import Signature
from hangdoctor.report import listing


def call(rank, text, group="1", entered_ns=0, wait_s=None):
    return ListedCall(
        world=WorldId(),
        rank=rank,
        group=GroupRef(group, (0, 1), role="tp"),
        index=1,
        text=text,
        signature=Signature("all_reduce", 0),
        peer=None,
        root=None,
        thread=None,
        entered_ns=entered_ns,
        utc_offset_s=3600,
        wait_s=wait_s,
        state="waited",
        stack=None,
    )


def test_groups_with_one_role_get_a_table_each():
    lines = list(listing.side_by_side([call(0, "first", group="1"), call(0, "second", group="2")], 120))

    assert [line.split()[-1] for line in lines if line.split()[0] == "1"] == ["first", "second"]


def test_calls_that_differ_only_after_two_spaces_are_marked():
    *_, row = listing.side_by_side([call(0, "all-gather of `a  b`"), call(1, "all-gather of `a  c`")], 120)

    assert row.startswith(">")


def test_a_row_has_the_first_ranks_time_of_day_and_the_longest_wait():
    calls = [call(0, "same", entered_ns=5 * 10**9, wait_s=0.001), call(1, "same", entered_ns=2 * 10**9, wait_s=3.0)]
    *_, row = listing.side_by_side(calls, 120)

    assert row.split() == ["1", "01:00:02.000", "3.0", "s", "same"]
