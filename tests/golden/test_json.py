import json

from hangdoctor.report import FORMATS
from hangdoctor.report.json import document
from tests.golden import diagnoses
from tests.golden.gold import golden


def test_report_is_its_golden_file():
    report = FORMATS["json"](diagnoses.rank0_only())
    assert report == golden("rank0_only.json", report)


def test_stacks_hold_the_frameworks_and_leave_out_torch():
    stack = document(diagnoses.through_a_framework())["findings"][0]["calls"][1]["stack"]
    assert [(frame["file"], frame["package"]) for frame in stack] == [
        (f"{diagnoses.PACKAGES}/lightning/pytorch/trainer/trainer.py", "lightning"),
        ("train.py", None),
    ]


def test_text_from_the_job_comes_back_unchanged_and_is_inert_in_a_log():
    message = diagnoses.HOSTILE + "[\n1,  2]"
    report = FORMATS["json"](diagnoses.crashed(message))
    assert json.loads(report) == document(diagnoses.crashed(message))
    assert report.replace("\n", "").isprintable()
    assert "##[" not in report
    assert not any(line.lstrip().startswith("::") for line in report.splitlines())
