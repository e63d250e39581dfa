"""`check` as other programs meet it: CI services, the action, a project's settings, the Python API and a shell."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml
from junitparser import JUnitXml

import hangdoctor
from tests.golden.diagnoses import HOSTILE
from tests.programs import program
from tests.support import jobs

ACTION = jobs.ROOT / "action.yml"
BROKEN = jobs.ROOT / "fixtures" / "jobs" / "missing_call_rank0_logs" / "broken.py"
WRONG_SUM = """
def add_up():
    dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
add_up()
"""


def accept(folder, *places):
    entries = (
        f'[[tool.hangdoctor.accept]]\nkind = "{kind}"\nplace = "{place}"\nreason = "known"\n' for kind, place in places
    )
    (folder / "pyproject.toml").write_text("".join(entries))


def run_action(tmp_path, mode, command, options):
    """Its second step, as a runner would run it, with this environment in the place of the one that it installs."""
    (tmp_path / "repo" / "jobs").mkdir(parents=True)
    shutil.copy(BROKEN, tmp_path / "repo" / "jobs" / "train.py")
    (tmp_path / "hangdoctor").symlink_to(sys.prefix)
    files = {name: str(tmp_path / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    runner = jobs.environment(
        **files,
        GITHUB_ACTIONS="true",
        GITHUB_WORKSPACE=str(tmp_path / "repo"),
        RUNNER_TEMP=str(tmp_path),
        ACTION_MODE=mode,
        ACTION_COMMAND=command,
        ACTION_OPTIONS=f"{options}\n--dir {tmp_path / 'runs'}",
    )
    step = yaml.safe_load(ACTION.read_text())["runs"]["steps"][-1]
    shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(shell, cwd=tmp_path / "repo" / "jobs", env=runner, capture_output=True, text=True)


def test_action_refuses_an_unknown_mode(tmp_path):
    done = run_action(tmp_path, "run", "true", "")

    assert (done.returncode, "must be check or rehearse" in done.stdout) == (2, True)


@pytest.mark.parametrize(
    ("mode", "command", "options"),
    [("check", shlex.join(jobs.ranks(3, "train.py")), "--expect-ranks 3"), ("rehearse", "'train.py'\n", "--ranks 3")],
    ids=["check", "rehearse"],
)
def test_action_annotates_the_line_and_keeps_the_reports(tmp_path, mode, command, options):
    done = run_action(tmp_path, mode, command, options)

    line = 1 + next(n for n, text in enumerate(BROKEN.read_text().splitlines()) if text.endswith("# fault"))
    outputs = dict(pair.split("=", 1) for pair in (tmp_path / "GITHUB_OUTPUT").read_text().splitlines())
    assert (done.returncode, outputs["verdict"]) == (1, "fault"), done.stderr
    assert re.findall(r"^::error file=(.*?),line=(\d+)", done.stderr, re.M) == [("jobs/train.py", str(line))]
    assert "only rank 0 calls `all_reduce`" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()
    ((case,),) = JUnitXml.fromfile(f"{outputs['reports']}/junit.xml")
    assert (case.name, case.result[0].type) == ("missing-call in jobs/train.py", "missing-call")
    with open(f"{outputs['reports']}/report.json") as report:
        jsonschema.validate(json.load(report), hangdoctor.schema())


def test_example_workflow_passes_actionlint(tmp_path):
    """With the action as a local one, whose inputs and outputs actionlint then checks too."""
    workflows = tmp_path / ".github" / "workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ACTION, tmp_path)
    example = (jobs.ROOT / "docs" / "examples" / "github-workflow.yml").read_text()
    (workflows / "published.yml").write_text(example)
    (workflows / "local.yml").write_text(example.replace("OWNER/hangdoctor@main", "./"))
    (workflows / "mistyped.yml").write_text(example.replace("OWNER/hangdoctor@main", "./").replace("options:", "opts:"))
    done = subprocess.run([program("actionlint"), "-oneline"], cwd=tmp_path, capture_output=True, text=True)

    (complaint,) = done.stdout.splitlines()
    assert re.match(r'.github/workflows/mistyped.yml.*input "opts" is not defined', complaint)


def test_exception_text_stays_text_in_every_report(tmp_path):
    body = f"dist.barrier()\nif rank == 1:\n    raise ValueError({HOSTILE.splitlines()[0] + ' ::error::forged'!r}\n"
    body += "        + '\\n::error::forged\\n##[error]forged')\ndist.barrier()\n"
    quietly = ["sh", "-c", 'exec "$@" 2>job.log', "sh", *jobs.ranks(2, jobs.script(tmp_path, body))]
    runner = jobs.environment(GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"))
    result = jobs.check(tmp_path, quietly, "--html", "report.html", "--junit", "junit.xml", env=runner)

    assert (result.first["kind"], result.first["culprits"]) == ("rank-crashed", [1])
    assert HOSTILE.splitlines()[0].replace("\udc80", "")[:100] in result.first["message"]
    jsonschema.validate(result.report, hangdoctor.schema())
    log, annotations = re.subn(r"^::error file=job.py,line=\d+,title=hangdoctor.*\n", "", result.err, flags=re.M)
    assert annotations == 1
    written = [
        *(tmp_path / name for name in ("report.json", "report.html", "junit.xml", "summary.md")),
        result.run / "report.txt",
    ]
    for report in (log, *(path.read_text() for path in written)):
        assert "[bold" in report
        assert not re.search(r"^\s*::|##\[|[\x00-\x08\x0b-\x1f]", report, re.M)
    assert "<img" not in (tmp_path / "report.html").read_text()
    ((case,),) = JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    assert '</script> ]]><a b="&amp;"/>' in case.result[0].message


def test_run_that_recorded_nothing_fails_in_every_form(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.hangdoctor.check]\njunit = "out/junit.xml"')
    result = jobs.check(tmp_path, ["true"], env=jobs.environment(GITHUB_ACTIONS="true"))

    assert result.code == 3
    assert re.search("^::error title=.*no rank was recorded", result.err, re.M)
    assert JUnitXml.fromfile(str(tmp_path / "out" / "junit.xml")).errors == 1
    jsonschema.validate(result.report, hangdoctor.schema())


def test_mistyped_setting_stops_before_the_job(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.hangdoctor]\ntimout = 3")
    result = jobs.check(tmp_path, ["touch", "started"])

    assert (result.code, (tmp_path / "started").exists()) == (2, False)
    assert "did you mean `timeout`?" in result.err


def test_accepted_finding_is_a_note_and_hides_no_other(tmp_path):
    job = jobs.script(tmp_path, WRONG_SUM + "dist.all_reduce(torch.ones(2), async_op=True)\ndist.barrier()\n")
    accept(tmp_path, ("argument-mismatch", "job.py:add_up"), ("unwaited-work", "job.py:1"), ("unwaited-work", "ob.py"))
    result = jobs.check(tmp_path, jobs.ranks(2, job))

    assert (result.code, [finding["kind"] for finding in result.report["findings"]]) == (1, ["unwaited-work"])
    accepted, *unmatched = (note["message"] for note in result.report["notes"])
    assert accepted.startswith("accepted `argument-mismatch` at job.py:add_up (known): ranks disagree")
    assert ["matches no finding" in note for note in unmatched] == [True, True]

    line = result.first["calls"][0]["stack"][0]["line"]
    accept(tmp_path, ("argument-mismatch", "job.py"), ("unwaited-work", f"{tmp_path.name}/job.py:{line}"))
    later = jobs.cli("analyze", result.run, cwd=tmp_path)
    assert (later.returncode, later.stdout.count("note: accepted")) == (0, 2), later.stdout


def test_accepting_a_deadlock_does_not_pass_it(tmp_path):
    accept(tmp_path, ("wait-cycle", "job.py"))
    result = jobs.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, "dist.recv(torch.ones(1), 1 - rank)")))

    assert (result.code, result.first["kind"]) == (1, "wait-cycle")
    assert "only in a job that ends with code 0" in result.report["notes"][0]["message"]


def test_examples_of_the_api_page_run(tmp_path):
    page = (jobs.ROOT / "docs" / "api.md").read_text()
    (tmp_path / "example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    shutil.copy(BROKEN, tmp_path / "train.py")
    environment = jobs.environment(XDG_STATE_HOME=str(tmp_path))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "missing-call (0,) train.py 13" in done.stdout
    assert "only rank 0 calls" in (tmp_path / "report.html").read_text()
    assert [name for name in hangdoctor.__all__ if f"`{name}" not in page and f".{name}" not in page] == []


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("hangdoctor che", "check"),
        ("hangdoctor explain wait", "wait-cycle"),
        ("hangdoctor run --on-d", "--on-deadlock"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        hangdoctor() {{ {shlex.join(jobs.HANGDOCTOR)} "$@"; }}
        eval "$(_HANGDOCTOR_COMPLETE=source_bash hangdoctor)"
        COMP_WORDS=({typed}) COMP_CWORD={typed.count(" ")}
        _hangdoctor_completion {sys.prefix}/bin/hangdoctor
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], env=jobs.environment(), capture_output=True, text=True)
    assert done.stdout.split() == [offered], done.stderr
