"""`hangdoctor runs` on folders that are made up, or were recorded by earlier releases."""

import json
import os
import shutil
import socket
from dataclasses import asdict, replace

import pytest
from rich.cells import cell_len

from hangdoctor import api, rundir
from hangdoctor.model.diagnosis import Ending, Job, Kind, Verdict
from hangdoctor.model.listed_runs import Caveat, ListedState
from hangdoctor.report import runs as report
from hangdoctor.sources.recording import outline
from hangdoctor.supervisor import liveness
from hangdoctor.watch.run_folders import newest_run
from hangdoctor.watch.runs import list_runs
from tests.support import jobs

RECORDED = jobs.ROOT / "fixtures" / "recorded" / "1"
NAME = "run-20261226-171700.000-abcdefgh"


def copied(place, fixture="nccl_circle", name=NAME, **files):
    """Each of `files` replaces a JSON file, or with None removes it."""
    run = rundir.Run(shutil.copytree(RECORDED / fixture, place / name))
    for stem, content in files.items():
        run.save_json(f"{stem}.json", content) if content is not None else (run.path / f"{stem}.json").unlink()
    return run


def supervised(run, **changes):
    """By this process, or with `alive_ns=1` by an earlier one that had its pid."""
    liveness.announce(run)
    run.save_json(liveness.NAME, asdict(replace(liveness.supervisor_of(run), **changes)))
    return run


def without_its_ends(run):
    for head in run.logs.glob("*/head"):
        head.write_bytes(head.read_bytes().partition(b'"type":"stopped"')[0])
    return run


def only(place):
    (run,) = list_runs(place)
    return run


def test_the_recordings_of_earlier_releases_are_listed_newest_first():
    found = list_runs(RECORDED)
    rows = {run.folders[0].name: (os.path.basename(run.script), run.ranks, run.job and run.job.ended) for run in found}

    assert rows["traced"] == ("skips_a_batch.py", 3, Ending.DEADLOCK)
    assert rows["nccl_healthy"] == ("healthy.py", 2, Ending.EXITED)
    assert rows["attached"] == ("sleeper.py", 3, None)
    starts = [run.started for run in found if run.job]
    assert starts == sorted(starts, reverse=True)
    assert all(1 < run.length_s < 60 for run in found if run.job)  # by the records, and not by the files' times


def test_the_nodes_of_one_job_are_one_row():
    run = only(RECORDED / "two_nodes")

    assert (len(run.folders), run.ranks, run.job.ended) == (2, 2, Ending.DEADLOCK)


@pytest.mark.parametrize(
    ("other", "state", "code"),
    [({"ended": "exited", "exit_code": 7}, ListedState.ENDED, 7), (None, ListedState.UNKNOWN, None)],
)
def test_one_nodes_good_end_is_not_the_jobs(tmp_path, other, state, code):
    names = [NAME, NAME.replace("abcd", "zzzz")]
    for name, job in zip(names, [other, {"ended": "exited", "exit_code": 0}], strict=True):
        supervised(copied(tmp_path, name=name, job=job, node={"runs": names}), host="elsewhere")

    run = only(tmp_path)

    assert (run.state, run.job and run.job.exit_code) == (state, code)


def test_the_folders_of_env_with_one_id_are_one_row(tmp_path):
    for run_id in ("a", "a", "b", None):
        api.recording_variables(tmp_path, run_id)

    found = list_runs(tmp_path)

    assert sorted(len(run.folders) for run in found) == [1, 1, 2]
    assert {(run.state, run.caveat, run.length_s) for run in found} == {(ListedState.UNKNOWN, Caveat.NO_RANKS, None)}


@pytest.mark.parametrize(
    ("supervisor", "ranks_ended", "state", "caveat"),
    [
        ({}, True, ListedState.RUNNING, None),
        ({"alive_ns": 1}, True, ListedState.ENDED, Caveat.SUPERVISOR_GONE),
        ({"alive_ns": 1}, False, ListedState.UNKNOWN, Caveat.OUT_OF_SIGHT),
        ({"host": f"not-{socket.gethostname()}"}, True, ListedState.UNKNOWN, Caveat.OUT_OF_SIGHT),
        (None, True, ListedState.ENDED, Caveat.UNWATCHED),
        (None, False, ListedState.UNKNOWN, Caveat.OUT_OF_SIGHT),
    ],
)
def test_with_no_saved_end_the_processes_decide(tmp_path, supervisor, ranks_ended, state, caveat):
    made = copied(tmp_path, job=None)
    if supervisor is not None:
        supervised(made, **supervisor)
    if not ranks_ended:
        without_its_ends(made)

    run = only(tmp_path)

    assert (run.state, run.caveat, run.job, run.ran_longer) == (state, caveat, None, state is not ListedState.RUNNING)


def test_a_job_that_was_only_asked_to_end_runs_while_its_supervisor_does(tmp_path):
    made = supervised(copied(tmp_path, job={"ended": "signal", "exit_code": None}))
    assert only(tmp_path).state is ListedState.RUNNING

    supervised(made, alive_ns=1)
    assert only(tmp_path).job == Job(Ending.SIGNAL)


def test_the_report_of_a_stall_is_no_outcome_until_the_job_has_ended(tmp_path):
    made = supervised(copied(tmp_path))
    made.save("report.json", api.render(api.analyze(made.path), "json"))
    ended = only(tmp_path)
    made.ending.unlink()
    running = only(tmp_path)

    assert (ended.verdict, ended.kind, ended.stall_reported) == (Verdict.FAULT, Kind.WAIT_CYCLE, False)
    assert (running.verdict, running.kind, running.stall_reported) == (None, None, True)


@pytest.mark.parametrize("junk", [b"", b"\xff\x00{", b"[]", b'{"ended": 5, "runs": 5, "findings": [5], "pid": "x"}'])
def test_damage_to_any_file_leaves_the_row(tmp_path, junk):
    made = supervised(copied(tmp_path, node={}, report={}), alive_ns=1)
    for file in [path for path in made.path.rglob("*") if path.is_file()]:
        whole = file.read_bytes()
        file.write_bytes(junk)
        assert NAME in "".join(report.table(list_runs(tmp_path)))
        file.write_bytes(whole)


def test_a_folder_with_our_name_is_listed_whatever_is_left_of_it(tmp_path, monkeypatch):
    def refuse(run):
        raise PermissionError

    copied(tmp_path)
    (tmp_path / "run-20261225-000000.000-abcdefgh").mkdir()
    attach = copied(tmp_path, "attached", "attach-20261224-000000-abcdefgh").path / "stacks-node-a.json"
    attach.write_bytes(attach.read_bytes()[:300])
    (tmp_path / "checkpoints").mkdir()
    monkeypatch.setattr(outline, "logs", refuse)  # root may read anything

    assert [run.caveat for run in list_runs(tmp_path)] == [Caveat.UNREADABLE, Caveat.DAMAGED, Caveat.DAMAGED]


def test_the_newest_run_is_found_across_the_default_folders_and_is_no_attach(tmp_path, monkeypatch):
    monkeypatch.setattr(rundir, "default_folders", lambda: [tmp_path / "state", tmp_path / "temporary"])
    assert newest_run(None) is None

    older = copied(tmp_path / "state")
    newer = copied(tmp_path / "temporary", name=NAME.replace("1226", "1227"))
    copied(tmp_path / "state", "attached", "attach-20261228-000000-abcdefgh")

    assert [newest_run(place) for place in (None, tmp_path / "state", older.path)] == [newer, older, older]
    assert [run.kind for run in list_runs(None)] == [Kind.RANK_STUCK, None, None]


def test_the_table_fits_80_columns_and_text_from_the_job_stays_text(tmp_path):
    copied(tmp_path)
    widest = replace(only(tmp_path), kind=Kind.GROUP_CREATION_MISMATCH, ranks=131072, length_s=3599, ran_longer=True)
    rows = [replace(widest, script=script) for script in ("/job/\x1b[2J\n::x.py", "/job/" + "訓練" * 40 + ".py")]
    rows += [replace(widest, kind=None, caveat=caveat, rehearsed=True) for caveat in Caveat]

    _, _, *lines = report.table(rows)

    assert max(map(cell_len, lines)) == 80
    assert "\\x1b[2J ::x.py" in lines[0] and all(line.isprintable() for line in lines)


def test_the_command_takes_the_setting_and_gives_times_in_the_local_zone(tmp_path):
    copied(tmp_path / "runs")
    environment = jobs.environment(HANGDOCTOR_DIR=str(tmp_path / "runs"), TZ="IST-5:30")

    done = jobs.cli("runs", "--json", tmp_path / "runs.json", env=environment)

    (run,) = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert (run["started"], run["job"]["ended"]) == ("2026-12-26T22:47:00+05:30", "deadlock")
    assert run["folders"] == [str(tmp_path / "runs" / NAME)]
    assert done.stdout.splitlines()[2].split()[:5] == ["2026-12-26", "22:47", "IST", "circle.py", "2"]


@pytest.mark.parametrize(("name", "code", "words"), [("nothing", 0, "no runs in"), ("README.md", 2, "cannot list")])
def test_no_runs_is_no_error_but_a_file_is(name, code, words):
    done = jobs.cli("runs", "--dir", jobs.ROOT / name)

    assert (done.returncode, words in done.stdout + done.stderr) == (code, True)
