import json

import jsonschema
import pytest

from hangdoctor.model.diagnosis import Certainty, Ending, Kind, Verdict
from hangdoctor.report import FORMATS
from hangdoctor.report.json import document, schema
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


def closed(part):
    """The schema with no room for keys that it does not describe."""
    if not isinstance(part, dict):
        return part
    return {key: closed(value) for key, value in part.items()} | (
        {"additionalProperties": False} if "required" in part else {}
    )


@pytest.mark.parametrize("make", [*diagnoses.EXAMPLES.values(), diagnoses.hostile])
def test_schema_describes_every_key(make):
    errors = jsonschema.Draft202012Validator(closed(schema())).iter_errors(json.loads(FORMATS["json"](make())))
    assert [error.message for error in errors] == []


def test_schema_refuses_a_clean_verdict_with_findings():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document(diagnoses.crashed()) | {"verdict": "clean"}, schema())


def test_schema_lists_the_values_of_the_model():
    report, finding = schema()["properties"], schema()["$defs"]["finding"]["properties"]
    assert finding["kind"]["enum"] == list(Kind)
    assert finding["certainty"]["enum"] == list(Certainty)
    assert report["verdict"]["enum"] == list(Verdict)
    assert report["job"]["properties"]["ended"]["enum"] == [*Ending, None]
