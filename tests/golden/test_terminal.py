import io
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from hangdoctor.model.diagnosis import Note
from hangdoctor.report import terminal
from tests.golden import diagnoses
from tests.golden.gold import golden


def printed(diagnosis, **options):
    console = Console(file=io.StringIO(), width=80, **options)
    console.print(terminal.render(diagnosis, console.width), soft_wrap=True)
    return console.file.getvalue()


def assert_inert(report):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", report)
    assert not re.search(r"^\s*::|##(vso)?\[", report, re.MULTILINE)


@pytest.mark.parametrize("name", diagnoses.EXAMPLES)
def test_report_is_its_golden_file(name):
    report = terminal.text(diagnoses.EXAMPLES[name]())
    assert report == golden(f"{name}.txt", report)


def test_colour_adds_nothing_but_colour():
    diagnosis = diagnoses.through_a_framework()
    coloured = printed(diagnosis, force_terminal=True, color_system="standard")
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == printed(diagnosis) == terminal.text(diagnosis)


@pytest.mark.parametrize("make", [diagnoses.crowded, diagnoses.ring, diagnoses.rank0_only])
def test_thousands_of_ranks_fit_one_screen(make):
    diagnosis = make(4096)
    lines = terminal.text(diagnosis).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert f"help: {diagnosis.findings[0].help}" in lines


def test_whole_text_holds_what_the_screen_leaves_out():
    diagnosis = diagnoses.ring(100)
    assert "rank 99 waits for rank 98" not in terminal.text(diagnosis)
    assert "rank 99 waits for rank 98" in terminal.whole_text(diagnosis)
    assert "torch/distributed/distributed_c10d.py:3000" in terminal.whole_text(diagnoses.inconclusive())


def test_clean_is_one_line_and_its_notes():
    report = terminal.text(replace(diagnoses.clean(), notes=(Note("rank 1 never destroys its group"),)))
    assert report == "clean: no fault in 78 calls of 3 ranks\nnote: rank 1 never destroys its group\n"


def test_text_from_the_job_stays_text():
    diagnosis = diagnoses.hostile()
    for report in (printed(diagnosis), terminal.whole_text(diagnosis)):
        assert_inert(report)
        for piece in ("[bold red]rich[/]", "[/nothing]", r"\x1b[31mred", "::error::forged", "</script>"):
            assert piece in report


PIECES = st.sampled_from(["::error::x", "##[error]", "#", ":", "[", " ", "\n", "\r", "word", "\t", "\x1b[2J", "\u6f22"])


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.lists(PIECES, max_size=60).map("".join), st.integers(40, 120))
def test_no_wrapping_makes_a_command_or_a_long_line(message, width):
    report = terminal.text(diagnoses.crashed(message), width)
    assert_inert(report)
    assert max(map(cell_len, report.splitlines())) <= width
