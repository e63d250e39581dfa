"""Nothing that a release has offered is ever lost. Additions pass."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import hangdoctor
from hangdoctor import Acceptance, Judging, Settings
from tests.support import jobs
from tests.support.public_names import RECORDED, public_names

RELEASED = {path.stem: json.loads(path.read_text()) for path in (jobs.ROOT / "fixtures" / "public").glob("*.json")}
# A key, its value in TOML, the commands that take it, and the field of Settings or Judging that it sets.
KEYS = [
    ("dir", '"/runs"', "run check pytest", "dir", Path("/runs")),
    ("run-id", '"a"', "run check", "run_id", "a"),
    ("timeout", "7", "run check pytest", "timeout_s", 7),
    ("startup-timeout", "7", "run check", "startup_timeout_s", 7),
    ("grace", "7", "run check pytest", "grace_s", 7),
    ("warn-after", "7", "run", "warn_after_s", 7),
    ("on-deadlock", '"wait"', "run", "kill_on_deadlock", False),
    ("on-deadlock", '"kill"', "run", "kill_on_deadlock", True),
    ("on-hang", '"true"', "run", "on_hang", "true"),
    ("expect-ranks", "7", "run check analyze", "expect_ranks", 7),
    ("as", '"nccl"', "run check analyze pytest", "as_nccl", True),
    ("as", '"none"', "run check analyze pytest", "as_nccl", False),
    ("as-torch", '"2.13"', "run check analyze pytest", "as_torch", "2.13"),
    ("as-device-id", "true", "run check analyze pytest", "as_device_id", True),
    ("as-all-groups", "true", "run check analyze pytest", "as_all_groups", True),
]


@pytest.fixture(scope="module")
def offered():
    return public_names()


@pytest.mark.parametrize(("release", "owner"), [(name, owner) for name in sorted(RELEASED) for owner in RELEASED[name]])
def test_no_name_is_lost(offered, release, owner):
    released = RELEASED[release][owner]

    assert [line for line in released if line not in offered[owner]] == []
    if owner.startswith("fields of"):
        assert [name for name in offered[owner] if name in released] == released


def test_the_first_release_is_pinned():
    assert "analyze" in RELEASED["0.1.0"]["hangdoctor.__all__"]


def test_an_error_has_its_message_help_and_exit_code():
    error = hangdoctor.HangdoctorError("what", help="how")

    assert (error.message, error.help, error.exit_code) == ("what", "how", 125)


@pytest.mark.parametrize("format", ["text", "json", "junit", "html"])
def test_every_format_renders(format):
    assert "wait-cycle" in hangdoctor.render(hangdoctor.analyze(RECORDED / "nccl_circle"), format)


@pytest.mark.parametrize(("key", "value", "commands", "field", "expected"), KEYS)
@pytest.mark.parametrize("where", ["shared table", "own table", "variable"])
def test_every_setting_is_read(tmp_path, monkeypatch, where, key, value, commands, field, expected):
    if key.startswith("as-"):
        monkeypatch.setenv("HANGDOCTOR_AS", "nccl")
    for command in commands.split():
        if where == "variable":
            monkeypatch.setenv(f"HANGDOCTOR_{key.upper().replace('-', '_')}", value.strip('"'))
        else:
            table = "tool.hangdoctor" if where == "shared table" else f"tool.hangdoctor.{command}"
            (tmp_path / "pyproject.toml").write_text(f"[{table}]\n{key} = {value}\n")
        settings = hangdoctor.load_settings(command, tmp_path)

        assert getattr(settings.judging if hasattr(Judging, field) else settings, field) == expected


def test_accepted_findings_are_read(tmp_path):
    entry = 'kind = "unwaited-work"\nplace = "train.py:4"\nreason = "known"\n'
    (tmp_path / "pyproject.toml").write_text(f"[[tool.hangdoctor.accept]]\n{entry}")
    accepted = Acceptance(kind="unwaited-work", place="train.py:4", reason="known")

    assert hangdoctor.load_settings("run", tmp_path) == replace(Settings(), judging=Judging(accepted=(accepted,)))


def test_the_files_of_reports_are_read(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.hangdoctor]\njson = "a"\nhtml = "b"\njunit = "c"\n')
    jobs.cli("analyze", RECORDED / "nccl_circle", cwd=tmp_path)

    assert all("wait-cycle" in (tmp_path / name).read_text() for name in "abc")


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (0, ["analyze", RECORDED / "nccl_healthy"]),
        (1, ["analyze", RECORDED / "nccl_circle"]),
        (2, ["analyze", "nothing-there"]),
        (2, ["run", "--timeout=-1", "true"]),
        (3, ["analyze", "--expect-ranks=3", RECORDED / "nccl_healthy"]),
        (1, ["check", "false"]),
        (3, ["check", "true"]),
        (7, ["run", "sh", "-c", "exit 7"]),
        (86, ["run", *jobs.ranks(2, RECORDED.parent / "jobs" / "extra_call.py")]),
        (124, ["run", "--startup-timeout=0.1", sys.executable, "-c", "import time; time.sleep(600)"]),
        (126, ["run", RECORDED / "nccl_healthy" / "run.json"]),
        (127, ["run", "no-such-command"]),
        (137, ["run", "sh", "-c", "kill -9 $$"]),
    ],
)
def test_exit_codes_keep_their_meaning(tmp_path, code, arguments):
    result = jobs.cli(*arguments, cwd=tmp_path, env=jobs.environment(HANGDOCTOR_DIR=str(tmp_path)))

    assert result.returncode == code, result.stderr
