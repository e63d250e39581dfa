"""Every broken job gets its finding, live and from its recording, and every repaired twin is clean."""

import json
import shutil

import pytest

from tests.support import jobs

CASES = sorted(path.parent for path in (jobs.ROOT / "fixtures" / "jobs").glob("*/case.json"))


def check(tmp_path, folder, name):
    """A case whose own options have a timeout is one that nothing else ends."""
    case = json.loads((folder / "case.json").read_text())
    shutil.copy(folder / name, tmp_path)
    timed = "--timeout" in case["options"]
    case["options"] = [] if timed else case["options"]
    timeout = "6" if timed and name == "broken.py" else "60"
    return case, jobs.check(
        tmp_path, jobs.ranks(case["ranks"], tmp_path / name), "--timeout", timeout, *case["options"]
    )


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_broken(tmp_path, folder):
    case, result = check(tmp_path, folder, "broken.py")

    assert (result.code, result.first["kind"]) == (1, case["kind"]), result.err
    blamed = sorted({rank for finding in result.report["findings"] for rank in finding["culprits"]})
    assert blamed == case["culprits"], result.err
    assert case["ended"] in (None, result.report["job"]["ended"]), result.err
    assert any(line.endswith("# fault") for line in result.lines()), result.err
    assert (result.first["certainty"] == "predicted") == ("--as" in case["options"] and case["bare"] == "passes")

    later = json.loads(jobs.cli("analyze", "--json", "-", *case["options"], result.run).stdout)
    assert later["findings"] == result.report["findings"]


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_repaired(tmp_path, folder):
    case, result = check(tmp_path, folder, "fixed.py")

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
    assert result.report["ranks"] == {"seen": case["ranks"], "expected": case["ranks"]}
