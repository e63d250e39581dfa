"""The branch finder names the statement that sent two ranks to different calls."""

import textwrap

import pytest

from hangdoctor.analysis.user_code.branches import find_branch
from hangdoctor.model.stacks import Frame, Stack


def branch(source, maker=None):
    """The sides stand at the calls `a()` and `b()`, and both last made `before()`."""
    source = textwrap.dedent(source)

    def at(call):
        numbers = [number for number, line in enumerate(source.splitlines(), 1) if call in line]
        return Stack((Frame("job.py", numbers[0], "<module>"),)) if numbers else None

    found = find_branch({"job.py": source}, (at("a()"), at("b()")), at("before()"), maker)
    return found and (found.kind, found.maker, source.splitlines()[found.line - 1].strip(), found.singles_out)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if rank == 0:\n  a()\nb()", ("if", 0, "if rank == 0:", True)),
        ("if rank != 0:\n  a()\nb()", ("if", 0, "if rank != 0:", False)),
        ("if is_main_process and step:\n  b()\na()", ("if", 1, "if is_main_process and step:", True)),
        ("if loss < best:\n  a()\nb()", ("if", 0, "if loss < best:", False)),
        ("if flag:\n  b()\nelse:\n  a()", ("arms", 1, "if flag:", False)),
        ("for batch in data:\n  before()\n  a()\nb()", ("loop", 0, "for batch in data:", False)),
        ("while True:\n  a()\n  before()\n  if done:\n    break\nb()", ("break", 0, "break", False)),
        ("for x in data:\n  b()\n  before()\n  if nan:\n    continue\n  a()", ("continue", 0, "continue", False)),
        ("try:\n  a()\nexcept OSError:\n  pass\nb()", ("except", 0, "except OSError:", False)),
        ("try:\n  a()\nexcept OSError:\n  raise\nb()", None),
        ("if __name__ == '__main__':\n  a()\nb()", None),
        ("a()\nb()", None),
        ("if rank == 0\n  a()\nb()", None),  # it does not parse
    ],
)
def test_the_statement_that_parts_two_sides(source, expected):
    assert branch(source) == expected


def test_only_the_guard_of_the_side_known_to_have_made_the_extra_call_counts():
    source = "if rank == 0:\n  a()\nif step == 3:\n  b()"
    assert (branch(source)[2], branch(source, maker=1)[2]) == ("if rank == 0:", "if step == 3:")
