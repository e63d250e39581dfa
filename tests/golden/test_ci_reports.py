import io
import re
from dataclasses import replace

import pytest
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt

from hangdoctor.report import FORMATS, github
from hangdoctor.report.repository import in_repository
from tests.golden import diagnoses
from tests.golden.gold import golden


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    for name in ("GITHUB_WORKSPACE", "CI_PROJECT_DIR", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)


def suite_of(diagnosis):
    (suite,) = JUnitXml.fromstring(FORMATS["junit"](diagnosis).encode())
    return suite


def test_junit_is_its_golden_file():
    report = FORMATS["junit"](diagnoses.rank0_only())
    assert report == golden("rank0_only.xml", report)


@pytest.mark.parametrize(
    ("make", "results"),
    [(diagnoses.clean, [None]), (diagnoses.inconclusive, [Error]), (diagnoses.through_a_framework, [Failure, Failure])],
)
def test_junit_passes_only_a_clean_run(make, results):
    suite = suite_of(make())
    assert [type(case.result[0]) if case.result else None for case in suite] == results
    assert (suite.tests, suite.failures, suite.errors) == (len(results), results.count(Failure), results.count(Error))


def test_junit_tells_alike_findings_apart():
    diagnosis = diagnoses.rank0_only()
    names = [case.name for case in suite_of(replace(diagnosis, findings=diagnosis.findings * 2))]
    assert names == ["missing-call in train.py", "missing-call in train.py (2)"]


def test_junit_keeps_text_from_the_job_as_text():
    (case,) = suite_of(diagnoses.hostile())
    assert r']]><a b="&amp;"/> \x1b[31mred' in case.result[0].message
    assert "</script>" in case.result[0].text


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_holds_a_command_or_an_escape(name):
    report = FORMATS[name](diagnoses.hostile())
    assert "::error::forged" in report
    assert not re.search(r"^\s*::|##\[|[\x00-\x08\x0b-\x1f]", report, re.MULTILINE)


def test_annotation_is_on_the_line_to_change(monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", "/home/ada")
    assert github.commands(diagnoses.rank0_only()) == (
        "::error file=project/train.py,line=28,title=hangdoctor%3A deadlock (proven)"
        "::only rank 0 calls `all_reduce` at call 26 of the default group"
        "%0Ahelp: make the call on every rank, or drop it\n"
    )


def test_only_a_clean_run_has_no_annotation():
    assert github.commands(diagnoses.clean()) == ""
    assert "rank 3 left no recording" in github.commands(diagnoses.inconclusive())


def test_every_form_names_the_premise():
    cases = list(suite_of(diagnoses.provoked()))
    assert [case.name for case in cases] == [f"missing-call in train.py after {name}" for name in ("oom", "clock")]
    assert cases[0].result[0].message.startswith("if rank 1 runs out of memory in step 2, then only rank 0")
    assert "::if rank 0 sees its clock jump ahead, then only rank 0" in github.commands(diagnoses.provoked())


def test_a_clean_rehearsal_says_what_it_covered():
    counts = {each.name: each.value for each in suite_of(diagnoses.rehearsed()).properties()}
    assert counts == {"steps": "20", "ranks": "3", "calls": "78", "lines": "9", "lines-never-ran": "7"}
    assert "train.py:40: dist.barrier()" in github.summary(diagnoses.rehearsed())


def test_an_unsupported_feature_is_an_error_on_its_line():
    (case,) = suite_of(diagnoses.unsupported())
    assert (type(case.result[0]), "CUDA graphs" in case.result[0].message) == (Error, True)
    assert re.match("::error file=train.py,line=12,.*CUDA graphs.*switch", github.commands(diagnoses.unsupported()))


def test_text_from_the_job_cannot_forge_an_annotation():
    (line,) = github.commands(diagnoses.hostile()).splitlines()
    _, head, _ = line.split("::", 2)
    assert [pair.partition("=")[0] for pair in head.split(",")] == ["error file", "line", "title"]
    assert "100%250A" in github.commands(diagnoses.crashed("100%0A"))


def test_text_from_the_job_cannot_leave_the_summarys_code_block():
    tokens = MarkdownIt().parse(github.summary(diagnoses.crashed("x" * 60 + " ``` " + diagnoses.HOSTILE)))
    assert [token.type for token in tokens] == ["heading_open", "inline", "heading_close", "fence"]
    assert tokens[1].content == "hangdoctor: rank-crashed (proven)"
    assert "onerror" in tokens[3].content


def test_summary_that_cannot_be_written_is_only_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    log = io.StringIO()
    github.publish("::error ::found\n", "text", log)
    assert log.getvalue().startswith("::error ::found\nhangdoctor: cannot write the job summary")


def test_paths_start_at_the_repository(tmp_path):
    job = tmp_path / "checkout" / "vendored" / "jobs"
    job.mkdir(parents=True)
    (job.parent / ".git").write_text("gitdir: elsewhere")
    assert in_repository("train.py", str(job)) == "jobs/train.py"
    (tmp_path / "checkout" / ".git").mkdir()
    assert in_repository(str(job / "train.py"), str(job)) == "vendored/jobs/train.py"
    assert in_repository("/opt/train.py", str(job)) == "/opt/train.py"
