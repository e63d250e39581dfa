import os
import textwrap
from dataclasses import replace

import pytest

from hangdoctor import config
from hangdoctor.errors import UsageError
from hangdoctor.settings import CHECK, Acceptance, Judging, Rehearsal, Settings


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the `pyproject.toml` of a repository, in a subfolder of which the test runs."""
    for name in [name for name in os.environ if name.startswith("HANGDOCTOR_")]:
        monkeypatch.delenv(name)
    top = tmp_path / "project"
    (top / ".git").mkdir(parents=True)
    (top / "jobs").mkdir()
    monkeypatch.chdir(top / "jobs")

    def write(text, encoding="utf-8"):
        (top / "pyproject.toml").write_text(textwrap.dedent(text), encoding=encoding)
        return top

    return write


def test_defaults_hold_where_nothing_is_set(project):
    top = project("this is [not toml, and not for us")
    (top.parent / "pyproject.toml").write_text("[tool.hangdoctor]\ntimeout = 1")
    assert config.load("run").settings == Settings()
    assert config.load("check").settings == CHECK


def test_flag_beats_variable_beats_file(project, monkeypatch):
    project("[tool.hangdoctor]\r\ntimeout = 1\r\ngrace = 1\r\nexpect-ranks = 1", encoding="utf-8-sig")
    monkeypatch.setenv("HANGDOCTOR_TIMEOUT", "2.5")
    monkeypatch.setenv("HANGDOCTOR_GRACE", "2")
    settings = config.load("check", grace=0, timeout=None).settings
    assert (settings.judging.expect_ranks, settings.timeout_s, settings.grace_s) == (1, 2.5, 0)


def test_every_time_takes_a_unit(project, monkeypatch):
    project('[tool.hangdoctor]\ntimeout = "2h"')
    monkeypatch.setenv("HANGDOCTOR_WARN_AFTER", "1.5m")
    settings = config.load("run", grace="90s", startup_timeout="7").settings
    assert (settings.timeout_s, settings.warn_after_s) == (7200, 90)
    assert (settings.grace_s, settings.startup_timeout_s) == (90, 7)


def test_how_long_a_deadlock_must_stand(project, monkeypatch):
    def seconds(command, **flags):
        return [config.load(command, **flags).settings.confirmation_s(queued=queued) for queued in (False, True)]

    assert [seconds(command) for command in ("run", "check", "pytest")] == [[30, 30], [0, 5], [0, 5]]
    monkeypatch.setenv("HANGDOCTOR_CONFIRM", "1m")
    assert (seconds("pytest"), seconds("run", confirm="0")) == ([60, 60], [0, 0])


def test_a_commands_table_leaves_the_others_alone(project):
    project("""
        [tool.hangdoctor]
        on-deadlock = "wait"
        grace = 9
        [tool.hangdoctor.check]
        timeout = 20
        grace = 1
    """)
    run, check = config.load("run").settings, config.load("check").settings
    assert (run.timeout_s, run.grace_s, run.kill_on_deadlock) == (None, 9, False)
    assert (check.timeout_s, check.grace_s, check.kill_on_deadlock) == (20, 1, True)


def test_paths_start_at_the_file(project):
    top = project('[tool.hangdoctor]\ndir = "runs"\njunit = "out/junit.xml"\njson = "-"')
    chosen = config.load("check")
    assert chosen.settings.dir == top / "runs"
    assert chosen.reports == {"json": "-", "junit": str(top / "out" / "junit.xml")}


def test_stored_refinements_wait_for_as_nccl(project, monkeypatch):
    project('[tool.hangdoctor]\nas-torch = "2.4"')
    monkeypatch.setenv("HANGDOCTOR_AS_DEVICE_ID", "true")
    assert config.load("check").settings == CHECK
    judging = config.load("check", as_="nccl", as_device_id=False).settings.judging
    assert (judging.as_nccl, judging.as_torch, judging.as_device_id) == (True, "2.4", True)


def test_acceptances_of_both_tables_add_up(project):
    project("""
        [[tool.hangdoctor.accept]]
        kind = "unwaited-work"
        place = "a.py:3"
        reason = "one"
        [[tool.hangdoctor.pytest.accept]]
        kind = "rank-exited"
        place = "b.py"
        reason = "two"
    """)
    first = Acceptance(kind="unwaited-work", place="a.py:3", reason="one")
    assert config.load("check").settings.judging.accepted == (first,)
    assert [each.reason for each in config.load("pytest").settings.judging.accepted] == ["one", "two"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("timout = 3", "did you mean `timeout`?"),
        ("expect_ranks = 3", "did you mean `expect-ranks`?"),
        ("chek.timeout = 3", "did you mean `check`?"),
        ("pytest.timeuot = 3", "did you mean `timeout`?"),
        ("check.on-hang = 'mail'", "it is a setting of run"),
        ("check = 3", "brackets"),
        ("check.steps = 3", "it is a setting of rehearse"),
        ("rehearse.provoke = ['ooom']", "`short-data`"),
        ("rehearse.provoke = true", "`short-data`"),
        ("timeout = '3'", "a number of seconds"),
        ("timeout = 'tenm'", "`10m`"),
        ("timeout = '-1m'", "above 0"),
        ("timeout = true", "a number of seconds"),
        ("timeout = nan", "above 0"),
        ("as-torch = 2.10", "in quotes"),
        ("timeout = ", "repair it"),
        ("accept = ['unwaited-work']", "needs `kind`, `place` and `reason`"),
        ("accept = [{kind = 'transport', place = 'a.py', reason = ' '}]", "needs `kind`, `place` and `reason`"),
        ("accept = [{kind = 'transport', plase = 'a.py', reason = 'r'}]", "did you mean `place`?"),
        ("accept = [{kind = 'unwaited_work', place = 'a.py', reason = 'r'}]", "did you mean `unwaited-work`?"),
    ],
)
def test_mistake_in_the_file_names_the_file_and_the_remedy(project, text, advice):
    top = project(f"[tool.hangdoctor]\n{text}\n")
    with pytest.raises(UsageError) as raised:
        config.load("run")
    assert str(top / "pyproject.toml") in raised.value.message
    assert advice in raised.value.help


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("HANGDOCTOR_TIMOUT", "3", "HANGDOCTOR_TIMEOUT?"), ("HANGDOCTOR_TIMEOUT", "3 days", "a number of seconds")],
)
def test_mistake_in_a_variable_names_it_and_the_remedy(project, monkeypatch, name, value, advice):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name) as raised:
        config.load("run")
    assert advice in raised.value.help


def test_variables_of_others_and_empty_ones_are_let_pass(project, monkeypatch):
    for name, value in {"SERVICE_HOST": "node-a", "PORT": "80", "TRACEBACK": "1", "TIMEOUT": ""}.items():
        monkeypatch.setenv(f"HANGDOCTOR_{name}", value)
    assert config.load("run").settings == Settings()


def test_rehearse_is_check_with_stand_ins_and_nccls_rules(project):
    project('[tool.hangdoctor]\nas = "none"\nas-torch = "2.9"\n[tool.hangdoctor.check]\ntimeout = 1')
    judging = Judging(as_nccl=True, as_torch="2.9", as_device_id=True)
    assert config.load("rehearse", as_device_id=True).settings == replace(CHECK, judging=judging, rehearsal=Rehearsal())
    assert Settings(rehearsal=Rehearsal()).judging.as_nccl


def test_a_rehearsal_takes_its_size_from_file_variable_and_flag(project, monkeypatch):
    project('[tool.hangdoctor]\nranks = 8\n[tool.hangdoctor.rehearse]\nsteps = 1\nprovoke = ["clock", "oom"]')
    monkeypatch.setenv("HANGDOCTOR_STEPS", "20")
    assert config.load("rehearse").settings.rehearsal == Rehearsal(ranks=8, steps=20, provoke=("oom", "clock"))
    assert config.load("rehearse", ranks=2, provoke=["none"]).settings.rehearsal == Rehearsal(ranks=2, steps=20)
    assert config.load("check").settings == CHECK
    assert config.load("pytest", rehearsed=True).settings.rehearsal == Rehearsal()


@pytest.mark.parametrize("given", ["all", "clock, nan,oom,short-data,nan", ["oom", "all"]])
def test_accidents_are_listed_once_each(given):
    assert Rehearsal(provoke=given).provoke == ("oom", "nan", "short-data", "clock")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks": 0}, "`--ranks` must be 1 or more, not 0"),
        ({"steps": -1}, "`--steps` must be 1 or more, not -1"),
        ({"provoke": ["oom,train.py"]}, "`--provoke` knows no accident 'train.py'"),
        ({"provoke": [""]}, "`--provoke` knows no accident ''"),
    ],
)
def test_mistake_in_a_flag_of_rehearse_is_named(project, flags, message):
    with pytest.raises(UsageError, match=message):
        config.load("rehearse", **flags)
